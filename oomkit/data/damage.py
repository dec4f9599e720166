"""Rows that cannot be read. They are refused, or with `skip_bad` left out and named."""

import numpy as np

from oomkit.support.messages import InputError, log, reading_key

_MAX_NAMED = 20


class Damaged(InputError):
    """Raised for unreadable rows. `rows` is a mask of them all, and the message describes the first."""

    def __init__(self, message: str, rows: np.ndarray | None = None) -> None:
        super().__init__(message)
        self.rows = np.zeros(0, dtype=bool) if rows is None else rows


class NoRows(InputError):
    """Raised for a table without data. The few callers that can take an empty table catch it."""


class NoTable(InputError):
    """Raised for a file whose rows have too few cells, or different numbers of them."""


def leave_out(first: str, lines: list[int], total: int, skip_bad: bool, kind: type[InputError] = InputError) -> None:
    """Refuse a file for its bad lines, or with `skip_bad` log them as skipped.

    Args:
        first: what is wrong with the first of them.
        lines: the numbers of the bad lines.
        total: how many rows the file has, good and bad.
        skip_bad: whether the user allows rows to be skipped.
        kind: the error to raise.
    """
    if 2 * len(lines) >= total:  # the file is being misread
        raise kind(first)
    if not skip_bad:
        cure = f"To go on without {len(lines):,} such row(s), set {reading_key('skip_bad')}=true."
        raise kind(f"{first} {cure}").passed_by(skip_bad=True)
    named = ", ".join(map(str, lines[:_MAX_NAMED]))
    if len(lines) > _MAX_NAMED:
        named += ", ..."
    log.warning("Skipping %s row(s), at line %s. The first: %s", f"{len(lines):,}", named, first)
