"""A run on any of the documented formats resumes, with the same data and the same test scores."""
# ruff: noqa: E501 (one format a line)

import json

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from helpers import matrix, train, write_workbook
from scipy import io, sparse

from ocr_crnn.io.generate import draw_text
from oomkit.runs.folder import RunFolder


def text(name, lines):
    def write(folder, numbers):
        (folder / name).write_text("\n".join(lines(numbers)) + "\n")
        return folder / name

    return write


def table(name, header, row):
    return text(name, lambda numbers: [*filter(None, [header]), *map(row, numbers)])


def saved(name, save):
    def write(folder, numbers):
        save(folder / name, numbers)
        return folder / name

    return write


def links(numbers):
    return [(n % 13, 13 + n % 11) for n in numbers]


def graph(numbers):
    return nx.Graph([(f"n{a}", f"n{b}") for a, b in links(numbers)])


def adjacency(numbers):
    return sparse.coo_array((np.ones(len(numbers)), tuple(np.transpose(links(numbers)))), shape=(24, 24))


def lists(numbers):
    return [" ".join([f"n{a}", *(f"n{b}" for first, b in links(numbers) if first == a)]) for a in range(13)]


def images(name, labels=None):
    def write(folder, numbers):
        (scans := folder / "scans").mkdir()
        names = {name(place, 100 + 7 * n * n): str(100 + 7 * n * n) for place, n in enumerate(numbers)}
        for file, label in names.items():
            draw_text(label, None, 0).save(scans / file)
        for file, content in (labels(names) if labels else {}).items():
            (scans / file).write_text(content)
        return scans

    return write


def listed(file, line, header=""):
    return images(
        lambda _, n: f"x{n}y.png", lambda names: {file: header + "\n".join(map(line.format, names, names.values()))}
    )


def steps(n):
    return [round(float(value), 3) for value in np.random.default_rng(n).normal(size=6) + n % 2]


def joined(values, separator=","):
    return separator.join(map(str, values))


ARFF = "@relation r\n" + "".join(f"@attribute t{n} numeric\n" for n in range(6)) + "@attribute class {0,1}\n@data"
FORMATS = {
    "recsys_dssm": {
        "clicks": (table("a.csv", "user,item,click", lambda n: f"u{n % 13},i{n % 11},{min(n % 5, 1)}"),),
        "ratings": (table("a.dat", "", lambda n: f"{n % 13}::{n % 11}::{1 + n % 5}::97830{n:04}"), "data.min_rating=3"),
        "RecBole": (table("a.inter", "user_id:token\titem_id:token\trating:float", lambda n: f"{n % 13}\t{n % 11}\t{1 + n % 5}"), "data.min_rating=0"),
        "events": (table("a.csv", "user,item,event", lambda n: f"u{n % 13},i{n % 11},{'view' if n % 4 else 'buy'}"), "data.events=[view]"),
        "adjacency": (text("a.txt", lists), "data.layout=adjacency"),
        "JSON Lines": (table("a.jsonl", "", lambda n: json.dumps({"user": n % 13, "item": n % 11})),),
        "Parquet": (saved("a.parquet", lambda path, ns: pd.DataFrame(links(ns), columns=["user", "item"]).to_parquet(path)),),
        "workbook": (saved("a.xlsx", lambda path, ns: write_workbook(path, {"Clicks": [("user", "item"), *links(ns)]})),),
        "keywords": (table("a.csv", "user,item", lambda n: f"u{n % 13},i{n % 11}"), "data.item_keywords=tags.csv", "data.keyword_separator=|"),
    },
    "latent_space": {
        "SNAP": (table("a.txt", "# Nodes: 24", lambda n: f"{n % 13}\t{13 + n % 11}"),),
        "KONECT": (table("out.a", "% bip unweighted", lambda n: f"{1 + n % 13} {1 + n % 11}"),),
        "labelled": (table("a.csv", "source,target,label", lambda n: f"n{n % 13},m{n % 11},{min(n % 4, 1)}"),),
        "GML": (saved("a.gml", lambda path, ns: nx.write_gml(graph(ns), path)),),
        "GraphML": (saved("a.graphml", lambda path, ns: nx.write_graphml(graph(ns), path)),),
        "GEXF": (saved("a.gexf", lambda path, ns: nx.write_gexf(graph(ns), path)),),
        "Pajek": (saved("a.net", lambda path, ns: nx.write_pajek(graph(ns), path)),),
        "SIF": (table("a.sif", "", lambda n: f"n{n % 13} pp m{n % 11}"),),
        "Matrix Market": (saved("a.mtx", lambda path, ns: io.mmwrite(path, adjacency(ns))),),
        "npz": (saved("a.npz", lambda path, ns: sparse.save_npz(path, adjacency(ns))),),
        "adjacency": (text("a.adjlist", lists),),
    },
    "siamese_lstm": {
        "grades": (table("a.tsv", "", lambda n: f"a cat {n}\ta dog {n % 7}\t{n % 9 / 2}"),),
        "yes or no": (table("a.tsv", "", lambda n: f"a cat {n}\ta dog {n % 7}\t{'yes' if n % 2 else 'no'}"), "data.higher_is_alike=false"),
        "classes": (table("a.tsv", "premise\thypothesis\tlabel", lambda n: f"a cat {n}\ta dog {n % 7}\t{'enc'[n % 3]}x"), "data.label_scores={ex:1,nx:0.5,cx:0}"),
        "alike": (table("a.tsv", "anchor\tpositive", lambda n: f"a cat {n}\tthe cat {n}"),),
        "triplets": (table("a.tsv", "anchor\tpositive\tnegative", lambda n: f"a cat {n}\tthe cat {n}\tno dog {n}"),),
    },
    "ocr_crnn": {
        "transcripts": (images(lambda _, n: f"x{n}.png", lambda names: {f"{name[:-4]}.gt.txt": label for name, label in names.items()}),),
        "names": (images(lambda _, n: f"{n}.png"),),
        "TRDG": (images(lambda place, n: f"{n}_{place}.png"),),
        "MJSynth": (images(lambda _, n: f"7_{n}_{n + 5}.png"),),
        "table": (listed("labels.csv", "{},{}", "image,text\n"),),
        "docTR": (images(lambda _, n: f"x{n}y.png", lambda names: {"labels.json": json.dumps(names)}),),
        "PaddleOCR": (listed("labels.txt", "{}\t{}"),),
        "ICDAR": (listed("gt.txt", '{}, "{}"'),),
    },
    "cluster_lstm": {
        "long": (table("a.csv", "sequence,label,time,x", lambda n: "\n".join(f"s{n},{n % 2},{t},{x}" for t, x in enumerate(steps(n)))),),
        "wide": (table("a.csv", "label,x1,x2,x3,x4,x5,x6", lambda n: joined([n % 2, *steps(n)])), "data.layout=wide"),
        "UCR": (table("A_TRAIN.tsv", "", lambda n: joined([n % 2, *steps(n)], "\t")),),
        "ts": (table("a.ts", "@classLabel true 0 1\n@data", lambda n: f"{joined(steps(n))}:{n % 2}"),),
        "ARFF": (table("a.arff", ARFF, lambda n: joined([*steps(n), n % 2])),),
        "npz": (saved("a.npz", lambda path, ns: np.savez(path, x=[*map(steps, ns)], y=np.array(ns) % 2)),),
        "gaps": (table("a.ts", "@classLabel true 0 1\n@data", lambda n: f"1,?,{joined(steps(n))}:{n % 2}"), "data.missing=interpolate"),
    },
}  # fmt: skip
ROWS = [(case, name) for case, formats in FORMATS.items() for name in formats]


@pytest.mark.parametrize(("case", "name"), matrix(ROWS, ("latent_space", "labelled")))
def test_a_run_resumes_with_the_same_fingerprint_and_test_scores(tmp_path, monkeypatch, case, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tags.csv").write_text("item,tags\ni1,red|blue\ni2,red\n")
    write, *settings = FORMATS[case][name]
    for split, numbers in (("train", range(48)), ("test", range(48, 72))):
        (tmp_path / split).mkdir()
        settings.append(f"data.{split}={write(tmp_path / split, list(numbers))}")
    first = train("run", f"case={case}", "recipe=tuned", "trainer.max_epochs=1", *settings)["metrics"]
    fingerprint, scores = RunFolder("run").fingerprint(), {key for key in first if key.startswith("test_")}
    (tmp_path / "run" / "report.html").unlink()  # so that the results are written again
    again = train("run", "resume=run")["metrics"]
    assert scores and {key: again[key] for key in scores} == pytest.approx({key: first[key] for key in scores})
    assert RunFolder("run").fingerprint() == fingerprint
