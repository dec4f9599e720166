"""The LightningModule: a step of training, and the scores of held-out edges.

The base class, oomkit/training/task.py, builds the optimizer. Its `validation_step` calls `evaluate` for each batch,
and `score` follows each pass. `initialise` runs before the first step, or `after_inheriting` when fine-tuning.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from latent_space.data import Graph
from latent_space.fix import Sample
from latent_space.graph.known import KnownEdges
from latent_space.graph.start import place_new_nodes, start_from_graph
from latent_space.io.assets import Assets
from latent_space.kernels.compiled import CompiledBernoulli
from latent_space.model import GraphLoss, LatentSpace, negative_log_prior
from latent_space.scoring.links import HeldOutLinks, LinkFinder, recall_scores
from latent_space.scoring.pairs import distances, probabilities
from oomkit.training import Records, Schedule, Task
from oomkit.training.metrics import auc, average_precision

_OPTIMIZER = partial(Adam, lr=1.5, eps=1e-12)


class LinkPredictor(Task):
    """Fits a position to each node of a `Graph`.

    Args:
        assets: what the datamodule has learnt of the data (io/assets.py): the nodes and their edges.
        model: makes the model from the number of nodes.
        loss: takes the model and a `Sample`. By default fix.py's, with its sum over all pairs compiled.
        optimizer: makes the optimizer.
        schedule: of the learning rate.
        position_prior: the weight of the prior that holds the layout together.
        bias_prior: the weight of the prior on the nodes' own biases, if the model has any.
    """

    assets_type = Assets
    serving = "latent_space.serve"
    model: LatentSpace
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
    ) -> None:
        super().__init__(optimizer, schedule or Schedule(warmup=0.05, decay=0.8))
        self.assets = assets
        self.model = model(len(assets.nodes))
        self.loss = loss or GraphLoss(CompiledBernoulli())
        self.position_prior = position_prior
        self.bias_prior = bias_prior

    def training_step(self, sample: Sample, batch_idx: int) -> Tensor:
        nll = self.loss(self.model, sample)
        prior = negative_log_prior(self.model, sample.total_edges, self.position_prior, self.bias_prior)
        return (nll + prior) / (2 * sample.total_edges)

    def evaluate(self, batch: tuple[Tensor, np.ndarray]) -> dict[str, Any]:
        pairs, is_edge = batch  # [2, batch], [batch]
        return {
            "probability": probabilities(self.model, pairs, self.assets.density),
            "distance": distances(self.model, pairs),
            "is_edge": is_edge,
            "pair": pairs.T,
        }

    def score(self, records: Records) -> dict[str, float]:
        """Score the probabilities, and the distances alone: node biases can earn a good AUC over a useless layout."""
        is_edge = records["is_edge"]
        held_out = HeldOutLinks.of(records["pair"][is_edge.astype(bool)].T, self.assets, self.trainer.testing)
        return {
            "auc": auc(records["probability"], is_edge),
            "distance_auc": auc(-records["distance"], is_edge),
            "average_precision": average_precision(records["probability"], is_edge),
        } | self.score_lists(held_out, self.scored_split.known)

    def score_lists(self, held_out: HeldOutLinks, known: KnownEdges) -> dict[str, float]:
        """Return the share of a node's held-out edges that are among its likeliest new ones."""
        return recall_scores(LinkFinder(self.model, known), held_out)

    def count_scored(self, records: Records) -> int:
        return int(records["is_edge"].sum())

    def initialise(self, data: Graph) -> None:
        start_from_graph(self.model, data.training_edges, np.random.default_rng(data.seed))

    def after_inheriting(self, data: Graph) -> None:
        place_new_nodes(self.model, data.training_edges, data.earlier_nodes, np.random.default_rng(data.seed))
