"""The RSS of each of two processes at the recommender's source size, with sharded and with replicated tables."""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
from pytorch_lightning import Callback, Trainer

from benchmarks.results import record
from oomkit.support.system import peak_rss
from oomkit.support.units import MiB

ROOT = Path(__file__).resolve().parent.parent
_SETTINGS = "recipe=tuned", "size=source", "trainer.devices=2", "trainer.accelerator=cpu", "trainer.max_steps=300"


class Watch(Callback):
    """Writes down a process's RSS before it has any table, and its peaks after training and after the whole run."""

    def __init__(self, folder: str) -> None:
        self.folder, self.sizes = Path(folder), dict[str, int]()

    def setup(self, trainer: Trainer, task: Any, stage: str) -> None:
        tables = sum(table.weight.nbytes for table in task.model.tables.values())
        self.sizes.setdefault("start", psutil.Process().memory_info().rss - tables)

    def on_validation_start(self, trainer: Trainer, task: Any) -> None:
        self.sizes.setdefault("training", peak_rss())

    def teardown(self, trainer: Trainer, task: Any, stage: str) -> None:
        self.sizes |= {"run": peak_rss(), "tables": sum(table.weight.nbytes for table in task.model.tables.values())}
        (self.folder / f"{trainer.global_rank}.json").write_text(json.dumps(self.sizes))


def main() -> None:
    for name in sys.argv[1:] or ("sharded", "replicated"):
        with TemporaryDirectory() as folder:
            watch = f"+callbacks.watch={{_target_:benchmarks.sharded_memory.Watch,folder:'{folder}'}}"
            settings = *_SETTINGS, f"model.sharded={name == 'sharded'}", watch, f"out={folder}/run"
            subprocess.run([sys.executable, "train.py", *settings], cwd=ROOT, check=True)
            each = [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]
        print(name, [{key: size // MiB for key, size in sizes.items()} for sizes in each])
        record("sharded", name, {key: max(sizes[key] for sizes in each) for key in each[0]})


if __name__ == "__main__":
    main()
