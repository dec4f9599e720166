"""Telling a table's data from its header, from the titles above that, and from a last row of totals."""

import re
from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from oomkit.data.columns import Columns, Role, normalised, required_roles
from oomkit.data.damage import NoRows, NoTable
from oomkit.data.delimited import Cells
from oomkit.data.ragged import under_wider_header
from oomkit.data.settings import Settings
from oomkit.support.messages import InputError, examples, log, quoted

TOP_ROWS = 4  # among which a header is looked for
_SAMPLE_ROWS = 1000
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)
_WORD_WITH_DIGIT = re.compile(r"\S*\d\S*")
_TOTAL = re.compile(r"((grand )?totals?|gesamt|summe|итого|всего):?", re.IGNORECASE)


def below_header(
    cells: Cells, name: str, unit: str, roles: Sequence[Role], reading: Settings, known: pa.Array | None
) -> Cells:
    """Return the rows of data, with their columns named by the header if there is one.

    `known` holds ids that the first column is expected to have. A row that starts with one is data.
    """
    is_delimited = cells.names is None and unit == "line"
    has_header = reading.header
    may_have_header = is_delimited and has_header is not False
    if may_have_header and cells.titles and not _starts_with_header(cells, roles):
        cells = under_wider_header(cells, lambda title: _names_wanted(title, roles, reading.columns))
    if may_have_header and cells.names is None:
        cells = _without_titles(cells, roles, reading.columns, known)
        if not has_header:
            has_header = _detect_header(cells, roles, reading, known)
    if has_header and cells.names is None:
        cells = replace(_from_row(cells, 1), names=cells.row(0))
    _report_titles(cells, name, roles)
    if not len(cells.lines):
        raise NoRows(f"{name} has a header, but no rows of data. Is it the right file?")
    if is_delimited and _ends_in_totals(cells):
        raise InputError(
            f"{name}, line {cells.lines[-1]}: this looks like a row of totals. Remove it, or if it is data, move it up."
        )
    return cells


def _from_row(cells: Cells, row: int) -> Cells:
    return replace(cells, columns=[column.slice(row) for column in cells.columns], lines=cells.lines[row:])


def _names_all_required(row: Sequence[str], roles: Sequence[Role]) -> bool:
    return all(role.matches(*row) for role in required_roles(roles))


def _names_wanted(row: Sequence[str], roles: Sequence[Role], chosen: Columns | None) -> bool:
    """Tell whether a row has the names that the user has chosen, or else a usual one for each role."""
    chosen_names = {normalised(name) for name in chosen or () if isinstance(name, str)}
    return chosen_names <= set(map(normalised, row)) if chosen_names else _names_all_required(row, roles)


def _without_titles(cells: Cells, roles: Sequence[Role], chosen: Columns | None, known: pa.Array | None) -> Cells:
    """Set aside the titles that happen to have as many cells as a row, as `Clicks, March` has two."""
    count = _count_titles(cells, roles, chosen)
    # A header of one word proves little, unless the ids are known and neither it nor what stands above it is one.
    if known is None:
        header = cells.row(count)
        words = sum(not role.optional or role.matches(*header) for role in roles)
        if words < 2:
            return cells
    elif pc.any(pc.is_in(cells.columns[0][: count + 1], known)).as_py():
        return cells
    titles = [(int(cells.lines[row]), " ".join(cells.row(row))) for row in range(count)]
    return replace(_from_row(cells, count), titles=(*cells.titles, *titles))


def _count_titles(cells: Cells, roles: Sequence[Role], chosen: Columns | None) -> int:
    """Return how many rows stand above a header that names every column needed, or 0 if there is no such header."""
    for number, row in enumerate(cells.first_rows(TOP_ROWS)):
        if _names_wanted(row, roles, chosen):
            return number
        if _NUMBER.fullmatch(row[0]):
            break
    return 0


def _report_titles(cells: Cells, name: str, roles: Sequence[Role]) -> None:
    """Log the skipped titles. Without a header, refuse one that may be a header or a row that is a cell short."""
    for line, text in cells.titles:
        may_be_header = _names_all_required(re.split(r"[\s,;|]+", text), roles)
        may_be_row = re.search(r"\d", text)
        if cells.names is None and (may_be_header or may_be_row):
            raise NoTable(
                f"{name}, line {line}: {quoted(text)} does not have the {len(cells.columns)} cells of the rows below. "
                "Complete it, or start it with # if it is a title."
            )
        log.info("%s: skipped the title on line %d, %s.", name, line, quoted(text))


def _detect_header(cells: Cells, roles: Sequence[Role], reading: Settings, known: pa.Array | None) -> bool:
    """Decide whether the first row is a header, and warn if that rests on a weak sign."""
    first = cells.row(0)[: len(required_roles(roles))]
    if known is not None and not reading.columns:
        are_known = pc.is_in(pa.array(first).cast(known.type), known)
        if pc.all(are_known).as_py():
            return False
    chooses_by_name = any(isinstance(column, str) for column in reading.columns or ())
    if chooses_by_name or _starts_with_header(cells, roles):
        return True
    if _starts_with_numbered_pair(cells):
        log.warning("Taking %s for a header. If it is data, set %sheader=false.", examples(first), reading.prefix)
        return True
    return False


def _starts_with_header(cells: Cells, roles: Sequence[Role]) -> bool:
    """Tell whether the first row has the usual names, or is of another kind than the rows below it."""
    first = cells.row(0)
    if _names_all_required(first, roles) or _is_pandas_default(first):
        return True
    if any(_NUMBER.fullmatch(cell) for cell in first):
        return False
    below = [column.slice(1, _SAMPLE_ROWS).to_pylist() for column in cells.columns]
    if any(map(_is_word_above_numbers, first, below)) or _are_words_above_sentences(first, below):
        return True
    # A user may be called `user`, but then is likely to appear again.
    names_a_role = any(role.matches(*first) for role in required_roles(roles))
    return names_a_role and not any(map(_repeats_first_cell, cells.columns))


def _is_pandas_default(row: list[str]) -> bool:
    """Tell whether a row is `,0,1,2`, which pandas writes for a frame without names."""
    return len(row) > 1 and row == ["", *map(str, range(len(row) - 1))]


def _is_word_above_numbers(word: str, values: list[str]) -> bool:
    """Tell whether a word stands above numbers, or above numbered ids, as `customer` does above C17, C4, C9."""
    if values and all(map(_NUMBER.fullmatch, values)):
        return True
    return len(values) > 2 and not re.search(r"\d", word) and all(map(_WORD_WITH_DIGIT.fullmatch, values))


def _are_words_above_sentences(first: list[str], below: list[list[str]]) -> bool:
    if len(below[0]) <= 2 or " " in "".join(first):
        return False
    return all(" " in value for values in below for value in values)


def _repeats_first_cell(column: pa.ChunkedArray) -> bool:
    return pc.any(pc.equal(column.slice(1), column[0].as_py())).as_py()


def _starts_with_numbered_pair(cells: Cells) -> bool:
    """Tell whether the first row is like `Person A,Person B` or `gene1,gene2`, above values named in another way."""
    first = cells.row(0)
    if len(first) < 2:
        return False
    one, two = map(normalised, first[:2])
    stem = one[:-1]
    if len(stem) < 3 or not stem.isalpha() or two[:-1] != stem:
        return False
    if {one[-1], two[-1]} not in ({"a", "b"}, {"1", "2"}):
        return False
    if not re.search(r"[\W_].$|[a-z][AB12]$", first[0]):  # `Jana` is a name, and `BRCA1` and `RELA` are symbols
        return False
    below = [value for column in cells.columns[:2] for value in column[1:_SAMPLE_ROWS].to_pylist()]
    return len(below) > 0 and not any(normalised(value).startswith(stem) for value in below)


def _ends_in_totals(cells: Cells) -> bool:
    """Tell whether the last row is a word such as `Total`, which no other row starts with, and then numbers."""
    word, *rest = cells.row(-1)
    if not rest or not _TOTAL.fullmatch(word):
        return False
    if not all(_NUMBER.fullmatch(cell) for cell in rest if cell):
        return False
    return pc.sum(pc.equal(cells.columns[0], word)).as_py() == 1
