"""A log as sparse matrices in which each click is one sample."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from oomkit.data.ids import lookup, numbered, vocabulary
from oomkit.support.messages import log
from recsys_dssm.io.assets import Assets
from recsys_dssm.io.files import Log
from recsys_dssm.io.generate import generate_clicks


@dataclass(frozen=True)
class ClickRows:
    """Who clicked what. The clicks are numbered in the order of the matrix."""

    users: pa.Array
    items: pa.Array
    clicks: csr_array  # [users, items]
    seen: csr_array  # the same, and what was shown without being clicked
    weights: csr_array | None = None  # each pair's sum, if the log has any

    @classmethod
    def of(cls, entries: Log, users: pa.Array, items: pa.Array) -> "ClickRows":
        """Merge a log's repeated rows. All of its ids are among these."""
        shape = len(users), len(items)
        rows = lookup(entries.users, users)
        columns = lookup(entries.items, items)
        clicked = rows[entries.clicked], columns[entries.clicked]
        weights = None
        if entries.weights is not None:
            weights = csr_array((entries.weights[entries.clicked], clicked), shape=shape)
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


def numbered_together(logs: list[Log], earlier: Assets | None, users: pa.Array, items: pa.Array) -> list[ClickRows]:
    """Return logs as matrices with one numbering: the earlier run's ids first, and these further ones last."""
    logs = [one._replace(users=one.users.dictionary_encode(), items=one.items.dictionary_encode()) for one in logs]
    users = vocabulary(earlier and earlier.users, *(one.users for one in logs), users)
    items = vocabulary(earlier and earlier.items, *(one.items for one in logs), items)
    matrices = [ClickRows.of(one, users, items) for one in logs]
    if repeats := len(logs[0].clicked) - matrices[0].seen.nnz:
        log.info("Merged %s repeated rows. A pair counts as clicked if any of its rows is.", f"{repeats:,}")
    return matrices


def generated_rows(sizes: dict[str, int], seed: int, earlier: Assets | None) -> ClickRows:
    """Generate a log with these numbers of users, items and clicks."""
    users = vocabulary(earlier and earlier.users, numbered("u", sizes["users"]))
    items = vocabulary(earlier and earlier.items, numbered("i", sizes["items"]))
    rows, columns = generate_clicks(**sizes, seed=seed)
    clicks = pair_matrix(rows, columns, (len(users), len(items)))
    return ClickRows(users, items, clicks, clicks)
