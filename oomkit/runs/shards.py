"""Sharded tensors on disk, as `torch.distributed.checkpoint` stores them. Any number of processes can read them."""

import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

from oomkit.support.files import naming
from oomkit.support.messages import InputError
from oomkit.support.sharding import Peers, pieces

_INDEX_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "StorageMeta", "MetadataIndex", "TensorStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", "float32", "bfloat16"},
}


def write(shards: dict[str, tuple[Tensor, int]], folder: Path, peers: Peers) -> None:
    """Save this process's rows of each tensor, which comes with the number of all its rows. All processes call this."""
    tensors = {name: own.detach() for name, (own, _) in shards.items()}
    if peers.count > 1:
        tensors = {name: _as_distributed(own, size) for name, (own, size) in shards.items()}
    try:
        with warnings.catch_warnings(action="ignore"):  # of saving in one process
            dcp.save(
                tensors, storage_writer=dcp.FileSystemWriter(folder), planner=_InPieces(), no_dist=peers.count == 1
            )
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        with naming(folder):
            if isinstance(cause.__context__, OSError):  # such as a full disk, behind the writer's own error
                raise cause.__context__ from None
            raise cause from None


def _as_distributed(own: Tensor, size: int) -> DTensor:
    """Declare these rows to be this process's shard of a tensor of `size` rows."""
    world: Any = torch.distributed.group.WORLD
    mesh = DeviceMesh.from_group(world, own.device.type)
    shape = torch.Size((size, *own.shape[1:]))
    return DTensor.from_local(own.detach(), mesh, [Shard(0)], shape=shape, stride=own.stride())


class _InPieces(dcp.DefaultSavePlanner):
    """Cuts each shard into small pieces, since a reader holds a whole piece at a time."""

    def create_local_plan(self) -> dcp.SavePlan:
        plan = super().create_local_plan()
        self._rows: dict[tuple[str, int], Tensor] = {}
        return replace(plan, items=[piece for item in plan.items for piece in self._cut(item)])

    def _cut(self, item: Any) -> Iterator[dcp.WriteItem]:
        name = item.index.fqn
        first = item.tensor_data.chunk.offsets[0]
        own = self.state_dict[name]
        if isinstance(own, DTensor):
            own = own.to_local()
        for piece in pieces(range(first, first + len(own)), own):
            self._rows[name, piece.start] = own[piece.start - first : piece.stop - first]
            chunk = _chunk(piece, own.shape)
            index = MetadataIndex(name, chunk.offsets)
            data = replace(item.tensor_data, chunk=chunk)
            yield replace(item, index=index, type=dcp.planner.WriteItemType.SHARD, tensor_data=data)

    def lookup_object(self, index: Any) -> Tensor:
        # Through DLPack a view gets a storage of just its size, and the writer then makes no copy of it.
        return torch.from_dlpack(self._rows[index.fqn, index.offset[0]])


def _chunk(rows: slice, shape: torch.Size) -> ChunkStorageMetadata:
    row_shape = shape[1:]
    offsets = [rows.start] + [0] * len(row_shape)
    sizes = [rows.stop - rows.start, *row_shape]
    return ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))


@dataclass
class StoredRows:
    """A saved tensor. Slicing it reads those rows, and nothing is kept."""

    folder: Path
    name: str
    index: Any  # of the whole folder

    @property
    def shape(self) -> torch.Size:
        return self.index.state_dict_metadata[self.name].size

    @property
    def dtype(self) -> torch.dtype:
        return self.index.state_dict_metadata[self.name].properties.dtype

    def __getitem__(self, rows: slice) -> Tensor:
        reader = dcp.FileSystemReader(self.folder)
        chunk = _chunk(rows, self.shape)
        into = _Into(torch.empty(chunk.sizes, dtype=self.dtype))
        with _reading(self.folder):
            items = create_read_items_for_chunk_list(self.name, self.index.state_dict_metadata[self.name], [chunk])
            if sum(item.lengths.numel() for item in items) != into.rows.numel():
                raise ValueError("rows are missing")
            reader.set_up_storage_reader(self.index, is_coordinator=True)
            reader.read_data(dcp.LoadPlan(items), into).wait()
        return into.rows


class _Into(dcp.DefaultLoadPlanner):
    """Directs all that is read into one tensor."""

    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        self.rows = rows

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.rows


def read(folder: Path) -> dict[str, StoredRows]:
    """Open the tensors of a folder by their names. Only its index is read now."""
    with _reading(folder), (folder / ".metadata").open("rb") as file:
        index = _IndexReader(file).load()
        if any(PurePath(piece.relative_path).name != piece.relative_path for piece in index.storage_data.values()):
            raise ValueError("it names a file outside")
        return {name: StoredRows(folder.resolve(), name, index) for name in index.state_dict_metadata}


class _IndexReader(pickle.Unpickler):
    """Builds only the index's own records, as `weights_only` does for tensors. torch's reader would run any code."""

    def find_class(self, module: str, name: str) -> Any:
        if name in _INDEX_CLASSES.get(module, ()):
            return super().find_class(module, name)
        if module.startswith("pathlib") and name.endswith("Path"):  # the folder at the time, on any system
            return PurePath
        raise pickle.UnpicklingError(f"it names {module}.{name}")


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, RuntimeError, ValueError, LookupError, AttributeError, pickle.UnpicklingError) as error:
        reason = str(error).split(". ")[0] or "it is empty"
        raise InputError(
            f"{folder} holds no readable shards ({reason}). If the run has been trained on since, load it again. "
            "Otherwise restore it from a copy."
        ) from None
