"""Adjacency matrices, as SciPy and Matrix Market store them."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from latent_space.io.listing import MAX_NODES, Listing, check_declared, numbered
from oomkit.data.npz import read_npz
from oomkit.data.reader import ReadOptions
from oomkit.data.text import text_blocks
from oomkit.support.messages import InputError, log

if TYPE_CHECKING:
    from scipy.sparse import coo_array


def read_sparse(path: Path, reading: ReadOptions) -> Listing:
    """Read a matrix that `scipy.sparse.save_npz` wrote."""
    from scipy import sparse

    if "format" not in read_npz(path):
        raise InputError(f"{path} holds no sparse matrix. Save the adjacency matrix with scipy.sparse.save_npz.")
    try:
        matrix = sparse.load_npz(path)
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)  # SciPy's loops trust the indices
        matrix = sparse.coo_array(matrix)
    except (ValueError, KeyError, TypeError, NotImplementedError) as error:
        raise InputError(f"{path} is a damaged sparse matrix ({error}). Save it again.") from None
    return _from_matrix(matrix, path, first=0)


def read_matrix_market(path: Path, reading: ReadOptions) -> Listing:
    """Read a Matrix Market file, once its declared size is known to be sane."""
    from scipy.io import mminfo, mmread
    from scipy.sparse import coo_array

    content = b"".join(block.encode() for block in text_blocks(path, reading.encoding)).lstrip()
    try:
        rows, columns, entries, *_ = mminfo(io.BytesIO(content))
        if entries > len(content) or max(rows, columns) > MAX_NODES:
            raise ValueError(f"it declares {rows:,} × {columns:,} with {entries:,} entries")
        matrix = coo_array(mmread(io.BytesIO(content)))
    except (ValueError, OverflowError) as error:
        raise InputError(f"{path} is no readable Matrix Market file: {error}. Export it again.") from None
    return _from_matrix(matrix, path, first=1)


def _from_matrix(matrix: "coo_array", path: Path, first: int) -> Listing:
    """Return an adjacency matrix's edges, with its rows numbered from `first`."""
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or matrix.shape[0] > MAX_NODES:
        shape = " × ".join(map(str, matrix.shape))
        raise InputError(f"{path} is {shape}, but an adjacency matrix is square, with at most {MAX_NODES:,} rows.")
    check_declared(path, matrix.shape[0], matrix.nnz)
    if (matrix.data != 1).any():
        log.info(
            "%s: every entry other than 0 counts as one edge. Its value is used only with data.weights=value.", path
        )
    is_edge = matrix.data != 0
    listing = numbered(matrix.shape[0], np.stack(matrix.coords)[:, is_edge], first)
    return listing._replace(weights=matrix.data[is_edge])
