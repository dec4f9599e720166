"""Lightning's checkpoints, written and read as `oomkit.runs.checkpoint` does."""

from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.plugins.io import CheckpointIO
from torch import nn

from oomkit.runs import checkpoint as files
from oomkit.support.sharding import ShardedTable, copy_rows, sharded_tables


class AtomicCheckpointIO(CheckpointIO):
    """Streams a checkpoint beside its target, and maps it when it is loaded."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        files.save(checkpoint | (storage_options or {}), Path(path))

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        content = files.load(Path(path), to_keep=True)
        files.adopt(self.module, content["state_dict"])  # Lightning then copies each tensor onto itself, which is free
        if tables := sharded_tables(self.module):
            _take_own_rows(content, tables)
        return content

    def remove_checkpoint(self, path: Any) -> None:
        files.remove(Path(path))


def _take_own_rows(content: dict[str, Any], tables: dict[str, ShardedTable]) -> None:
    """Put this process's rows of each sharded table, and of its optimizer's state, where Lightning looks for them."""
    content["state_dict"] |= {name: table.weight.detach() for name, table in tables.items()}
    for stored, (name, optimizer, weight, key) in content["shards"]["states"].items():
        source = content["shards"]["rows"][stored]
        rows = tables[name].rows
        own = torch.empty(len(rows), *source.shape[1:], dtype=source.dtype)
        content["optimizer_states"][optimizer]["state"][weight][key] = copy_rows(own, source, rows.start)
