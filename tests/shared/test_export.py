"""An exported folder gives predict's answers, without our packages."""

import json
import runpy
import shutil
import zipfile
from dataclasses import replace
from functools import cache

import numpy as np
import pyarrow as pa
import pytest
import torch
from helpers import CASES, ROOT, command, matrix, stored_run, train
from hypothesis import example, given
from hypothesis import strategies as st

import oomkit
from ocr_crnn.io.generate import draw_text
from oomkit.cli import main
from oomkit.export import Portable, Trial
from oomkit.export.program import serialised
from siamese_lstm.io.corpus import subword_hashes, tokenize
from siamese_lstm.io.vectors import WordVectors

TEXTS = ["w1 W2 ёж, İstanbul ΟΔΟΣ", "w5", "東京へ e\u0301te\u0301!", "w3 " * 400 + "w4", "?"]
ABSENT = ["oomkit", *CASES, "pyarrow", "scipy", "numba", "pytorch_lightning", "hydra"]
ALONE = f"""import runpy, sys
sys.modules.update(dict.fromkeys({ABSENT}))  # importing any of these now fails
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")"""


def export(run, output):
    return main(["export", f"run={run}", f"output={output}"])


def loaded(run, name):
    """The class of that name in the run's exported script, ready to call."""
    assert export(run, run.parent / "out") == 0
    return runpy.run_path(str(run.parent / "out" / "run_model.py"))[name]()


def run_alone(folder, *arguments):
    done = command("-I", "-c", ALONE, folder / "run_model.py", *arguments, cwd=folder)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def assert_same(rows, table):
    for row, expected in zip(rows, table.to_pylist(), strict=True):
        for name, value in row.items():
            assert value == (expected[name] if isinstance(value, str) else pytest.approx(expected[name], 1e-3, 1e-5))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @cache
    def once(name):
        run = stored_run(name, folder := tmp_path_factory.mktemp(name))
        before = contents(run)
        assert export(run, folder / "out") == 0
        assert contents(run) == before
        return oomkit.load(run), folder / "out"

    return once


@pytest.mark.parametrize("recipe", matrix(["tuned", "reference"], "tuned"))
def test_a_reader_gives_predicts_text_for_three_widths_where_oomkit_cannot_be_imported(exported, tmp_path, recipe):
    task, folder = exported(f"ocr_crnn-{recipe}")
    paths = [tmp_path / f"{width}.png" for width in (20, 131, 700)]
    for path, text in zip(paths, ("1", "203", "31021302"), strict=True):
        draw_text(text, int(path.stem), 0).save(path)
    assert_same(run_alone(folder, *paths), task.predict(paths))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["tuned", "reference"])
def test_a_reader_takes_any_width_and_batch_and_gives_logical_order(tmp_path, recipe):
    task = oomkit.load(run := stored_run(f"ocr_crnn-{recipe}", tmp_path))
    reader, rng = loaded(run, "Reader"), np.random.default_rng(0)
    images = [rng.random((task.assets.height, width)) for width in (*range(22, 42), 300)]
    assert_same(reader(images), task.predict(images))
    assert_same([reader([image])[0] for image in images], task.predict(images))
    reader.settings["alphabet"] = [f"{letter}ת" for letter in "אבגדהוזחטי"]
    shown = reader(images)
    reader.settings["bidi"] = True
    task.assets = replace(task.assets, alphabet=reader.settings["alphabet"], bidi=True)
    assert_same(reader(images), task.predict(images))
    assert reader(images) != shown


@pytest.mark.parametrize("recipe", matrix(["tuned", "reference"], "tuned"))
def test_an_encoder_gives_predicts_vectors_alone_and_in_a_batch(exported, recipe):
    task, folder = exported(f"siamese_lstm-{recipe}")
    encoder = runpy.run_path(str(folder / "run_model.py"))["Encoder"]()
    expected = task.predict(TEXTS, export="vectors")["vector"].to_pylist()
    np.testing.assert_allclose(encoder(TEXTS), expected, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose([encoder([text])[0] for text in TEXTS], expected, rtol=1e-4, atol=1e-5)


def test_the_encoders_script_splits_and_hashes_any_text_as_training_does(exported):
    encoder = runpy.run_path(str(exported("siamese_lstm-tuned")[1] / "run_model.py"))["Encoder"]()

    @given(st.text(st.characters(exclude_categories=["Cs", "Cn"]) | st.sampled_from("aΣİ\u0301ก\u0e31 \x1c\x85\u200d")))
    @example("")
    @example("ΟΔΟΣ İ ẞ e\u0301 か\u3099\u00a0a\x0bb")
    def check(text):
        tokens = tokenize(pa.array([text]))[0].values
        assert encoder.tokenize(text) == tokens.to_pylist()
        words = pa.compute.utf8_lower(tokens.unique()).to_pylist()
        assert encoder.inputs([text])[3].tolist() == [value for word in words for value in subword_hashes(word)]

    check()


def test_the_encoders_script_finds_fasttext_ngrams_and_the_first_of_repeated_words(exported, tmp_path):
    def blocks(layout):
        layout.buckets, layout.min_n, layout.max_n = 50, 2, 4
        yield ["cat", "Dog", "dog", "cat"], np.random.default_rng(0).random((54, 3))

    table = WordVectors.cached(str(tmp_path), 0, blocks)
    task = oomkit.load(stored_run("siamese_lstm-tuned", tmp_path))
    folder = shutil.copytree(exported("siamese_lstm-tuned")[1], tmp_path / "out")
    task.assets, task.model.encode = replace(task.assets, vectors=table.folder), lambda texts: None
    portable = task.portable()
    for name, content in portable.documents.items():
        (folder / name).write_text(json.dumps(content))
    shutil.copy(portable.copies["vectors.f32"], folder)
    encoder, words = runpy.run_path(str(folder / "run_model.py"))["Encoder"](), ["cat", "CAT", "Dog", "DOG", "Ёж", ""]
    np.testing.assert_allclose([encoder.pretrained(word) for word in words], table[words], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [["recipe=tuned"], ["recipe=reference"], ["model.pooling=mean"], ["model.pooling=attention"]]
)
def test_an_encoder_without_word_vectors_runs_where_oomkit_cannot_be_imported(tmp_path, settings):
    (pairs := tmp_path / "pairs.tsv").write_text("".join(f"a cat {n}\ta dog {n % 3}\t{n % 5}\n" for n in range(40)))
    small = ["model.hidden=8", "task.subword_buckets=256", "trainer.max_steps=2"]
    train(run := tmp_path / "run", "case=siamese_lstm", f"data.train={pairs}", *small, *settings)
    assert export(run, tmp_path / "out") == 0
    assert_same(run_alone(tmp_path / "out", *TEXTS), oomkit.load(run).predict(TEXTS, export="vectors"))


@pytest.mark.parametrize(
    "settings",
    matrix(
        ["recipe=tuned model.cell_steps=2", "recipe=tuned", "model.clustering=false"],
        "recipe=tuned model.cell_steps=2",
    ),
)
def test_a_classifier_gives_predicts_answer_for_any_length_and_fills_gaps(tmp_path, settings):
    run = tmp_path / "run"
    train(run, "case=cluster_lstm", "trainer.max_steps=3", "data.missing=interpolate", *settings.split())
    classifier, lengths = loaded(run, "Classifier"), [*range(1, 10), 80]
    x = np.random.default_rng(0).normal(size=(len(lengths), 80, 3))
    x[-1, 3:9, 1] = np.nan
    np.savez(tmp_path / "x.npz", x=x, lengths=lengths)
    expected = oomkit.load(run).predict(tmp_path / "x.npz")
    sequences = [steps[:length] for steps, length in zip(x, lengths, strict=True)]
    assert_same(classifier(sequences), expected)
    assert_same([classifier([steps], index)[0] for index, steps in enumerate(sequences)], expected)
    classifier.settings["missing"] = None
    with pytest.raises(ValueError, match="Sequence 9: step 3 is missing"):
        classifier(sequences)
    with pytest.raises(ValueError, match=r"must be \[steps, 3\]"):
        classifier([x[0].T])


@pytest.mark.slow
def test_a_stored_classifier_runs_where_oomkit_cannot_be_imported(exported, tmp_path):
    task, folder = exported("cluster_lstm-tuned")
    x = np.random.default_rng(0).normal(size=(70, 9, 3))
    x[::2, 5:] = np.nan
    np.savez(tmp_path / "x.npz", x=x)
    assert_same(run_alone(folder, tmp_path / "x.npz"), task.predict(tmp_path / "x.npz"))


@pytest.mark.parametrize("case", matrix(["ocr_crnn", "siamese_lstm", "cluster_lstm"], "ocr_crnn", "siamese_lstm"))
def test_a_folder_holds_no_pickle_and_no_path_of_this_machine(exported, case):
    _, folder = exported(f"{case}-tuned")
    with zipfile.ZipFile(folder / "model.pt2") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert not any(content for name, content in members.items() if name.endswith((".pt", ".pkl")))
    for content in (*members.values(), *contents(folder).values()):
        for unwanted in ('"use_pickle": true', str(ROOT), str(folder.parent), torch.__path__[0]):
            assert unwanted.encode() not in content


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("cluster_lstm-reference", "depends on the others in its batch"),
        ("latent_space-tuned", "predict export=vectors"),
    ],
)
def test_a_model_that_cannot_leave_says_why_and_writes_nothing(tmp_path, capsys, name, reason):
    assert export(stored_run(name, tmp_path), tmp_path / "out") == 2
    assert reason in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


FLAGGED = [
    ("cluster_lstm", "identity_average"),
    ("cluster_lstm", "distance_cube"),
    ("ocr_crnn", "gru_over_batch"),
    ("siamese_lstm", "unmasked_padding"),
]


@pytest.mark.parametrize(("case", "bug"), matrix(FLAGGED, FLAGGED[0]))
def test_a_bug_flags_part_is_refused(tmp_path, capsys, case, bug):
    train(tmp_path / "run", f"case={case}", f"bug={bug}", "trainer.max_steps=1")
    assert export(tmp_path / "run", tmp_path / "out") == 2
    assert "a bug flag's part" in capsys.readouterr().err


@pytest.mark.parametrize("output", [".", "mine.txt", "mine.txt/out", "run", "run/out", "link/out"])
def test_export_writes_neither_over_a_file_nor_into_the_run(tmp_path, output):
    run = stored_run("ocr_crnn-tuned", tmp_path)
    (tmp_path / "mine.txt").write_text("mine")
    (tmp_path / "link").symlink_to(run)
    before = contents(tmp_path)
    assert export(run, tmp_path / output) == 2
    assert contents(tmp_path) == before


def test_a_program_that_is_right_only_at_the_traced_size_is_refused():
    class Branching(torch.nn.Module):
        def forward(self, values):
            return values * 2 if values.size(0) % 2 else values * 3

    trials = [Trial((values,), Branching()(values)) for values in (torch.ones(3), torch.ones(4))]
    with pytest.raises(oomkit.InputError, match=r"differs from the model on \[4\]"):
        serialised(Portable(Branching(), [(0,)], trials, json, {}))
