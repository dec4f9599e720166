"""Edge lists, Matrix Market and SciPy `.npz`, as pairs of node numbers with the nodes' names."""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import io as scipy_io
from scipy import sparse

from oomkit.data import Role, read_table
from oomkit.data.ids import lookup, vocabulary
from oomkit.data.npz import read_npz
from oomkit.data.table import Reading
from oomkit.data.text import extension, open_bytes, text_blocks
from oomkit.messages import InputError, log

MAX_NODES = 100_000_000  # that a matrix may declare
# A node costs memory with or without an edge, so a large matrix must have the entries to show for its rows.
_NODES_FREE, _NODES_PER_ENTRY = 100_000, 20
ROLES = [
    Role("source", "src from from_node source_node node1 node_a id1 head start origin"),
    Role("target", "dst dest to to_node target_node node2 node_b id2 tail end destination"),
    Role("weight", "value count rating label timestamp time date", optional=True),
]


class Listing(NamedTuple):
    """A file's pairs as they stand: with self-loops, repeats and both directions."""

    names: pa.Array
    pairs: np.ndarray  # [2, rows], as positions in `names`


def read_listing(path: Path, reading: Reading) -> Listing:
    with open_bytes(path) as file:
        head = file.read(64).replace(b"\0", b"").lower()
    if extension(path) == ".npz":
        return _from_matrix(_read_npz(path), path, first=0)
    if extension(path) == ".mtx" or b"%matrixmarket" in head:
        return _from_matrix(_read_matrix_market(path, reading.encoding), path, first=1)
    table = read_table(path, ROLES, *reading)
    if len(table.spare) + len(table.columns) >= len(table) > 4 and table.is_flag("target"):
        raise InputError(f"{path} looks like an adjacency matrix. List one edge a row, or use scipy.sparse.save_npz.")
    if "weight" in table:
        log.info("%s: every row counts as one edge. Weights and further columns are not used.", path)
        if table.is_flag("weight") and (zeros := np.sum(~table.flags("weight", ""))):
            log.warning("%s: that includes %d rows marked 0. If those are non-edges, remove them.", path, zeros)
    ends = table.ids("source"), table.ids("target")
    names = vocabulary(*ends)
    whole = pc.utf8_slice_codeunits(names.filter(pc.ends_with(names, ".0")), 0, -2)
    if len(twice := whole.filter(pc.is_in(whole, names))):
        log.warning(
            "%s: ids are text, so %s and %s.0 are two nodes. Save both columns as integers.", path, *[twice[0]] * 2
        )
    return Listing(names, np.stack([lookup(end, names) for end in ends]))


def _read_npz(path: Path) -> sparse.coo_array:
    if "format" not in read_npz(path):
        raise InputError(f"{path} holds no sparse matrix. Save the adjacency matrix with scipy.sparse.save_npz.")
    try:
        matrix = sparse.load_npz(path)
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)  # SciPy's loops trust the indices
        return sparse.coo_array(matrix)
    except (ValueError, KeyError, TypeError, NotImplementedError) as error:
        raise InputError(f"{path} is a damaged sparse matrix ({error}). Save it again.") from None


def _read_matrix_market(path: Path, encoding: str | None) -> sparse.coo_array:
    content = b"".join(block.encode() for block in text_blocks(path, encoding)).lstrip()
    try:
        rows, columns, entries, *_ = scipy_io.mminfo(io.BytesIO(content))
        if entries > len(content) or max(rows, columns) > MAX_NODES:
            raise ValueError(f"it declares {rows:,} × {columns:,} with {entries:,} entries")
        return sparse.coo_array(scipy_io.mmread(io.BytesIO(content)))
    except (ValueError, OverflowError) as error:
        raise InputError(f"{path} is no readable Matrix Market file: {error}. Export it again.") from None


def _from_matrix(matrix: sparse.coo_array, path: Path, first: int) -> Listing:
    """Nodes are named by their row, counted as the format counts."""
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or matrix.shape[0] > MAX_NODES:
        shape = " × ".join(map(str, matrix.shape))
        raise InputError(f"{path} is {shape}, but an adjacency matrix is square, with at most {MAX_NODES:,} rows.")
    if matrix.shape[0] > max(_NODES_FREE, _NODES_PER_ENTRY * matrix.nnz):
        raise InputError(
            f"{path} declares {matrix.shape[0]:,} nodes, but has only {matrix.nnz:,} entries, so nearly all of them "
            "have no edge. Correct its size, or give the edges as a table, whose nodes are those that it names."
        )
    if (matrix.data != 1).any():
        log.info("%s: every entry other than 0 counts as one edge. Weights are not used.", path)
    names = pa.array(np.arange(first, first + matrix.shape[0])).cast(pa.large_string())
    return Listing(names, np.stack(matrix.coords)[:, matrix.data != 0])
