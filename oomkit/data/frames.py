"""Tables in memory: a pandas or Polars frame, or an Arrow table, serves wherever a table's path does."""

from pathlib import Path
from tempfile import gettempdir
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from oomkit.support.messages import InputError

SCRATCH_PREFIX = "oomkit-"  # of the temporary folders that frames are saved in


def is_frame(source: Any) -> bool:
    return hasattr(source, "columns") and hasattr(source, "__arrow_c_stream__")


def to_arrow(frame: Any) -> pa.Table:
    try:
        table = pa.table(frame)
    except (pa.ArrowException, ValueError) as error:
        raise InputError(f"The {type(frame).__name__} cannot be read: {error}. Give each column one type.") from None
    # pandas adds the row numbers of a filtered frame as a column.
    return table.drop_columns([name for name in table.column_names if name.startswith("__index_level_")])


def saved(frame: Any, folder: str | Path) -> Path:
    """Write the frame into the folder, for the readers that tell a format by its file."""
    path = Path(folder, f"{type(frame).__name__}.parquet")
    pq.write_table(to_arrow(frame), path)
    return path


def was_frame(path: Path) -> bool:
    """Tell whether a path is that of a frame's temporary copy."""
    is_temporary = any(folder.name.startswith(SCRATCH_PREFIX) for folder in path.parents[:2])
    return is_temporary and path.suffix == ".parquet" and path.is_relative_to(gettempdir())
