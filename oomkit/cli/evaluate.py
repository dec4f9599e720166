"""`oomkit evaluate`: a trained run's scores on labelled data, from the code that validates it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.table import Table

from oomkit.cli.predict import move
from oomkit.config.build import build_data
from oomkit.config.load import load_task
from oomkit.config.tree import Config
from oomkit.data import DataModule
from oomkit.runs import lineage
from oomkit.runs.assets import load_assets
from oomkit.runs.folder import RunFolder
from oomkit.runs.outputs import checked_output
from oomkit.support.console import console
from oomkit.support.files import strict_json, write_text
from oomkit.support.messages import InputError, log
from oomkit.training import Task
from oomkit.training.trainer import make_trainer, quiet_lightning

_READING = "columns", "encoding", "header", "skip_bad", "layout", "sanity_checks"
_FILES = {"labels": "labels", "negatives": "test_negatives"}  # the data.* keys that go with one input, and no other


def evaluate(config: Config) -> int:
    result = scores_of(config)
    table = Table(box=None, show_header=False)
    for name, score in result["metrics"].items():
        table.add_row(name, "-" if score is None else f"{score:.4f}")
    counts = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in result["data"].items())
    console.print(f"{counts}." if counts else "", table)
    return 0


def scores_of(config: Config) -> dict[str, Any]:
    """Score the run on the input, and return the `metrics` and the counts of the `data`. `output` gets them too."""
    quiet_lightning()
    folder = RunFolder(config["run"])
    task = load_task(folder.path)
    data = _read_input(config, folder)
    target = None
    output = config["output"]
    if output:
        inputs = [config["input"], *map(config.get, _FILES), *data.found, *folder.inputs()]
        target = checked_output(f"output={output}", Path(output), [".json"], inputs, _holds_scores)

    move(task, config["device"])
    if len(data.splits["test"]):
        _test(task, data)
    else:
        log.warning("Nothing is left to score. For the scores of training data, add prevent_leaks=false.")

    text = strict_json({"metrics": task.scores, "data": data.counts}, indent=2)
    if target:
        write_text(target, text + "\n")
    return json.loads(text)


def _test(task: Task, data: DataModule) -> None:
    """Score the test split on the task's device, and count its samples."""
    devices = [task.device.index] if task.device.type == "cuda" else 1
    options = {"accelerator": task.device.type, "devices": devices, "logger": False, "enable_progress_bar": True}
    make_trainer(options, []).test(task, data, verbose=False)
    data.counts["test_samples"] = task.count_scored(task.records)


def _read_input(config: Config, folder: RunFolder) -> DataModule:
    """Return the run's datamodule, with the input as its test."""
    stored = folder.config()
    source = Path(config["input"])
    settings = stored["data"] | {"train": source, "val": None, "test": source, "workers": 0}
    for key, name in _FILES.items():
        if name in settings:
            settings[name] = config[key]
        elif config[key]:
            raise InputError(f"{key}= has no meaning for this run's case.")
    data = build_data(stored | {"data": settings})
    given = {key: config[key] for key in _READING if config[key] is not None}
    data.reading = data.reading._replace(prefix="", **given)
    data.prevent_leaks = config["prevent_leaks"]
    data.assets = load_assets(folder.assets, data.assets_type)
    data.sample_keys = lineage.sample_keys(folder.assets)
    data.splits["test"] = data.held_out(source)
    data.counts |= data.overlaps
    return data


def _holds_scores(path: Path) -> bool:
    """Tell whether a file is the output of an earlier `evaluate`."""
    with suppress(OSError, ValueError, TypeError):
        return list(json.loads(path.read_bytes())) == ["metrics", "data"]
    return False
