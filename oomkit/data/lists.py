"""Adjacency lists: each line is an id, and then the ids that go with it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oomkit.data.damage import NoTable
from oomkit.data.reader import ReadOptions
from oomkit.data.refusals import Ambiguous, Implausible
from oomkit.data.text import text_lines
from oomkit.support.messages import InputError, log, quoted

_SAMPLE_LINES = 200


class Lists(NamedTuple):
    """Rows that each hold an id and a list of others."""

    owners: pa.Array  # [lines], with those whose list is empty
    sources: pa.Array  # [entries], the owner of each
    targets: pa.Array  # [entries]


def read_lists(path: Path, reading: ReadOptions) -> Lists:
    """Read adjacency lists, as LightGCN and networkx write them."""
    lines = _data_lines(path, reading)
    ids, is_first = _split_ids(lines)
    owners = ids.filter(is_first)
    owner_of_entry = np.cumsum(is_first)[~is_first] - 1  # [entries]
    lengths = np.bincount(owner_of_entry, minlength=len(owners))  # [lines]
    if len(owners) > 4 and owners.equals(_as_text(lengths)):  # as in CiteULike's and LDA-C's files
        log.info("%s: each line starts with the length of its list, so its id is its number, from 0.", path)
        owners = _as_text(np.arange(len(owners)))
    else:
        _check_one_line_each(owners, lengths, lines, path, reading)
    return Lists(owners, owners.take(owner_of_entry), ids.filter(~is_first))


def _data_lines(path: Path, reading: ReadOptions) -> list[str]:
    """Return the file's lines without comments and without a header."""
    lines = [line for _, line in text_lines(path, reading.encoding)]
    if len(lines) > 1 and lines[1].startswith("# GMT"):  # networkx begins with its command line, straight after a #
        del lines[0]
    lines = [line for line in lines if not re.match(r"[#%]+(\s|$)", line)]
    has_header = _has_words_above_numbers(lines) if reading.header is None else reading.header
    if lines and has_header:
        header = lines.pop(0)
        log.info("%s: skipped the header %s.", path, quoted(header))
    if not lines:
        raise InputError(f"{path} has no rows. Is it the right file?")
    return lines


def _has_words_above_numbers(lines: list[str]) -> bool:
    if len(lines) < 2 or re.search(r"\d", lines[0]):
        return False
    return all(re.match(r"\S*\d", line) for line in lines[1:_SAMPLE_LINES])


def _split_ids(lines: list[str]) -> tuple[pa.Array, np.ndarray]:
    """Return the ids of all lines end to end, and a mask of those that start a line."""
    # Names may hold spaces, if tabs or commas part them. In `7<tab>1 2 3`, the spaces part them too.
    has_names = any(map(_has_separated_names, lines[:_SAMPLE_LINES]))
    separators = r"[\t,;]" if has_names else r"[\s,;]"
    text = pa.array([re.sub(r"^([^\s:]+): ", "\\1\t", line) for line in lines], pa.large_string())  # `7: 1 2 3`
    cells = pc.split_pattern_regex(text, separators)
    ids = pc.utf8_trim(cells.flatten(), " \"'[]")
    is_filled = pc.not_equal(ids, "").to_numpy(zero_copy_only=False)
    line_of_id = pc.list_parent_indices(cells).to_numpy()[is_filled]
    return ids.filter(is_filled), np.diff(line_of_id, prepend=-1) > 0


def _has_separated_names(line: str) -> bool:
    """Tell whether a line has a letter, and several separators other than spaces."""
    return len(re.findall(r"[\t,;]", line)) > 1 and re.search(r"[^\W\d]", line) is not None


def _as_text(numbers: np.ndarray) -> pa.Array:
    return pa.array(numbers).cast(pa.large_string())


def _check_one_line_each(
    owners: pa.Array, lengths: np.ndarray, lines: list[str], path: Path, reading: ReadOptions
) -> None:
    """Refuse a file whose lines start with the same ids again and again, since it is of another format."""
    distinct = len(pc.unique(owners))
    starts_with_counts = re.fullmatch(rf"{len(lines) - 1}\s+\d+", lines[0])
    if starts_with_counts and distinct < len(owners):
        raise InputError(f"{path} begins with counts, and its lines with no id, as in METIS. Give a table of pairs.")
    if reading.checks_plausibility and 2 * distinct < len(owners) and lengths.max() > 1:
        raise Implausible(
            f"{path}: its {len(owners):,} lines begin with only {distinct:,} different ids, such as "
            f"{quoted(owners[-1])}. In an adjacency list, each id has one line."
        )


@contextmanager
def suggesting_adjacency(condition: str) -> Iterator[None]:
    """Suggest `data.layout=adjacency`, under this condition, if the file turns out to be no table."""
    try:
        yield
    except NoTable as error:
        raise Ambiguous(str(error), {condition: {"layout": "adjacency"}}).passed_by(**error.trial) from None
