"""One odd sample neither multiplies the peak nor hides from the report and the plan."""

import tracemalloc
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pytest
import torch
from helpers import command, inject, matrix, result_of, train
from PIL import Image
from pytorch_lightning import Callback, LightningModule, Trainer

import oomkit
from cluster_lstm.io.arrays import from_arrays
from ocr_crnn.io.generate import draw_text
from oomkit.data import split_indices
from oomkit.memory import MemoryCallback, trace
from oomkit.support.units import GiB, MiB

TRAINED, HELD_OUT = (side[-1] for side in split_indices(200, 0.1, seed=0))


def peak(result, phase=None):
    return result["memory"]["by_phase"][phase] if phase else result["memory"]["peak_tensor_bytes"]


@contextmanager
def numpy_stays_under(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


def sequences(path, odd=None, length=100):
    """200 of 4 steps, but for the odd one."""
    lengths = np.where(np.arange(200) == odd, length, 4)
    x = np.random.default_rng(0).normal(size=(200, lengths.max(), 2))
    np.savez(path, x=x, y=np.arange(200) % 2, lengths=lengths)
    return path


def cluster(path, *more):
    return "case=cluster_lstm", f"data.train={path}", "data.batch_size=8", "model.hidden=32", "refit=0", *more


@pytest.mark.slow
@pytest.mark.parametrize(
    ("odd", "length", "more"),
    [
        (TRAINED, 100, ["trainer.max_epochs=1"]),
        (HELD_OUT, 100, ["trainer.max_epochs=1", "refit=1"]),
        (TRAINED, 16, ["trainer.max_epochs=4", "trainer.limit_train_batches=7", "model.pooled=true"]),
    ],
    ids=["long", "long and only in the refit", "nearly long and only in a later epoch"],
)
def test_report_and_plan_are_within_5_percent_of_tracing_everything(tmp_path, odd, length, more):
    settings = cluster(sequences(tmp_path / "odd.npz", odd, length), *more)
    truth = peak(train(tmp_path / "all", *settings, "memory.trace_all=true"))
    assert peak(train(tmp_path / "run", *settings)) == pytest.approx(truth, rel=0.05)
    assert peak(train(tmp_path / "plan", *settings, "plan=true")) == pytest.approx(truth, rel=0.05)
    assert truth > 1.2 * peak(train(tmp_path / "even", *cluster(sequences(tmp_path / "even.npz"), *more), "plan=true"))


@pytest.mark.parametrize("split", matrix(("val", "test")))
def test_a_long_held_out_sequence_is_traced_and_planned(tmp_path, split):
    held_out = f"data.{split}={sequences(tmp_path / 'odd.npz', 150, 400)}"
    settings = cluster(sequences(tmp_path / "even.npz"), held_out, "trainer.max_steps=2", "model.pooled=true")
    truth = peak(train(tmp_path / "all", *settings, "memory.trace_all=true"), "validation")
    assert truth > 3 * 400 * 32 * 4
    for name, more in (("run", []), ("plan", ["plan=true"])):
        assert peak(train(tmp_path / name, *settings, *more), "validation") == pytest.approx(truth, rel=0.05)


def test_a_large_batch_is_traced_in_any_trainer_wherever_it_comes():
    class Summing(LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1024)

        def training_step(self, batch):
            return self.layer(batch["steps"]).tanh().sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    batches = [{"steps": torch.ones(1024 if number == 17 else 8, 1)} for number in range(30)]
    watch = MemoryCallback()
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(max_epochs=1, callbacks=watch, **options).fit(Summing(), torch.utils.data.DataLoader(batches, None))
    assert watch.report.peak_tensor_bytes > 8 * MiB
    assert "the first 5 training steps, 1 more" in watch.report.traced


class Watching(Callback):
    """Keeps the first value of each training sequence, and the gradient that reaches each loss."""

    def __init__(self):
        self.batches, self.gradients = [], []

    def on_train_batch_start(self, trainer, task, batch, batch_idx):
        self.batches.append(batch[0][:, 0, 0].tolist())

    def on_before_backward(self, trainer, task, loss):
        loss.grad_fn.register_prehook(lambda gradients: self.gradients.append(float(gradients[0])))


@pytest.mark.parametrize("bounded", matrix((True, False), True), ids=["small batches for long samples", "full batches"])
def test_a_run_resumes_mid_epoch_with_each_sample_once_and_at_its_own_weight(tmp_path, monkeypatch, bounded):
    path = sequences(tmp_path / "odd.npz", TRAINED, length=40)  # long enough for a batch of its own
    settings = [*cluster(path), "trainer.max_epochs=1", "data.val_fraction=0.1"]
    if not bounded:
        settings.append("data.usual_length=1000000")
    watching = Watching()
    inject(monkeypatch, watching)
    run = tmp_path / "run"
    train(run, *settings, "trainer.max_steps=4")
    for steps in (9, -1):
        train(run, f"resume={run}", f"trainer.max_steps={steps}")
    seen = [value for batch in watching.batches for value in batch]
    assert len(seen) == len(set(seen)) == 180
    assert len(watching.batches) == (24 if bounded else 23)
    assert watching.gradients == [1 / 8 if len(batch) == 1 else 1 for batch in watching.batches]


def test_predict_pads_no_batch_to_a_long_sequence(tmp_path):
    train(tmp_path / "run", *cluster(sequences(tmp_path / "even.npz"), "trainer.max_steps=1"))
    task, shapes = oomkit.load(tmp_path / "run"), []
    task.model.register_forward_pre_hook(lambda model, inputs: shapes.append(inputs[0].shape[:2]))
    assert len(task.predict(sequences(tmp_path / "odd.npz", 7))) == sum(count for count, _ in shapes) == 200
    assert set(shapes) == {(1, 100), (8, 4), (7, 4)}


def test_a_padded_array_is_not_copied():
    x = np.full((500, 5000, 2), np.nan)
    x[:, :4], x[7] = 0, 0
    with numpy_stays_under(x.nbytes / 20):
        assert from_arrays({"x": x}, "x").lengths.sum() == 499 * 4 + 5000


@pytest.mark.slow
def test_one_long_text_at_most_doubles_the_peak_in_training_and_in_predict(tmp_path):
    peaks, rng = [], np.random.default_rng(0)
    for longest in (8, 5000):
        texts = [" ".join(map(str, rng.integers(3000, size=longest if n == TRAINED else 8))) for n in range(200)]
        (path := tmp_path / f"{longest}.csv").write_text("".join(f"a {t},b c,{n % 2}\n" for n, t in enumerate(texts)))
        settings = "case=siamese_lstm", "recipe=tuned", f"data.train={path}", "trainer.max_epochs=1"
        result = train(run := tmp_path / str(longest), *settings)
        with trace() as memory:
            oomkit.load(run).predict(path)
        peaks.append(np.array([peak(result), memory.report.peak_tensor_bytes]))
    assert (peaks[1] <= 2 * peaks[0]).all()


@pytest.mark.slow
def test_a_very_wide_image_costs_what_it_does_alone(tmp_path):
    (folder := tmp_path / "lines").mkdir()
    for number in range(40):
        draw_text(str(number), 100, number).save(folder / f"{number}.png")
    Image.new("L", (3000, 50)).save(folder / "7.png")
    settings = "case=ocr_crnn", f"data.train={folder}", "trainer.max_epochs=1", "data.sanity_checks=false"
    alone = peak(train(tmp_path / "alone", *settings, "data.batch_size=1", "plan=true"))
    assert peak(train(tmp_path / "run", *settings)) == pytest.approx(alone, rel=0.05)


@pytest.mark.slow
def test_6000_classes_take_under_1_gib(tmp_path):
    np.savez(path := tmp_path / "x.npz", x=np.random.default_rng(0).random((6000, 2, 1)), y=np.arange(6000))
    done = command("train.py", "case=cluster_lstm", f"data.train={path}", "trainer.max_steps=2", f"out={tmp_path}/run")
    assert done.returncode == 0, done.stderr
    assert result_of(tmp_path / "run")["memory"]["peak_rss_bytes"] < GiB


@pytest.mark.slow
def test_a_user_with_very_many_clicks_and_a_huge_k_need_no_users_times_items(tmp_path):
    clicks = [f"u{n // 3},i{n}" for n in range(3000)] + [f"bot,i{n}" for n in range(40_000)]
    (tmp_path / "clicks.csv").write_text("\n".join(["user,item", *clicks]))
    with numpy_stays_under(100 * MiB):
        train(tmp_path / "run", f"data.train={tmp_path / 'clicks.csv'}", "model.width=8", "trainer.max_steps=2")
    with numpy_stays_under(GiB // 2):
        train(tmp_path / "plan", f"data.train={tmp_path / 'clicks.csv'}", "model.width=8", "plan=true")
    users = pa.table({"user": ["nobody", *(f"u{n}" for n in range(200))]})
    with numpy_stays_under(100 * MiB):
        sizes = [len(block) for block in oomkit.load(tmp_path / "run").predict_blocks(users, k=1_000_000)]
    assert sum(sizes) == 40_000 + 200 * (40_000 - 3)
