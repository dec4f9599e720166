"""From users' files to batches."""

from oomkit.data.batching import Samples, split_indices
from oomkit.data.columns import Role
from oomkit.data.module import DataModule
from oomkit.data.table import Table, read_table

__all__ = ["DataModule", "Role", "Samples", "Table", "read_table", "split_indices"]
