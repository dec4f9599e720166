"""What holds for the runs of every case."""

import errno
import json
import os
import shutil
import signal

import psutil
import pytest
import torch
from helpers import RECIPES, SignalAt, command, inject, matrix, result_of, train, weights
from pytorch_lightning import Callback

import oomkit
from oomkit.runs import checkpoint


def assert_resumes_exactly(tmp_path, monkeypatch, settings, batch, number=signal.SIGTERM):
    unbroken = train(tmp_path / "unbroken", *settings)
    with monkeypatch.context() as patch:
        inject(patch, SignalAt(batch(unbroken["metrics"]["steps"]), number))
        assert train(tmp_path / "run", *settings, status=128 + number)["status"] == "interrupted"
    resumed = train(tmp_path / "run", f"resume={tmp_path / 'run'}")
    for name in (None, "last.ckpt"):
        torch.testing.assert_close(
            weights(tmp_path / "run", name), weights(tmp_path / "unbroken", name), rtol=0, atol=0
        )
    assert resumed["metrics"]["steps"] == unbroken["metrics"]["steps"]


@pytest.mark.parametrize(("case", "recipe"), matrix(RECIPES, ("recsys_dssm", "reference")))
def test_a_run_interrupted_mid_epoch_resumes_to_the_same_weights(tmp_path, monkeypatch, case, recipe):
    settings = f"case={case}", f"recipe={recipe}", "trainer.max_epochs=3", "patience=null"
    assert_resumes_exactly(tmp_path, monkeypatch, settings, lambda steps: steps // 3 + 2)


MOMENTS = {
    "first batch": (lambda steps: 1, "seed=0"),
    "last batch of an epoch": (lambda steps: steps // 3, "seed=0"),
    "last batch of all": (lambda steps: steps, "seed=0"),
    "between accumulated batches": (lambda steps: 4, "trainer.accumulate_grad_batches=3"),
    "in the refit": (lambda steps: steps + 3, "refit=0.5 task.shortlist=0"),
    "with workers": (lambda steps: steps // 2, "data.workers=1"),
}


@pytest.mark.parametrize("moment", matrix([(moment,) for moment in MOMENTS], ("with workers",)))
def test_ctrl_c_at_any_moment_resumes_to_the_same_weights(tmp_path, monkeypatch, moment):
    batch, setting = MOMENTS[moment]
    assert_resumes_exactly(tmp_path, monkeypatch, ("recipe=tuned", *setting.split()), batch, signal.SIGINT)


@pytest.mark.slow
def test_sigterm_to_the_workers_too_still_saves_the_run(tmp_path, monkeypatch):
    class SignalEveryone(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 2:  # from outside, as a scheduler does it
                pids = [str(os.getpid()), *(str(child.pid) for child in set(psutil.Process().children()) - others)]
                assert len(pids) == 2
                os.system(f"kill {' '.join(pids)}; sleep 1")

    others = set(psutil.Process().children())
    inject(monkeypatch, SignalEveryone())
    assert train(tmp_path, "data.workers=1", status=143)["status"] == "interrupted"


def test_a_run_stopped_by_max_steps_goes_on_where_it_was(tmp_path):
    train(tmp_path / "whole", "schedule.decay=0", "trainer.max_steps=45")
    assert "val_recall@20" in train(tmp_path / "run", "schedule.decay=0", "trainer.max_steps=10")["metrics"]
    train(tmp_path / "run", f"resume={tmp_path / 'run'}", "trainer.max_steps=45")
    last = [weights(tmp_path / name, "last.ckpt") for name in ("run", "whole")]
    torch.testing.assert_close(*last, rtol=0, atol=0)


def test_a_run_that_is_out_of_time_saves_its_place(tmp_path):
    steps = train(tmp_path, "trainer.max_time=00:00:00:01", "data.batch_size=1")["metrics"]["steps"]
    assert torch.load(tmp_path / "checkpoints" / "last.ckpt", weights_only=True)["global_step"] == steps


def test_training_stops_early_and_keeps_the_best_weights(tmp_path):
    result = train(tmp_path, "patience=2", "trainer.max_epochs=60", "optimizer.sparse.lr=0.1")
    scores = [json.loads(line)["val_recall@20"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert len(scores) == result["metrics"]["best_epoch"] + 2 < 60
    assert result["metrics"]["val_recall@20"] == max(scores)
    best, last = weights(tmp_path), weights(tmp_path, "last.ckpt")
    assert not any(torch.equal(best[name], last[name]) for name in best)


def test_a_loss_that_is_not_finite_stops_the_run(tmp_path):
    result = train(tmp_path, "optimizer.sparse.lr=1e38", status=4)
    assert result["status"] == "diverged"
    assert "not finite" in result["message"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    (folder / "clicks.csv").write_text("".join(f"u{n % 20},i{n * n % 31}\n" for n in range(200)))
    train(folder / "run", f"data.train={folder / 'clicks.csv'}", "trainer.max_epochs=1", "model.width=8")
    return folder / "run"


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "moved, копия")


def test_a_folder_that_holds_a_run_is_refused(run, capsys):
    train(run, status=2)
    assert "already holds a run" in capsys.readouterr().err


def test_resuming_with_another_config_or_changed_data_is_refused(copy, run, tmp_path, capsys):
    train(copy, f"resume={copy}", "model.width=16", status=2)
    assert "model.width=8" in capsys.readouterr().err
    train(copy, f"resume={copy}", "+loss.scale=3", status=2)
    (tmp_path / "more.csv").write_text((run.parent / "clicks.csv").read_text() + "u0,i1\n")
    train(copy, f"resume={copy}", f"data.train={tmp_path / 'more.csv'}", status=2)
    assert "data has changed" in capsys.readouterr().err


def test_a_moved_folder_predicts_the_same(run, copy):
    assert oomkit.load(copy).predict(["u1", "u2"]).equals(oomkit.load(run).predict(["u1", "u2"]))


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("config.yaml", b"format: 3", b"format: 99", "Upgrade oomkit"),
        ("config.yaml", b"recsys_dssm.CosineLogitLoss", b"builtins.print", "Refusing"),
        ("config.yaml", b"recsys_dssm.CosineLogitLoss", b"recsys_dssm.data.torch.load", "Refusing"),
        ("config.yaml", b"width: 8", b"width: 9", "does not fit"),
        ("checkpoints/best.pt", b"PK", b"XX", "no readable checkpoint"),
        ("assets/users.parquet", b"PAR1", b"", "damaged"),
    ],
)
def test_a_folder_that_is_newer_edited_or_damaged_is_refused(copy, file, old, new, message):
    (copy / file).write_bytes((copy / file).read_bytes().replace(old, new))
    with pytest.raises(oomkit.InputError, match=message):
        oomkit.load(copy)


def test_a_full_disk_leaves_the_last_checkpoint_whole(copy, monkeypatch):
    before = weights(copy, "last.ckpt")

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full)
        checkpoint.save({"state_dict": {}}, copy / "checkpoints" / "last.ckpt")
    torch.testing.assert_close(weights(copy, "last.ckpt"), before)
    assert not list(copy.rglob("*.partial"))


@pytest.mark.slow
def test_a_kill_during_a_save_leaves_a_run_that_resumes(copy):
    script = f"""
import os, torch
from oomkit.cli import main
def die(content, file):
    file.write(b"half a checkpoint"); file.flush(); os.kill(os.getpid(), 9)
torch.save = die
main(["train", "resume={copy}", "trainer.max_epochs=2"])
"""
    assert command("-c", script).returncode == -9
    assert train(copy, f"resume={copy}")["metrics"]["steps"] == 2


@pytest.mark.slow
def test_saving_and_loading_hold_the_state_once(tmp_path):
    script = f"""
import torch, pathlib
from oomkit.support.system import peak_rss
from oomkit.runs import checkpoint
model, path = torch.nn.Embedding(100_000, 1000), pathlib.Path("{tmp_path}/big.pt")
before = peak_rss()
checkpoint.save({{"state_dict": model.state_dict()}}, path)
checkpoint.load_weights(model, path)
model.weight.data.add_(1)
print((peak_rss() - before) / model.weight.nbytes)
"""
    assert float(command("-c", script).stdout) < 0.2


@pytest.mark.slow
def test_any_lightning_logger_is_set_by_config(tmp_path):
    train(tmp_path / "run", "trainer.logger=tensorboard", status=2)
    logger = f"trainer.logger={{_target_:pytorch_lightning.loggers.CSVLogger,save_dir:'{tmp_path}/logs'}}"
    train(tmp_path / "run", logger, "trainer.log_every_n_steps=5")
    (log,) = (tmp_path / "logs").rglob("metrics.csv")
    assert {"train_loss", "val_recall@20"} <= set(log.read_text().splitlines()[0].split(","))


@pytest.mark.parametrize(("case", "recipe"), matrix(RECIPES, ("recsys_dssm", "tuned")))
def test_bf16_trains_like_float32(tmp_path, case, recipe):
    settings = f"case={case}", f"recipe={recipe}", "trainer.max_steps=4"
    full, mixed = (
        train(tmp_path / precision, *settings, f"trainer.precision={precision}")["metrics"]["train_loss"]
        for precision in ("32-true", "bf16-mixed")
    )
    assert mixed == pytest.approx(full, rel=0.05)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("case", "recipe"), RECIPES)
def test_a_gpu_run_reports_cudas_own_figures(tmp_path, case, recipe):
    train(tmp_path, f"case={case}", f"recipe={recipe}", "trainer.accelerator=gpu")
    memory = result_of(tmp_path)["memory"]
    assert 0 < memory["peak_tensor_bytes"] <= memory["cuda_peak_allocated_bytes"] <= memory["cuda_peak_reserved_bytes"]
