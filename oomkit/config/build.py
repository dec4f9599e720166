"""Turning a config into the datamodule and the task, for a new run or from a run's folder."""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from os import PathLike
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from oomkit.config.tree import Config
from oomkit.data import DataModule
from oomkit.runs.assets import load_assets
from oomkit.runs.checkpoint import load_weights
from oomkit.runs.folder import RunFolder
from oomkit.runs.sources import find_package
from oomkit.support.messages import InputError
from oomkit.training import Task

_SPECIAL = ("_target_", "_partial_", "_convert_", "_recursive_", "_args_")
_PARTS = ("model", "loss", "optimizer", "schedule")


def build(node: Any, section: str) -> Any:
    """Instantiate each `_target_` in a value, as Hydra does. Optimizers and schedulers come as factories."""
    if isinstance(node, list):
        return [build(entry, section) for entry in node]
    if not isinstance(node, dict):
        return node
    if "_target_" not in node:
        return {name: build(value, f"{section}.{name}") for name, value in node.items()}
    try:
        return instantiate({"_convert_": "all"} | _prepared(node, section))
    except InstantiationException as error:
        cause = error.__cause__
        while isinstance(cause, InstantiationException):
            cause = cause.__cause__
        if cause is None or isinstance(cause, TypeError | ImportError):  # such as a logger without its package
            raise InputError(f"{section} cannot be built: {cause or error}") from None
        raise cause from None


def _prepared(value: Any, section: str) -> Any:
    """Check each target's arguments, so that a wrong one is refused now and not when a factory is called."""
    if isinstance(value, str) and ("${" in value or value == "???"):
        # This is text by now, perhaps a stranger's. OmegaConf would resolve it again, and escaping lasts one pass only.
        return {"_target_": "builtins.bytes.decode", "_args_": [value.encode()]}
    if isinstance(value, list):
        return [_prepared(entry, section) for entry in value]
    if not isinstance(value, dict):
        return value
    node = {name: _prepared(entry, f"{section}.{name}") for name, entry in value.items()}
    if "_target_" not in node:
        return node
    try:
        target = get_object(str(value["_target_"]))
        with suppress(ValueError):  # no signature to check against
            keywords = {name: entry for name, entry in node.items() if name not in _SPECIAL}
            inspect.signature(target).bind_partial(*node.get("_args_", ()), **keywords)
    except (ImportError, ValueError):
        raise InputError(f"{section} needs {value['_target_']}, which cannot be imported. Is it installed?") from None
    except TypeError as error:
        cure = f"A setting may belong to another recipe. To remove one, add ~{section}.NAME."
        raise InputError(f"{section} cannot be built: {error}. {cure}") from None
    waits = isinstance(target, type) and issubclass(target, Optimizer | LRScheduler)  # for weights, or an optimizer
    return node | {"_partial_": True} if waits else node


def _call(factory: Callable[[], Any], section: str) -> Any:
    try:
        return factory()
    except (TypeError, ImportError) as error:  # such as a logger without its package
        if isinstance(error, TypeError) and " argument" not in str(error):
            raise
        raise InputError(f"{section} cannot be built: {error}") from None


def build_data(config: Config) -> DataModule:
    return build(config["data"], "data")


def build_task(config: Config, assets: Any) -> Task:
    parts = {name: build(config[name], name) for name in _PARTS if name in config}
    return _call(partial(build(config["task"] | {"_partial_": True}, "task"), assets, **parts), "The model")


def own_packages(config: Config) -> tuple[str, ...]:
    """Return the packages whose lines a finding may name, even when they are installed."""
    return "oomkit", config["task"]["_target_"].partition(".")[0]


def load_task(run: str | PathLike[str]) -> Task:
    folder = RunFolder(run)
    config = folder.config()
    weights = folder.weights()
    _, package = own_packages(config)
    if package not in sys.modules and not find_package(package):
        raise InputError(f"{run} needs the code of {package}. Name its folder in --config-dir, or install it.")
    kind = getattr(get_object(config["task"]["_target_"]), "assets_type", dict)
    task = build_task(config, load_assets(folder.assets, kind))
    load_weights(task, weights)
    task.has_weights = True
    task.data_settings = config["data"]
    return task.eval()
