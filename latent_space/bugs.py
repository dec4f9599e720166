"""The original's defects, each as a part that replaces its cure.

A part's first word is its flag: `bug=all_pairs` swaps it in, through configs/bug/latent_space/. Of these, `all_pairs`
and `retain_graph` cost memory.
"""

from typing import Any

import torch
from torch import Tensor

from latent_space.fix import SMOOTHING, Bernoulli, Sample
from latent_space.model import GraphLoss, LatentSpace
from latent_space.task import LinkPredictor


class DenseLoss(GraphLoss):
    """all_pairs: a dense adjacency matrix, and the difference of every two positions at once."""

    edges = 0

    def forward(self, model: LatentSpace, sample: Sample) -> Tensor:
        n, dim = model.positions.shape
        if self.edges != sample.total_edges:  # at first, and for the refit
            self.edges = sample.total_edges
            self.adjacency = torch.zeros(n, n, device=sample.edges.device)
            self.adjacency[tuple(sample.edges)] = self.adjacency[tuple(sample.edges.flip(0))] = 1
        # `expand` is free. The subtraction is what allocates n × n × dim, and the square does so again.
        differences = model.positions[:, None].expand(n, n, dim) - model.positions[None].expand(n, n, dim)
        logits = model.bias - ((differences**2).sum(dim=2) + SMOOTHING).sqrt()
        off_diagonal = 1 - torch.eye(n, device=logits.device)
        return (self.likelihood.nll(logits, self.adjacency) * off_diagonal).sum()


class RetainingPredictor(LinkPredictor):
    """retain_graph: the last loss lives on into the next pass, with all that its graph has saved.

    In the original a variable holds it. Lightning drops the loss, so there the argument alone would keep nothing.
    """

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self.last_loss = loss
        loss.backward(retain_graph=True)


class LogOfSigmoid(Bernoulli):
    """unstable_loss: the sigmoid of a far pair underflows to 0, and 0 × log(0) is NaN."""

    def nll(self, logits: Tensor, is_edge: Tensor) -> Tensor:
        probability = logits.sigmoid()
        return -(is_edge * probability.log() + (1 - is_edge) * (1 - probability).log())
