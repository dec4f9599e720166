"""From users' files to batches."""

from oomkit.data.batching import Samples
from oomkit.data.columns import Role
from oomkit.data.leaks import digests
from oomkit.data.module import DataModule
from oomkit.data.reader import read_table
from oomkit.data.split import Parts, split_indices
from oomkit.data.table import Table

__all__ = ["DataModule", "Parts", "Role", "Samples", "Table", "digests", "read_table", "split_indices"]
