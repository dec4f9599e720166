"""Checkpoints that are written atomically, run no code when loaded, and never hold the state twice.

Sharded tables lie in a folder beside the file, which names it. So replacing the file replaces all at once.
"""

import pickle
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.plugins.io import CheckpointIO
from torch import Tensor, nn
from torch.optim import Optimizer

from oomkit.runs import migrate
from oomkit.runs.folder import FORMAT, check_format
from oomkit.support.files import LOCKS_FILES_IN_USE, atomic_write
from oomkit.support.messages import InputError
from oomkit.support.sharding import ShardedTable, copy_rows, sharded_tables


def save(content: dict[str, Any], path: Path) -> None:
    """Stream the tensors to the file. Lightning's own save first builds all of it in memory."""
    with atomic_write(path) as file:
        try:
            torch.save({"format": FORMAT} | content, file)
        except RuntimeError as error:  # torch's zip writer hides the OSError of a full disk behind its own
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


@contextmanager
def saving_shards(module: nn.Module, path: Path, optimizers: Sequence[Optimizer] = ()) -> Iterator[dict[str, Any]]:
    """Save any sharded tables, and yield what the file at `path` must say of them. All processes call this.

    The earlier shards are deleted only after the block, in which the first process writes that file.
    """
    tables = sharded_tables(module)
    if not tables:
        yield {}
        return
    from oomkit.runs import shards  # torch's distributed modules take a second to import

    own = {name: (table.weight, table.shape[0]) for name, table in tables.items()}
    states: dict[str, list[Any]] = {}  # where each of the optimizers' sharded tensors belongs
    for place, optimizer in enumerate(optimizers):
        weights = [id(weight) for group in optimizer.param_groups for weight in group["params"]]
        for name, table in tables.items():
            for key, value in optimizer.state.get(table.weight, {}).items():
                own[f"{name}.{key}"] = value, table.shape[0]
                states[f"{name}.{key}"] = [name, place, weights.index(id(table.weight)), key]
    first = next(iter(tables.values()))
    peers, device = first.hold(), first.weight.device
    folder = path.with_name(f"{path.name}.{peers.numbers(secrets.randbits(32), device)[0]:08x}.shards")
    shards.write(dict(own), folder, peers)
    yield {"shards": {"folder": folder.name, "tables": list(tables), "states": states}}
    if peers.rank == 0:
        _remove_shards(path, but=folder)
    peers.numbers(0, device)  # so that no process reads the file before it is there


def save_weights(module: nn.Module, more: dict[str, Any], path: Path, is_first: bool) -> None:
    """Save a module's weights with `more`. All processes call this."""
    with saving_shards(module, path) as shards:
        if is_first:
            save(_without_shards({"state_dict": module.state_dict()} | more | shards), path)


def remove(path: Path) -> None:
    path.unlink(missing_ok=True)
    _remove_shards(path)


def _remove_shards(path: Path, but: Path | None = None) -> None:
    for folder in set(path.parent.glob(f"{path.name}.*.shards")) - {but}:
        shutil.rmtree(folder, ignore_errors=True)


def _without_shards(content: dict[str, Any]) -> dict[str, Any]:
    """Leave out the first process's own rows, which would pass for the whole."""
    shards = content.get("shards", {"tables": [], "states": {}})
    for name in shards["tables"]:
        del content["state_dict"][name]
    for _, place, number, _ in shards["states"].values():
        content["optimizer_states"][place]["state"][number] = {}
    return content


def load(path: Path, *, to_keep: bool = False) -> dict[str, Any]:
    """Map the file, so that a tensor takes memory only once it is used.

    On Windows, tensors `to_keep` are read instead: for as long as they lived, no save could replace the file.
    """
    mapped = not (to_keep and LOCKS_FILES_IN_USE)
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except (RuntimeError, pickle.UnpicklingError, EOFError, ValueError, OSError) as error:
        reason = str(error).split(". ")[0].splitlines()[0] if str(error) else "it is empty"
        raise InputError(f"{path} is no readable checkpoint ({reason}). Restore it from a copy.") from None
    check_format(content, path)
    if stored := content.get("shards"):
        from oomkit.runs import shards

        stored["rows"] = shards.read(path.parent / Path(stored["folder"]).name)
        content["state_dict"] |= {name: rows for name, rows in stored["rows"].items() if name in stored["tables"]}
    return migrate.checkpoint(content, path)


def _weights(module: nn.Module) -> dict[str, Tensor | ShardedTable]:
    return module.state_dict(keep_vars=True) | sharded_tables(module)


def adopt(module: nn.Module, state: dict[str, Any]) -> None:
    """Make mapped tensors the module's weights. Copying them in would keep both the file's pages and the copy."""
    own = _weights(module)
    for name in own.keys() | state.keys():
        if name not in own or name not in state or own[name].shape != state[name].shape:
            raise InputError(f"The checkpoint does not fit the run's config.yaml at {name}. Was either one edited?")
    for name, tensor in own.items():
        if isinstance(tensor, ShardedTable):
            tensor.load(state[name])
        elif isinstance(state[name], Tensor):
            tensor.data = state[name].to(tensor.device)
        else:
            copy_rows(tensor, state[name])


def load_weights(module: nn.Module, path: Path) -> None:
    adopt(module, load(path, to_keep=True)["state_dict"])


@torch.no_grad()
def inherit_weights(module: nn.Module, state: dict[str, Any]) -> None:
    """Start from an earlier run. With new ids or symbols a table has grown, and only its old rows are filled."""
    for name, tensor in _weights(module).items():
        old = state.get(name)
        if old is None:
            continue
        grown = old.shape and old.shape[1:] == tensor.shape[1:] and old.shape <= tensor.shape
        if old.shape != tensor.shape and not grown:
            raise InputError(
                f"init_from does not fit: {name} is {list(old.shape)} there and {list(tensor.shape)} here. "
                "Use the same recipe and model settings."
            )
        if isinstance(tensor, ShardedTable):
            tensor.load(old)
        elif isinstance(old, Tensor):
            (tensor[: len(old)] if old.ndim else tensor).copy_(old)
        else:
            copy_rows(tensor, old)


class AtomicCheckpointIO(CheckpointIO):
    """Routes Lightning's checkpoints through `save` and `load`."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        save(_without_shards(checkpoint | (storage_options or {})), Path(path))

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        content = load(Path(path), to_keep=True)
        adopt(self.module, content["state_dict"])  # Lightning then copies each tensor onto itself, which is free
        tables = sharded_tables(self.module)
        content["state_dict"] |= {name: table.weight.detach() for name, table in tables.items()}
        for stored, (name, place, number, key) in content["shards"]["states"].items() if tables else ():
            source, rows = content["shards"]["rows"][stored], tables[name].rows
            own = torch.empty(len(rows), *source.shape[1:], dtype=source.dtype)
            content["optimizer_states"][place]["state"][number][key] = copy_rows(own, source, rows.start)
        return content

    def remove_checkpoint(self, path: Any) -> None:
        remove(Path(path))
