"""The k largest dot products of each query with a set of keys: exact, and a tile at a time."""

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

_QUERIES = 512  # of a tile
_SCORES_PER_TILE = 2**23  # 32 MiB in float32


def top_k(
    queries: Tensor, keys: Tensor, k: int, excluded: csr_array | None = None, allowed: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return scores and numbers of keys, each [queries, k]. Where too few keys are left, the number is -1.

    `excluded` [queries, keys] marks what each query must not get, and `allowed` [keys] what any of them may.
    """
    from oomkit.support.heaps import top_k_with_heaps  # which loads Numba

    if excluded is None:
        excluded = csr_array((len(queries), len(keys)), dtype=bool)
    excluded = excluded.sorted_indices()
    if allowed is None:
        allowed = np.ones(len(keys), dtype=bool)
    search = top_k_with_heaps if queries.is_cpu else top_k_in_torch
    with torch.autocast(queries.device.type, enabled=False):
        scores, found = (part.cpu().numpy() for part in search(queries, keys, k, excluded, allowed))
    order = np.lexsort((found, -scores))
    scores = np.take_along_axis(scores, order, 1)
    found = np.take_along_axis(found, order, 1)
    return scores, np.where(np.isfinite(scores), found, -1)


def top_k_in_torch(
    queries: Tensor, keys: Tensor, k: int, excluded: csr_array, allowed: np.ndarray
) -> tuple[Tensor, Tensor]:
    """Return scores and numbers in no order. This is the compiled search's twin, for other devices."""
    barred = torch.from_numpy(~allowed).to(keys.device)
    blocks = [slice(top, top + _QUERIES) for top in range(0, len(queries), _QUERIES)]
    values, numbers = zip(*(_search(queries[rows], keys, k, excluded[rows], barred) for rows in blocks), strict=True)
    return torch.cat(values), torch.cat(numbers)


def _search(queries: Tensor, keys: Tensor, k: int, excluded: csr_array, barred: Tensor) -> tuple[Tensor, Tensor]:
    """Merge each tile's best with the best so far."""
    rows, columns = excluded.nonzero()
    values = queries.new_empty(len(queries), 0)
    numbers = queries.new_empty(len(queries), 0, dtype=torch.int64)
    width = max(_SCORES_PER_TILE // len(queries), 1)
    for left in range(0, len(keys), width):
        scores = queries @ keys[left : left + width].T  # [queries, width]
        scores.masked_fill_(barred[left : left + width], -torch.inf)
        inside = (left <= columns) & (columns < left + width)
        places = torch.as_tensor(np.stack([rows[inside], columns[inside] - left]), device=scores.device)
        scores[places[0], places[1]] = -torch.inf
        tile = scores.topk(min(k, scores.size(1)), sorted=False)
        values = torch.cat([values, tile.values], 1)
        numbers = torch.cat([numbers, tile.indices + left], 1)
        values, kept = values.topk(min(k, values.size(1)), sorted=False)
        numbers = numbers.gather(1, kept)
    return values, numbers
