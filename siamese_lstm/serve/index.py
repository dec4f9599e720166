"""A corpus that has been encoded once, and the file that holds it: the output of `predict export=vectors`."""

import json
from collections.abc import Iterator
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv
import pyarrow.parquet as pq

from oomkit.data.columns import PANDAS_INDEX, distinct_labels
from oomkit.data.frames import is_frame, to_arrow
from oomkit.data.ids import unguarded
from oomkit.data.writer import WRITERS, vector_column, write_blocks, written_columns
from oomkit.runs.outputs import checked_output
from oomkit.support.messages import InputError
from siamese_lstm.io.texts import FEATURE, name_for

_ROWS_PER_BLOCK = 4096


class Index:
    """The rows of a corpus, each with the vector of its text. `Predictor.index` makes one, and it serves as `corpus=`.

    Args:
        rows: the column `text`, and then any others that come back with a match.
        vectors: [rows, features].
        source: its name in messages.
    """

    def __init__(self, rows: pa.Table, vectors: np.ndarray, source: str = "The index") -> None:
        self.rows = rows
        self.vectors = vectors
        self.source = source
        self.makers: set[bytes] = set()  # the marks of the weights that are known to give these vectors

    def __len__(self) -> int:
        return len(self.rows)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the file that `export=vectors` would. Parquet is by far the smallest, and the quickest to open."""
        path = checked_output(str(path), Path(path), WRITERS, inputs=())
        if path.exists() and not holds_vectors(path):
            raise InputError(f"{path} exists and is no index. Choose another name, or remove it first.")
        blocks = (slice(start, start + _ROWS_PER_BLOCK) for start in range(0, len(self), _ROWS_PER_BLOCK))
        write_blocks((with_vectors(self.rows[block], self.vectors[block]) for block in blocks), path)


def with_vectors(rows: pa.Table, vectors: np.ndarray) -> pa.Table:
    """Return rows as `export=vectors` gives them."""
    return rows.add_column(1, "vector", vector_column(vectors))


def holds_vectors(source: Any) -> bool:
    """Tell whether a file or a frame is the output of `export=vectors`."""
    if is_frame(source):
        names = getattr(source, "column_names", source.columns)
    elif isinstance(source, str | PathLike):
        names = written_columns(Path(source))
    else:
        return False
    names = set(map(str, names))
    return "text" in names and ("vector" in names or {"x0", "x1"} <= names)


def read_index(source: Any) -> Index:
    """Open what `holds_vectors`. It is read a block at a time, so that the vectors are held only once."""
    name = "The index" if is_frame(source) else str(source)
    try:
        count, blocks = _blocks_of(source)
        vectors = None
        rows = []
        filled = 0
        for block in blocks:
            others, own = _split(block)
            if vectors is None:
                vectors = np.empty((count, own.shape[1]), dtype=np.float32)  # pages that stay unused take no memory
            vectors[filled : filled + len(own)] = own
            filled += len(own)
            rows.append(others)
    except (pa.ArrowException, ValueError, TypeError, OSError) as error:
        reason = " ".join(str(error).split())
        raise InputError(f"{name} is no whole index ({reason}). Write it again with export=vectors.") from None
    if vectors is None or not filled:
        raise InputError(f"{name} has no rows.")
    return Index(pa.concat_tables(rows).combine_chunks(), vectors[:filled], name)


def _blocks_of(source: Any) -> tuple[int, Iterator[pa.Table]]:
    """Return at least the number of rows, and the rows."""
    if is_frame(source):
        table = to_arrow(source)
        return len(table), (table[start : start + _ROWS_PER_BLOCK] for start in range(0, len(table), _ROWS_PER_BLOCK))
    path = Path(source)
    if path.suffix.lower() == ".parquet":
        parquet = pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        batches = parquet.iter_batches(_ROWS_PER_BLOCK, use_threads=False)
        return parquet.metadata.num_rows, (pa.Table.from_batches([batch]) for batch in batches)
    with path.open("rb") as file:
        lines = sum(1 for _ in file)
    return lines, _json_blocks(path) if path.suffix.lower() == ".jsonl" else _csv_blocks(path)


def _json_blocks(path: Path) -> Iterator[pa.Table]:
    with path.open("rb") as file:
        while lines := list(islice(file, _ROWS_PER_BLOCK // 8)):
            yield pa.Table.from_pylist([json.loads(line) for line in lines if line.strip()])


def _csv_blocks(path: Path) -> Iterator[pa.Table]:
    """Yield the rows, with their texts as they were before the guard against formulas."""
    names = written_columns(path)
    features = list(filter(FEATURE.fullmatch, names))
    types = dict.fromkeys(names, pa.large_string()) | dict.fromkeys(features, pa.float32())
    reader = arrow_csv.open_csv(
        path,
        arrow_csv.ReadOptions(block_size=2**24),
        arrow_csv.ParseOptions(newlines_in_values=True),
        arrow_csv.ConvertOptions(column_types=types),
    )
    for block in reader:
        columns = [block[name] if name in features else unguarded(block[name]) for name in names]
        yield pa.table(columns, unguarded(pa.array(names)).to_pylist())


def _split(block: pa.Table) -> tuple[pa.Table, np.ndarray]:
    """Return a block's text and other columns, as text, and its vectors."""
    if "vector" in block.column_names:
        features = ["vector"]
        lists = block["vector"].combine_chunks()
        if not pa.types.is_nested(lists.type):
            raise ValueError("its vectors are no lists of numbers")
        width = len(lists[0])
        vectors = lists.cast(pa.list_(pa.float32(), width)).flatten().to_numpy().reshape(len(block), width)
    else:
        features = list(filter(FEATURE.fullmatch, block.column_names))
        vectors = np.column_stack([block[name].to_numpy() for name in features])
    if not np.isfinite(vectors).all():
        raise ValueError("a vector lacks a number")
    left_out = {"text", *features, *PANDAS_INDEX}
    others = [field.name for field in block.schema if field.name not in left_out and not pa.types.is_nested(field.type)]
    columns = [block[name].cast(pa.large_string()).fill_null("") for name in ("text", *others)]
    return pa.table(columns, distinct_labels(["text", *map(name_for, others)])), vectors
