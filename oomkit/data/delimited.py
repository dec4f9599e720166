"""Delimited text to columns of strings. The layout is worked out from the first lines, and Arrow parses the rest."""

import io
import re
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from oomkit.data.damage import NoRows
from oomkit.data.separators import choose_separator, fit_of, uses_double_colons
from oomkit.data.text import MAX_LINE, extension, text_blocks
from oomkit.support.messages import InputError, log

_COMMENT = re.compile(r"\s*([#%]|//)")
_SURE_COMMENT = re.compile(r"\s*([#%]+|//)(\s|$)")  # `#python` may be an id
_EXCEL_HINT = re.compile(r'"?sep=([ -~\t])"?\s*')  # Excel's way to name the separator
_UNIT_SEPARATOR = "\x1f"  # takes the place of `::`, since Arrow's separator is one character
_SAMPLE_LINES = 200
_MAX_TITLE_LINES = 5
_UNCLOSED = """a cell opens with a quote that does not close at the cell's end. \
Wrap the whole cell in quotes, and write each quote inside it twice ("")."""


@dataclass
class Cells:
    """A file's rows as text, before anything is known of what the columns mean."""

    columns: list[pa.ChunkedArray]
    lines: np.ndarray  # [rows], where each row starts in the file
    names: list[str] | None = None  # set by formats that name their columns; otherwise row 0 may be a header
    titles: tuple[tuple[int, str], ...] = ()  # lines above the table that are neither blank nor comments
    damaged: list[tuple[int, str]] = field(default_factory=list)  # lines that were left out, and what is wrong
    ragged: list[tuple[int, str]] = field(default_factory=list)  # lines of another width, and their text
    separator: str = ","
    quoting: bool = True
    unreadable: list[str] = field(default_factory=list)  # the names of columns that hold no text, and were left out

    def row(self, index: int) -> list[str]:
        return [column[index].as_py() for column in self.columns]

    def first_rows(self, count: int) -> list[list[str]]:
        return [self.row(index) for index in range(min(count, len(self.lines)))]


def read_delimited(path: Path, encoding: str | None, min_columns: int, prose: bool, separator: str | None) -> Cells:
    """Read a table of text. A `separator` of one space stands for any run of blanks, and None is worked out."""
    blocks = text_blocks(path, encoding)
    head = next(blocks, "").split("\n")
    start = _skip_top_comments(head, path)
    if hint := _EXCEL_HINT.fullmatch(head[start]):
        separator = hint[1]
        start += 1
    sample = [line for line in head[start : start + _SAMPLE_LINES] if _has_content(line)]
    if not separator:
        separator = choose_separator(sample, path, min_columns, prose)
        if separator == ";":
            _check_semicolons_separate(sample, path, min_columns)
    text = chain(["\n".join(head[start:])], blocks)

    if not prose and uses_double_colons(sample, separator, path, min_columns):
        body = b"".join(map(str.encode, text)).replace(b"::", _UNIT_SEPARATOR.encode())
        sample = [line.replace("::", _UNIT_SEPARATOR) for line in sample]
        width = fit_of(sample, _UNIT_SEPARATOR, quoting=False).width
        return parse(body, path, start, _UNIT_SEPARATOR, quoting=False, width=width, prose=prose)

    encode = _with_single_spaces if separator == " " else str.encode
    body = b"".join(map(encode, text))
    unclosed = _unclosed_quotes(body, separator, path)
    quoting = unclosed is not None
    if unclosed:
        body = _with_lines_blanked(body, unclosed)
    if quoting and separator != " ":
        body = _without_spaces_before_quotes(body, separator)
    width = fit_of(sample, separator, quoting).width
    cells = parse(body, path, start, separator, quoting, width, prose)
    if unclosed:
        cells.damaged += [(start + 1 + number, _UNCLOSED) for number in unclosed]
    return cells


def _check_semicolons_separate(sample: list[str], path: Path, min_columns: int) -> None:
    """Refuse rows of cells between commas that end in a semicolon, which would be read as one column."""
    only_at_end = sum(line.count(";") == 1 and line.rstrip().endswith(";") for line in sample)
    commas = fit_of(sample, ",")
    if only_at_end > len(sample) / 2 and commas.share > 0.5 and commas.width >= (2 if min_columns > 1 else 3):
        raise InputError(
            f"{path} has commas between its cells, but its rows end in a semicolon. Remove the semicolons."
        )


def _has_content(line: str) -> bool:
    return bool(line.strip()) and not _SURE_COMMENT.match(line)


def _skip_top_comments(head: list[str], path: Path) -> int:
    """Return the index of the first line that is neither blank nor a comment."""
    start = next((index for index, line in enumerate(head) if _has_content(line)), None)
    if start is None:
        raise NoRows(f"{path} has no rows. Is it the right file?")
    comments = sum(1 for line in head[:start] if line.strip())
    if comments:
        log.info("%s: skipped %d comment line(s) at the top.", path, comments)
    return start


def _with_single_spaces(block: str) -> bytes:
    """Turn columns that are aligned with any run of blanks into columns with one space between them."""
    if block.startswith(" ") or any(blanks in block for blanks in ("\t", "  ", " \n", "\n ")):
        block = re.sub(r"[ \t]+", " ", block)
        block = re.sub(r"(?m)^ | $", "", block)
    return block.encode()


def _unclosed_quotes(body: bytes, separator: str, path: Path) -> set[int] | None:
    """Return the lines, from 0, whose quoting is broken.

    Return None if the file has no quotes, or if they are just characters, as they often are between tabs.
    """
    if b'"' not in body:
        return None
    is_csv = separator in ",;"
    may_span_lines = is_csv or extension(path) != ".txt"
    character = rb'[^"]' if may_span_lines else rb'[^"\n]'
    mark = re.escape(separator.encode())
    opening = rb'(?m)(?:^|(?<=%s)) *"' % mark
    up_to_closing = rb'((?:%s|"")*+" *(?=%s|$))?' % (character, mark)

    unclosed = set()
    line = 0
    counted_to = 0
    for cell in re.finditer(opening + up_to_closing, body):
        content = cell[1]
        if content is None:
            if not is_csv:
                return None
            line += body.count(b"\n", counted_to, cell.start())
            counted_to = cell.start()
            unclosed.add(line)
        elif separator == "\t" and b"\n" in content and b"\t" in content:
            return None  # two stray quotes that would swallow the rows between them
    return unclosed


def _with_lines_blanked(body: bytes, numbers: set[int]) -> bytes:
    """Empty these lines, so that the others keep their numbers."""
    return b"\n".join(b"" if number in numbers else line for number, line in enumerate(body.split(b"\n")))


def _without_spaces_before_quotes(body: bytes, separator: str) -> bytes:
    """Turn `a, "b, c"` into `a,"b, c"`. Arrow sees an opening quote only straight after the separator."""
    if b' "' not in body:
        return body
    cell = rb'(?m)(^|%s) *("(?:[^"]|"")*+")' % re.escape(separator.encode())
    return re.sub(cell, rb"\1\2", body)


def parse(body: bytes, path: Path, start: int, separator: str, quoting: bool, width: int, prose: bool) -> Cells:
    """Parse rows of `width` cells, without the blank rows and comments, and with titles and ragged rows set aside.

    `start` is the number of the file's lines that come before `body`.
    """
    table, odd_records = _read_csv(body, path, separator, quoting, width)
    lines, odd_rows = _number_lines(table, odd_records, start, quoting)
    columns = [pc.utf8_trim_whitespace(column) for column in table.columns]

    filled = _count_filled(columns)
    keep = filled > 0
    comments = 0
    if not prose:  # `# part two` may happen to have as many cells as a row
        is_comment = pc.match_substring_regex(columns[0], r"^([#%]+|//)(\s|$)").to_numpy()
        keep &= ~is_comment
        comments = int(is_comment.sum())
    titles = []
    for row in _padded_titles(filled, keep):
        if _heads_a_series(columns, row):
            continue
        titles.append((int(lines[row]), "".join(column[row].as_py() for column in columns)))
        keep[row] = False
    if not keep.all():
        columns = [column.filter(keep) for column in columns]
        lines = lines[keep]
    if not len(lines):
        raise NoRows(f"{path} has no rows. Is it the right file?")

    cells = Cells(columns, lines, titles=tuple(titles), separator=separator, quoting=quoting)
    comments += sum(1 for _, text in odd_rows if _COMMENT.match(text))
    if comments:
        log.info("%s: skipped %d comment line(s) among the rows.", path, comments)
    _add_odd_rows(cells, odd_rows)
    return cells


def _read_csv(
    body: bytes, path: Path, separator: str, quoting: bool, width: int
) -> tuple[pa.Table, list[tuple[int, str]]]:
    """Return the records that have `width` cells, and the number, from 1, and the text of every other record."""
    odd_records: list[tuple[int, str]] = []

    def set_aside(row: arrow_csv.InvalidRow) -> str:
        odd_records.append((row.number, row.text))
        return "skip"

    names = [str(index) for index in range(width)]
    try:
        table = arrow_csv.read_csv(
            io.BytesIO(body),
            arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=2 * MAX_LINE),
            arrow_csv.ParseOptions(
                delimiter=separator,
                quote_char='"' if quoting else False,
                newlines_in_values=quoting,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid as error:
        raise InputError(f"{path} cannot be read as a table ({error}). Save it again as CSV.") from None
    return table, odd_records


def _number_lines(
    table: pa.Table, odd_records: list[tuple[int, str]], start: int, quoting: bool
) -> tuple[np.ndarray, list[tuple[int, str]]]:
    """Return the line on which each row of the table starts, and the line and the text of each odd record."""
    odd_texts = [text for _, text in odd_records]
    is_regular = np.ones(table.num_rows + len(odd_records), dtype=bool)
    is_regular[[number - 1 for number, _ in odd_records]] = False
    heights = np.ones(len(is_regular), dtype=np.int32)  # in lines, since a quoted cell may hold line breaks
    if quoting:
        heights[is_regular] += sum(pc.count_substring(column, "\n").to_numpy() for column in table.columns)
        heights[~is_regular] += np.array([text.count("\n") for text in odd_texts], dtype=np.int32)
    # Each record starts one line after the last line of the record before it.
    lines = start + 1 + np.cumsum(heights, dtype=np.int32) - heights
    odd_rows = list(zip(lines[~is_regular].tolist(), odd_texts, strict=True))
    return lines[is_regular], odd_rows


def _count_filled(columns: list[pa.ChunkedArray]) -> np.ndarray:
    """Return how many cells of each row are not empty."""
    filled = np.zeros(len(columns[0]), dtype=np.int32)
    for column in columns:
        filled += pc.not_equal(column, "").to_numpy()
    return filled


def _padded_titles(filled: np.ndarray, keep: np.ndarray) -> list[int]:
    """Return the rows with one filled cell above the first with several. A spreadsheet pads its title like that."""
    has_several = filled > 1
    if not has_several.any():
        return []
    above = keep[: has_several.argmax()]
    return np.flatnonzero(above)[:_MAX_TITLE_LINES].tolist()


def _heads_a_series(columns: list[pa.ChunkedArray], row: int) -> bool:
    """Tell whether a row is `,item` above row numbers, which is how pandas saves one column with its index."""
    if len(columns) != 2 or columns[0][row].as_py():
        return False
    index = columns[0][row + 1 : row + 1 + _SAMPLE_LINES].to_pylist()
    return index[0].isdecimal() and all(cell.isdecimal() for cell in index if cell)


def _add_odd_rows(cells: Cells, odd_rows: list[tuple[int, str]]) -> None:
    """Add each row of another width to the titles if it stands above the table, and otherwise to the ragged rows."""
    titles = list(cells.titles)
    for line, text in odd_rows:
        is_blank = not text.strip(cells.separator + " \t")
        if is_blank or _COMMENT.match(text):
            continue
        if line < cells.lines[0] and len(titles) < _MAX_TITLE_LINES:
            titles.append((line, text))
        else:
            cells.ragged.append((line, text))
    cells.titles = tuple(sorted(titles))
