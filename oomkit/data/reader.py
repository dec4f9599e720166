"""The one table reader: from a file or a frame to the columns that a case asks for."""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oomkit.data.columns import Role, Unassigned, assign, columns_as_trained, distinct_labels, required_roles
from oomkit.data.damage import NoTable, leave_out
from oomkit.data.delimited import Cells, read_delimited
from oomkit.data.frames import is_frame, to_arrow
from oomkit.data.headers import TOP_ROWS, below_header
from oomkit.data.ragged import with_sound_rows
from oomkit.data.records import NESTED, from_arrow, read_json, read_json_lines, read_parquet
from oomkit.data.settings import Settings
from oomkit.data.table import Table
from oomkit.data.text import WORKBOOKS, extension, open_bytes, text_lines
from oomkit.data.workbooks import read_workbook
from oomkit.support.messages import InputError, examples

Source: TypeAlias = str | PathLike[str] | pa.Table | Sequence[object]
_FLATTEN = "Fields inside an object are not read: flatten the records, as pandas.json_normalize does."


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
        """Read delimited text, JSON, Parquet or a workbook, or take a frame, an Arrow table or a list of rows.

        Args:
            source: the file's path, or the table itself.
            roles: the columns that are wanted.
            known: ids that the first column is expected to have, which help to tell a header from data.
            quiet: whether to leave `Table.announce` to the caller, which finds roles for further columns first.
            uses_all: whether the caller gives every column a role, so that no ragged row can be trusted.
        """
        name, unit, cells = _read_cells(source, self, roles, known)
        reading = self._with_trained_columns(cells, unit, roles)
        try:
            cells = below_header(cells, name, unit, roles, reading, known)
            width = _width(cells)
            header = None if cells.names is None else cells.names[:width]
            positions = assign(roles, header, width, reading.columns, name, f"{self.prefix}columns")
        except InputError as error:
            _without_damage(cells, name, None, reading)  # raises for damaged rows, which are the likelier cause
            if any(column[:1].to_pylist() == [NESTED] for column in cells.columns):
                error.args = (f"{error} {_FLATTEN}",)
            elif isinstance(error, Unassigned) and not uses_all and not any(role.prose for role in roles):
                _look_ahead(error, cells, reading)
            raise
        needed = None if uses_all else max(positions.values()) + 1
        cells = _without_damage(cells, name, needed, reading)

        labels = distinct_labels(header) if header else [str(position) for position in range(width)]
        table = Table(
            source=name,
            columns={},
            lines=cells.lines,
            spare=dict(zip(labels, cells.columns, strict=False)),
            reading=reading,
            unit=unit,
            has_header=bool(header),
            set_aside=list(cells.unreadable),
            is_file=isinstance(source, str | PathLike),
            order=labels,
        )
        for role, position in positions.items():
            table.assign(role, labels[position])
        _check_not_nested(table, roles)
        _check_header_not_repeated(table)
        if not quiet:
            table.announce()
        return table

    def _with_trained_columns(self, cells: Cells, unit: str, roles: Sequence[Role]) -> "ReadOptions":
        """Take the training file's columns, if none are set and these cells have them. A list of rows has its own."""
        is_list = cells.names is None and unit == "row"
        if self.columns or not self.trained_columns or is_list or not len(cells.lines):
            return self
        top_rows = cells.first_rows(TOP_ROWS) if cells.names is None else [cells.names]
        return self._replace(columns=columns_as_trained(self.trained_columns, roles, top_rows))


def read_table(source: Source, roles: Sequence[Role], *, known: pa.Array | None = None, **settings: Any) -> Table:
    """Read a table, and find the column of each role. What the settings leave open is worked out from the file.

    Args:
        source: the path of delimited text, JSON, Parquet or a workbook; or a frame, an Arrow table or a list
            of rows.
        roles: the columns that are wanted, in the order that a table without a header has them.
        known: ids that the first column is expected to have, which help to tell a header from data.
        **settings: any of the following.
            columns: the name or 0-based position of each role's column.
            encoding: the code page of a file that is not in Unicode.
            header: whether the first row is a header.
            prefix: what messages put before the name of a setting. It is `data.`, and empty for `predict`.
            skip_bad: whether damaged rows are left out, and not refused.
            layout: the name of a case's own format. A plain table has no use for it.
            time_format: the `strptime` pattern of the times.
            sanity_checks: whether unlikely data is refused.
            ignore: the columns that `Table.drop_ignored` sets aside.
            separator: the character between cells. A space stands for any run of blanks.
            trained_columns: the training file's `columns`, taken if `columns` is unset and this table has them.
    """
    return ReadOptions(**settings).table(source, roles, known)


def _read_cells(
    source: Source, reading: ReadOptions, roles: Sequence[Role], known: pa.Array | None
) -> tuple[str, str, Cells]:
    """Return the source's name, what its rows are counted in, and its cells."""
    if source is None:
        key = "input" if reading.is_predicting else "data.train"
        raise InputError(f"There is no table to read. Name one in {key}=.")
    if is_frame(source):
        return "the input", "row", from_arrow(to_arrow(source))
    if not isinstance(source, str | PathLike):
        return "the input", "row", _from_rows(source)
    path = Path(source)
    with open_bytes(path) as file:
        head = file.read(64)
    if head.startswith(b"PAR1") or extension(path) == ".parquet":
        keep_nested = any(role.expected or role.listed for role in roles)
        return str(path), "row", read_parquet(path, keep_nested)
    starts_with_records = re.match(rb'(\xef\xbb\xbf)?\s*\[\s*\{\s*"', head)
    may_be_one_value = starts_with_records or extension(path) == ".json"
    is_record = partial(_names_several_roles, roles)
    if may_be_one_value and (cells := read_json(path, reading.encoding, is_record)):
        return str(path), "record", cells
    return str(path), "line", _read_lines(path, head, reading, roles, known)


def _names_several_roles(roles: Sequence[Role], names: list[str]) -> bool:
    return sum(role.matches(*names) for role in roles) > 1


def _from_rows(source: Sequence[object]) -> Cells:
    """Return the cells of a list of tuples, or of single values."""
    if not isinstance(source, Iterable):
        raise InputError(f"{source!r} is no table. Give a path, a frame, an Arrow table, or a list of rows.")
    rows = [row if isinstance(row, list | tuple | np.ndarray) else [row] for row in source]
    widths = {len(row) for row in rows}
    if len(widths) != 1 or any(isinstance(cell, dict) for cell in rows[0]):
        raise InputError("The input must be a path, a frame, an Arrow table, or a list of tuples of one length.")
    columns = []
    for values in zip(*rows, strict=True):
        texts = ["" if value is None else str(value).strip() for value in values]
        columns.append(pa.chunked_array([texts]))
    return Cells(columns, np.arange(1, len(rows) + 1))


def _read_lines(path: Path, head: bytes, reading: ReadOptions, roles: Sequence[Role], known: pa.Array | None) -> Cells:
    """Read a workbook, JSON Lines or delimited text. `head` is the file's first bytes."""
    prose = any(role.prose for role in roles)
    if extension(path) in WORKBOOKS:
        return read_workbook(path, prose)
    starts_with_object = head.lstrip(b"\xef\xbb\xbf \r\n").startswith(b'{"')
    if starts_with_object or extension(path) in (".jsonl", ".ndjson", ".json"):
        return read_json_lines(path, reading.encoding)
    if known is not None and len(roles) == 1 and _has_known_id_with_space(path, reading.encoding, known):
        numbers, lines = zip(*text_lines(path, reading.encoding), strict=True)
        return Cells([pa.chunked_array([lines])], np.array(numbers))
    return read_delimited(path, reading.encoding, len(required_roles(roles)), prose, reading.separator)


def _has_known_id_with_space(path: Path, encoding: str | None, known: pa.Array) -> bool:
    """Tell whether one of the first lines is a known id such as `John Smith`, which must not be split."""
    spaced = [line for _, line in islice(text_lines(path, encoding), 200) if " " in line]
    if not spaced:
        return False
    return bool(pc.any(pc.is_in(known, pa.array(spaced, known.type))).as_py())


def _width(cells: Cells) -> int:
    """Count the columns, without the empty ones that come of a separator at the end of every line."""
    width = len(cells.columns)
    while width > 1:
        is_named = cells.names and cells.names[width - 1]
        if is_named or not pc.all(pc.equal(cells.columns[width - 1], "")).as_py():
            break
        width -= 1
    return width


def _without_damage(cells: Cells, name: str, needed: int | None, reading: ReadOptions) -> Cells:
    """Take in the ragged rows whose first `needed` cells are sound, and refuse or skip the damaged rows."""
    if cells.ragged:
        cells = with_sound_rows(cells, name, needed, explicit=bool(reading.columns))
    if cells.damaged:
        line, problem = min(cells.damaged)
        lines = sorted(number for number, _ in cells.damaged)
        leave_out(f"{name}, line {line}: {problem}", lines, len(cells.lines) + len(lines), reading.skip_bad, NoTable)
    return cells


def _look_ahead(error: Unassigned, cells: Cells, reading: ReadOptions) -> None:
    """Say what else the user's choice of ids may need, and let a trial go on with columns that could be those."""
    names = cells.names or []
    with_gaps = [place for place in error.spare if pc.any(pc.equal(cells.columns[place], "")).as_py()]
    if with_gaps and not reading.skip_bad:
        gaps = examples(names[place] for place in with_gaps)
        error.args = (f"{error} If you choose one with empty cells ({gaps}), add {reading.prefix}skip_bad=true.",)
    full = [place for place in error.spare if place not in with_gaps]
    chosen = list(error.found.values())
    if len(full) >= chosen.count(None):
        error.passed_by(columns=[full.pop(0) if place is None else place for place in chosen])


def _check_not_nested(table: Table, roles: Sequence[Role]) -> None:
    """Refuse an object, bytes or a list in a role's cell. A `listed` role may hold a list of texts."""
    for role in roles:
        if role.name not in table:
            continue
        column = table.columns[role.name]
        is_nested = np.asarray(pc.equal(column, NESTED) if role.listed else pc.starts_with(column, NESTED))
        if is_nested.any():
            where = table.where(int(is_nested.argmax()))
            raise InputError(f"{where}: the {role.name} is a list, an object or bytes. Give a text. {_FLATTEN}")


def _check_header_not_repeated(table: Table) -> None:
    if table.unit != "line" or len(table.headers) < 2:
        return
    equals_header = [np.asarray(pc.equal(table.columns[role], header)) for role, header in table.headers.items()]
    is_header = np.logical_and.reduce(equals_header)
    if is_header.any():
        raise InputError(f"{table.where(int(is_header.argmax()))}: the header appears again. Remove that line.")
