"""Dividing samples between training and validation."""

from dataclasses import dataclass
from typing import Generic, Protocol, Self, TypeVar

import numpy as np

from oomkit.support.messages import InputError

TOO_FEW_TO_SPLIT = "data.train has a single sample, so none is left to validate on. Add more, or set data.val."


class Rows(Protocol):
    """A case's samples as they were read, such as an Arrow table with a row for each."""

    def take(self, indices: np.ndarray) -> Self: ...


R = TypeVar("R", bound=Rows)


@dataclass(frozen=True)
class Parts(Generic[R]):
    """A run's rows at each step from its files to its splits.

    Attributes:
        given_train: as `data.train` has them.
        given_val: as `data.val` has them.
        merged: `given_train`, with the earlier run's rows in a case that keeps them.
        train: those to train on.
        val: those to validate on, or None if there are none.
    """

    given_train: R
    given_val: R | None
    merged: R
    train: R
    val: R | None

    @property
    def given(self) -> list[R]:
        """Return the rows of `data.train`, and of any `data.val`."""
        return [self.given_train] if self.given_val is None else [self.given_train, self.given_val]


def draw_groups(groups: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return the indices of about `count` samples in whole groups. That is at least one group, but never all."""
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.random.default_rng(seed).permutation(len(sizes))
    wanted = int(np.searchsorted(sizes[order].cumsum(), count)) + 1
    return np.flatnonzero(np.isin(groups, order[: min(wanted, len(sizes) - 1)]))


def all_but(indices: np.ndarray, count: int) -> np.ndarray:
    """Return the other indices below `count`, in order."""
    is_left = np.ones(count, dtype=bool)
    is_left[indices] = False
    return np.flatnonzero(is_left)


def split_indices(count: int, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return sorted training and validation indices, with at least one sample in each.

    Args:
        count: the number of samples.
        fraction: the share of them to validate on.
        seed: of the draw.
    """
    if count < 2:
        raise InputError(TOO_FEW_TO_SPLIT)
    held_out = draw_groups(np.arange(count), round(count * fraction), seed)
    return all_but(held_out, count), held_out
