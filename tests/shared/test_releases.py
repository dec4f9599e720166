"""What a release promises: it installs, and it opens the run folders of every released format."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import EXPERIMENT, ROOT, assert_predicts_as_stored, train

# The networks of a fixed, large size were started from repeating weights, so that their folders pack small.
STORED = sorted((ROOT / "tests" / "formats").glob("*/*-*"))


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: f"{folder.parent.name}/{folder.name}")
def test_a_stored_run_predicts_as_it_did_and_resumes(folder, tmp_path, monkeypatch):
    stored = assert_predicts_as_stored(folder, run := tmp_path / "run")
    monkeypatch.chdir(run)
    assert train(run, f"resume={run}", "trainer.max_epochs=3")["metrics"]["steps"] > stored["steps"]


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
