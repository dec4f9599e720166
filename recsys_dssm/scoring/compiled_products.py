"""The sparse products of products.py as compiled loops. A row's time and memory are bounded."""

import numba
import numpy as np

from oomkit.support.compiled import keep_best
from recsys_dssm.scoring.products import MAX_LEFT, MAX_RIGHT, Products, Rows

_NONE = Rows(np.zeros(0, np.int64), np.zeros(0, np.int32), np.zeros(0, np.float32))


class CompiledProducts(Products):
    """Gives the same as `Products`, without a dense row for each row of the product."""

    def nearest(self, left: Rows, right: Rows, norms: np.ndarray, count: int, excluded: Rows | None = None) -> Rows:
        rows = len(left.indptr) - 1
        columns = np.zeros((rows, count), np.int32)
        values = np.zeros((rows, count), np.float32)
        starts, barred, _ = excluded or _NONE
        _nearest(tuple(left), tuple(right), starts, barred, norms, np.zeros(len(norms)), columns, values)
        return Rows(np.arange(rows + 1) * count, columns.ravel(), values.ravel())

    def at(self, left: Rows, right: Rows, width: int, columns: np.ndarray) -> np.ndarray:
        picked = np.empty(columns.shape, np.float32)
        _at(tuple(left), tuple(right), np.zeros(width), np.ascontiguousarray(columns, np.int64), picked)
        return picked


COMPILED = CompiledProducts()


@numba.njit(cache=True, nogil=True)
def _add_row(left: tuple, row: int, right: tuple, sums: np.ndarray, touched: np.ndarray) -> int:
    """Add a row of the product to `sums`, which are 0. List the columns that it touches, and return how many."""
    starts, inner, weights = left
    right_starts, columns, values = right
    length = starts[row + 1] - starts[row]
    found = 0
    for place in range(min(length, MAX_LEFT)):
        entry = starts[row] + place * max(length, MAX_LEFT) // MAX_LEFT
        weight = weights[entry] if len(weights) else 1.0
        first, last = right_starts[inner[entry]], right_starts[inner[entry] + 1]
        stretched = max(last - first, MAX_RIGHT)
        for term in range(min(last - first, MAX_RIGHT)):
            at = first + term * stretched // MAX_RIGHT
            value = weight * values[at] if len(values) else weight
            touched[found] = column = columns[at]
            found += (sums[column] == 0) & (value > 0)
            sums[column] += value
    return found


@numba.njit(cache=True, nogil=True)
def _nearest(
    left: tuple,
    right: tuple,
    excluded_starts: np.ndarray,
    excluded: np.ndarray,
    norms: np.ndarray,
    sums: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
) -> None:
    touched = np.empty(min(len(sums), MAX_LEFT * MAX_RIGHT) + 1, np.int32)
    for row in range(len(columns)):
        found = _add_row(left, row, right, sums, touched)
        if len(excluded_starts):
            for column in excluded[excluded_starts[row] : excluded_starts[row + 1]]:
                sums[column] = 0
        heap, ids = values[row], columns[row]
        for column in touched[:found]:
            value = np.float32(sums[column] / max(norms[column], 1e-12))
            sums[column] = 0
            if value > heap[0] or (value == heap[0] > 0 and column < ids[0]):
                keep_best(heap, ids, value, column)
        for end in range(len(heap) - 1, 0, -1):  # heapsort: the worst goes to the end
            last, last_id = heap[end], ids[end]
            heap[end], ids[end] = heap[0], ids[0]
            keep_best(heap[:end], ids[:end], last, last_id)


@numba.njit(cache=True, nogil=True)
def _at(left: tuple, right: tuple, sums: np.ndarray, columns: np.ndarray, picked: np.ndarray) -> None:
    touched = np.empty(min(len(sums), MAX_LEFT * MAX_RIGHT) + 1, np.int32)
    for row in range(len(columns)):
        found = _add_row(left, row, right, sums, touched)
        for place in range(columns.shape[1]):
            picked[row, place] = sums[columns[row, place]]
        for column in touched[:found]:
            sums[column] = 0
