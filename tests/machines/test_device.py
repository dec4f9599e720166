"""The cases' path for a GPU, on the stand-in device."""

import signal

import pytest
import torch
from helpers import RECIPES, ROOT, SignalAt, SpoilLoss, assert_predicts_as_stored, matrix, train, weights
from standin import NAME

from oomkit.runs import checkpoint
from oomkit.training.loss_sync import STEPS_BETWEEN_READS

# The number of distinct rows in a sparse gradient is the size of a tensor, so the host has to know it for each table.
SPARSE_WAITS = {
    ("recsys_dssm", "reference"): ["_coalesce"] * 2,
    ("recsys_dssm", "tuned"): ["unique_consecutive"] * 2,
    ("siamese_lstm", "tuned"): ["_coalesce"],
}
LONG_EPOCH = "case=latent_space", "data.batch_size=16", "data.group_size=20"


@pytest.mark.parametrize(("case", "recipe"), matrix(RECIPES, ("latent_space", "tuned")))
def test_a_case_learns_on_the_device_as_on_the_cpu_and_reports_its_peak(tmp_path, device, case, recipe):
    settings = f"case={case}", f"recipe={recipe}"
    on_device, on_cpu = device.train(tmp_path / "device", *settings), train(tmp_path / "cpu", *settings)
    assert on_device.result["memory"]["peak_tensor_bytes"] == pytest.approx(on_device.peak_bytes, rel=0.05)
    assert on_device.result["metrics"]["train_loss"] == pytest.approx(on_cpu["metrics"]["train_loss"], rel=1e-3)


@pytest.mark.parametrize(("case", "recipe"), matrix(RECIPES, ("cluster_lstm", "tuned")))
def test_a_step_waits_for_the_device_only_to_count_sparse_rows(tmp_path, device, case, recipe):
    settings = f"case={case}", f"recipe={recipe}", "data.batch_size=4", "logger=csv"
    run = device.train(tmp_path, *settings, "trainer.max_steps=9", "trainer.limit_val_batches=1")
    assert run.waits[1:] == [SPARSE_WAITS.get((case, recipe), [])] * 7  # the first step's loss is read


def test_the_loss_is_read_at_intervals_and_every_step_counts_in_its_mean(tmp_path, device):
    settings = *LONG_EPOCH, f"trainer.max_steps={STEPS_BETWEEN_READS + 5}"
    run = device.train(tmp_path / "device", *settings)
    assert [step for step, waits in enumerate(run.waits) if waits] == [0, STEPS_BETWEEN_READS]
    expected = train(tmp_path / "cpu", *settings)["metrics"]["train_loss"]
    assert run.result["metrics"]["train_loss"] == pytest.approx(expected, rel=1e-3)


ENDS = {  # of the second epoch, whose second step diverges
    "a save within the epoch": "save_every=0",
    "the step limit": "trainer.max_steps=9",
    "the end of the epoch": "seed=0",
}


@pytest.mark.parametrize("noticed_at", matrix(ENDS, "a save within the epoch"))
def test_a_loss_that_is_not_finite_is_caught_before_the_next_save(tmp_path, device, noticed_at):
    settings = *LONG_EPOCH, "trainer.limit_train_batches=5", ENDS[noticed_at]
    result = device.train(tmp_path, *settings, status=4, callbacks=[SpoilLoss(step=7)]).result
    assert "not finite at step 7." in result["message"]
    assert checkpoint.load(tmp_path / "checkpoints" / "last.ckpt")["global_step"] in (5, 6)
    for name in ("best.pt", "last.ckpt"):
        assert all(tensor.isfinite().all() for tensor in weights(tmp_path, name).values())


@pytest.mark.parametrize(("case", "recipe"), matrix(RECIPES, ("recsys_dssm", "tuned")))
def test_a_run_interrupted_on_the_device_resumes_to_the_same_weights(tmp_path, device, case, recipe):
    settings = f"case={case}", f"recipe={recipe}", "data.batch_size=8", "trainer.max_steps=5"
    settings += ("trainer.limit_val_batches=1",)
    device.train(tmp_path / "unbroken", *settings)
    device.train(run := tmp_path / "run", *settings, status=143, callbacks=[SignalAt(3, signal.SIGTERM)])
    device.train(run, f"resume={run}")
    torch.testing.assert_close(weights(run, "last.ckpt"), weights(tmp_path / "unbroken", "last.ckpt"), rtol=0, atol=0)


@pytest.mark.parametrize(("case", "recipe"), matrix(RECIPES, ("ocr_crnn", "tuned"), ("cluster_lstm", "tuned")))
def test_a_stored_run_predicts_on_the_device_as_it_did_on_the_cpu(tmp_path, device, case, recipe):
    (stored,) = (ROOT / "tests" / "formats" / "1").glob(f"{case}-{recipe}*")
    device.call(assert_predicts_as_stored, stored, tmp_path / "run", NAME)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this torch can drive its card")
def test_a_card_that_torch_cannot_drive_is_passed_over_with_a_reason(tmp_path, monkeypatch, notes, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # as NVML counts a card whose driver is too old
    assert train(tmp_path / "auto", "case=latent_space", "trainer.max_steps=1")["status"] == "ok"
    [line] = (note for note in notes if note.startswith("Training on the CPU"))
    assert "cannot drive the GPU: " in line and "\n" not in line
    train(tmp_path / "asked", "case=latent_space", "trainer.accelerator=gpu", status=2)
    assert "trainer.accelerator=cpu" in capsys.readouterr().err
