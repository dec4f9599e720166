"""Inputs on which default settings could give a wrong model or answer without a word."""

import copy
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from helpers import ROOT, inject, matrix, train, weights
from PIL import Image, ImageDraw, ImageFont, ImageOps
from pytorch_lightning import Callback, Trainer

import oomkit
from latent_space import Graph
from ocr_crnn import TextLines
from ocr_crnn.io.generate import draw_text
from ocr_crnn.serve.pages import one_line
from oomkit import InputError
from oomkit.cli import main
from recsys_dssm import Clicks
from siamese_lstm import AlignedSiamese, SentencePairs, Similarity

STORED = ROOT / "tests" / "formats" / "1"


@pytest.mark.parametrize("seed", matrix(range(5), 4))
def test_the_recommender_that_ships_is_the_one_that_was_validated(tmp_path, seed):
    """Each user has 10 of the 50 items of two blocks, and neighbouring groups share a block."""
    rng, logs = np.random.default_rng(seed), {"train": ["user,item"], "test": ["user,item"]}
    for user in range(400):
        for block in (user % 4, (user + 1) % 4):
            *known, later = (f"u{user},i{50 * block + item}" for item in rng.choice(50, 11, replace=False))
            logs["train"] += known
            logs["test"] += [later]
    for name, rows in logs.items():
        (tmp_path / f"{name}.csv").write_text("\n".join(rows))
    files = [f"data.{name}={tmp_path / name}.csv" for name in logs]
    metrics = train(run := tmp_path / "run", "recipe=tuned", f"seed={seed}", *files)["metrics"]
    print(f"FIGURE blocks, seed {seed}: {metrics['test_recall@20']:.3f}")
    assert metrics["test_recall@20"] >= 0.18
    if oomkit.load(run).reranker.in_use:
        torch.testing.assert_close(weights(run), weights(run, "best.pt"))


class SpoilRefit(Callback):
    def on_train_end(self, trainer, task):
        if trainer.datamodule.training_split == "refit":
            task.model.positions.detach().normal_()


def test_a_refit_that_goes_wrong_is_not_shipped(tmp_path, monkeypatch, notes):
    inject(monkeypatch, SpoilRefit())
    train(tmp_path, "case=latent_space")
    torch.testing.assert_close(weights(tmp_path), weights(tmp_path, "best.pt"))
    assert any("It is dropped" in note for note in notes)


def test_ratings_that_differ_need_a_threshold(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "user,item,rating\n" + "".join(f"u{n % 4},i{n},{1 + n % 5}\n" for n in range(20))
    )
    with pytest.raises(InputError, match=r"data\.min_rating"):
        Clicks(path).setup()
    for threshold, clicks in ((0, 20), (4, 8)):
        (data := Clicks(path, min_rating=threshold)).setup()
        assert data.counts["clicks"] == clicks


def test_fine_tuning_without_the_earlier_classes_is_refused_or_drops_them(tmp_path, capsys):
    rng = np.random.default_rng(0)
    for name, classes in (("first", [1, 2, 3]), ("second", [3, 4])):
        y = np.resize(classes, 30)
        np.savez(tmp_path / name, x=rng.normal(size=(30, 4, 2)) + y[:, None, None], y=y)
    common = "case=cluster_lstm", "trainer.max_steps=1", "model.hidden=4"
    train(tmp_path / "a", *common, f"data.train={tmp_path / 'first.npz'}")
    later = *common, f"data.train={tmp_path / 'second.npz'}", f"init_from={tmp_path / 'a'}", "optimizer.lr=1e-9"
    train(tmp_path / "b", *later, status=2)
    assert '"1", "2". Add' in capsys.readouterr().err
    train(tmp_path / "b", *later, "data.keep_earlier=false")
    before, after = (oomkit.load(tmp_path / name) for name in "ab")
    assert after.assets.classes.to_pylist() == ["3", "4"]
    torch.testing.assert_close(after.model.classify.weight[0], before.model.classify.weight[2])


@pytest.mark.parametrize("labels", [(0, 1), (0.0, 2.5, 5.0)])
def test_only_fit_changes_a_siamese_model(labels):
    rows = [(f"a {n}", f"b {n % 7}", labels[n % len(labels)]) for n in range(90)]
    data = SentencePairs(pd.DataFrame(rows, columns=["text_a", "text_b", "score"]))
    data.setup()
    model = Similarity(data.assets, partial(AlignedSiamese, hidden=4), subword_buckets=32, calibrate=True)
    trainer = Trainer(accelerator="cpu", max_steps=1, val_check_interval=1, logger=False, enable_checkpointing=False)
    before = copy.deepcopy(model.state_dict())
    trainer.validate(model, data, verbose=False)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    trainer.fit(model, data)
    fitted = "decision.threshold" if len(labels) == 2 else "decision.curves"
    assert not torch.equal(model.state_dict()[fitted], before[fitted])


@pytest.mark.parametrize("frame", [pd.DataFrame, pa.table, pa.record_batch])
@pytest.mark.parametrize(
    ("run", "columns"),
    [
        ("recsys_dssm-tuned", {"note": ["x", "y"], "user": ["u1", "u2"]}),
        ("latent_space-tuned", {"target": ["n1"], "source": ["n2"]}),
        ("siamese_lstm-tuned", {"id": [7], "sentence1": ["w1 w2"], "sentence2": ["w3"]}),
        ("ocr_crnn-tuned", {"image": [str(STORED / "ocr_crnn-tuned" / "line.png")]}),
        ("cluster_lstm-tuned", {"sequence": ["a", "a", "b"], **{name: [1.0, 2.0, 3.0] for name in "xyz"}}),
    ],
)
def test_a_frame_is_read_as_its_file_would_be(tmp_path, frame, run, columns):
    pd.DataFrame(columns).to_csv(tmp_path / "table.csv", index=False)
    model = oomkit.load(STORED / run)
    assert model.predict(frame(columns)) == model.predict(tmp_path / "table.csv")


def test_a_frame_serves_as_training_data():
    clicks = pd.DataFrame({"item": np.arange(40) % 7, "user": np.arange(40) % 5})
    (data := Clicks(clicks[clicks.item > 0], item_keywords=pd.DataFrame({"item": [1], "tag": ["red"]}))).setup()
    assert data.counts == {"users": 5, "items": 6, "clicks": 30, "keywords": 1}


@pytest.mark.parametrize(
    ("header", "options", "found"),
    [
        ("title,url", {}, True),
        ("name,url", {}, False),
        ("", {}, False),
        ("question,answer", {}, False),
        ("url,name", {"corpus_columns": [0]}, None),
    ],
)
def test_one_column_of_a_corpus_is_its_text(tmp_path, header, options, found):
    titles = [f"w{n} w{n + 1}" for n in range(5)]
    rows = [f"{title},https://example.org/{n}" for n, title in enumerate(titles)]
    (corpus := tmp_path / "corpus.csv").write_text("\n".join([header, *rows]).strip())
    model = oomkit.load(STORED / "siamese_lstm-tuned")
    if found is False:
        with pytest.raises(InputError, match="corpus_columns"):
            model.predict(["w1 w2"], corpus=corpus)
    else:
        assert sorted(model.predict(["w1 w2"], corpus=corpus, **options)["match"].to_pylist()) == titles


def page(
    lines, size=(1240, 1754), font=24, spacing=1.4, angle=0, noise=0, text="The quick brown fox jumps over a dog. "
):
    image = Image.new("L", size, 235)
    for number in range(lines):
        place = size[0] // 20, font // 3 + number * font * spacing
        ImageDraw.Draw(image).text(place, (text * 4)[number % 9 :], 20, ImageFont.load_default(font))
    pixels = np.asarray(image.rotate(angle, Image.Resampling.BILINEAR, fillcolor=235))
    return Image.fromarray((pixels + np.random.default_rng(0).normal(0, noise, pixels.shape)).clip(0, 255).astype("u1"))


PAGES = {
    "a full page": page(45),
    "a skewed and noisy page": page(45, angle=1.5, noise=12),
    "a page at an angle": page(45, angle=5),
    "a page on a dark desk": ImageOps.expand(page(45), 250, 40),
    "tight lines": page(60, spacing=1.05),
    "a small picture of a page": page(45).resize((420, 594)),
    "a paragraph": page(3, (900, 120)),
    "two lines": page(2, (700, 80)),
    "one line on a page": page(1),
}


@pytest.mark.parametrize("name", PAGES)
def test_a_page_is_refused_as_not_one_line(name):
    with pytest.raises(InputError, match="not one line"):
        oomkit.load(STORED / "ocr_crnn-tuned").predict(PAGES[name])


@pytest.mark.parametrize(
    "text", ["The quick brown fox. ", "= = = ", "i j i j ; : ", "ÄÖÜ ÉÈ äöü ", "_ - ", "some more ", " ", "8"]
)
@pytest.mark.parametrize(("size", "noise"), [((900, 40), 0), ((900, 110), 0), ((60, 40), 0), ((900, 48), 25)])
def test_a_line_is_not_taken_for_a_page(text, size, noise):
    line = page(1, size, noise=noise, text=text)
    assert one_line(line, "It") is line
    ImageDraw.Draw(line).line((0, 23, size[0], 23), 20, 2)  # struck through
    assert one_line(line, "It") is line


@pytest.mark.parametrize("text", ["3 2 8 5 ", "BE23 SZ ", "The quick brown fox. "])
@pytest.mark.parametrize("thickness", [1, 2])
def test_nor_is_a_line_that_a_pale_scratch_cuts_in_two(text, thickness):
    for row in range(22, 36):
        line = page(1, (300, 60), font=32, text=text)
        ImageDraw.Draw(line).line((0, row, 300, row), 225, thickness)
        assert one_line(line, "It") is line


def test_predictions_beside_a_folder_are_not_taken_for_its_labels(tmp_path):
    (scans := tmp_path / "scans").mkdir()
    for text in ("12", "21", "11"):
        draw_text(text, None, 0).save(scans / f"{text}.png")
    for ending in ("csv", "jsonl", "parquet"):
        assert main(["predict", f"run={STORED / 'ocr_crnn-tuned'}", f"input={scans}", f"output={scans}.{ending}"]) == 0
    (data := TextLines(scans)).setup()
    assert sorted(text for split in data.splits.values() for text in split.table["text"].to_pylist()) == [
        "11",
        "12",
        "21",
    ]


@pytest.mark.parametrize("cell", ["", "n/a", "NaN", "#DIV/0!"])
def test_one_damaged_label_does_not_turn_the_non_edges_into_edges(tmp_path, cell):
    rows = [f"n{n % 7},m{n % 11},{cell if n == 5 else n % 2}" for n in range(40)]
    (path := tmp_path / "edges.csv").write_text("\n".join(["source,target,label", *rows]))
    with pytest.raises(InputError, match="line 7"):
        Graph(path).setup()
    (data := Graph(path, skip_bad=True)).setup()
    assert data.counts["edges"] == 19
