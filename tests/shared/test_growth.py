import psutil
import pytest
from helpers import CASES, inject, matrix, train
from pytorch_lightning import Callback

from oomkit.support.system import release_freed_memory
from oomkit.support.units import MiB


class Meter(Callback):
    """The RSS of the process, and of each of its workers, every hundred steps."""

    def __init__(self):
        self.readings = []

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step % 100 == 50:
            release_freed_memory()  # or what earlier tests have left in the heap would decide the figure
            processes = [process := psutil.Process(), *process.children()]
            self.readings.append(max(process.memory_info().rss for process in processes))


LONG_EPOCHS = {
    "recsys_dssm": "data.generated.users=5000 data.generated.clicks=30000 data.batch_size=32",
    "latent_space": "data.batch_size=2 data.group_size=20",
    "siamese_lstm": "data.generated.pairs=3000 data.batch_size=4",
    "ocr_crnn": "data.generated.train=1400 data.batch_size=2",
    "cluster_lstm": "data.generated.count=3000 data.batch_size=4",
}


@pytest.mark.parametrize(
    ("case", "workers"), matrix([(case, n) for case in CASES for n in (0, 1)], ("latent_space", 0))
)
def test_rss_is_flat_over_2000_steps(tmp_path, monkeypatch, case, workers):
    inject(monkeypatch, meter := Meter())
    settings = (
        "recipe=tuned",
        "trainer.max_steps=2000",
        "trainer.max_epochs=99",
        "patience=null",
        f"data.workers={workers}",
    )
    train(tmp_path, f"case={case}", *LONG_EPOCHS[case].split(), *settings)
    assert len(meter.readings) == 20
    print(f"FIGURE {case}, {workers} workers: RSS rose by {(meter.readings[-1] - meter.readings[9]) / MiB:.1f} MiB")
    assert meter.readings[-1] - meter.readings[9] < 3 * MiB
