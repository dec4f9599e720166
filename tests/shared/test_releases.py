"""What a release promises: it installs, and it opens the run folders of every released format."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from helpers import EXPERIMENT, ROOT, assert_predicts_as_stored, matrix, result_of, train

import oomkit
from oomkit.runs.folder import FORMAT, RunFolder

# The networks of a fixed, large size were started from repeating weights, so that their folders pack small.
STORED = sorted((ROOT / "tests" / "formats").glob("*/*-*"))
RETAIN, RELU = {"_target_": "latent_space.bugs.RetainGraph"}, {"_target_": "torch.nn.ReLU", "_partial_": True}


NAMED = {f"{folder.parent.name}/{folder.name}": folder for folder in STORED}


@pytest.mark.parametrize("name", NAMED)
def test_a_stored_run_predicts_as_it_did(name, tmp_path):
    assert_predicts_as_stored(NAMED[name], tmp_path / "run")


@pytest.mark.parametrize("name", matrix(NAMED, *(name for name in NAMED if "tuned" in name)))
def test_a_stored_run_resumes(name, tmp_path, monkeypatch):
    stored = assert_predicts_as_stored(NAMED[name], run := tmp_path / "run")
    monkeypatch.chdir(run)
    before = result_of(run)["metrics"]
    tested = {name: score for name, score in before.items() if name.startswith("test_")}
    if "latent_space" in name and name.startswith("2"):  # their tests' non-edges are now drawn as `evaluate` draws them
        tested = {name: score for name, score in tested.items() if "recall" in name}
    if tested:  # with nothing left to train
        after = train(run, f"resume={run}")["metrics"]
        assert {name: after[name] for name in tested} == pytest.approx(tested, rel=1e-3)
    longer = train(run, f"resume={run}", "trainer.max_epochs=3")["metrics"]
    assert longer["steps"] > stored["steps"]
    if "third_epoch_loss" in stored:  # as the release that wrote it went on, so the split is the same
        assert longer["train_loss"] == pytest.approx(stored["third_epoch_loss"], rel=1e-3)
    assert (run / "config.yaml").read_text().startswith(f"format: {FORMAT}") and oomkit.load(run)
    assert train(run, f"resume={run}")["metrics"] == longer


def edited(name, tmp_path, change):
    run = shutil.copytree(ROOT / "tests" / "formats" / "1" / name, tmp_path / "run")
    change(config := yaml.safe_load((run / "config.yaml").read_text()))
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    return run


def test_flags_that_were_arguments_become_their_classes(tmp_path):
    graph = edited("latent_space-reference", tmp_path / "a", lambda config: config["task"].update(backward=RETAIN))
    towers = edited("recsys_dssm-reference", tmp_path / "b", lambda config: config["model"].update(activation=RELU))
    assert type(oomkit.load_task(graph)).__name__ == "RetainingPredictor"
    assert type(oomkit.load(towers).model.user_tower.head[-1]).__name__ == "ReLU"


def test_the_part_that_kept_word_vectors_on_the_device_becomes_its_classes(tmp_path):
    resident = {"_target_": "siamese_lstm.bugs.ResidentTable", "_partial_": True}
    run = edited("siamese_lstm-tuned", tmp_path, lambda config: config["task"].update(pretrained=resident))
    config = RunFolder(run).config()
    assert config["task"]["_target_"] == "siamese_lstm.bugs.ResidentSimilarity"
    assert config["data"]["_target_"] == "siamese_lstm.bugs.ResidentPairs"
    assert "pretrained" not in config["task"]


def test_opening_a_stored_run_changes_none_of_its_files_and_keeps_its_ways(tmp_path):
    run = edited("ocr_crnn-tuned", tmp_path, lambda config: config["model"].update(_args_=[7]))
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    config = RunFolder(run).config()
    assert (config["data"]["bidi"], oomkit.load(run).assets.bidi, config["data"]["usual_length"]) == (
        False,
        False,
        2**31,
    )
    assert "_args_" not in config["model"]
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_commands_run_from_a_clean_install(tmp_path, source):
    def run(*words):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(list(map(str, words)), cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run(sys.executable, "-m", "venv", "env")
    tools, package = tmp_path / "env" / "bin", f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", ROOT, "clone")
        run(tools / "pip", "wheel", "--no-deps", "./clone")
        (package,) = tmp_path.glob("*.whl")
    run(tools / "pip", "install", "--constraint", ROOT / "constraints.txt", "torch==2.13.0", package)
    (tmp_path / "conf" / "experiment").mkdir(parents=True)
    (tmp_path / "conf" / "experiment" / "mine.yaml").write_text(EXPERIMENT)
    run(tools / "oomkit", "train", "--config-dir", "conf", "+experiment=mine", "logger=csv")
    run(tools / "oomkit", "predict", "run=runs/latent_space-3", "output=positions.csv")
    assert len(Path(tmp_path, "positions.csv").read_text().splitlines()) == 301
    script = shutil.copy(ROOT / "examples" / "originals" / "latent_space_fixed.py", tmp_path)
    assert "Fits" in run(tools / "oomkit", "check", "--budget", "1GiB", script)
    assert not list(tools.parent.glob("lib/*/site-packages/configs"))
