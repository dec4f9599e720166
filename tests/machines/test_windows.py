"""Windows' rules for files and processes, imitated on this machine."""

import multiprocessing
import os
import signal
from pathlib import Path

import psutil
import pytest
import torch
from helpers import CASES, SignalAt, inject, matrix, train, weights
from pytorch_lightning import Callback

import oomkit
from oomkit.runs import checkpoint
from oomkit.support import files


@pytest.fixture
def files_in_use_are_locked(monkeypatch):
    def refusing(change, target):
        def checked(*paths, **options):
            process = psutil.Process()
            in_use = {file.path for file in (*process.memory_maps(), *process.open_files())}
            if str(paths[target]) in in_use:
                raise PermissionError(13, "Access is denied", str(paths[target]))
            return change(*paths, **options)

        return checked

    monkeypatch.setattr(Path, "replace", refusing(Path.replace, target=1))
    monkeypatch.setattr(Path, "unlink", refusing(Path.unlink, target=0))
    for module in (files, checkpoint):
        monkeypatch.setattr(module, "LOCKS_FILES_IN_USE", True)


@pytest.fixture
def spawned_workers():
    before = multiprocessing.get_start_method()
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.mark.usefixtures("files_in_use_are_locked")
@pytest.mark.slow
def test_a_run_resumes_refits_and_goes_on_while_its_model_is_loaded(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        inject(patch, SignalAt(3, signal.SIGINT))  # in the refit
        train(tmp_path, "case=latent_space", "trainer.limit_train_batches=1", "refit=1", status=130)
    assert train(tmp_path, f"resume={tmp_path}")["metrics"]["steps"] == 2
    earlier = oomkit.load(tmp_path)
    assert train(tmp_path, f"resume={tmp_path}", "trainer.max_epochs=3")["metrics"]["steps"] == 3
    assert not torch.equal(earlier.model.positions, oomkit.load(tmp_path).model.positions)


@pytest.mark.usefixtures("files_in_use_are_locked")
def test_a_write_waits_for_a_reader_and_gives_up_on_one_that_stays(tmp_path, monkeypatch):
    files.write_text(path := tmp_path / "metrics.jsonl", "old")
    with path.open() as reader:
        monkeypatch.setattr(files, "_RETRIES", 1)
        with pytest.raises(PermissionError):
            files.write_text(path, "new")
        assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
        monkeypatch.setattr(files.time, "sleep", lambda _: reader.close())
        files.write_text(path, "new")
    assert path.read_text() == "new"


class Children(Callback):
    """The processes that were started during a run."""

    def __init__(self):
        self.others, self.seen = set(multiprocessing.active_children()), set()

    def on_train_batch_start(self, *_):
        self.seen |= set(multiprocessing.active_children()) - self.others

    on_validation_batch_start = on_train_batch_start


@pytest.mark.usefixtures("spawned_workers")
@pytest.mark.parametrize("case", matrix(CASES, "latent_space"))
def test_spawned_workers_start_once_and_make_the_same_batches(tmp_path, monkeypatch, case):
    settings = f"case={case}", "recipe=tuned", "trainer.max_epochs=3", "trainer.limit_train_batches=2", "refit=0"
    train(tmp_path / "alone", *settings)
    inject(monkeypatch, children := Children())
    train(tmp_path / "workers", *settings, "data.workers=1")
    assert not any(worker.is_alive() for worker in children.seen)
    assert len(children.seen) == 2  # for training, and for validation
    torch.testing.assert_close(weights(tmp_path / "workers"), weights(tmp_path / "alone"), rtol=0, atol=0)


def test_ctrl_c_to_the_workers_too_still_saves_the_run(tmp_path, monkeypatch):
    class InterruptWorkersFirst(Children):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 2:
                (worker,) = set(multiprocessing.active_children()) - self.others
                os.kill(worker.pid, signal.SIGINT)

    monkeypatch.delattr(os, "setpgrp")
    monkeypatch.delattr(signal, "sigwaitinfo")
    inject(monkeypatch, InterruptWorkersFirst())
    inject(monkeypatch, SignalAt(10, signal.SIGINT))
    assert train(tmp_path, "data.workers=1", status=130)["status"] == "interrupted"
