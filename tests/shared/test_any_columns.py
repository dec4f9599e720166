"""A data set with its columns shuffled, renamed and added to reads as the same data, or is refused."""

import csv
import json
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import matrix, write_workbook
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from cluster_lstm.io.files import read_series
from cluster_lstm.io.series import Known
from latent_space.io.files import read_listing
from ocr_crnn.io.images import read_image
from ocr_crnn.io.lists import read_list
from oomkit import InputError
from oomkit.data.reader import ReadOptions
from recsys_dssm.io.files import LogReader
from siamese_lstm.io.files import read_pairs

ROWS = range(24)
NOISE = np.random.default_rng(0).normal(size=(4, 24)).round(2).tolist()


def clicks(path):
    log = LogReader(ReadOptions(), min_rating=3, timed=True, strict=True)(path)
    return log.users.to_pylist(), log.items.to_pylist(), log.clicked.tolist(), log.times.argsort().tolist()


def edges(path):
    names, pairs, *_ = read_listing(path, ReadOptions())
    return [set(names.take(pair).to_pylist()) for pair in pairs.T]


def pairs(path):
    found = read_pairs(path, ReadOptions(), None, None, is_train=True)
    return [{*texts} for texts in zip(found[0].to_pylist(), found[1].to_pylist(), strict=True)], list(
        map(str, found[2])
    )


def lines(path):
    for n in ROWS:
        if not (image := path.with_name(f"{n}.png")).exists():
            Image.new("L", (1, 1), n).save(image)
    return [(read_image(entry.path).tobytes(), entry.text) for entry in read_list(path, path.parent, ReadOptions())]


def sequences(layout):
    def read(path):
        series = read_series(path, ReadOptions(layout=layout), Known())
        return series.labels and series.labels.to_pylist(), series.lengths.tolist(), sorted(series.values.T.tolist())

    return read


OWNERS = {
    "sequence case_id series": [f"s{n // 6}" for n in ROWS],
    "label class target": ["ab"[n // 6 % 2] for n in ROWS],
}
# For each kind of table: its reader, and each column under the names that it may go by.
DATA = {
    "clicks": (
        clicks,
        {
            "user UserID customer who": [f"u{n % 5}" for n in ROWS],
            "item product_id ISBN what": [f"i{n % 7}" for n in ROWS],
            "rating Stars": [1 + n % 5 for n in ROWS],
            "time created_at when": [f"2021-03-{1 + 5 * n % 24:02}" for n in ROWS],
        },
    ),
    "edges": (
        edges,
        {
            "source From node1 one": [f"n{n}" for n in ROWS],
            "target TO node2 other": [f"n{(3 * n + 1) % 24}" for n in ROWS],
        },
    ),
    "pairs": (
        pairs,
        {
            "sentence1 Question1 premise this": [f"a cat, number {n}" for n in ROWS],
            "sentence2 question2 Hypothesis that": [f"the dog {n}" for n in ROWS],
            "score label Similarity verdict": [n % 5 + 0.5 for n in ROWS],
        },
    ),
    "lines": (
        lines,
        {"image file_name Path scan": [f"{n}.png" for n in ROWS], "text Label gt reads": [f"line {n}" for n in ROWS]},
    ),
    "long": (
        sequences(None),
        OWNERS | {"time t Step time_s": [5 * n % 6 for n in ROWS], "x acc T index": NOISE[0], "z acc X": NOISE[1]},
    ),
    "melted": (
        sequences("melted"),
        OWNERS
        | {
            "time step": [n // 2 % 3 for n in ROWS],
            "variable dim_id which": ["pq"[n % 2] for n in ROWS],
            "value reading amount": NOISE[0],
        },
    ),
    "wide": (
        sequences("wide"),
        {"id sample": [f"s{n}" for n in ROWS], "label y Class": ["ab"[n % 2] for n in ROWS]}
        | {f"t{step}": NOISE[step] for step in range(4)},
    ),
}
ADDED = {
    "": list(ROWS),
    "Unnamed: 0": list(ROWS),
    "row_id": [1000 + n for n in ROWS],
    "comment": [f"seen on day {n}" for n in ROWS],
    "country": ["NA", "DE", "FR"] * 8,
}


def write(path, header, columns):
    rows = list(zip(*columns, strict=True))
    if path.suffix == ".parquet":
        pq.write_table(pa.table(columns, names=header), path)
    elif path.suffix == ".xlsx":
        write_workbook(path, {"Data": [header, *rows]})
    elif path.suffix == ".jsonl":
        members = (
            [f"{json.dumps(name)}: {json.dumps(cell)}" for name, cell in zip(header, row, strict=True)] for row in rows
        )
        path.write_text("".join(f"{{{', '.join(row)}}}\n" for row in members))
    else:
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter={".csv": ",", ".tsv": "\t", ".txt": ";"}[path.suffix]).writerows([header, *rows])


@pytest.mark.parametrize("kind", matrix(DATA, "edges"))
@settings(max_examples=80)
@given(data=st.data(), ending=st.sampled_from([".csv", ".tsv", ".txt", ".jsonl", ".parquet", ".xlsx"]))
def test_other_columns_give_the_same_data_or_a_refusal(tmp_path, kind, data, ending):
    read, columns = DATA[kind]
    write(tmp_path / "clean.csv", [names.split()[0] for names in columns], list(columns.values()))
    expected = read(tmp_path / "clean.csv")
    header = [data.draw(st.sampled_from(names.split())) for names in columns]
    if kind == "clicks" and {"who", "what"} <= set(header):  # only their order could tell these two apart
        header[0] = "user"
    added = data.draw(st.lists(st.sampled_from(list(ADDED)), max_size=2, unique=True))
    table = data.draw(st.permutations([*zip(header, columns.values(), strict=True), *((n, ADDED[n]) for n in added)]))
    write(path := tmp_path / f"other{ending}", *map(list, zip(*table, strict=True)))
    with suppress(InputError):
        assert read(path) == expected
