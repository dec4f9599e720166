"""Sequences of any length in one array, and the checks that those of every format pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from oomkit.data.refusals import Undecided
from oomkit.support.messages import InputError, log


class Known(NamedTuple):
    """What is known before a file is read: how gaps are treated, and the form of the training data."""

    missing: str | None = None  # `data.missing`
    features: list[str] | None = None  # this and the next two are those of the training data's `Series`
    wide: dict[str, Any] | None = None
    time: str | None = None
    trained: bool = False  # whether the training data has been read


@dataclass
class Series:
    """Sequences laid end to end."""

    values: np.ndarray  # [all steps, features]
    lengths: np.ndarray  # [sequences]
    labels: pa.Array | None
    ids: pa.Array | None = None  # a table's own
    features: list[str] | None = None  # a long table's column names
    wide: dict[str, Any] | None = None  # a wide table's number of values, their headers, its label's end, and more
    time: str | None = None  # the header of a long table's times

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    def padded(self, rows: np.ndarray) -> np.ndarray:
        """Return [rows, longest, features], with NaN past each sequence's end."""
        steps = np.arange(self.lengths[rows].max())
        real = steps < self.lengths[rows, None]
        padded = np.full((*real.shape, self.values.shape[1]), np.nan, dtype=np.float32)
        padded[real] = self.values[(self.starts[rows, None] + steps)[real]]
        return padded


def unpadded(steps: np.ndarray) -> np.ndarray:
    """Return [steps, features] without the steps at its end that are NaN throughout."""
    is_empty = np.isnan(steps).all(axis=1)
    padding = is_empty[::-1].argmin()
    return steps[: len(steps) - padding]


def joined(
    sequences: Sequence[np.ndarray], labels: pa.Array | None, missing: str | None, where: Callable[[int], str]
) -> Series:
    """Join [steps, features] arrays, in which NaN is a gap. `where` names one of them for a message."""
    lengths = np.array([len(steps) for steps in sequences])
    series = Series(np.concatenate(sequences, dtype=np.float32), lengths, labels)
    fill_gaps(series, missing, where)
    return series


def fill_gaps(series: Series, missing: str | None, where: Callable[[int], str]) -> None:
    """Interpolate the gaps of every sequence in place, or refuse them unless `missing` allows that."""
    gaps = ~np.isfinite(series.values)
    steps_with_gaps = np.flatnonzero(gaps.any(axis=1))
    owners = np.searchsorted(series.starts, steps_with_gaps, side="right") - 1
    for row in np.unique(owners):
        own = slice(series.starts[row], series.starts[row] + series.lengths[row])
        fill_sequence(series.values[own], missing, where(row))
    if gaps.any():
        log.info("Interpolated %s missing values of %s.", f"{gaps.sum():,}", f"{gaps.size:,}")


def fill_sequence(steps: np.ndarray, missing: str | None, name: str) -> None:
    """Fill each feature's gaps linearly, in place. A gap at either end takes the nearest value."""
    for values, gap in zip(steps.T, ~np.isfinite(steps).T, strict=True):
        if not gap.any():
            continue
        problem = f"{name}: step {gap.argmax()} is missing or not finite."
        if gap.all() or np.isinf(values).any():
            raise InputError(f"{problem} Mend or remove it.")
        if not missing:
            raise Undecided(f"{problem} Fill it in, or train with data.missing=interpolate.", "missing")
        values[gap] = np.interp(np.flatnonzero(gap), np.flatnonzero(~gap), values[~gap])
