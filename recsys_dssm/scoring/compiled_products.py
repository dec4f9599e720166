"""The sparse products of products.py, compiled. Numba takes half a second to load, so that waits for the first use."""

import numpy as np

from recsys_dssm.scoring.products import Products, Rows

_NONE = Rows(np.zeros(0, np.int64), np.zeros(0, np.int32), np.zeros(0, np.float32))


class CompiledProducts(Products):
    """Gives the same as `Products`, without a dense row for each row of the product."""

    def nearest(self, left: Rows, right: Rows, norms: np.ndarray, count: int, excluded: Rows | None = None) -> Rows:
        from recsys_dssm.scoring import loops

        rows = len(left.indptr) - 1
        columns = np.zeros((rows, count), np.int32)
        values = np.zeros((rows, count), np.float32)
        starts, barred, _ = excluded or _NONE
        loops.nearest(tuple(left), tuple(right), starts, barred, norms, np.zeros(len(norms)), columns, values)
        return Rows(np.arange(rows + 1) * count, columns.ravel(), values.ravel())

    def at(self, left: Rows, right: Rows, width: int, columns: np.ndarray) -> np.ndarray:
        from recsys_dssm.scoring import loops

        picked = np.empty(columns.shape, np.float32)
        loops.at(tuple(left), tuple(right), np.zeros(width), np.ascontiguousarray(columns, np.int64), picked)
        return picked

    def dense_at(self, weights: np.ndarray, rows: np.ndarray, matrix: np.ndarray, columns: np.ndarray) -> np.ndarray:
        from recsys_dssm.scoring import loops

        return loops.dense_at(weights, rows, matrix, columns)


COMPILED = CompiledProducts()
