"""One user's list from plain NumPy arrays. `predict` answers small requests with it, and an exported model all."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from recsys_dssm.products import Products, Rows
from recsys_dssm.votes import Voters, describe, rarity, rescored, with_new_items

Arrays = Mapping[str, np.ndarray]
_AS_FLOAT = re.compile(r"(-?[0-9]+)\.0+")


class Numbers:
    """Finds ids' numbers one at a time. As in training, `16317.0` stands for `16317` unless both are known."""

    def __init__(self, ids: Sequence[str]) -> None:
        self._numbers = {name: number for number, name in enumerate(ids)}
        for number, name in enumerate(ids):
            if name.endswith("0") and (whole := _AS_FLOAT.fullmatch(name)):
                self._numbers.setdefault(whole[1], number)

    def find(self, name: str) -> int:
        """Return the id's number, or -1."""
        if name not in self._numbers and (whole := _AS_FLOAT.fullmatch(name)):
            name = whole[1]
        return self._numbers.get(name, -1)


class SingleRanker:
    """Does for one user what `Ranker` does for a block. It changes nothing, so threads may share it."""

    def __init__(self, arrays: Arrays, products: Products) -> None:
        def rows(name: str) -> Rows:
            return Rows(*(arrays[f"{name}.{part}"] for part in Rows._fields))

        self.arrays, self.products = arrays, products
        self.bags, self.seen, self.profiles, self.tags = map(rows, ("bags", "seen", "profiles", "tags"))
        self.voters, self.shortlist = None, 0
        if "form" in arrays:
            self.voters = Voters._make(arrays[name] if name in arrays else rows(name) for name in Voters._fields)
            self.shortlist = int(arrays["shortlist"])

    def knows(self, user: int) -> bool:
        return user >= 0 and any(rows.indptr[user] < rows.indptr[user + 1] for rows in (self.bags, self.tags))

    def rank(
        self, user: int, k: int, allowed: np.ndarray | None = None, clicks: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores and numbers of at most k items. -1 is a new user, and `clicks` are added to theirs."""
        nothing = np.zeros(0, np.int32), np.zeros(0, np.float32)
        bag, weights = self.bags.row(user) if user >= 0 else nothing
        seen, tags = (rows.row(user)[0] if user >= 0 else nothing[0] for rows in (self.seen, self.tags))
        if clicks is not None:
            bag, first = np.unique(np.concatenate([bag, clicks]).astype(np.int32), return_index=True)
            weights, seen = np.append(weights, np.ones(len(clicks), np.float32))[first], np.union1d(seen, bag)
        offered = np.ones(len(self.arrays["by_popularity"]), dtype=bool) if allowed is None else allowed.copy()
        offered[seen] = False
        if not len(bag) and not len(tags):
            items = self.arrays["by_popularity"][offered[self.arrays["by_popularity"]]][:k]
            return np.zeros(len(items), np.float32), items
        cosines, items = self.arrays["item_vectors"] @ self._vector(bag, weights, tags), np.flatnonzero(offered)
        if len(items) > (count := max(k, self.shortlist)):
            items = items[cosines[items] >= np.partition(cosines[items], -count)[-count]]
        items = items[np.argsort(-cosines[items], kind="stable")[:count]]
        scores, head = cosines[items], slice(self.shortlist)
        if self.voters and len(items):
            own = Rows(np.array([0, len(bag)]), bag, weights)
            features = describe(self.voters, own, items[None, head], scores[None, head], self.products)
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


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / max(float(vector @ vector) ** 0.5, 1e-12)


def _merged(ids: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distinct, places = np.unique(ids, return_inverse=True)
    return distinct, np.bincount(places, values, len(distinct))


def _sum_rows(table: np.ndarray, ids: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted sum of some rows, a few at a time. bfloat16 comes as the upper halves of float32."""
    summed = np.zeros(table.shape[1], dtype=np.float32)
    for start in range(0, len(ids), 256):
        rows = table[ids[start : start + 256]]
        rows = (rows.astype(np.uint32) << 16).view(np.float32) if table.dtype == np.uint16 else rows
        summed += weights[start : start + 256] @ rows
    return summed
