"""Strong rivals on the same users: the most popular items, and EASE on a dense log or UserKNN on a sparse one."""

import numpy as np
from scipy.sparse import csr_array

from recsys_dssm.io.catalogue import Catalogue
from recsys_dssm.scoring.compiled_products import COMPILED
from recsys_dssm.scoring.ease import ease_of
from recsys_dssm.scoring.metrics import recall_and_ndcg
from recsys_dssm.scoring.neighbours import click_graph, similar_users
from recsys_dssm.scoring.products import Rows
from recsys_dssm.scoring.ranker import Ranker

_USERS_PER_BLOCK = 256  # whose scores for all of EASE's items are held at once


def score_beside_baselines(
    ranker: Ranker, users: np.ndarray, items: np.ndarray, held_out: csr_array
) -> dict[str, np.ndarray]:
    """Return each user's recall and NDCG for the lists `items` [users, k] and for the rivals', and their history."""
    catalogue = ranker.catalogue
    popular = ranker.popular(users, items.shape[1])
    rival = "ease_" if catalogue.dense else "userknn_"
    lists = {"": items, "popularity_": popular, rival: _rival_lists(catalogue, users, popular)}
    records = {"history": np.diff(catalogue.clicks.indptr)[users] * (users >= 0)}
    for prefix, ranked in lists.items():
        records[f"{prefix}recall"], records[f"{prefix}ndcg"] = recall_and_ndcg(ranked, held_out)
    return records


def _rival_lists(catalogue: Catalogue, users: np.ndarray, popular: np.ndarray) -> np.ndarray:
    """Return the rival's [users, k] items. A user without clicks keeps their row of `popular`."""
    rank = _by_ease if catalogue.dense else _by_neighbours
    lists = popular.copy()
    known = np.flatnonzero((users >= 0) & (catalogue.clicks.indptr[users + 1] > catalogue.clicks.indptr[users]))
    for start in range(0, len(known), _USERS_PER_BLOCK):
        rows = known[start : start + _USERS_PER_BLOCK]
        lists[rows] = rank(catalogue, users[rows], lists.shape[1])
    return lists


def _by_ease(catalogue: Catalogue, users: np.ndarray, k: int) -> np.ndarray:
    weights, places = catalogue.derived(ease_of)
    head = np.flatnonzero(places >= 0)[np.argsort(places[places >= 0])]
    scores = catalogue.weighted[users][:, head].astype(np.float32) @ weights
    scores[catalogue.seen[users][:, head].nonzero()] = -np.inf
    best = np.argpartition(-scores, min(k, len(head)) - 1)[:, :k]
    best = np.take_along_axis(best, np.argsort(-np.take_along_axis(scores, best, 1)), 1)
    found = np.where(np.isfinite(np.take_along_axis(scores, best, 1)), head[best], -1)
    return np.pad(found, [(0, 0), (0, k - found.shape[1])], constant_values=-1)


def _by_neighbours(catalogue: Catalogue, users: np.ndarray, k: int) -> np.ndarray:
    graph = catalogue.derived(click_graph)
    similar = similar_users(Rows.of(catalogue.weighted[users]), graph, COMPILED)
    votes = similar._replace(data=similar.data**2)
    ones = np.ones(catalogue.sizes["item"], np.float32)
    best = COMPILED.nearest(votes, graph.clicks, ones, k, excluded=Rows.of(catalogue.seen[users]))
    return np.where(best.data > 0, best.indices, -1).reshape(len(users), k)
