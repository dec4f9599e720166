"""Training and scoring the latent distance model."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from latent_space.data import Assets
from latent_space.edges import adjacency
from latent_space.fix import Sample
from latent_space.kernels import CompiledBernoulli
from latent_space.model import GraphLoss, LatentSpace, negative_log_prior
from latent_space.serve.links import LinkFinder, are_edges, best_of
from latent_space.serve.predict import ScoringPairs
from latent_space.start import among_neighbours, pivot_layout
from latent_space.tuned import LinkScorer
from oomkit.training import Schedule
from oomkit.training.metrics import auc, average_precision
from oomkit.training.task import Records

_OPTIMIZER = partial(Adam, lr=1.5, eps=1e-12)
_K = 10
_MAX_VALIDATED, _MAX_TESTED = 2000, 50_000  # nodes whose lists are scored


class LinkPredictor(ScoringPairs):
    """Fits a position to each node of a `Graph`, and scores held-out edges against non-edges."""

    assets_type = Assets
    monitor = "auc"
    # A sparse graph can spare few edges, and their AUC is too noisy to pick an epoch by.
    keeps_best_epoch = False

    def __init__(
        self,
        assets: Assets,
        model: Callable[[int], LatentSpace] = LatentSpace,
        loss: nn.Module | None = None,
        optimizer: Callable[..., Optimizer] = _OPTIMIZER,
        schedule: Schedule | None = None,
        position_prior: float = 1.0,
        bias_prior: float = 0.3,
        rerank: bool = False,
    ) -> None:
        super().__init__(optimizer, schedule or Schedule(warmup=0.05, decay=0.8))
        self.nodes, self.edges, self.known = assets.nodes, assets.edges, assets.known()
        self.scorer = LinkScorer() if rerank else None
        self.model, self.loss = model(len(self.nodes)), loss or GraphLoss(CompiledBernoulli())
        self.prior_weights = position_prior, bias_prior

    @torch.no_grad()
    def initialise(self, data: Any) -> None:
        model, edges, rng = self.model, data.splits["train"].edges, np.random.default_rng(data.seed)
        nodes, dim = model.positions.shape
        positions, own = pivot_layout(edges, nodes, dim, rng), np.zeros(nodes)
        model.positions.copy_(torch.from_numpy(positions))
        if model.node_bias is not None:
            own = np.log1p(np.bincount(edges.ravel(), minlength=nodes))
            model.node_bias.copy_(torch.from_numpy(own := own - own.mean()))
        # The bias at which about as many edges are expected as there are.
        first = rng.integers(nodes, size=2**18)
        second = (first + rng.integers(1, nodes, size=len(first))) % nodes
        odds = np.exp(own[first] + own[second] - np.linalg.norm(positions[first] - positions[second], axis=1))
        model.bias.fill_(math.log(self._density(edges.shape[1]) / odds.mean()))

    @torch.no_grad()
    def after_inheriting(self, data: Any) -> None:
        positions, rng = self.model.positions, np.random.default_rng(data.seed)
        moved = among_neighbours(positions.cpu().numpy(), data.splits["train"].edges, data.earlier_nodes, rng)
        positions.copy_(torch.from_numpy(moved))

    def training_step(self, sample: Sample, batch_idx: int) -> Tensor:
        loss = self.loss(self.model, sample) + negative_log_prior(self.model, sample.total_edges, *self.prior_weights)
        return loss / (2 * sample.total_edges)

    def evaluate(self, batch: tuple[Tensor, np.ndarray]) -> dict[str, Any]:
        """Record each pair's probability and distance.

        A pair with an unknown node counts as a random pair, so it gets the root mean square distance of all pairs.
        """
        pairs, is_edge = batch
        first, second = self.model.positions[pairs.clamp(min=0)]  # [batch, dim] each
        typical = (2 * self.model.positions.var(dim=0).sum()).sqrt()
        distances = (first - second).norm(dim=1).where((pairs >= 0).all(dim=0), typical)
        return {"probability": self.probabilities(pairs), "distance": distances, "is_edge": is_edge, "pair": pairs.T}

    def score(self, records: Records) -> dict[str, float]:
        """Score the probabilities, and the distances alone: node biases can earn a good AUC over a useless layout."""
        judged = records["probability"], records["is_edge"]
        scores = {
            "auc": auc(*judged),
            "distance_auc": auc(-records["distance"], records["is_edge"]),
            "average_precision": average_precision(*judged),
        }
        return scores | self._recalls(records)

    def _recalls(self, records: Records) -> dict[str, float]:
        """Return the share of a node's held-out edges that are in its top 10, and the same for short walks."""
        edges, count = records["pair"][records["is_edge"].astype(bool)].T, len(self.nodes)
        wanted = np.bincount(edges[edges >= 0], minlength=count)  # an edge to an unknown node is a miss
        if not self.has_its_edges or not len(nodes := np.flatnonzero(wanted)):
            return {f"recall@{_K}": math.nan, f"walks_recall@{_K}": math.nan}
        loader: Any = self.trainer.test_dataloaders if self.trainer.testing else self.trainer.val_dataloaders
        finder = LinkFinder(self.model, self.scorer, loader.samples.known.walks)
        truth = adjacency(edges[:, (edges >= 0).all(axis=0)], count)
        nodes = nodes[:: -(-len(nodes) // (_MAX_TESTED if self.trainer.testing else _MAX_VALIDATED))]
        if self.scorer and self.is_fitting:
            candidates = finder.candidates(nodes, _K)
            scores = self.scorer.fit(candidates, are_edges(truth, nodes, candidates.ends.targets))
            ours = best_of(scores, candidates.ends.targets, _K)[1]
        else:
            ours = np.concatenate([finder.rank(nodes[block], _K)[1] for block in finder.blocks(nodes, _K)])
        lists = {f"recall@{_K}": ours, f"walks_recall@{_K}": finder.by_walks(nodes, _K)}
        return {name: np.mean(are_edges(truth, nodes, own).sum(axis=1) / wanted[nodes]) for name, own in lists.items()}

    def count_scored(self, records: Records) -> int:
        return int(records["is_edge"].sum())

    def headline(self, data: Any) -> str:
        ours, walks = self.scores[f"recall@{_K}"], self.scores[f"walks_recall@{_K}"]
        pairs = f"edge scores above a random non-edge {self.scores['auc']:.1%} of the time, against 50% by chance"
        if math.isnan(ours):
            return f"an {pairs}"
        return (
            f"a node's top {_K} hold {ours:.1%} of its missing edges, against {walks:.1%} for short random walks. "
            f"An {pairs}"
        )
