"""Ranking in two stages: the towers find a shortlist, and the reranker orders it."""

import numpy as np

from recsys_dssm.io.catalogue import Catalogue
from recsys_dssm.model import TwoTowers
from recsys_dssm.scoring.compiled_products import COMPILED
from recsys_dssm.scoring.products import Rows
from recsys_dssm.scoring.ranker import Ranker
from recsys_dssm.tuned.reranker import Reranker
from recsys_dssm.tuned.voters import voters_of
from recsys_dssm.tuned.votes import FEATURES, describe, with_new_items


class TwoStageRanker(Ranker):
    """Ranks as `Ranker` does, unless it has a reranker that is in use."""

    def __init__(
        self, model: TwoTowers, catalogue: Catalogue, encode_batch_size: int, reranker: Reranker | None
    ) -> None:
        super().__init__(model, catalogue, encode_batch_size)
        self.reranker = reranker
        self.shortlist = reranker.shortlist if reranker else 0

    def rank(self, users: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        if not (self.reranker and self.reranker.in_use):
            return super().rank(users, k)
        scores, items, features = self.candidates(users, k)
        known = self.people.knows(users)
        cosines = scores[known, : self.shortlist]
        scores[known, : self.shortlist] = with_new_items(self.reranker(features[known]), cosines)
        order = np.argsort(-scores, kind="stable")[:, :k]
        return np.take_along_axis(scores, order, axis=1), np.take_along_axis(items, order, axis=1)

    def candidates(self, users: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the towers' cosines and items, at least k and the whole shortlist, and the shortlist's features."""
        cosines, items = super().rank(users, max(k, self.shortlist))
        known = self.people.knows(users)
        head = slice(self.shortlist)
        bags = Rows.of(self.people.weighted[users[known]])
        features = np.zeros((*items[:, head].shape, len(FEATURES)), dtype=np.float32)
        features[known] = describe(voters_of(self.catalogue), bags, items[known, head], cosines[known, head], COMPILED)
        return cosines, items, features

    def score_pairs(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return the score that each item has in its user's list. One outside the shortlist keeps its cosine."""
        scores = super().score_pairs(users, items)
        if not (self.reranker and self.reranker.in_use):
            return scores
        known = np.flatnonzero(self.people.knows(users))
        distinct, places = np.unique(users[known], return_inverse=True)
        for block in self.blocks(distinct, 1):
            raised, listed = self.rank(distinct[block], self.shortlist)
            in_block = (block.start <= places) & (places < block.stop)
            pairs = known[in_block]
            rows = places[in_block] - block.start  # of each pair's user
            found, ranks = np.nonzero(listed[rows] == items[pairs, None])
            scores[pairs[found]] = raised[rows[found], ranks]
        return scores
