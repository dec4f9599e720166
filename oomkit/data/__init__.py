"""From users' files to batches. Names are imported on first use, since only `DataModule` needs Lightning."""

from typing import TYPE_CHECKING

__all__ = ["DataModule", "Parts", "Role", "Samples", "Table", "digests", "read_table", "split_indices"]

if TYPE_CHECKING:
    from oomkit.data.batching import Samples
    from oomkit.data.columns import Role
    from oomkit.data.leaks import digests
    from oomkit.data.module import DataModule
    from oomkit.data.reader import read_table
    from oomkit.data.split import Parts, split_indices
    from oomkit.data.table import Table
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from oomkit.support.lazy import import_listed

        return import_listed(__name__, name)
