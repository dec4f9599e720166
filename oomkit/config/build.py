"""Turning a config into the datamodule and the task, for a new run or from a run's folder."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from os import PathLike
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from oomkit.config.tree import Config
from oomkit.data import DataModule
from oomkit.folder import RunFolder
from oomkit.messages import InputError
from oomkit.training import Task
from oomkit.training.assets import load_assets
from oomkit.training.checkpoint import load_weights

_PARTS = ("model", "loss", "optimizer", "schedule")


@contextmanager
def _blaming(section: str) -> Iterator[None]:
    """Report a wrong `_target_` or an unknown argument as the config error that it is."""
    try:
        yield
    except (InstantiationException, TypeError, ImportError) as error:
        cause = error.__cause__ or error
        if isinstance(error, TypeError) and "keyword argument" not in str(error):
            raise
        if isinstance(cause, ImportError):
            cause = InputError(f"{section} cannot be imported: {str(cause).splitlines()[0]} Install its package.")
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
    task = build_task(config, load_assets(folder.assets))
    load_weights(task, weights)
    return task.eval()
