"""The one table reader: from a file or a frame to the columns that a case asks for."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oomkit.data.columns import (
    Columns,
    Role,
    assign,
    columns_as_trained,
    distinct_labels,
    ends_in_totals,
    has_header,
    starts_with_numbered_pair,
    titles_above_header,
)
from oomkit.data.damage import NoRows, NoTable, leave_out
from oomkit.data.delimited import Cells, read_delimited
from oomkit.data.frames import is_frame, to_arrow
from oomkit.data.ragged import with_sound_rows
from oomkit.data.records import NESTED, from_arrow, read_json_lines, read_parquet
from oomkit.data.settings import Settings
from oomkit.data.table import Table
from oomkit.data.text import WORKBOOKS, extension, open_bytes, text_lines
from oomkit.data.workbooks import read_workbook
from oomkit.support.messages import InputError, examples, log, quoted

Source: TypeAlias = str | PathLike[str] | pa.Table | Sequence[Any]


class ReadOptions(Settings):
    """The user's settings for reading files, with the way to read a table under them."""

    def table(
        self,
        source: Source,
        roles: Sequence[Role],
        known: pa.Array | None = None,
        quiet: bool = False,
        uses_all: bool = False,
    ) -> Table:
        """Read delimited text, JSON Lines, Parquet or a workbook, or take a frame, an Arrow table or a list of rows.

        `known` holds ids that the first column is expected to have, which helps to tell a header from data. A caller
        that finds roles for further columns is `quiet`, and calls `Table.announce` after that. One that gives every
        column a role says `uses_all`.
        """
        name, unit, cells = _read_cells(source, self, roles, known)
        reading = self._fitted_to(cells, unit, roles)
        try:
            cells = _below_header(cells, name, unit, roles, reading, known)
            width = _width(cells)
            names = cells.names and cells.names[:width]
            positions = assign(roles, names, width, reading.columns, name, f"{self.prefix}columns")
        except InputError:
            _without_damage(cells, name, None, reading)  # the likelier cause
            raise
        cells = _without_damage(cells, name, None if uses_all else max(positions.values()) + 1, reading)

        labels = distinct_labels(names) if names else [str(position) for position in range(width)]
        spare = dict(zip(labels, cells.columns, strict=False))
        table = Table(name, {}, cells.lines, spare, reading, unit, bool(names))
        table.set_aside, table.is_file = list(cells.unreadable), isinstance(source, str | PathLike)
        table.order = labels
        for role, position in positions.items():
            table.assign(role, labels[position])
        _check_cells(table, roles)
        if not quiet:
            table.announce()
        return table

    def _fitted_to(self, cells: Cells, unit: str, roles: Sequence[Role]) -> "ReadOptions":
        """Take the training file's columns, if none are set and these cells have them. A list of rows has its own."""
        is_list = cells.names is None and unit == "row"
        if self.columns or not self.trained_columns or is_list or not len(cells.lines):
            return self
        if cells.names is not None:
            top_rows = [cells.names]
        else:
            top_rows = [[column[row].as_py() for column in cells.columns] for row in range(min(len(cells.lines), 4))]
        return self._replace(columns=columns_as_trained(self.trained_columns, roles, top_rows))


def read_table(source: Source, roles: Sequence[Role], *, known: pa.Array | None = None, **settings: Any) -> Table:
    """Read a table with these `ReadOptions`. What is not set, such as `columns` or `header`, is worked out."""
    return ReadOptions(**settings).table(source, roles, known)


def _below_header(
    cells: Cells, name: str, unit: str, roles: Sequence[Role], reading: ReadOptions, known: pa.Array | None
) -> Cells:
    """Return the rows of data, named by the header if there is one."""
    header, is_delimited = reading.header, cells.names is None and unit == "line"
    if is_delimited and header is not False:
        cells = _without_titles(cells, roles, reading.columns, known)
        header = header or _has_header(cells, roles, reading.columns, known, reading.prefix)
    if header and cells.names is None:
        cells = replace(_from_row(cells, 1), names=[column[0].as_py() for column in cells.columns])
    _report_titles(cells, name, roles)
    if not len(cells.lines):
        raise NoRows(f"{name} has a header, but no rows of data. Is it the right file?")
    if is_delimited and ends_in_totals(cells.columns):
        raise InputError(
            f"{name}, line {cells.lines[-1]}: this looks like a row of totals. Remove it, or if it is data, move it up."
        )
    return cells


def _width(cells: Cells) -> int:
    """Count the columns, without the empty ones that come of a separator at the end of every line."""
    width, names = len(cells.columns), cells.names
    while width > 1 and not (names and names[width - 1]) and pc.all(pc.equal(cells.columns[width - 1], "")).as_py():
        width -= 1
    return width


def _without_damage(cells: Cells, name: str, needed: int | None, reading: ReadOptions) -> Cells:
    if cells.ragged:
        cells = with_sound_rows(cells, name, needed, explicit=bool(reading.columns))
    if damaged := sorted(cells.damaged):
        first, lines = f"{name}, line {damaged[0][0]}: {damaged[0][1]}", [line for line, _ in damaged]
        leave_out(first, lines, len(cells.lines) + len(lines), reading.skip_bad, NoTable)
    return cells


def _check_cells(table: Table, roles: Sequence[Role]) -> None:
    for role in (role for role in roles if role.name in table):
        column = table.columns[role.name]
        if (nested := np.asarray((pc.equal if role.listed else pc.starts_with)(column, NESTED))).any():
            where = table.where(int(nested.argmax()))
            raise InputError(f"{where}: the {role.name} is a list, an object or bytes. Give a text.")
    if table.unit == "line" and len(table.headers) > 1:
        same = [np.asarray(pc.equal(table.columns[role], header)) for role, header in table.headers.items()]
        if (repeats := np.logical_and.reduce(same)).any():
            raise InputError(f"{table.where(int(repeats.argmax()))}: the header appears again. Remove that line.")


def _from_row(cells: Cells, row: int) -> Cells:
    return replace(cells, columns=[column.slice(row) for column in cells.columns], lines=cells.lines[row:])


def _without_titles(cells: Cells, roles: Sequence[Role], columns: Columns | None, known: pa.Array | None) -> Cells:
    """Set aside the titles that happen to have as many cells as a row."""
    count = titles_above_header(cells.columns, roles, columns)
    # One word proves little, unless the ids are known and neither it nor what stands above it is one.
    are_ids = known is not None and pc.any(pc.is_in(cells.columns[0][: count + 1], known)).as_py()
    below = [column[count].as_py() for column in cells.columns]
    words = sum(not role.optional or role.find(below) is not None for role in roles)
    if are_ids or (known is None and words < 2):
        return cells
    titles = [(int(cells.lines[row]), " ".join(cell[row].as_py() for cell in cells.columns)) for row in range(count)]
    return replace(_from_row(cells, count), titles=(*cells.titles, *titles))


def _has_header(
    cells: Cells, roles: Sequence[Role], columns: Columns | None, known: pa.Array | None, prefix: str
) -> bool:
    first = pa.array([column[0].as_py() for column in cells.columns[: sum(not role.optional for role in roles)]])
    if known is not None and not columns and pc.all(pc.is_in(first.cast(known.type), known)).as_py():
        return False
    if has_header(cells.columns, roles, columns):
        return True
    if numbered := starts_with_numbered_pair(cells.columns):
        log.warning("Taking %s for a header. If it is data, set %sheader=false.", examples(first.to_pylist()), prefix)
    return numbered


def _report_titles(cells: Cells, name: str, roles: Sequence[Role]) -> None:
    for line, text in cells.titles:
        is_header = all(role.optional or role.find(re.split(r"[\s,;|]+", text)) is not None for role in roles)
        if cells.names is None and (is_header or re.search(r"\d", text)):  # a header or a row that is a cell short
            raise NoTable(
                f"{name}, line {line}: {quoted(text)} does not have the {len(cells.columns)} cells of the rows below. "
                "Complete it, or start it with # if it is a title."
            )
        log.info("%s: skipped the title on line %d, %s.", name, line, quoted(text))


def _read_cells(
    source: Source, reading: ReadOptions, roles: Sequence[Role], known: pa.Array | None
) -> tuple[str, str, Cells]:
    """Return the source's name, what its rows are counted in, and its cells."""
    encoding, keep_nested = reading.encoding, any(role.expected or role.listed for role in roles)
    if source is None:
        raise InputError(f"There is no table to read. Name one in {'data.train' if reading.prefix else 'input'}=.")
    if is_frame(source):
        return "the input", "row", from_arrow(to_arrow(source))
    if not isinstance(source, str | PathLike):
        rows = [row if isinstance(row, list | tuple | np.ndarray) else [row] for row in source]
        if len({len(row) for row in rows}) != 1 or any(isinstance(cell, dict) for cell in rows[0]):
            raise InputError("The input must be a path, a frame, an Arrow table, or a list of tuples of one length.")
        columns = [
            pa.chunked_array([["" if cell is None else str(cell).strip() for cell in column]])
            for column in zip(*rows, strict=True)
        ]
        return "the input", "row", Cells(columns, np.arange(1, len(rows) + 1))
    path = Path(source)
    with open_bytes(path) as file:
        head = file.read(64)
    if head.startswith(b"PAR1") or extension(path) == ".parquet":
        return str(path), "row", read_parquet(path, keep_nested)
    if extension(path) in WORKBOOKS:
        return str(path), "line", read_workbook(path, any(role.prose for role in roles))
    if extension(path) in (".jsonl", ".ndjson", ".json") or head.lstrip(b"\xef\xbb\xbf \r\n").startswith(b'{"'):
        return str(path), "line", read_json_lines(path, encoding)
    if known is not None and len(roles) == 1:  # `John Smith` is one id, if the model knows it
        first = pa.array([line for _, line in islice(text_lines(path, encoding), 200) if " " in line], known.type)
        if len(first) and pc.any(pc.is_in(known, first)).as_py():
            numbers, lines = zip(*text_lines(path, encoding), strict=True)
            return str(path), "line", Cells([pa.chunked_array([lines])], np.array(numbers))
    required = sum(not role.optional for role in roles)
    return (
        str(path),
        "line",
        read_delimited(path, encoding, required, any(role.prose for role in roles), reading.separator),
    )
