"""Lists of items from a trained model: for the users of its catalogue, for visitors, and for items."""

from collections.abc import Callable, Iterator
from copy import copy

import numpy as np
from scipy.sparse import csr_array
from torch import Tensor

from oomkit.data.batching import within_budget
from oomkit.support.nearest import top_k
from recsys_dssm.catalogue import Catalogue
from recsys_dssm.neighbours import COMPILED
from recsys_dssm.products import Rows
from recsys_dssm.ranking import most_popular
from recsys_dssm.tuned import Reranker
from recsys_dssm.votes import FEATURES, describe, with_new_items

Encode = Callable[[Catalogue, str, np.ndarray], Tensor]  # the vectors of these users or items
USERS_PER_BLOCK = 4096
_RANKED_PER_BLOCK = 2**17  # a block is also bounded by what its users hold: what is ranked, and what they have seen


class Ranker:
    """A model's item vectors over one catalogue, ready to rank for blocks of users."""

    def __init__(self, vectors: Encode, reranker: Reranker | None, catalogue: Catalogue, item_vectors: Tensor) -> None:
        self.vectors, self.reranker = vectors, reranker
        self.catalogue = self.people = catalogue
        self.shortlist = reranker.shortlist if reranker else 0
        self.item_vectors, self.size = item_vectors, catalogue.sizes["item"]
        self.by_popularity = np.argsort(-catalogue.popularity, kind="stable")
        self.allowed: np.ndarray | None = None

    def serving(self, people: Catalogue, allowed: np.ndarray | None) -> "Ranker":
        """Return a ranker for one request: for these people, and of only the items that the mask allows."""
        own = copy(self)
        own.people, own.allowed = people, allowed
        own.by_popularity = self.by_popularity if allowed is None else self.by_popularity[allowed[self.by_popularity]]
        return own

    def for_batch(self, users: np.ndarray, k: int) -> "Ranker":
        """Return the ranker for one batch of evaluation, whose users may then be ranked in any blocks."""
        return self

    def blocks(self, users: np.ndarray, k: int) -> Iterator[slice]:
        """Yield as many users at a time as their lists and their histories allow."""
        seen = self.people.seen.indptr[users + 1] - self.people.seen.indptr[users]
        costs = min(max(k, self.shortlist), self.size) + seen * (users >= 0)
        return within_budget(costs, USERS_PER_BLOCK, _RANKED_PER_BLOCK)

    def popular(self, users: np.ndarray, k: int) -> np.ndarray:
        listed = np.flatnonzero(users >= 0)
        rows, items = self.people.seen[users[listed]].nonzero()
        seen = csr_array((np.ones(len(rows), bool), (listed[rows], items)), shape=(len(users), self.size))
        return most_popular(self.by_popularity, seen, min(k, self.size))

    def rank(self, users: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return scores and items, each [users, k]. A user of whom nothing is known gets the popular items."""
        reranker = self.reranker
        if not reranker or not reranker.in_use:
            return self._by_cosine(users, k)
        scores, items, features = self.candidates(users, k)
        known = self.people.knows(users)
        scores[known, : self.shortlist] = with_new_items(reranker(features[known]), scores[known, : self.shortlist])
        order = np.argsort(-scores, kind="stable")[:, :k]
        return np.take_along_axis(scores, order, axis=1), np.take_along_axis(items, order, axis=1)

    def candidates(self, users: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the towers' cosines and items, at least k and the whole shortlist, and the shortlist's features."""
        cosines, items = self._by_cosine(users, max(k, self.shortlist))
        known, head = self.people.knows(users), slice(self.shortlist)
        features = np.zeros((*items[:, head].shape, len(FEATURES)), dtype=np.float32)
        bags = Rows.of(self.people.weighted[users[known]])
        features[known] = describe(self.catalogue.voters, bags, items[known, head], cosines[known, head], COMPILED)
        return cosines, items, features

    def _by_cosine(self, users: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        k, known = min(k, self.size), self.people.knows(users)
        scores, items = np.zeros((len(users), k), dtype=np.float32), np.empty((len(users), k), dtype=np.int64)
        if known.any():
            scores[known], items[known] = self._nearest(users[known], k)
        if not known.all():
            items[~known] = self.popular(users[~known], k)
        return scores, items

    def _nearest(self, users: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        vectors = self.vectors(self.people, "user", users)
        return top_k(vectors, self.item_vectors, k, self.people.seen[users], self.allowed)

    def score(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return the score that each item has in its user's list. One that the user has seen gets its cosine."""
        scores, known = np.zeros(len(users), dtype=np.float32), np.flatnonzero(self.people.knows(users))
        distinct, places = np.unique(users[known], return_inverse=True)
        vectors = self.vectors(self.people, "user", distinct)
        scores[known] = (vectors[places] * self.item_vectors[items[known]]).sum(dim=1).cpu().numpy()
        for block in self.blocks(distinct, 1) if self.reranker and self.reranker.in_use else ():
            raised, listed = self.rank(distinct[block], self.shortlist)
            own = np.flatnonzero((block.start <= places) & (places < block.stop))
            pairs, ranks = np.nonzero(listed[places[own] - block.start] == items[known[own], None])
            scores[known[own[pairs]]] = raised[places[own[pairs]] - block.start, ranks]
        return scores

    def similar(self, items: np.ndarray, k: int) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """For each block of items, yield the cosines and numbers of the k nearest other ones."""
        count = self.size
        for block in within_budget(np.full(len(items), min(k, count)), USERS_PER_BLOCK, _RANKED_PER_BLOCK):
            own = items[block]
            itself = csr_array((np.ones(len(own), bool), own, np.arange(len(own) + 1)), shape=(len(own), count))
            yield block, *top_k(self.item_vectors[own], self.item_vectors, min(k, count), itself, self.allowed)
