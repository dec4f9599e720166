"""The recommender's task with a second stage, which each validation fits anew, or with sharded tables."""

from typing import Any, cast

import numpy as np
from scipy.sparse import csr_array

from oomkit.training import Records
from recsys_dssm.io.assets import Assets
from recsys_dssm.io.catalogue import Catalogue
from recsys_dssm.scoring.baselines import score_beside_baselines
from recsys_dssm.scoring.metrics import find_hits, score_hits
from recsys_dssm.scoring.ranker import Ranker
from recsys_dssm.task import Recommender
from recsys_dssm.tuned.fitting import Shortlists, fit_reranker
from recsys_dssm.tuned.ranker import TwoStageRanker
from recsys_dssm.tuned.reranker import Reranker
from recsys_dssm.tuned.sharded_ranker import make_ranker


class TunedRecommender(Recommender):
    """Trains as `Recommender` does, and ranks in two stages.

    Args:
        assets: those of the datamodule.
        shortlist: how many of the towers' best items are scored again. With 0 there is no second stage.
        **settings: those of `Recommender`.
    """

    def __init__(self, assets: Assets, shortlist: int = 0, **settings: Any) -> None:
        super().__init__(assets, **settings)
        self.reranker = Reranker(shortlist) if shortlist else None
        self._whole = assets.catalogue()  # which has the weights of the held-out clicks too

    def make_ranker(self, catalogue: Catalogue) -> TwoStageRanker:
        return make_ranker(self.model, catalogue, self.encode_batch_size, self.reranker)

    def evaluate_block(self, ranker: Ranker, users: np.ndarray, held_out: csr_array) -> Records:
        """While training, score the towers' own order, and keep the shortlists for `score` to fit the reranker to."""
        if not (self.reranker and self.is_fitting):
            return super().evaluate_block(ranker, users, held_out)
        _, items, features = cast(TwoStageRanker, ranker).candidates(users, self.k)
        shortlist = items[:, : self.reranker.shortlist]
        hits = find_hits(shortlist, held_out)
        records = score_beside_baselines(ranker, users, items[:, : self.k], held_out)
        records |= {"features": features, "hits": hits, "wanted": np.diff(held_out.indptr)}
        if self._whole.weights is not None:
            records["worth"] = self._whole.weighted[users[:, None], shortlist].toarray() * hits
        return records

    def score(self, records: Records) -> dict[str, float]:
        self._ranker = None  # its vectors are freed ahead of the fit
        if self.reranker and "features" in records:
            lists = Shortlists(**{name: records.pop(name) for name in Shortlists._fields if name in records})
            k = min(self.k, len(self.assets.items))
            reordered = fit_reranker(self.reranker, lists, k)
            towers_recall, towers_ndcg = score_hits(lists.hits, lists.wanted, k)
            recall, ndcg = score_hits(reordered, lists.wanted, k)
            records["towers_recall"] = records["recall"].copy()
            records["recall"] += recall - towers_recall
            records["ndcg"] += ndcg - towers_ndcg
        return super().score(records)

    def why_no_refit(self) -> str | None:
        if self.reranker and self.reranker.in_use:
            return "the second stage was fitted to these towers, and no held-out clicks would be left to check it again"
        return None
