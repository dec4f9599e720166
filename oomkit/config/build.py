"""Turning a config into the datamodule and the task, for a new run or from a run's folder."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from os import PathLike
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate
from pytorch_lightning import Callback
from pytorch_lightning.loggers import Logger
from torch.optim import Optimizer

from oomkit.config.tree import Config, leaves
from oomkit.data import DataModule
from oomkit.folder import RunFolder
from oomkit.messages import InputError
from oomkit.training import Task
from oomkit.training.assets import load_assets
from oomkit.training.checkpoint import load_weights

_PARTS = ("model", "loss", "optimizer", "schedule")
_SHARED = ("oomkit.training.optim.", "torch.nn.modules.", "pytorch_lightning.")
_PLUGINS = (Optimizer, Callback, Logger)


@contextmanager
def _blaming(section: str) -> Iterator[None]:
    """Report a wrong `_target_` or an unknown argument as the config error that it is."""
    try:
        yield
    except (InstantiationException, TypeError) as error:
        cause = error.__cause__ or error
        if isinstance(error, TypeError) and "keyword argument" not in str(error):
            raise
        raise cause if isinstance(cause, InputError) else InputError(f"{section} cannot be built: {cause}") from None


def build(node: Any, section: str) -> Any:
    """Instantiate each `_target_` in a value. Plain values do not pass through Hydra, and so stay as they are."""
    if isinstance(node, list):
        return [build(entry, section) for entry in node]
    if not isinstance(node, dict):
        return node
    arguments = {name: build(value, f"{section}.{name}") for name, value in node.items() if not name.startswith("_")}
    if "_target_" not in node:
        return arguments
    with _blaming(section):
        factory = partial(instantiate({"_target_": node["_target_"], "_partial_": True}).func, **arguments)
        with suppress(ValueError):  # no signature to check against
            inspect.signature(factory.func).bind_partial(**arguments)
        return factory if node.get("_partial_") else factory()


def build_data(config: Config) -> DataModule:
    return build(config["data"], "data")


def build_task(config: Config, assets: dict[str, Any]) -> Task:
    parts = {name: build(config[name], name) for name in _PARTS if name in config}
    with _blaming("The model"):
        return build(config["task"] | {"_partial_": True}, "task")(assets, **parts)


def own_packages(config: Config) -> tuple[str, ...]:
    """The packages whose lines a finding may name, even when they are installed."""
    return "oomkit", config["task"]["_target_"].partition(".")[0]


def load_task(run: str | PathLike[str]) -> Task:
    folder = RunFolder(run)
    config = folder.config()
    weights = folder.weights()
    check_targets({key: config[key] for key in ("task", *_PARTS) if key in config}, folder)
    task = build_task(config, load_assets(folder.assets))
    load_weights(task, weights)
    return task.eval()


def check_targets(config: Config, folder: RunFolder) -> None:
    """A folder may come from anyone, so its config may name only the case's code, torch's layers, and plug-ins."""
    targets = {key: str(value) for key, value in leaves(config) if key.endswith("_target_")}
    task = targets.get("task._target_", "")
    case = task.split(".")[0] + "."
    for key, name in targets.items():
        try:
            target = get_object(name)
        except (ImportError, ValueError):
            raise InputError(f"{folder.path} needs {name}, which cannot be imported. Install its package.") from None
        is_task = isinstance(target, type) and issubclass(target, Task)
        home = f"{getattr(target, '__module__', '')}."
        allowed = home.startswith(case) or (
            isinstance(target, type) and (home.startswith(_SHARED) or issubclass(target, _PLUGINS))
        )
        if not allowed or (name == task and not is_task):
            raise InputError(f"{folder.path}: {key} is {name}, which is no part of a case. Refusing to run it.")
