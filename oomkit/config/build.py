"""Turning a config into the datamodule, the model and the task."""

from __future__ import annotations

import inspect
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from oomkit.config.extras import with_extras
from oomkit.config.tree import Config
from oomkit.support.messages import InputError

if TYPE_CHECKING:
    from oomkit.data import DataModule
    from oomkit.training import Task

_SPECIAL = ("_target_", "_partial_", "_convert_", "_recursive_", "_args_")


def build_data(config: Config) -> DataModule:
    return build(with_extras(config, "data"), "data")


def build_model(config: Config) -> Any:
    """Return the `model` section as the task takes it: in our cases a factory, since its size depends on the data."""
    if not isinstance(config["model"], dict):
        return config["model"]
    return build(with_extras(config, "model"), "model")


def build_task(config: Config, assets: Any) -> Task:
    parts: Config = {name: build(config[name], name) for name in ("loss", "optimizer", "schedule") if name in config}
    if "model" in config:
        parts["model"] = build_model(config)
    make_task = build(with_extras(config, "task") | {"_partial_": True}, "task")
    try:
        return make_task(assets, **parts)
    except (TypeError, ImportError) as error:
        # A class that passes keywords on has no signature to check against, and Python names a wrong one only so.
        if isinstance(error, TypeError) and " argument" not in str(error):
            raise
        raise InputError(f"The model cannot be built: {error}") from None


def build_callbacks(config: Config) -> list[Any]:
    """Return the user's Lightning callbacks. One that is set to null is left out."""
    return [callback for callback in build(config["callbacks"], "callbacks").values() if callback]


def task_package(config: Config) -> str:
    """Return the top-level package of the task's class."""
    return config["task"]["_target_"].partition(".")[0]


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
        cause = _root_cause(error)
        if cause is None or isinstance(cause, TypeError | ImportError):  # such as a logger without its package
            raise InputError(f"{section} cannot be built: {cause or error}") from None
        raise cause from None


def _root_cause(error: InstantiationException) -> BaseException | None:
    """Return the error that Hydra has wrapped, once for each level of nesting."""
    cause = error.__cause__
    while isinstance(cause, InstantiationException):
        cause = cause.__cause__
    return cause


def _prepared(value: Any, section: str) -> Any:
    """Return a value as `instantiate` is to get it, with each target checked."""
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
    target = _checked_target(str(value["_target_"]), node, section)
    if isinstance(target, type) and issubclass(target, Optimizer | LRScheduler):
        node["_partial_"] = True  # it needs the weights, or an optimizer, which come later
    return node


def _checked_target(name: str, node: Config, section: str) -> Any:
    """Import a target and check its arguments, so that a wrong one is refused now and not when a factory is called."""
    try:
        target = get_object(name)
    except (ImportError, ValueError):
        raise InputError(f"{section} needs {name}, which cannot be imported. Is it installed?") from None
    keywords = {key: entry for key, entry in node.items() if key not in _SPECIAL}
    try:
        with suppress(ValueError):  # no signature to check against
            inspect.signature(target).bind_partial(*node.get("_args_", ()), **keywords)
    except TypeError as error:
        cure = f"A setting may belong to another recipe. To remove one, add ~{section}.NAME."
        raise InputError(f"{section} cannot be built: {error}. {cure}") from None
    return target
