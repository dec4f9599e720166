"""JSON Lines and Parquet to columns of strings."""

import json
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from oomkit.data.delimited import Cells
from oomkit.data.text import open_bytes, text_lines
from oomkit.support.messages import InputError

NESTED = "\0nested"  # stands for an object or bytes. Before a list of texts, it is followed by that list as JSON
_CHUNK_LINES = 65_536
_CELLS_FREE = 2**22
_CELLS_PER_VALUE = 100  # past the free cells
_JSON_LINES = 'JSON Lines has one {"name": value} a line.'


def read_json_lines(path: Path, encoding: str | None) -> Cells:
    """Read one JSON object a line, into a column for every name that any of them has."""
    chunks: dict[str, list[pa.Array]] = {}  # of each column
    line_numbers: list[np.ndarray] = []  # of each chunk's rows
    damaged = []
    row_count = 0
    value_count = 0
    lines = text_lines(path, encoding)
    while chunk := list(islice(lines, _CHUNK_LINES)):
        records = _decode_objects(chunk)
        damaged += [(number, f"not a JSON object. {_JSON_LINES}") for number, _ in chunk if number not in records]
        names = dict.fromkeys(name for record in records.values() for name in record)
        row_count += len(records)
        value_count += sum(map(len, records.values()))
        _check_density(len(chunks.keys() | names), row_count, value_count, path, last_line=chunk[-1][0])
        for name in names:
            if name not in chunks:
                chunks[name] = [pa.repeat("", len(earlier)) for earlier in line_numbers]
        for name, arrays in chunks.items():
            arrays.append(_column_of(records.values(), name, path))
        line_numbers.append(np.array(list(records), dtype=int))
    if not chunks:
        raise InputError(f"{path} has no rows as JSON Lines. Write one object a line, with no list around them.")
    columns = [pa.chunked_array(arrays) for arrays in chunks.values()]
    return Cells(columns, np.concatenate(line_numbers), list(chunks), damaged=damaged)


def _decode_objects(lines: list[tuple[int, str]]) -> dict[int, dict[str, object]]:
    """Return the lines that are JSON objects, by their numbers."""
    # Numbers stay text: Arrow's own reader would round an id of 22 digits to a float.
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
    records = {}
    for number, text in lines:
        try:
            record = decoder.decode(text)
        except (ValueError, RecursionError):
            continue
        if isinstance(record, dict):
            records[number] = record
    return records


def _check_density(names: int, rows: int, values: int, path: Path, last_line: int) -> None:
    """Refuse a table of nearly all empty cells.

    Every row gets a cell for every name, so one row with very many would multiply the file's size.
    """
    if names * rows > max(_CELLS_PER_VALUE * values, _CELLS_FREE):
        raise InputError(
            f"{path} has {names:,} different names up to line {last_line}, which most "
            "rows lack. Give all rows the same names, and keep data out of them."
        )


def _column_of(records: Iterable[dict[str, object]], name: str, path: Path) -> pa.Array:
    try:
        return pa.array([_cell(record.get(name)) for record in records], pa.string())
    except UnicodeError:
        raise InputError(f"{path}: a \\u escape is half of a character. Write the file again as UTF-8.") from None


def _cell(value: object) -> str:
    """Return a JSON value as the text of a cell."""
    if isinstance(value, str):
        return value.strip()
    if value is None:
        return ""
    if isinstance(value, list) and all(isinstance(entry, str) for entry in value):
        return NESTED + json.dumps(value)
    if isinstance(value, list | dict):
        return NESTED
    return json.dumps(value)


def read_parquet(path: Path, keep_nested: bool = False) -> Cells:
    with open_bytes(path) as file:
        try:
            return from_arrow(pq.ParquetFile(file).read(), keep_nested)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise InputError(f"{path} is no readable Parquet file ({error}). Write it again.") from None


def named_ranges(path: Path) -> dict[str, range]:
    """Return a Parquet file's named index of evenly spaced ids, for which pandas stores no column."""
    with open_bytes(path) as file:
        indexes = (pq.read_schema(file).pandas_metadata or {}).get("index_columns", [])
    ranges = [index for index in indexes if isinstance(index, dict) and index["name"]]
    return {str(index["name"]): range(index["start"], index["stop"], index["step"]) for index in ranges}


def from_arrow(table: pa.Table, keep_nested: bool = False) -> Cells:
    """Return an Arrow table's cells. Nested columns hold no id or label, and come last, if at all."""
    names = []
    columns = []
    nested = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_nested(column.type):
            nested.append((name, column))
        else:
            names.append(name)
            columns.append(_as_text(column))
    unreadable = []
    for name, column in nested:
        if keep_nested:
            names.append(name)
            columns.append(_as_lists(column))
        else:
            unreadable.append(name)
    return Cells(columns, np.arange(1, table.num_rows + 1), names, unreadable=unreadable)


def _as_lists(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if getattr(column.type, "value_type", None) in (pa.string(), pa.large_string()):
        return pa.chunked_array([[_cell(value or []) for value in column.to_pylist()]], pa.string())
    return pa.chunked_array([pa.repeat(NESTED, len(column))])


def _as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_floating(column.type):
        try:  # ids that pandas turned into floats, which would print as 1e+10
            column = column.cast(pa.int64())
        except pa.ArrowInvalid:
            column = column.cast(pa.float64())
    try:
        return pc.utf8_trim_whitespace(column.cast(pa.string()).fill_null(""))
    except pa.ArrowException:
        return pa.chunked_array([pa.repeat(NESTED, len(column))])
