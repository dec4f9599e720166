"""Formats that name their columns, JSON Lines and Parquet, to columns of strings."""

import json
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from oomkit.data.delimited import Cells
from oomkit.data.text import open_bytes, text_lines
from oomkit.messages import InputError

NESTED = "\0nested"  # stands for a list or an object, which is refused if its column is used
_CELLS_PER_VALUE = 100


def read_json_lines(path: Path, encoding: str | None) -> Cells:
    # Numbers stay text: Arrow's own reader would round an id of 22 digits to a float.
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
    chunks: dict[str, list[pa.Array]] = {}
    numbers: list[np.ndarray] = []
    lines, held = text_lines(path, encoding), 0
    while chunk := list(islice(lines, 65_536)):
        rows = [_record(decoder, text, path, number) for number, text in chunk]
        names, held = dict.fromkeys(name for row in rows for name in row), held + sum(map(len, rows))
        # Every row gets a cell for every name, so one row with very many would multiply the file's size.
        if len(chunks.keys() | names) * (sum(map(len, numbers)) + len(rows)) > max(_CELLS_PER_VALUE * held, 2**22):
            raise InputError(
                f"{path} has {len(chunks.keys() | names):,} different names up to line {chunk[-1][0]}, which most "
                "rows lack. Give all rows the same names, and keep data out of them."
            )
        for name in names:
            chunks.setdefault(name, [pa.repeat("", len(earlier)) for earlier in numbers])
        try:
            for name, arrays in chunks.items():
                arrays.append(pa.array([_cell(row.get(name)) for row in rows], pa.string()))
        except UnicodeError:
            raise InputError(f"{path}: a \\u escape is half of a character. Write the file again as UTF-8.") from None
        numbers.append(np.array([number for number, _ in chunk]))
    if not chunks:
        raise InputError(f"{path} has no rows. Is it the right file?")
    return Cells([pa.chunked_array(arrays) for arrays in chunks.values()], np.concatenate(numbers), list(chunks))


def _record(decoder: json.JSONDecoder, text: str, path: Path, number: int) -> dict[str, Any]:
    try:
        record = decoder.decode(text)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise InputError(f'{path}, line {number}: not a JSON object. JSON Lines has one {{"name": value}} a line.')
    return record


def _cell(value: Any) -> str:
    if isinstance(value, list | dict):
        return NESTED
    return "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value)


def read_parquet(path: Path) -> Cells:
    with open_bytes(path) as file:
        try:
            return from_arrow(pq.ParquetFile(file).read())
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise InputError(f"{path} is no readable Parquet file ({error}). Write it again.") from None


def from_arrow(table: pa.Table) -> Cells:
    """Nested columns hold no id, text or label, so they are left out."""
    names = [field.name for field in table.schema if not pa.types.is_nested(field.type)]
    columns = [_as_text(column) for column in table.columns if not pa.types.is_nested(column.type)]
    return Cells(columns, np.arange(1, table.num_rows + 1), names)


def _as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_floating(column.type):
        try:  # ids that pandas turned into floats, which would print as 1e+10
            column = column.cast(pa.int64())
        except pa.ArrowInvalid:
            column = column.cast(pa.float64())
    return pc.utf8_trim_whitespace(column.cast(pa.string()).fill_null(""))
