"""JSON, JSON Lines and Parquet to columns of strings."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from oomkit.data.delimited import Cells
from oomkit.data.text import open_bytes, text_blocks, text_lines
from oomkit.support.messages import InputError, examples
from oomkit.support.units import MiB, format_bytes

NESTED = "\0nested"  # stands for an object or bytes. Before a list of texts, it is followed by that list as JSON
_CHUNK_LINES = 65_536
_CELLS_FREE = 2**22
_CELLS_PER_VALUE = 100  # past the free cells
_JSON_LINES = 'JSON Lines has one {"name": value} a line.'
_RECORDS = 'A JSON file is [{"name": value}, ...], as pandas writes it with orient="records".'
_MAX_DOCUMENT = 256 * MiB  # of JSON that is parsed whole, which takes ten times as much memory
# Arrow's own reader would round an id of 22 digits to a float.
_NUMBERS_AS_TEXT: dict[str, Any] = {"parse_int": str, "parse_float": str, "parse_constant": str}

Records = dict[int, dict[str, object]]  # by their lines, or their places in a list


def read_json(path: Path, encoding: str | None, is_record: Callable[[list[str]], bool]) -> Cells | None:
    """Read a list of records, or an object with one such list in it. Return None for what may be JSON Lines.

    `is_record` tells by its keys an object that has the wanted fields.
    """
    document = _document(path, encoding)
    if isinstance(document, dict):
        document = _records_in(document, path, is_record)
    if not isinstance(document, list):
        return None
    if not _is_records(document):
        raise InputError(f"{path} is a list, but not of records. {_RECORDS}")
    numbered = enumerate(document, 1)
    return _cells_of(iter(lambda: dict(islice(numbered, _CHUNK_LINES)), {}), path)


def _document(path: Path, encoding: str | None) -> object:
    """Return the file as one JSON value, or None if it is none. One that cannot be JSON Lines must be."""
    with open_bytes(path) as file:
        content = file.read(_MAX_DOCUMENT + 1)
    start = content[:64].translate(None, b"\0\xef\xbb\xbf\xfe\xff").lstrip()
    is_one_value = start.startswith((b"[", b"{\n", b"{\r"))
    if len(content) > _MAX_DOCUMENT:
        if is_one_value:
            raise InputError(f"{path} is one JSON value of over {format_bytes(_MAX_DOCUMENT)}. Save it as JSON Lines.")
        return None
    try:
        return json.loads("".join(text_blocks(path, encoding)) if encoding else content, **_NUMBERS_AS_TEXT)
    except UnicodeError:
        return None  # the reader of lines says where
    except (ValueError, RecursionError) as error:
        if is_one_value:
            raise InputError(f"{path} is no valid JSON ({error}). Write it again.") from None
        return None


def _records_in(document: dict[str, object], path: Path, is_record: Callable[[list[str]], bool]) -> object:
    """Return an object's one list of records, or of wanted ones, or None if the object may be a record itself."""
    lists = dict(_lists_of_records(document))
    wanted = {key: records for key, records in lists.items() if is_record(list(records[0]))}
    plain_keys = [key for key, value in document.items() if not isinstance(value, list | dict)]
    if is_record(plain_keys):
        if wanted:
            cure = "Save that list by itself, or for the one record, name the file .jsonl."
            raise InputError(f"{path} may be one record, or hold records under {examples(wanted)}. {cure}")
        return None
    lists = wanted or lists
    if len(lists) > 1:
        raise InputError(f"{path} has several lists of records, under {examples(lists)}. Save one by itself.")
    if lists:
        return next(iter(lists.values()))
    if len(document) > 1 and all(_cell(value).startswith(NESTED) for value in document.values()):
        raise InputError(f"{path} holds columns, and no records. {_RECORDS}")
    return None


def _lists_of_records(document: dict[str, object], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each list of records with its dotted key, down to the third level."""
    for key, value in document.items():
        if _is_records(value):
            yield prefix + key, value
        elif isinstance(value, dict) and prefix.count(".") < 2:
            yield from _lists_of_records(value, f"{prefix}{key}.")


def _is_records(value: object) -> bool:
    return isinstance(value, list) and len(value) > 0 and all(isinstance(entry, dict) for entry in value)


def read_json_lines(path: Path, encoding: str | None) -> Cells:
    """Read one JSON object a line."""
    damaged: list[tuple[int, str]] = []

    def chunks() -> Iterator[Records]:
        lines = text_lines(path, encoding)
        while chunk := list(islice(lines, _CHUNK_LINES)):
            records = _decode_objects(chunk)
            damaged.extend(
                (number, f"not a JSON object. {_JSON_LINES}") for number, _ in chunk if number not in records
            )
            yield records

    return replace(_cells_of(chunks(), path), damaged=damaged)


def _cells_of(chunks: Iterable[Records], path: Path) -> Cells:
    """Return a column for every name that any record has."""
    columns: dict[str, list[pa.Array]] = {}
    numbers: list[np.ndarray] = []  # of each chunk's records
    row_count = 0
    value_count = 0
    for chunk in filter(None, chunks):
        records = list(map(_unwrapped, chunk.values()))
        names = dict.fromkeys(name for record in records for name in record)
        row_count += len(records)
        value_count += sum(map(len, records))
        _check_density(len(columns.keys() | names), row_count, value_count, path, last_line=max(chunk))
        for name in names:
            if name not in columns:
                columns[name] = [pa.repeat("", len(earlier)) for earlier in numbers]
        for name, arrays in columns.items():
            arrays.append(_column_of(records, name, path))
        numbers.append(np.array(list(chunk), dtype=int))
    if not columns:
        raise InputError(f"{path} has no records. {_JSON_LINES} {_RECORDS}")
    return Cells([pa.chunked_array(arrays) for arrays in columns.values()], np.concatenate(numbers), list(columns))


def _unwrapped(record: dict[str, object]) -> dict[str, object]:
    """Return the inner record of `{"row": {...}}`, which holds nothing else, and any other as it is."""
    inner = next(iter(record.values()), None)
    return inner if len(record) == 1 and isinstance(inner, dict) else record


def _decode_objects(lines: list[tuple[int, str]]) -> Records:
    """Return the lines that are JSON objects."""
    decoder = json.JSONDecoder(**_NUMBERS_AS_TEXT)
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
