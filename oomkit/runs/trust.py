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
    """Each `_target_`, at any depth, must be the case's own code, a layer, an optimizer, or a Trainer's plug-in."""
    case = str(config["task"].get("_target_")).partition(".")[0]
    for key, node in _nodes_with_a_target(config):
        name = node["_target_"]
        if isinstance(name, str) and all(part.isidentifier() for part in name.split(".")):
            package = name.partition(".")[0]
            if package not in sys.modules and not find_package(package):
                continue  # it cannot run, and predicting does not need a logger's package
            if not _is_inside_run_dir(name, folder) and (found := define(name)) and _allowed(found, key, node, case):
                continue
        raise InputError(f"{folder}: {key}_target_ is {quoted(name)}, which is no part of a case. Refusing to run it.")


def _nodes_with_a_target(value: Any, key: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(value, dict) and "_target_" in value:
        yield key, value
    for name, child in value.items() if isinstance(value, dict) else enumerate(value) if type(value) is list else ():
        yield from _nodes_with_a_target(child, f"{key}{name}.")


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
    ancestry = set(found.lineage())
    package, _, module = found.module.name.partition(".")
    if key == "task.":
        return _TASK in ancestry
    if not ancestry:  # a function
        harmless = module.partition(".")[0] in _ARITHMETIC and bool(node.get("_partial_"))
        return package == case and (harmless or case not in (*shipped_cases(), "oomkit"))
    if package == case != "oomkit" or ancestry & _PARTS or found.name.startswith(_PART_MODULES):
        return True
    return key.startswith(_PLUGIN_KEYS) and bool(ancestry & _PLUGINS or found.name.startswith(_PLUGIN_MODULES))
