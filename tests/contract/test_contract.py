"""What every case and recipe promises of its scores and of a second run. A new case is one more row of subjects.py."""

import errno
import json
import shutil
import signal
from functools import cache, cached_property

import numpy as np
import pytest
import torch
from contract.subjects import SUBJECTS, lines
from helpers import SignalAt, inject, matrix, result_of, train, weights

import oomkit
from benchmarks import tiny_encoder
from oomkit.cli import main
from oomkit.runs import lineage
from oomkit.runs.folder import RunFolder

OLD, NEW, TEST = range(700), range(700, 1000), range(1000, 1150)
QUICK = "recsys_dssm-tuned", "latent_space-reference", "siamese_lstm-tuned", "ocr_crnn-tuned", "cluster_lstm-reference"


class Story:
    """A subject's first run, and a second one on that data and more. Tests that change either take a copy."""

    def __init__(self, subject, folder):
        self.subject, self.folder = subject, folder
        self.rows = lines(folder) if subject.rows is lines else subject.rows
        self.settings = subject.settings.split()
        if "model.encoder=ENCODER" in self.settings:
            self.settings.append(f"model.encoder={tiny_encoder.build(folder / 'encoder')}")

    def file(self, *numbers, learnable=False):
        path = self.folder / f"{'-'.join(f'{one.start}_{one.stop}' for one in numbers)}-{learnable}.csv"
        if not path.exists():
            self.rows([n for one in numbers for n in one], learnable).to_csv(path, index=False)
        return path

    def train(self, out, *settings, **options):
        return train(out, *self.subject.options, *settings, **options)

    @cached_property
    def first(self):
        self.train(self.folder / "first", *self.settings, f"data.train={self.file(OLD)}")
        return self.folder / "first"

    def second_settings(self, first):
        data = f"data.train={self.file(OLD, NEW)}", f"data.test={self.file(range(690, 700), TEST)}"
        return f"init_from={first}", *data, "trainer.max_epochs=2"

    @cached_property
    def second(self):
        self.train(self.folder / "second", *self.second_settings(self.first))
        return self.folder / "second"

    def is_chance(self, scores, monitor):
        low, high = self.subject.chance
        return low <= scores[monitor] <= high


@pytest.fixture(scope="module")
def stories(tmp_path_factory):
    return cache(lambda name: Story(SUBJECTS[name], tmp_path_factory.mktemp(name)))


@pytest.fixture
def story(request, stories):
    return stories(request.param)


def quick_for(*names):
    """Hold every subject to a promise. `make test` holds these, which are few where the framework alone keeps it."""
    return pytest.mark.parametrize("story", matrix(SUBJECTS, *names), indirect=True)


each_case = quick_for(*QUICK, "own_case")


def merit(run, scores):
    score = scores[result_of(run)["monitor"]]
    return score if oomkit.load_task(run).higher_is_better else -score


@each_case
def test_random_labels_validate_at_chance_in_a_first_run_and_in_a_second(story):
    first, second = result_of(story.first), result_of(story.second)
    for scores in (first["metrics"], second["start"], second["metrics"]):
        assert story.is_chance(scores, first["monitor"])
    if story.subject.known != "users":  # a recommender never offers what it was trained on
        trained = oomkit.evaluate(story.first, story.file(OLD), prevent_leaks=False)["metrics"]
        assert not story.is_chance(trained, first["monitor"].removeprefix("val_")), "a leak would not show"


@each_case
def test_a_second_run_validates_only_on_what_no_ancestor_has_trained_on(story, tmp_path):
    first, second = (lineage.sample_keys(run / "assets") for run in (story.first, story.second))
    trained = first.known if RunFolder(story.first).has_refit() else np.setdiff1d(first.known, first.held_out)
    assert len(second.held_out) >= 30 and not np.isin(second.held_out, trained).any()
    assert np.setdiff1d(second.held_out, first.known).size

    settings = f"init_from={story.second}", f"data.train={story.file(OLD)}", "trainer.max_steps=1"
    third = story.train(tmp_path / "third", *settings)
    assert not np.isin(lineage.sample_keys(tmp_path / "third" / "assets").held_out, trained).any()
    assert (
        story.is_chance(third["start"], third["monitor"]) if third["start"] else "kept unchecked" in third["headline"]
    )


@each_case
def test_a_second_run_takes_its_case_recipe_and_model_from_the_first_and_ends_no_worse_than_it_starts(story):
    first, second = (RunFolder(run).config() for run in (story.first, story.second))
    for key in ("case", "recipe", "model"):
        assert second[key] == first[key]
    result = result_of(story.second)
    assert merit(story.second, result["metrics"]) >= merit(story.second, result["start"])


@each_case
def test_a_second_run_says_what_it_knew_where_it_trained_and_what_its_scores_rest_on(story):
    result = result_of(story.second)
    assert 0.9 * len(OLD) < result["data"]["known_samples"] < 1.1 * len(OLD)
    assert not story.subject.known or result["data"][f"known_{story.subject.known}"] > 0
    assert result["data"]["val_samples"] >= 30 and result["data"]["test_overlap"] >= 9
    assert result["device"] == "cpu" or torch.cuda.is_available() or torch.mps.is_available()
    assert "too few" not in result["headline"] and f"{result['start'][result['monitor']]:.4f}" in result["headline"]


@pytest.mark.parametrize("batch", matrix([0, 3], 3))
@quick_for("recsys_dssm-tuned", "siamese_lstm-tuned", "cluster_lstm-reference")
def test_a_second_run_resumes_exactly_in_the_place_of_its_deleted_parent(story, tmp_path, monkeypatch, batch):
    parent, run = shutil.copytree(story.first, tmp_path / "a"), tmp_path / "b"
    with monkeypatch.context() as patch:
        inject(patch, SignalAt(batch or 1, signal.SIGTERM))
        if not batch:  # as if it had been killed before its first save
            patch.setattr(
                "oomkit.training.saver.Saver._save",
                lambda *_: signal.raise_signal(signal.SIGINT) or signal.raise_signal(signal.SIGINT),
            )
        story.train(run, *story.second_settings(parent), status=143 if batch else 130)
    shutil.rmtree(parent)
    resumed, unbroken = story.train(run.rename(parent), f"resume={parent}"), result_of(story.second)
    torch.testing.assert_close(weights(parent), weights(story.second), rtol=0, atol=0)
    scores = [name for name in unbroken["metrics"] if name.startswith(("val_", "test_"))]
    assert [resumed["metrics"][name] for name in scores] == [unbroken["metrics"][name] for name in scores]
    for key in ("start", "data", "headline"):
        assert resumed[key] == unbroken[key]


@quick_for("recsys_dssm-tuned", "latent_space-reference", "own_case")
def test_weights_that_validate_worse_than_the_start_are_never_shipped(story, tmp_path):
    old, new, val = (story.file(numbers, learnable=True) for numbers in (OLD, NEW, TEST))
    story.train(tmp_path / "a", *story.settings, f"data.train={old}")
    settings = f"init_from={tmp_path / 'a'}", f"data.train={new}", f"data.val={val}", "trainer.max_epochs=1"
    result = story.train(tmp_path / "b", *settings, *story.subject.ruin.split())
    ruined = RunFolder(tmp_path / "b").rows()[-1]
    assert merit(tmp_path / "b", ruined) < merit(tmp_path / "b", result["start"])
    assert result["metrics"].items() >= (result["start"] | {"best_epoch": 0}).items()
    assert "the starting weights are kept" in result["headline"]
    shipped = weights(tmp_path / "b")
    for name, tensor in weights(tmp_path / "a").items():  # new ids have rows of their own
        assert torch.equal(shipped[name][: len(tensor)] if tensor.ndim else shipped[name], tensor)


@each_case
def test_evaluate_gives_the_test_scores_of_the_result_from_a_file_and_from_its_frame(story):
    result, path = result_of(story.second), story.file(range(690, 700), TEST)
    tested = {
        name.removeprefix("test_"): score for name, score in result["metrics"].items() if name.startswith("test_")
    }
    evaluated = oomkit.evaluate(story.second, path)
    assert evaluated["metrics"] == pytest.approx(tested, abs=1e-6)
    assert evaluated["data"]["test_samples"] == result["data"]["test_samples"]
    assert oomkit.evaluate(story.second, story.rows([*range(690, 700), *TEST], False)) == evaluated
    assert oomkit.evaluate(story.second, story.file(range(50)))["metrics"] == {}


@each_case
def test_the_command_a_loaded_model_and_the_export_agree(story, tmp_path):
    model, output = oomkit.load(story.second), tmp_path / "answers.jsonl"
    frame = story.rows(TEST, False)
    words = f"run={story.second}", f"input={story.file(TEST)}", f"output={output}"
    assert main(["predict", *story.subject.options, *words]) == 0
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    assert rows == [pytest.approx(row, abs=1e-6) for row in model.predict(frame).to_pylist()]
    if not story.subject.exported:
        with pytest.raises(oomkit.InputError):
            oomkit.export_model(story.second, tmp_path / "out")
        return
    oomkit.export_model(story.second, tmp_path / "out")
    np.testing.assert_allclose(*story.subject.exported(tmp_path / "out", model, frame), rtol=1e-3, atol=1e-5)


@each_case
def test_the_terminal_the_result_and_the_page_show_one_figure_and_a_small_set_is_called_so(story, tmp_path, capsys):
    data = f"data.train={story.file(range(20))}" if story.subject.known not in ("users", "nodes") else None
    given = f"data.train={story.file(OLD)}", f"data.val={story.file(range(1000, 1010))}"
    result = story.train(tmp_path / "run", *story.settings, *([data] if data else given), "trainer.max_epochs=2")
    score, count = result["metrics"][result["monitor"]], result["data"]["val_samples"]
    assert 5 <= count <= 10 and f"rest on {count} samples, too few to trust" in result["headline"]
    assert any(format(score, form) in result["headline"] for form in (".1%", ".3f", ".4f"))
    terminal, page = capsys.readouterr(), (tmp_path / "run" / "report.html").read_text()
    assert f"{score:.4f}" in terminal.out + terminal.err and f"<td>{score:.4f}</td>" in page and "too few" in page


@each_case
def test_further_files_are_read_as_the_training_file_was(story, tmp_path):
    def saved(name, numbers):
        frame = story.rows(list(numbers), False)
        frame = frame.rename(columns={column: f"ñ{column}" for column in named})
        frame = frame[frame.columns[::-1]] if len(named) == len(frame.columns) else frame
        (frame if len(named) < len(frame.columns) else frame.assign(note="x")).to_csv(
            tmp_path / name, index=False, encoding="cp1252"
        )
        return tmp_path / name

    named = list(story.rows([0], False).columns)
    named = named[:2] if story.subject.known == "classes" else named
    reading = f"data.columns=[{','.join(f'ñ{column}' for column in named)}]", "data.encoding=cp1252"
    files = f"data.train={saved('old.csv', OLD)}", f"data.test={saved('test.csv', TEST)}"
    result = story.train(tmp_path / "a", *story.settings, *reading, *files, "trainer.max_steps=1")
    monitor = result["monitor"].removeprefix("val_")
    assert (
        oomkit.evaluate(tmp_path / "a", tmp_path / "test.csv")["metrics"][monitor]
        == result["metrics"][f"test_{monitor}"]
    )
    if not story.subject.options:  # a case of one's own reads the input of `predict` as it likes
        model = oomkit.load(tmp_path / "a")
        assert model.predict(tmp_path / "test.csv") == model.predict(story.file(TEST))
    later = f"init_from={tmp_path / 'a'}", f"data.train={saved('new.csv', range(600, 800))}", "trainer.max_steps=1"
    assert story.train(tmp_path / "b", *later)["data"]["known_samples"] >= 95


@each_case
def test_ids_that_one_file_spells_as_floats_are_the_same_ids(story, tmp_path):
    if not story.subject.ids:
        pytest.skip("this case has no ids")
    frame = story.rows(OLD, False)
    floats = frame.astype(dict.fromkeys(story.subject.ids, float))
    floats.to_csv(tmp_path / "floats.csv", index=False)
    first = story.train(tmp_path / "a", *story.settings, f"data.train={tmp_path / 'floats.csv'}", "trainer.max_steps=1")
    kind = story.subject.known
    for name, given in (("frame", floats), ("whole", story.file(OLD))):
        later = oomkit.train(
            {"data.train": given, "trainer.max_steps": 1}, init_from=tmp_path / "a", out=tmp_path / name
        )
        assert later["data"][kind] == later["data"][f"known_{kind}"] == first["data"][kind]
    scores = [
        oomkit.evaluate(
            tmp_path / "a",
            story.rows(TEST, False).astype(floats.dtypes).to_csv(tmp_path / "t.csv", index=False) or tmp_path / "t.csv",
        ),
        oomkit.evaluate(tmp_path / "a", story.file(TEST)),
    ]
    assert scores[0] == scores[1]


@pytest.mark.parametrize("way", matrix(["resume", "out"], "resume"))
@quick_for("siamese_lstm-tuned")
def test_a_disk_that_fills_while_the_assets_are_saved_leaves_a_run_that_can_go_on(story, tmp_path, monkeypatch, way):
    def fill(assets, folder):
        save_assets(assets, folder)
        raise OSError(errno.ENOSPC, "No space left on device")

    save_assets, run = lineage.save_assets, tmp_path / "run"
    settings = *story.second_settings(story.first), "trainer.max_steps=1"
    with monkeypatch.context() as patch:
        patch.setattr(lineage, "save_assets", fill)
        assert main(["train", *story.subject.options, f"out={run}", *settings]) == 1
    result = story.train(run, *([f"resume={run}"] if way == "resume" else settings))
    assert result["start"] == result_of(story.second)["start"] and oomkit.load(run)
