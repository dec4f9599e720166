"""Training and scoring the two towers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from torch import Tensor, nn
from torch.optim import Adam, Optimizer, SparseAdam

from oomkit.support.messages import InputError
from oomkit.training import Schedule, SplitOptimizer
from oomkit.training.task import Records
from recsys_dssm.baseline import baseline
from recsys_dssm.data import Assets, Clicks
from recsys_dssm.model import CosineLogitLoss, Pairs, TwoTowers
from recsys_dssm.ranking import find_hits, recall_and_ndcg, score_hits
from recsys_dssm.rowwise import FactoredBag, write_out
from recsys_dssm.serve.predict import Recommending
from recsys_dssm.serve.ranker import Ranker
from recsys_dssm.sharded import ShardedBag
from recsys_dssm.tuned import Reranker

_OPTIMIZER = partial(SplitOptimizer, sparse=partial(SparseAdam, lr=0.001), dense=partial(Adam, lr=0.003, foreach=False))


class Recommender(Recommending):
    """Trains two towers on the `assets` of `Clicks`, and scores them by Recall@k over the whole catalogue."""

    assets_type = Assets

    def __init__(
        self,
        assets: Assets,
        model: Callable[..., TwoTowers] = TwoTowers,
        loss: nn.Module | None = None,
        optimizer: Callable[..., Optimizer] = _OPTIMIZER,
        schedule: Schedule | None = None,
        k: int = 20,
        encode_batch_size: int = 4096,
        shortlist: int = 0,
    ) -> None:
        super().__init__(optimizer, schedule or Schedule(decay=0.8))
        self.assets, self.users, self.items, self.catalogue = assets, assets.users, assets.items, assets.catalogue()
        # `model.width=null` leaves the width to the data: as wide as its tables can afford.
        width = getattr(model, "keywords", {}).get("width", 256) or assets.affordable_width
        self.model, self.loss = model(self.catalogue.sizes, width=width), loss or CosineLogitLoss()
        self.k, self.monitor, self.encode_batch_size = k, f"recall@{k}", encode_batch_size
        self.reranker = Reranker(shortlist) if shortlist else None
        self._ranker: Ranker | None = None  # for the length of an evaluation pass
        self._factored = {name: one for name, one in self.named_modules() if isinstance(one, FactoredBag | ShardedBag)}
        # DDP would wait for a gradient that these never have.
        self._ddp_params_and_buffers_to_ignore = [f"{name}.weight" for name in self._factored]

    def setup(self, stage: str) -> None:
        if self._factored and self.trainer.precision == "16-mixed":
            raise InputError("Loss scaling cannot reach the row-wise update. Use trainer.precision=bf16-mixed.")
        super().setup(stage)

    def after_inheriting(self, data: Clicks) -> None:
        if not data.keep_earlier:
            super().after_inheriting(data)

    def why_no_refit(self) -> str | None:
        if self.reranker and self.reranker.in_use:
            return "the second stage was fitted to these towers, and no held-out clicks would be left to check it again"
        return None

    def training_step(self, pairs: Pairs, batch_idx: int) -> Tensor:
        self._kept = None
        return self.loss(*self.model(pairs.users, pairs.items), pairs)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        for table in self._factored.values() if self.trainer.world_size > 1 else ():
            if isinstance(table, FactoredBag):  # a shard has the whole gradient of its rows already
                table.average_over_processes()

    def gradients(self) -> list[Tensor]:
        return super().gradients() + [rows for table in self._factored.values() for rows in write_out(table.weight)]

    def gradient_norm(self, gradients: list[Tensor]) -> Tensor:
        if not self.peers:
            return super().gradient_norm(gradients)
        dense = len(super().gradients())  # these come first, and are the same in every process
        shards = self.peers.gather(super().gradient_norm(gradients[dense:])[None])
        return super().gradient_norm([*gradients[:dense], shards])

    def evaluate(self, batch: tuple[np.ndarray, csr_array]) -> Records:
        users, truth = batch
        if self._ranker is None:
            loader: Any = self.trainer.test_dataloaders if self.trainer.testing else self.trainer.val_dataloaders
            self._ranker = self.ranker(loader.samples.catalogue)
        ranker = self._ranker.for_batch(users, self.k)
        parts = [self._evaluate_block(ranker, users[rows], truth[rows]) for rows in ranker.blocks(users, self.k)]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def predict_step(self, batch: tuple[np.ndarray, csr_array], batch_idx: int) -> Records:
        self._ranker = self._ranker or self.ranker(self.catalogue)
        scores, items = self._ranker.rank(batch[0], self.k)
        return {"user": batch[0], "items": items, "scores": scores}

    def on_predict_end(self) -> None:
        self._ranker = None

    def _evaluate_block(self, ranker: Ranker, users: np.ndarray, truth: csr_array) -> Records:
        records = {"history": np.diff(ranker.catalogue.clicks.indptr)[users] * (users >= 0)}
        if self.reranker and self.is_fitting:  # `score` will fit the reranker to what this keeps
            _, items, records["features"] = ranker.candidates(users, self.k)
            records["hits"] = find_hits(items[:, : self.reranker.shortlist], truth)
            if self.catalogue.weights is not None:
                weighted = self.catalogue.weighted[users[:, None], items[:, : self.reranker.shortlist]]
                records["worth"] = weighted.toarray() * records["hits"]
            records["wanted"] = np.diff(truth.indptr)
        else:
            _, items = ranker.rank(users, self.k)
        records["recall"], records["ndcg"] = recall_and_ndcg(items[:, : self.k], truth)
        popular = ranker.popular(users, self.k)
        for name, lists in (("popularity", popular), baseline(ranker.catalogue, users, popular)):
            records[f"{name}_recall"], records[f"{name}_ndcg"] = recall_and_ndcg(lists, truth)
        return records

    def headline(self, data: Any) -> str:
        rival = "EASE" if f"ease_recall@{self.k}" in self.scores else "UserKNN"
        ours, theirs, popular = (
            self.scores.get(f"{name}recall@{self.k}", np.nan) for name in ("", f"{rival.lower()}_", "popularity_")
        )
        return (
            f"a user's top {self.k} hold {ours:.1%} of their held-out clicks, against {theirs:.1%} for {rival} and "
            f"{popular:.1%} for the most popular items"
        )

    def score(self, records: Records) -> dict[str, float]:
        self._ranker = None
        if self.reranker and "features" in records:
            features, hits, wanted = (records.pop(name) for name in ("features", "hits", "wanted"))
            k = min(self.k, len(self.items))
            reordered = self.reranker.fit(features, hits, wanted, k, records.pop("worth", None))
            self._kept = None
            records["towers_recall"] = records["recall"].copy()
            before, after = score_hits(hits, wanted, k), score_hits(reordered, wanted, k)
            records["recall"] += after[0] - before[0]
            records["ndcg"] += after[1] - before[1]
        return {f"{name}@{self.k}": values.mean() for name, values in records.items() if name != "history"}
