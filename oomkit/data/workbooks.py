"""A sheet of an Excel or OpenDocument workbook as columns of strings."""

import csv
import io
import re
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING

from oomkit.data.delimited import Cells, parse
from oomkit.data.text import check_packing, open_bytes, split_sheet
from oomkit.support.messages import InputError, examples

if TYPE_CHECKING:
    from python_calamine import CalamineSheet

_CELLS_FREE = 2**22  # past these, a sheet may span one cell for each byte of its content
# A sheet's span is found by searching its XML, which is several times as quick as parsing it.
_XLSX_CELL = re.compile(rb"""[<:]c\s[^>]*?\br=["']([A-Z]{1,7})(\d{1,10})["'][^>/]*>""")  # <c r="B7">
_ODS_TAG = re.compile(rb"<table:(table|table-row|table-cell)(?=[\s/>])([^>]*)")
_ODS_REPEATS = re.compile(rb"""-repeated=["'](\d{1,10})""")


def read_workbook(path: Path, prose: bool) -> Cells:
    """Read a sheet through CSV, so that titles, blank rows and comments are treated as they are there."""
    sheet = _open_sheet(path)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_with_whole_numbers, sheet.to_python()))
    rows_above = sheet.start[0] if sheet.start else 0
    return parse(text.getvalue().encode(), path, rows_above, ",", quoting=True, width=sheet.width, prose=prose)


def _with_whole_numbers(row: Sequence[object]) -> list[object]:
    """Turn 7.0 into 7. A workbook keeps every number as a float, and an id too."""
    return [int(value) if isinstance(value, float) and value.is_integer() else value for value in row]


def _open_sheet(path: Path) -> "CalamineSheet":
    """Return the sheet that the path names, or else the only one with data."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with open_bytes(path) as file:
            size = _checked_size(file, path)
            file.seek(0)
            book = CalamineWorkbook.from_filelike(file)
        sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names}
    except (CalamineError, zipfile.BadZipFile, zlib.error, RuntimeError, OSError) as error:
        raise InputError(f"{path} is no readable workbook ({error}). Save it again.") from None
    filled = [name for name, sheet in sheets.items() if sheet.height]
    _, wanted = split_sheet(path)
    if wanted is None and len(filled) == 1:
        wanted = filled[0]
    if wanted is None or wanted not in filled:
        raise InputError(f"{path} has data in the sheets {examples(filled)}. Name one after the path: book.xlsx#NAME.")
    sheet = sheets[wanted]
    _check_span(path, sheet.height, sheet.width, size)
    return sheet


def _checked_size(file: IO[bytes], path: Path) -> int:
    """Return the size of the workbook's content, and refuse a sheet that spans far more cells than it fills.

    This comes before the library opens the file, since that sets memory aside for every cell that a sheet spans.
    """
    file_size = file.seek(0, io.SEEK_END)
    if not zipfile.is_zipfile(file):
        return file_size
    with zipfile.ZipFile(file) as archive:
        size = sum(member.file_size for member in archive.infolist())
        check_packing(path, file_size, size)
        for name in archive.namelist():
            span_of = _ods_span if name == "content.xml" else _xlsx_span
            rows, columns = span_of(archive.read(name))
            _check_span(path, rows, columns, size)
    return size


def _check_span(path: Path, rows: int, columns: int, size: int) -> None:
    if rows * columns > max(_CELLS_FREE, size):
        raise InputError(
            f"{path} has a sheet that spans {rows:,} rows and {columns:,} columns, nearly all of them empty. Delete "
            "the stray cell far from the table, or save the sheet as CSV."
        )


def _xlsx_span(xml: bytes) -> tuple[int, int]:
    """Return the last row and column with a value. A cell that has only a style is written `<c …/>`."""
    places = _XLSX_CELL.findall(xml)
    last_row = max((int(row) for _, row in places), default=0)
    columns = {letters for letters, _ in places}
    return last_row, max(map(_column_number, columns), default=0)


def _column_number(letters: bytes) -> int:
    """Return 1 for A, 26 for Z and 27 for AA."""
    number = 0
    for letter in letters:
        number = 26 * number + letter - ord("A") + 1
    return number


def _ods_span(xml: bytes) -> tuple[int, int]:
    """Return the last row and column with a value. Empty rows and cells are written once, with a count."""
    row = column = 0
    last_row = last_column = 0
    for tag, attributes in _ODS_TAG.findall(xml):
        count = _ODS_REPEATS.search(attributes)
        repeats = int(count[1]) if count else 1
        if tag == b"table":
            row = column = 0
        elif tag == b"table-row":
            row += repeats
            column = 0
        else:
            column += repeats
            if b"value-type" in attributes:
                last_row = max(last_row, row)
                last_column = max(last_column, column)
    return last_row, last_column
