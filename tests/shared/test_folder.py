"""A run's folder keeps what it holds."""

import errno
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from helpers import ROOT, command, inject, matrix, result_of, train, weights
from pytorch_lightning import Callback

import oomkit
from oomkit.cli import main
from oomkit.runs.folder import RunFolder
from recsys_dssm import Recommender

STORED = ROOT / "tests" / "formats" / "1"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_folder_has_one_writer_and_a_kill_in_the_first_epoch_loses_little(tmp_path, capsys):
    run, settings = tmp_path / "run", ("size=smoke", "data.batch_size=8", "trainer.max_epochs=1")
    with subprocess.Popen([sys.executable, ROOT / "train.py", *settings, "save_every=0", f"out={run}"]) as first:
        try:
            while not (run / "checkpoints" / "last.ckpt").exists() and first.poll() is None:
                time.sleep(0.02)
            first.send_signal(signal.SIGSTOP)
            train(run, status=2)
            train(run, f"resume={run}", status=2)
        finally:
            first.kill()
    assert capsys.readouterr().err.count("Another run is writing") == 2
    saved = torch.load(run / "checkpoints" / "last.ckpt")["global_step"]
    assert 0 < saved < train(run, f"resume={run}", "save_every=600")["metrics"]["steps"]
    train(tmp_path / "unbroken", *settings)
    torch.testing.assert_close(weights(run), weights(tmp_path / "unbroken"), rtol=0, atol=0)


def test_a_folder_with_other_results_in_it_is_refused(tmp_path):
    (tmp_path / "result.json").write_text("mine")
    train(tmp_path, status=2)
    assert contents(tmp_path) == {tmp_path / "result.json": b"mine"}


@pytest.mark.parametrize(
    "limit",
    matrix(["trainer.max_steps=10", "trainer.max_steps=45", "trainer.max_epochs=1"], "trainer.max_steps=45"),
)
def test_resuming_a_run_that_has_ended_keeps_its_results(tmp_path, limit):
    before = train(tmp_path, limit)
    assert before["metrics"]["val_recall@20"] > 0
    assert train(tmp_path, f"resume={tmp_path}") == before
    stopped = train(tmp_path, f"resume={tmp_path}", "memory.budget=2KiB", status=3)
    assert stopped["metrics"] == before["metrics"]


def test_resuming_without_the_last_checkpoint_points_to_init_from(tmp_path, capsys):
    train(tmp_path, "trainer.max_epochs=1")
    (tmp_path / "checkpoints" / "last.ckpt").unlink()
    before = contents(tmp_path)
    train(tmp_path, f"resume={tmp_path}", status=2)
    assert "init_from=" in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_an_extended_run_never_predicts_with_its_earlier_refit(tmp_path, monkeypatch):
    class StopInValidation(Callback):
        def on_validation_start(self, *_):
            os.kill(os.getpid(), signal.SIGTERM)

    folder = RunFolder(tmp_path)
    train(tmp_path, "case=latent_space")
    earlier = folder.refit.read_bytes()
    with monkeypatch.context() as patch:
        inject(patch, StopInValidation())
        train(tmp_path, f"resume={tmp_path}", "trainer.max_epochs=3", status=143)
    assert not folder.refit.exists()
    torch.save(torch.load(io.BytesIO(earlier)) | {"format": 1}, folder.refit)  # as format 1 could leave it
    torch.testing.assert_close(oomkit.load(tmp_path).state_dict(), weights(tmp_path, "best.pt"))
    train(tmp_path, f"resume={tmp_path}")
    assert folder.weights() == folder.refit
    assert folder.refit.read_bytes() != earlier


def test_an_undefined_score_is_explained_is_never_best_and_is_null_in_json(tmp_path, monkeypatch, notes):
    monkeypatch.setattr(Recommender, "score", lambda *_: {"recall@20": float("nan")})
    train(tmp_path, "patience=1")
    assert not any("(best)" in note for note in notes)
    assert sum("one class" in note for note in notes) == 1
    for text in [(tmp_path / "result.json").read_text(), *(tmp_path / "metrics.jsonl").read_text().splitlines()]:
        content = json.loads(text, parse_constant=pytest.fail)
        assert content.get("metrics", content)["val_recall@20"] is None
    assert result_of(tmp_path)["metrics"]["best_epoch"] == 3


@pytest.mark.parametrize(
    "name", ["assets/users.parquet", "assets/seen.npz", "assets/index.json", "checkpoints/refit.pt"]
)
def test_a_truncated_file_is_named_in_one_line(tmp_path, capsys, name):
    file = shutil.copytree(STORED / "recsys_dssm-tuned", tmp_path / "run") / name
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    assert main(["predict", f"run={tmp_path / 'run'}", f"output={tmp_path / 'out.csv'}"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert str(file) in line


@pytest.mark.parametrize(("room", "name"), matrix([(3000, "assets"), (300_000, "checkpoints")], (3000, "assets")))
def test_a_write_that_fails_is_named_in_one_line(tmp_path, room, name):
    resource = pytest.importorskip("resource")

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    done = command("train.py", "size=smoke", f"out={tmp_path}", preexec_fn=small_disk)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert os.strerror(errno.EFBIG) in line and str(tmp_path / name) in line
