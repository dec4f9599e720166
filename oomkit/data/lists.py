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


class Lists(NamedTuple):
    """Rows that each hold an id and a list of others."""

    owners: pa.Array  # [lines], with those whose list is empty
    sources: pa.Array  # [entries], the owner of each
    targets: pa.Array  # [entries]


def read_lists(path: Path, reading: ReadOptions) -> Lists:
    lines = [line for _, line in text_lines(path, reading.encoding)]
    if lines[1:] and lines[1].startswith("# GMT"):  # networkx begins with its command line, straight after a #
        del lines[0]
    lines = [line for line in lines if not re.match(r"[#%]+(\s|$)", line)]
    sample = lines[1:200]
    words_above_numbers = sample and not re.search(r"\d", lines[0]) and all(re.match(r"\S*\d", line) for line in sample)
    if lines and (reading.header or (reading.header is None and words_above_numbers)):
        log.info("%s: skipped the header %s.", path, quoted(lines.pop(0)))
    if not lines:
        raise InputError(f"{path} has no rows. Is it the right file?")
    # Names may hold spaces, if tabs or commas part them. In `7<tab>1 2 3`, the spaces part them too.
    names = any(len(re.findall(r"[\t,;]", line)) > 1 and re.search(r"[^\W\d]", line) for line in lines[:200])
    text = pa.array([re.sub(r"^([^\s:]+): ", "\\1\t", line) for line in lines], pa.large_string())
    cells = pc.split_pattern_regex(text, r"[\t,;]" if names else r"[\s,;]")
    ids, line = pc.utf8_trim(cells.flatten(), " \"'[]"), pc.list_parent_indices(cells).to_numpy()
    filled = pc.not_equal(ids, "").to_numpy(zero_copy_only=False)
    ids, line = ids.filter(filled), line[filled]
    is_first = np.diff(line, prepend=-1) > 0
    owners, owner = ids.filter(is_first), np.cumsum(is_first)[~is_first] - 1
    counts = pa.array(np.bincount(owner, minlength=len(owners))).cast(pa.large_string())
    if len(owners) > 4 and owners.equals(counts):  # as in CiteULike's and LDA-C's files
        log.info("%s: each line starts with the length of its list, so its id is its number, from 0.", path)
        owners = pa.array(np.arange(len(owners))).cast(pa.large_string())
    elif re.fullmatch(rf"{len(lines) - 1}\s+\d+", lines[0]) and len(pc.unique(owners)) < len(owners):
        raise InputError(f"{path} begins with counts, and its lines with no id, as in METIS. Give a table of pairs.")
    elif (
        reading.checks_plausibility
        and 2 * len(pc.unique(owners)) < len(owners)
        and np.bincount(owner, minlength=1).max() > 1
    ):
        raise Implausible(
            f"{path}: its {len(owners):,} lines begin with only {len(pc.unique(owners)):,} different ids, such as "
            f"{quoted(owners[-1])}. In an adjacency list, each id has one line."
        )
    return Lists(owners, owners.take(owner), ids.filter(~is_first))


@contextmanager
def perhaps_lists(condition: str) -> Iterator[None]:
    """Offer to read as adjacency lists what turns out to be no table."""
    try:
        yield
    except NoTable as error:
        raise Ambiguous(str(error), {condition: {"layout": "adjacency"}}) from None
