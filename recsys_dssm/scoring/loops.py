"""The loops behind `CompiledProducts`. A row's time and memory are bounded."""

import numba
import numpy as np

from oomkit.support.compiled import keep_best
from recsys_dssm.scoring.products import MAX_LEFT, MAX_RIGHT


@numba.njit(cache=True, nogil=True)
def _add_row(left: tuple, row: int, right: tuple, sums: np.ndarray, touched: np.ndarray) -> int:
    """Add a row of the product to `sums`, which are 0. List the columns that it touches, unless `touched` is empty.

    Return how many are listed.
    """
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
            # Unsigned, so that Numba does not test each index for being negative.
            at = np.uint64(first) + np.uint64(term * stretched) // np.uint64(MAX_RIGHT)
            column = np.uint32(columns[at])
            value = weight * values[at] if len(values) else weight
            if len(touched):
                touched[np.uint64(found)] = column
                found += (sums[column] == 0) & (value > 0)
            sums[column] += value
    return found


@numba.njit(cache=True, nogil=True)
def nearest(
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
def at(left: tuple, right: tuple, sums: np.ndarray, columns: np.ndarray, picked: np.ndarray) -> None:
    touched = np.empty(min(len(sums), MAX_LEFT * MAX_RIGHT) + 1, np.int32)
    for row in range(len(columns)):
        is_last = row == len(columns) - 1  # after which `sums` need not be cleared
        found = _add_row(left, row, right, sums, touched[:0] if is_last else touched)
        for place in range(columns.shape[1]):
            picked[row, place] = sums[columns[row, place]]
        for column in touched[:found]:
            sums[column] = 0


@numba.njit(cache=True, nogil=True)
def dense_at(weights: np.ndarray, rows: np.ndarray, matrix: np.ndarray, columns: np.ndarray) -> np.ndarray:
    sums = np.zeros(len(columns), np.float32)
    for place in range(len(rows)):
        row = matrix[rows[place]]
        for number in range(len(columns)):
            sums[number] += weights[place] * row[np.uint32(columns[number])]
    return sums
