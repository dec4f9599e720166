"""One user's list from plain NumPy arrays. `predict` answers small requests with it, and an exported model all."""

from collections.abc import Mapping

import numpy as np

from recsys_dssm.io.bags import rarity
from recsys_dssm.scoring.ease import Ease
from recsys_dssm.scoring.neighbours import ClickGraph
from recsys_dssm.scoring.products import Products, Rows
from recsys_dssm.tuned.votes import Voters, describe, rescored, with_new_items

_ROWS_AT_ONCE = 256  # of a table, in a bag's sum


class SingleRanker:
    """Does for one user what `TwoStageRanker` does for a block. It changes nothing, so threads may share it."""

    def __init__(self, arrays: Mapping[str, np.ndarray], products: Products) -> None:
        def rows(name: str) -> Rows:
            return Rows(*(arrays[f"{name}.{part}"] for part in Rows._fields))

        self.arrays = arrays
        self.products = products
        self.bags = rows("bags")
        self.seen = rows("seen")
        self.profiles = rows("profiles")
        self.tags = rows("tags")
        self.shortlist = int(arrays.get("shortlist", 0))
        if "ease" in arrays:
            graph = ClickGraph(rows("clicks"), rows("clickers"), arrays["popularity"], arrays["user_norms"])
            ease = Ease(arrays["ease"], arrays["ease_places"])
            self._voters = Voters(graph, rows("by_keywords"), rows("by_clicks"), ease)

    def voters(self, bag: np.ndarray, candidates: np.ndarray) -> Voters:
        return self._voters

    def knows(self, user: int) -> bool:
        return user >= 0 and any(rows.indptr[user] < rows.indptr[user + 1] for rows in (self.bags, self.tags))

    def rank(
        self, user: int, k: int, allowed: np.ndarray | None = None, clicks: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores and numbers of at most k items. -1 is a new user, and `clicks` are added to theirs."""
        bag, weights = _row(self.bags, user)
        seen, _ = _row(self.seen, user)
        tags, _ = _row(self.tags, user)
        if clicks is not None:
            bag, first = np.unique(np.concatenate([bag, clicks]).astype(np.int32), return_index=True)
            weights = np.append(weights, np.ones(len(clicks), np.float32))[first]
            seen = np.union1d(seen, bag)

        by_popularity = self.arrays["by_popularity"]
        offered = np.ones(len(by_popularity), dtype=bool) if allowed is None else allowed.copy()
        offered[seen] = False
        if not len(bag) and not len(tags):
            items = by_popularity[offered[by_popularity]][:k]
            return np.zeros(len(items), np.float32), items

        cosines = self.arrays["item_vectors"] @ self._vector(bag, weights, tags)
        items = _best(cosines, np.flatnonzero(offered), max(k, self.shortlist))
        scores = cosines[items]
        if self.shortlist and len(items):
            head = slice(self.shortlist)
            own = Rows(np.array([0, len(bag)]), bag, weights)
            voters = self.voters(bag, items[head])
            features = describe(voters, own, items[None, head], scores[None, head], self.products)
            scores[head] = with_new_items(rescored(features, self.arrays["form"]), scores[None, head])[0]
        order = np.argsort(-scores, kind="stable")[:k]
        return scores[order], items[order]

    def _vector(self, bag: np.ndarray, weights: np.ndarray, tags: np.ndarray) -> np.ndarray:
        """Run the user's tower."""
        arrays = self.arrays
        history = weights * rarity(arrays["popularity"][bag])
        summed = arrays["bias"] + _sum_rows(arrays["item_table"], bag, _unit(history))
        if "keyword_table" in arrays:
            words, values = _merged(*self.profiles.weighted(bag, history))
            if len(tags):
                values = np.concatenate([_unit(values), _unit(np.ones(len(tags)))])
                words, values = _merged(np.concatenate([words, tags]), values)
            summed += _sum_rows(arrays["keyword_table"], words, _unit(values).astype(np.float32))
        if "head_weight" in arrays:
            summed = arrays["head_weight"] @ np.maximum(summed, 0) + arrays["head_bias"]
        return _unit(summed)


def _row(rows: Rows, user: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a user's columns and values, of which a new user has none."""
    if user < 0:
        return np.zeros(0, np.int32), np.zeros(0, np.float32)
    return rows.row(user)


def _best(scores: np.ndarray, items: np.ndarray, count: int) -> np.ndarray:
    """Return the `count` of these items with the highest scores, the best first."""
    own = scores[items]
    if len(items) > count:
        is_good = own >= np.partition(own, -count)[-count]
        items, own = items[is_good], own[is_good]
    return items[np.argsort(-own, kind="stable")[:count]]


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / max(float(vector @ vector) ** 0.5, 1e-12)


def _merged(ids: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distinct, places = np.unique(ids, return_inverse=True)
    return distinct, np.bincount(places, values, len(distinct))


def _sum_rows(table: np.ndarray, ids: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted sum of some rows, a few at a time."""
    summed = np.zeros(table.shape[1], dtype=np.float32)
    for start in range(0, len(ids), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        rows = table[ids[part]]
        if table.dtype == np.uint16:  # bfloat16, which is the upper half of a float32
            rows = (rows.astype(np.uint32) << 16).view(np.float32)
        summed += weights[part] @ rows
    return summed
