"""What a stored config may name. A run's folder can come from anyone, so it is judged before anything is imported."""

import site
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oomkit.runs.sources import Definition, define, find_package, modules_of
from oomkit.support.messages import InputError, quoted
from oomkit.support.resources import shipped_cases

_TASK = "oomkit.training.task.Task"
_PARTS = {"torch.optim.optimizer.Optimizer", "torch.optim.lr_scheduler.LRScheduler"}
_PART_MODULES = ("torch.nn.modules.", "oomkit.training.optim.")
# These may write files or call out, so they are taken only where a Trainer would get them.
_PLUGINS = {"pytorch_lightning.callbacks.callback.Callback", "lightning_fabric.loggers.logger.Logger"}
_PLUGINS |= {"lightning.pytorch.callbacks.callback.Callback", "lightning.fabric.loggers.logger.Logger"}
_PLUGIN_MODULES = tuple(f"pytorch_lightning.{name}." for name in ("accelerators", "plugins", "profilers", "strategies"))
_PLUGIN_KEYS = ("trainer.", "callbacks.", "logger.")
_ARITHMETIC = ("model", "fix", "kernels", "bugs")  # the modules of our own cases whose functions touch no file

_vouched: set[Path] = set()


def add_trusted_dir(folder: Path) -> None:
    """Make the code in a folder importable, on the user's word."""
    if not folder.is_dir():
        raise InputError(f"--config-dir {folder} is no folder.")
    _vouched.add(folder.resolve())
    sys.path.append(str(folder.resolve()))


def check_targets(config: dict[str, Any], folder: Path) -> None:
    """Refuse a `_target_`, at any depth, that is not the case's code, a layer, an optimizer or a Trainer's plug-in."""
    case = str(config["task"].get("_target_")).partition(".")[0]
    for key, node in _nodes_with_a_target(config):
        if not _is_safe(node, key, case, folder):
            name = quoted(node["_target_"])
            raise InputError(f"{folder}: {key}_target_ is {name}, which is no part of a case. Refusing to run it.")


def _is_safe(node: dict[str, Any], key: str, case: str, folder: Path) -> bool:
    name = node["_target_"]
    if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
        return False
    package = name.partition(".")[0]
    if package not in sys.modules and not find_package(package):
        return True  # it cannot run, and predicting does not need a logger's package
    if _is_inside_run_dir(name, folder):
        return False
    found = define(name)
    return found is not None and _allowed(found, key, node, case)


def _nodes_with_a_target(value: Any, key: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each node that has a `_target_`, with its dotted key, which ends in a dot."""
    if isinstance(value, dict):
        if "_target_" in value:
            yield key, value
        for name, child in value.items():
            yield from _nodes_with_a_target(child, f"{key}{name}.")
    elif isinstance(value, list):
        for number, child in enumerate(value):
            yield from _nodes_with_a_target(child, f"{key}{number}.")


def _is_inside_run_dir(name: str, folder: Path) -> bool:
    """Tell whether importing this would run a file in the run's folder, as it may when Python is started nearby."""
    if name.partition(".")[0] in (*shipped_cases(), "oomkit"):
        return False
    folder = folder.resolve()
    # With out=. the folder may hold the user's own code, or their environment.
    own = [path for path in (*_vouched, *map(Path, site.getsitepackages())) if path.resolve().is_relative_to(folder)]
    files = [Path(module.origin).resolve() for module in modules_of(name) if module.has_location and module.origin]
    return any(file.is_relative_to(folder) and not any(map(file.is_relative_to, own)) for file in files)


def _allowed(found: Definition, key: str, node: dict[str, Any], case: str) -> bool:
    """Tell whether this class or function may stand at `key`, in a run whose task is in the package `case`."""
    ancestry = set(found.lineage())
    if key == "task.":
        return _TASK in ancestry
    if not ancestry:
        return _is_allowed_function(found, node, case)
    package = found.module.name.partition(".")[0]
    if package == case and case != "oomkit":
        return True
    if ancestry & _PARTS or found.name.startswith(_PART_MODULES):
        return True
    is_plugin = bool(ancestry & _PLUGINS) or found.name.startswith(_PLUGIN_MODULES)
    return is_plugin and key.startswith(_PLUGIN_KEYS)


def _is_allowed_function(found: Definition, node: dict[str, Any], case: str) -> bool:
    """Allow any function of a user's own case. Of our cases, only arithmetic that the config does not itself call."""
    package, _, module = found.module.name.partition(".")
    if package != case:
        return False
    if case not in (*shipped_cases(), "oomkit"):
        return True
    return module.partition(".")[0] in _ARITHMETIC and bool(node.get("_partial_"))
