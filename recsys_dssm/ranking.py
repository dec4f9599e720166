"""The best k items of the whole catalogue, and how good such a list is."""

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

_SCORES_PER_BLOCK = 2**24  # 64 MiB, however many users and items there are


def top_items(users: Tensor, items: Tensor, seen: csr_array, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Scores and numbers, each [users, k], of the best items not yet seen. Where too few are left, the number is -1."""
    block = max(_SCORES_PER_BLOCK // len(items), 1)
    scores = users.new_empty(min(block, len(users)), len(items))
    best = []
    for start in range(0, len(users), block):
        own = users[start : start + block]
        torch.mm(own, items.T, out=scores[: len(own)])
        rows, columns = torch.as_tensor(np.stack(seen[start : start + block].nonzero()), device=scores.device)
        scores[rows, columns] = -torch.inf
        best.append(scores[: len(own)].topk(k))
    values, numbers = (torch.cat(parts).cpu().numpy() for parts in zip(*best, strict=True))
    return values, np.where(np.isfinite(values), numbers, -1)


def most_popular(order: np.ndarray, seen: csr_array, k: int) -> np.ndarray:
    """For each user, the first k items of `order` that they have not seen, padded with -1."""
    places = np.empty(len(order), dtype=np.int64)
    places[order] = np.arange(len(order))
    taken = csr_array((seen.data, places[seen.indices], seen.indptr), shape=seen.shape).sorted_indices()
    users = np.repeat(np.arange(seen.shape[0]), np.diff(seen.indptr))
    # A seen item with n unseen ones ahead of it moves the user's list on by one place, from rank n down.
    ahead = taken.indices - (np.arange(len(users)) - seen.indptr[users])
    moves = np.bincount((users * k + ahead)[ahead < k], minlength=seen.shape[0] * k).reshape(-1, k)
    chosen = np.arange(k) + moves.cumsum(axis=1)  # [users, k]
    return np.where(chosen < len(order), order.take(chosen, mode="clip"), -1)


def find_hits(ranked: np.ndarray, truth: csr_array) -> np.ndarray:
    """[users, k]: whether each ranked item is one that the user went on to click."""
    users, k = ranked.shape
    return truth[np.arange(users).repeat(k), ranked.ravel()].reshape(users, k) & (ranked >= 0)


def score_hits(hits: np.ndarray, wanted: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Each user's recall and NDCG at k, out of `wanted` clicks. Places past the end of `hits` count as misses."""
    hits = hits[:, :k]
    discount = 1 / np.log2(np.arange(k) + 2)
    ideal = discount.cumsum()[np.minimum(wanted, k) - 1]
    return hits.sum(axis=1) / wanted, hits @ discount[: hits.shape[1]] / ideal


def recall_and_ndcg(ranked: np.ndarray, truth: csr_array) -> tuple[np.ndarray, np.ndarray]:
    """For each user. torchmetrics' retrieval metrics would ignore every item whose cosine is not positive."""
    return score_hits(find_hits(ranked, truth), np.diff(truth.indptr), ranked.shape[1])
