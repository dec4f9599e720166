import json
import os
import sys

import psutil
import pytest
from helpers import CASES, ROOT, command, inject, matrix, train
from pytorch_lightning import Callback

from oomkit.support.system import release_freed_memory
from oomkit.support.units import MiB


class Meter(Callback):
    """The largest RSS among the process and its workers, every hundred steps."""

    def __init__(self):
        self.readings = []

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step % 100 == 50:
            release_freed_memory()
            processes = [process := psutil.Process(), *process.children()]
            self.readings.append(max(process.memory_info().rss for process in processes))


LONG_EPOCHS = {
    "recsys_dssm": "data.generated.users=5000 data.generated.clicks=30000 data.batch_size=32",
    "latent_space": "data.batch_size=2 data.group_size=20",
    "siamese_lstm": "data.generated.pairs=3000 data.batch_size=4",
    "ocr_crnn": "data.generated.train=1400 data.batch_size=2",
    "cluster_lstm": "data.generated.count=3000 data.batch_size=4",
}


def readings_of_a_run(out, case, workers):
    settings = "recipe=tuned", "trainer.max_steps=2000", "trainer.max_epochs=99", "patience=null"
    with pytest.MonkeyPatch.context() as patch:
        inject(patch, meter := Meter())
        train(out, f"case={case}", *LONG_EPOCHS[case].split(), *settings, f"data.workers={workers}")
    return meter.readings


@pytest.mark.parametrize(
    ("case", "workers"), matrix([(case, n) for case in CASES for n in (0, 1)], ("latent_space", 0))
)
def test_rss_is_flat_over_2000_steps(tmp_path, case, workers):
    """The run has a process of its own, or the heap and the children that earlier tests left would be measured too."""
    folders = os.pathsep.join(map(str, (ROOT, ROOT / "tests")))
    done = command(__file__, tmp_path, case, workers, env=os.environ | {"PYTHONPATH": folders})
    assert done.returncode == 0, done.stderr
    readings = json.loads(done.stdout.splitlines()[-1])
    assert len(readings) == 20
    rise = readings[-1] - readings[9]
    print(f"FIGURE {case}, {workers} workers: RSS rose by {rise / MiB:.1f} MiB")
    assert rise < 3 * MiB


if __name__ == "__main__":
    print(json.dumps(readings_of_a_run(*sys.argv[1:])))
