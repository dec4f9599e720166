"""Nodes as points, where closer points are likelier to share an edge, and their likelihood. Plain torch.

The negative log-likelihood splits into a sum over all pairs as if none were an edge, and a correction for each edge.
The second is as sparse as the graph. The first is summed a tile at a time, or estimated from a sample of the pairs.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

SMOOTHING = 1e-4  # under the root, so that two nodes at one point have a gradient
_TILE = 2**20  # differences formed at once


class Sample(NamedTuple):
    """Some of the edges, and groups of distinct nodes. Every pair within a group counts as sampled."""

    edges: Tensor  # [2, batch], each undirected edge in one direction
    groups: Tensor  # [groups, size]; one group of all the nodes makes the loss exact
    total_edges: int


def distance(differences: Tensor) -> Tensor:
    return (differences.square().sum(dim=-1) + SMOOTHING).sqrt()


class LatentSpace(nn.Module):
    """logit P(i ~ j) = bias + node_bias[i] + node_bias[j] - |positions[i] - positions[j]|."""

    def __init__(self, nodes: int, dim: int = 2, node_bias: bool = False) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.randn(nodes, dim))
        self.bias = nn.Parameter(torch.zeros(()))
        self.node_bias = nn.Parameter(torch.zeros(nodes)) if node_bias else None

    def look_up(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Positions [..., dim], and each node's part [...] of the bias of its pairs."""
        flat = nodes.flatten()  # index_select's backward pass is deterministic on the CPU, and indexing's is not
        own = self.bias.new_zeros(len(flat)) if self.node_bias is None else self.node_bias.index_select(0, flat)
        return self.positions.index_select(0, flat).view(*nodes.shape, -1), (own + self.bias / 2).view(nodes.shape)

    def forward(self, pairs: Tensor) -> Tensor:
        """The logits of [2, batch] pairs."""
        (first, second), biases = self.look_up(pairs)
        return biases.sum(dim=0) - distance(first - second)


class Bernoulli:
    """The negative log-likelihood, from logits: `log(sigmoid(x))` would reach -inf for a pair that is far apart."""

    def nll(self, logits: Tensor, is_edge: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, is_edge, reduction="none")

    def all_pairs(self, positions: Tensor, biases: Tensor) -> Tensor:
        """The sum of `nll(logit, 0)` over the pairs i < j of each group, in memory linear in a group's size."""
        groups, size, dim = positions.shape
        height = max(_TILE // (groups * size * dim), 1)
        tiles = (
            checkpoint(self._tile, positions[:, top:], biases[:, top:], height, use_reentrant=False)
            for top in range(0, size, height)
        )
        return torch.stack(list(tiles)).sum()

    def _tile(self, positions: Tensor, biases: Tensor, height: int) -> Tensor:
        distances = distance(positions[:, :height, None] - positions[:, None])  # [groups, height, size]
        logits = biases[:, :height, None] + biases[:, None] - distances
        return self.nll(logits, torch.zeros_like(logits)).triu(diagonal=1).sum()


class GraphLoss(nn.Module):
    """An unbiased estimate of the negative log-likelihood of all ordered pairs, and of its gradient."""

    def __init__(self, likelihood: Bernoulli | None = None) -> None:
        super().__init__()
        self.likelihood = likelihood or Bernoulli()

    def forward(self, model: LatentSpace, sample: Sample) -> Tensor:
        nodes, (groups, size), nll = len(model.positions), sample.groups.shape, self.likelihood.nll
        logits = model(sample.edges)
        edges = (nll(logits, torch.ones_like(logits)) - nll(logits, torch.zeros_like(logits))).sum()
        pairs = self.likelihood.all_pairs(*model.look_up(sample.groups))
        # Each sum stands for all that it was drawn from. Unweighted, the bias would learn the sample's density.
        edge_weight = sample.total_edges / len(logits)
        pair_weight = nodes * (nodes - 1) / (groups * size * (size - 1))
        return 2 * (edge_weight * edges + pair_weight * pairs)


def negative_log_prior(model: LatentSpace, edges: int, position_weight: float, bias_weight: float) -> Tensor:
    """Gaussian priors. Without one, nothing holds back a node that has no edge, and it is pushed out for ever.

    The positions' variance is their own, so no scale has to suit every graph. What spreads a layout grows with the
    edges, so the prior is capped by their number; otherwise it would collapse a sparse graph into a point.
    """
    nodes, dim = model.positions.shape
    prior = position_weight * min(nodes, 0.6 * edges) * dim * (model.positions.square().mean() + 1).log()
    return prior if model.node_bias is None else prior + bias_weight * model.node_bias.square().sum()
