"""The most popular items that a user has not seen, and how good a list of items is."""

import numpy as np
from scipy.sparse import csr_array


def most_popular(order: np.ndarray, seen: csr_array, k: int) -> np.ndarray:
    """For each user, return the first k items of `order` that they have not seen, padded with -1."""
    places = np.full(seen.shape[1], seen.shape[1] + k)  # an item that is not on offer comes too late to matter
    places[order] = np.arange(len(order))
    shape = seen.shape[0], seen.shape[1] + k + 1
    taken = csr_array((seen.data, places[seen.indices], seen.indptr), shape=shape).sorted_indices()
    users = np.repeat(np.arange(seen.shape[0]), np.diff(seen.indptr))
    # A seen item with n unseen ones ahead of it moves the user's list on by one place, from rank n down.
    ahead = taken.indices - (np.arange(len(users)) - seen.indptr[users])
    moves = np.bincount((users * k + ahead)[ahead < k], minlength=seen.shape[0] * k).reshape(-1, k)
    chosen = np.arange(k) + moves.cumsum(axis=1)  # [users, k]
    return np.append(order, -1).take(chosen, mode="clip")


def find_hits(ranked: np.ndarray, truth: csr_array) -> np.ndarray:
    """Return [users, k]: whether each ranked item is one that the user went on to click."""
    users, k = ranked.shape
    return truth[np.arange(users).repeat(k), ranked.ravel()].reshape(users, k) & (ranked >= 0)


def score_hits(hits: np.ndarray, wanted: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each user's recall and NDCG at k, out of `wanted` clicks.

    Places past the end of `hits` count as misses.
    """
    hits = hits[:, :k]
    discount = 1 / np.log2(np.arange(k) + 2)
    ideal = discount.cumsum()[np.minimum(wanted, k) - 1]
    return hits.sum(axis=1) / wanted, hits @ discount[: hits.shape[1]] / ideal


def recall_and_ndcg(ranked: np.ndarray, truth: csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Score each user. torchmetrics' retrieval metrics would ignore every item whose cosine is not positive."""
    return score_hits(find_hits(ranked, truth), np.diff(truth.indptr), ranked.shape[1])
