"""Rows with more or fewer cells than the others. They are sound where the cells that are used cannot have moved."""

import csv
import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oomkit.data.delimited import Cells
from oomkit.support.messages import log, quoted

_MAX_OTHER_WIDTHS = 2  # lines of many lengths are lists, and no table
_HABIT = 0.05  # a share of the rows
_FEWEST_OF_A_HABIT = 3
_SAMPLE_ROWS = 10_000

Rows = dict[int, list[str]]  # the cells of ragged rows, by their line


def with_sound_rows(cells: Cells, name: str, needed: int | None, explicit: bool) -> Cells:
    """Take the ragged rows whose first `needed` cells can be trusted into the table, and count the rest as damaged.

    None stands for all the cells. `explicit` says that the user has chosen the columns.
    """
    rows = {line: _split(text, cells) for line, text in cells.ragged}
    sound = _sound_rows(cells, rows, needed, explicit)
    faults = [(line, _fault(text, len(rows[line]), cells)) for line, text in cells.ragged if line not in sound]
    cells = replace(cells, ragged=[], damaged=cells.damaged + faults)
    if not sound:
        return cells
    log.info("%s: %s row(s) have another number of cells, past those that are used.", name, f"{len(sound):,}")
    return _with_rows(cells, sound)


def _fault(text: str, count: int, cells: Cells) -> str:
    """Say what is wrong with a ragged row of so many cells, and how to mend it."""
    width = len(cells.columns)
    quote = f"put quotes around a cell that holds {quoted(cells.separator)}"
    if count == width:  # as the header has it, while most rows are shorter
        cure = f"If they have not, fill up the shorter rows with empty cells; otherwise {quote}."
        return f"the cells of the row {quoted(text)} seem to have moved. {cure}"
    cure = f"Complete the row, or {quote}."
    if cells.names is None and count == width + 1:
        cure += " If it has a last column that the others leave off, add a header that names all the columns."
    return f"{quoted(text)} does not have the {width} cells of the other rows. {cure}"


def _sound_rows(cells: Cells, rows: Rows, needed: int | None, explicit: bool) -> Rows:
    """Return the ragged rows that can be trusted."""
    widths = set(map(len, rows.values()))
    if not needed or len(widths) > _MAX_OTHER_WIDTHS:
        return {}
    is_sound = _test_of_soundness(cells, rows, needed, explicit)
    return {line: row for line, row in rows.items() if len(row) >= needed and is_sound(row)}


def _test_of_soundness(cells: Cells, rows: Rows, needed: int, explicit: bool) -> Callable[[list[str]], bool]:
    """Return the test by which a row's first `needed` cells are known not to have moved."""
    width = len(cells.columns)
    if cells.names and needed < width and _often_lacks_last(cells, rows):
        is_in_place = _test_of_place(cells, width - 1)
        return lambda row: len(row) == width - 1 and is_in_place(row)
    if cells.separator == "\t":  # no value holds a tab
        return lambda row: explicit or needed < width < len(row)
    if cells.separator == " " and explicit:  # a name with a space would move the cells after it
        return lambda row: all(map(_has_digit, row[:needed]))
    if needed < width and _only_last_is_prose(cells):
        return lambda row: len(row) > width and " " not in "".join(row[: width - 1])
    return lambda row: False


def _often_lacks_last(cells: Cells, rows: Rows) -> bool:
    """Tell whether so many rows are one cell short that it is the writer's habit, and no damage."""
    short = sum(len(row) == len(cells.columns) - 1 for row in rows.values())
    return short >= max(_HABIT * (len(cells.lines) + len(cells.ragged)), _FEWEST_OF_A_HABIT)


def _test_of_place(cells: Cells, count: int) -> Callable[[list[str]], bool]:
    """Return the test of whether a row's first cells are each of a kind that its column has, as moved ones are not."""
    kinds = [set(map(_kind, column[:_SAMPLE_ROWS].to_pylist())) for column in cells.columns[:count]]
    if kinds[-1] == {_kind("")}:  # from a separator at the end of each line
        kinds.pop()
    return lambda row: all(_kind(cell) in own for cell, own in zip(row, kinds, strict=False))


def _kind(cell: str) -> tuple[bool, ...]:
    """Tell apart empty cells, words, codes, numbers, and numbers as long as a time stamp."""
    has_letter = re.search(r"[^\W\d]", cell) is not None
    is_code = _has_digit(cell) and " " not in cell
    is_stamp = cell.isdecimal() and len(cell) > 8
    return not cell, has_letter, is_code, is_stamp


def under_wider_header(cells: Cells, names_wanted: Callable[[list[str]], bool]) -> Cells:
    """Take a title for the header, if it names last columns that most rows leave off.

    Its first cells must name the columns that are wanted, or else be words above other values, with some longer rows.
    """
    width = len(cells.columns)
    titles = [_split(text, cells) for _, text in cells.titles]
    wider = [place for place, title in enumerate(titles) if len(title) > width]
    if cells.separator == " " or not wider:  # between spaces, a name with one makes a longer row too
        return cells
    is_in_place = _test_of_place(cells, width)
    named = [place for place in wider if names_wanted(titles[place][:width])]
    unlike_rows = [place for place in wider if _are_names(titles[place]) and not is_in_place(titles[place])]
    if not named and not unlike_rows:
        return cells
    place = (named or unlike_rows)[-1]
    header = titles[place]
    usual_start = cells.row(0)[:-1]
    odd = [*cells.titles[place + 1 :], *cells.ragged]  # a longer first row has been taken for a title too
    rows = {line: _split(text, cells) for line, text in odd}
    longer = {
        line: row
        for line, row in rows.items()
        if width < len(row) <= len(header)
        and (is_in_place(row) or (named and not is_in_place([*usual_start, row[-1]])))  # a move would end so
    }
    if not named and not longer:
        return cells
    empty = pa.chunked_array([pa.repeat("", len(cells.lines))])
    widened = replace(
        cells,
        columns=[*cells.columns, *[empty] * (len(header) - width)],
        names=header,
        titles=cells.titles[:place],
        ragged=[(line, text) for line, text in odd if line not in longer],
    )
    return _with_rows(widened, longer) if longer else widened


def _are_names(row: list[str]) -> bool:
    return all(cell and not cell.isdecimal() for cell in row)


def _with_rows(cells: Cells, rows: Rows) -> Cells:
    """Insert rows at their lines, each cut or padded to the table's width."""
    width = len(cells.columns)
    fitted = [(row + [""] * width)[:width] for row in rows.values()]
    added_columns = zip(*fitted, strict=True)
    lines = np.concatenate([cells.lines, list(rows)])
    order = np.argsort(lines)
    columns = [
        pa.chunked_array([*column.chunks, pa.array(added, column.type)]).take(order)
        for column, added in zip(cells.columns, added_columns, strict=True)
    ]
    return replace(cells, columns=columns, lines=lines[order])


def _split(text: str, cells: Cells) -> list[str]:
    try:
        row = next(csv.reader([text], delimiter=cells.separator)) if cells.quoting else text.split(cells.separator)
    except csv.Error:
        return []
    return [cell.strip() for cell in row]


def _has_digit(cell: str) -> bool:
    return bool(re.search(r"\d", cell))


def _only_last_is_prose(cells: Cells) -> bool:
    """Tell whether most cells of the last column have a space, and none of the others'."""
    *others, last = (pc.mean(pc.match_substring(column[:1000], " ")).as_py() or 0 for column in cells.columns)
    return last > 0.5 and not any(others)
