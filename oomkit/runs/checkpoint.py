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
            torch.save({"format": FORMAT} | _without_shards(content), file)
        except RuntimeError as error:  # torch's zip writer hides the OSError of a full disk behind its own
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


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

    own, states = _own_shards(tables, optimizers)
    first = next(iter(tables.values()))
    peers = first.hold()
    device = first.weight.device
    token = peers.numbers(secrets.randbits(32), device)[0]  # the first process's, so that all take the same folder
    folder = path.with_name(f"{path.name}.{token:08x}.shards")
    shards.write(own, folder, peers)
    yield {"shards": {"folder": folder.name, "tables": list(tables), "states": states}}
    if peers.rank == 0:
        _remove_shards(path, but=folder)
    peers.numbers(0, device)  # so that no process reads the file before it is there


def _own_shards(
    tables: dict[str, ShardedTable], optimizers: Sequence[Optimizer]
) -> tuple[dict[str, tuple[Tensor, int]], dict[str, list[Any]]]:
    """Return this process's rows of the tables and of their optimizers' state, each with the number of all its rows.

    The second result says where each tensor of that state belongs: its table, optimizer, weight and key.
    """
    own: dict[str, tuple[Tensor, int]] = {name: (table.weight, table.shape[0]) for name, table in tables.items()}
    states = {}
    for place, optimizer in enumerate(optimizers):
        weights = [id(weight) for group in optimizer.param_groups for weight in group["params"]]
        for name, table in tables.items():
            for key, value in optimizer.state.get(table.weight, {}).items():
                own[f"{name}.{key}"] = value, table.shape[0]
                states[f"{name}.{key}"] = [name, place, weights.index(id(table.weight)), key]
    return own, states


def save_weights(module: nn.Module, more: dict[str, Any], path: Path, is_first: bool) -> None:
    """Save a module's weights with `more`. All processes call this."""
    with saving_shards(module, path) as shards:
        if is_first:
            save({"state_dict": module.state_dict()} | more | shards, path)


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


def load(path: Path, *, to_keep: bool = False, mapped: bool = True) -> dict[str, Any]:
    """Open a checkpoint. It is mapped by default, so that a tensor takes memory only once it is used.

    On Windows, tensors `to_keep` are read instead: for as long as they lived, no save could replace the file.
    """
    if to_keep and LOCKS_FILES_IN_USE:
        mapped = False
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
    """Make these tensors the module's weights. Copying them in would hold each twice."""
    _adopt(_weights(module), state)


def _adopt(own: dict[str, Tensor | ShardedTable], state: dict[str, Any]) -> None:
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
    """Map a checkpoint as the module's weights. This is for the run that owns the file."""
    adopt(module, load(path, to_keep=True)["state_dict"])


def read_weights(module: nn.Module, path: Path) -> None:
    """Read the weights of the module's parts into memory. A task's other parts, such as its loss, are passed over.

    Mapped weights would change, or crash the process, if another run were copied over the file.
    """
    own = _weights(module)
    parts = {name.partition(".")[0] for name in own}
    for mapped in (True, False):  # the first pass frees the untrained weights, so that the two are never held at once
        state = load(path, mapped=mapped)["state_dict"]
        _adopt(own, {name: tensor for name, tensor in state.items() if name.partition(".")[0] in parts})


@torch.no_grad()
def inherit_weights(module: nn.Module, state: dict[str, Any]) -> None:
    """Start from an earlier run. With new ids or symbols a table has grown, and only its old rows are filled."""
    for name, tensor in _weights(module).items():
        old = state.get(name)
        if old is None:
            continue
        has_grown = len(old.shape) > 0 and old.shape[1:] == tensor.shape[1:] and old.shape <= tensor.shape
        if old.shape != tensor.shape and not has_grown:
            raise InputError(
                f"init_from does not fit: {name} is {list(old.shape)} there and {list(tensor.shape)} here. "
                "Use the same recipe and model settings."
            )
        if isinstance(tensor, ShardedTable):
            tensor.load(old)
        elif not isinstance(old, Tensor):
            copy_rows(tensor, old)
        elif old.ndim:
            tensor[: len(old)].copy_(old)
        else:
            tensor.copy_(old)
