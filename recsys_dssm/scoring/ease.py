"""EASE (Steck, 2019): a ridge regression of each item on all the others, in closed form. It leads on dense logs."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack
from scipy.sparse import csr_array

from recsys_dssm.io.catalogue import HEAD, Catalogue

_RIDGE = 5  # for each click of the average user
_ROWS = 256  # of the Gram matrix at a time


class Ease(NamedTuple):
    """EASE among the most popular items, whose weights take at most 64 MiB."""

    weights: np.ndarray  # [head, head], from one item to another
    places: np.ndarray  # [items], each one's place in the head, or -1


def ease_of(catalogue: Catalogue) -> Ease:
    """Fit EASE to a dense log. For a sparse one the head is empty."""
    if catalogue.dense:
        return fit_ease(catalogue.clicks)
    return Ease(np.zeros((0, 0), np.float32), np.full(catalogue.sizes["item"], -1))


def fit_ease(clicks: csr_array) -> Ease:
    head = np.argsort(-np.bincount(clicks.indices, minlength=clicks.shape[1]), kind="stable")[:HEAD]
    places = np.full(clicks.shape[1], -1)
    places[head] = np.arange(len(head))

    own = clicks[:, head].astype(np.float32)
    clickers = own.T.tocsr()
    gram = np.empty((len(head), len(head)), dtype=np.float32)
    for start in range(0, len(head), _ROWS):
        gram[start : start + _ROWS] = (clickers[start : start + _ROWS] @ own).toarray()
    users = int(np.count_nonzero(np.diff(clicks.indptr)))
    gram[np.diag_indices(len(head))] += _RIDGE * max(clicks.nnz, 1) / max(users, 1)

    # In place, as the transpose is the same matrix in LAPACK's order. It fills one triangle.
    cholesky, _ = lapack.spotrf(gram.T, overwrite_a=True)
    inverse = lapack.spotri(cholesky, overwrite_c=True)[0].T
    for row in range(len(head)):
        inverse[row, row + 1 :] = inverse[row + 1 :, row]
    inverse /= -inverse.diagonal().copy()
    np.fill_diagonal(inverse, 0)
    return Ease(inverse, places)
