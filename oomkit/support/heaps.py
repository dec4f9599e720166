"""The top k on the CPU: a heap of each query's best, which a compiled loop fills from tiles that stay in the cache."""

import numba
import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from oomkit.support.compiled import keep_best

_QUERIES, _KEYS = 512, 1024  # of a tile
_STRIDE = 64  # scores that are tested at once for one that is good enough


def top_k_with_heaps(
    queries: Tensor, keys: Tensor, k: int, excluded: csr_array, allowed: np.ndarray
) -> tuple[Tensor, Tensor]:
    """Return each query's k best scores and their keys' numbers, in no order.

    Heaps are quick here, since after the first tiles nearly every score is below its heap's least.
    """
    values = queries.new_full((len(queries), k), -torch.inf)
    numbers = torch.full((len(queries), k), -1)
    starts = torch.from_numpy(excluded.indptr.astype(np.int64))  # [queries + 1], into `seen`
    seen = torch.from_numpy(excluded.indices.astype(np.int64))  # the keys that each query must not get
    may = torch.from_numpy(np.array(allowed, dtype=np.int64))  # [keys]
    height = min(len(queries), _QUERIES)
    width = _QUERIES * _KEYS // height
    room = queries.new_empty(height * min(width, len(keys)))
    for top in range(0, len(queries), _QUERIES):
        rows = slice(top, top + _QUERIES)
        own = queries[rows]
        for left in range(0, len(keys), width):
            tile = keys[left : left + width]
            scores = room[: len(own) * len(tile)].view(len(own), len(tile))
            torch.mm(own, tile.T, out=scores)
            _sift(scores, left, values[rows], numbers[rows], starts[top:], seen, may)
    return values, numbers


# As a torch operator, the loop is seen by dispatch modes, and a memory plan can skip it.
@torch.library.custom_op("oomkit::sift", mutates_args=("values", "numbers"))
def _sift(
    scores: Tensor, left: int, values: Tensor, numbers: Tensor, starts: Tensor, seen: Tensor, may: Tensor
) -> None:
    _sift_loop(scores.numpy(), left, *(tensor.numpy() for tensor in (values, numbers, starts, seen, may)))


@numba.njit(cache=True, nogil=True)
def _sift_loop(
    scores: np.ndarray,
    left: int,
    values: np.ndarray,
    numbers: np.ndarray,
    starts: np.ndarray,
    seen: np.ndarray,
    may: np.ndarray,
) -> None:
    """Put the scores of a tile, whose first key is number `left`, into their queries' heaps."""
    for query in range(len(scores)):
        row = scores[query]
        heap = values[query]
        ids = numbers[query]
        own = seen[starts[query] : starts[query + 1]]
        for key in own[np.searchsorted(own, left) : np.searchsorted(own, left + len(row))]:
            row[key - left] = -np.inf
        for first in range(0, len(row), _STRIDE):
            part = row[first : first + _STRIDE]
            least = heap[0]
            any_above = False
            for place in range(len(part)):
                any_above |= part[place] > least
            if not any_above:
                continue
            for place in range(len(part)):
                if part[place] > heap[0] and may[left + first + place]:
                    keep_best(heap, ids, part[place], left + first + place)
