"""`evaluate` gives the score that a user would work out from `predict`, on the stored runs and on new ones."""

import json
import shutil

import numpy as np
import pytest
from helpers import ROOT, predict
from scipy.stats import mannwhitneyu, pearsonr
from torchmetrics.functional.text import char_error_rate

import oomkit
from ocr_crnn.io.generate import draw_text
from oomkit.cli import main
from oomkit.runs.assets import load_assets

STORED = ROOT / "tests" / "formats" / "1"
RNG = np.random.default_rng


def clicks(folder):
    wanted = {f"u{n}": {f"i{item}" for item in RNG(n).choice(45, 4)} for n in (*range(30), 9999)}
    assets = load_assets(folder / "run" / "assets")
    seen = {
        (assets["users"][u].as_py(), assets["items"][i].as_py()) for u, i in zip(*assets["seen"].nonzero(), strict=True)
    }
    (folder / "users.csv").write_text("\n".join(["user", *wanted]))
    (folder / "test.csv").write_text("".join(f"{user},{item}\n" for user in wanted for item in sorted(wanted[user])))

    new = {user: left for user in wanted if (left := {item for item in wanted[user] if (user, item) not in seen})}

    def recall(rows):
        return np.mean([sum(r["item"] in new[u] for r in rows if r["user"] == u) / len(new[u]) for u in new])

    return "test.csv", "users.csv", "recall@20", recall, {"users": len(new), "unknown_users": 1}


def edges(folder):
    pairs = [(f"n{n}", f"n{n + 1 + n % 5}") for n in range(30)] + [("n1", "stranger")]
    (folder / "test.csv").write_text(
        "source,target,label\n" + "".join(f"{a},{b},{n % 2}\n" for n, (a, b) in enumerate(pairs))
    )

    def auc(rows):
        scores = [row["score"] for row in rows]
        return mannwhitneyu(scores[1::2], scores[::2]).statistic / (15 * 16)

    return "test.csv", "test.csv", "auc", auc, {"edges": 15, "non_edges": 16, "unknown_nodes": 1}


def pairs(folder):
    grades = RNG(0).random(40).round(2)
    rows = (f"w{n} w{n % 7} w3,w{n % 9} ёж,{grade}\n" for n, grade in enumerate(grades))
    (folder / "test.csv").write_text("text_a,text_b,score\n" + "".join(rows))
    return (
        "test.csv",
        "test.csv",
        "pearson",
        lambda rows: pearsonr([r["score"] for r in rows], grades)[0],
        {"unknown_words": 1},
    )


def images(folder):
    (folder / "images").mkdir()
    for text in (texts := ["0", "12", "203", "2Z"]):
        draw_text(text, None, 0).save(folder / "images" / f"{text}.png")
    return (
        "images",
        "images",
        "cer",
        lambda rows: char_error_rate([r["text"] for r in rows], texts),
        {"unknown_symbols": 1},
    )


def sequences(folder):
    labels = np.arange(70) % 4
    np.savez(folder / "test.npz", x=RNG(0).normal(size=(70, 8, 3)), y=labels)

    def accuracy(rows):
        return np.mean([row["label"] == str(label) for row, label in zip(rows, labels, strict=True)])

    return "test.npz", "test.npz", "accuracy", accuracy, {"sequences": 70, "unknown_classes": 1}


RUNS = {
    "recsys_dssm-tuned": clicks,
    "latent_space-tuned": edges,
    "siamese_lstm-tuned": pairs,
    "ocr_crnn-tuned": images,
    "cluster_lstm-reference": sequences,
}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("name", RUNS)
def test_evaluate_agrees_with_predict_counts_the_unknown_and_leaves_the_run_alone(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    run = shutil.copytree(STORED / name, tmp_path / "run")
    labelled, unlabelled, metric, by_hand, counts = RUNS[name](tmp_path)
    before = contents(tmp_path)
    assert main(["evaluate", "run=run", f"input={labelled}", "output=scores.json"]) == 0
    result = json.loads((tmp_path / "scores.json").read_text())
    (tmp_path / "scores.json").unlink()
    assert contents(tmp_path) == before
    assert result["data"].items() >= counts.items()
    assert result["metrics"][metric] == pytest.approx(
        float(by_hand(predict(run, "out.jsonl", f"input={unlabelled}"))), abs=1e-4
    )


def test_a_file_that_another_case_takes_is_refused():
    with pytest.raises(oomkit.InputError, match="labels= has no meaning"):
        oomkit.evaluate(STORED / "latent_space-tuned", "pairs.txt", labels="a.csv")
