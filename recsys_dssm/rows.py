"""A log as sparse matrices in which each click is one sample, and the choice of clicks to validate on."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from oomkit.data.ids import lookup
from recsys_dssm.io.files import Log

MAX_VALIDATION_USERS = 10_000
_ENOUGH_CLICKS = 100  # held out by their share alone. With fewer, every user gives one


@dataclass(frozen=True)
class ClickRows:
    """Who clicked what. The clicks are numbered in the order of the matrix."""

    users: pa.Array
    items: pa.Array
    clicks: csr_array  # [users, items]
    seen: csr_array  # the same, and what was shown without being clicked
    weights: csr_array | None = None  # each pair's sum, if the log has any

    @classmethod
    def of(cls, log: Log, users: pa.Array, items: pa.Array) -> "ClickRows":
        """Merge a log's repeated rows. All of its ids are among these."""
        rows, columns, shape = lookup(log.users, users), lookup(log.items, items), (len(users), len(items))
        clicked = rows[log.clicked], columns[log.clicked]
        weights = None if log.weights is None else csr_array((log.weights[log.clicked], clicked), shape=shape)
        return cls(users, items, pair_matrix(*clicked, shape), pair_matrix(rows, columns, shape), weights)

    @property
    def clickers(self) -> np.ndarray:
        """Return the user of each click."""
        return np.arange(len(self.users), dtype=np.int32).repeat(np.diff(self.clicks.indptr))

    def take(self, indices: np.ndarray) -> "ClickRows":
        """Return these clicks, with all that was seen and never clicked."""
        is_taken = np.zeros(self.clicks.nnz, dtype=bool)
        is_taken[indices] = True
        clicks = csr_array((is_taken, self.clicks.indices.copy(), self.clicks.indptr.copy()), shape=self.clicks.shape)
        clicks.eliminate_zeros()
        seen = clicks if self.seen.nnz == self.clicks.nnz else clicks + (self.seen > self.clicks)
        return replace(self, clicks=clicks, seen=seen)

    def plus(self, clicks: csr_array, seen: csr_array) -> "ClickRows":
        """Add the clicks of matrices that may lack the later users and items."""
        shape = self.clicks.shape
        return replace(self, clicks=self.clicks + grown(clicks, shape), seen=self.seen + grown(seen, shape))


def pair_matrix(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> csr_array:
    return csr_array((np.ones(len(rows), dtype=bool), (rows, columns)), shape=shape)


def grown(matrix: csr_array, shape: tuple[int, int]) -> csr_array:
    """Return the matrix with empty rows and columns added, up to this shape."""
    starts = np.pad(matrix.indptr, (0, shape[0] - matrix.shape[0]), mode="edge")
    return csr_array((matrix.data, matrix.indices, starts), shape=shape)


def in_units(weights: csr_array, usual: float) -> csr_array:
    """Return weights over the `usual` one, in float32. None rounds to 0, which would stand for no weight at all."""
    scaled, limits = weights / usual, np.finfo(np.float32)
    scaled.data = scaled.data.clip(limits.tiny, limits.max / 1024)  # with room for later runs to add to them
    return scaled.astype(np.float32)


def split_by_time(log: Log, fraction: float) -> tuple[Log, Log]:
    """Return the rows before a moment, and those from it on, so that training sees nothing of what comes later."""
    assert log.times is not None
    is_late = log.times >= np.quantile(log.times[log.clicked], 1 - fraction, method="higher")
    return log.filter(~is_late), log.filter(is_late)


def share_of_each_user(clickers: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Choose a share of the clicks of a sample of users, given each click's user in order. Each keeps at least one."""
    lengths = np.bincount(clickers)
    users = np.sort(rng.permutation(np.flatnonzero(lengths > 1))[:MAX_VALIDATION_USERS])
    counts = np.floor(lengths[users] * fraction + rng.random(len(users))).astype(np.int64)
    counts = np.clip(counts, 0 if counts.sum() >= _ENOUGH_CLICKS else 1, lengths[users] - 1)
    clicks = np.flatnonzero(np.isin(clickers, users))
    owners = np.searchsorted(users, clickers[clicks])
    shuffled = clicks[np.lexsort((rng.random(len(clicks)), owners))]  # within each user
    ranks = np.arange(len(clicks)) - np.searchsorted(owners, owners)
    return shuffled[ranks < counts[owners]]


def only_new_clicks(clickers: np.ndarray, is_new: np.ndarray) -> np.ndarray:
    """Return the clicks that are their user's one new click, beside older ones by which the user is known."""
    all_counts = np.bincount(clickers)
    new_counts = np.bincount(clickers[is_new], minlength=len(all_counts))
    return np.flatnonzero(is_new & ((new_counts == 1) & (all_counts > 1))[clickers])
