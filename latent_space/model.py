"""The latent distance model of Hoff, Raftery and Handcock (2002): closer nodes are likelier to share an edge."""

import torch
from torch import Tensor, nn

from latent_space.fix import Bernoulli, Sample, negative_log_likelihood, pair_logits


class LatentSpace(nn.Module):
    """logit P(i ~ j) = bias + node_bias[i] + node_bias[j] - |positions[i] - positions[j]|.

    Args:
        nodes: how many the graph has.
        dim: of the space.
        node_bias: whether each node has a bias of its own. In the original none has.
    """

    def __init__(self, nodes: int, dim: int = 2, node_bias: bool = False) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.randn(nodes, dim))
        self.bias = nn.Parameter(torch.zeros(()))
        self.node_bias = nn.Parameter(torch.zeros(nodes)) if node_bias else None

    def look_up(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Return positions [..., dim], and each node's part [...] of the bias of its pairs."""
        flat = nodes.flatten()  # index_select's backward pass is deterministic on the CPU, and indexing's is not
        own = self.bias.new_zeros(len(flat)) if self.node_bias is None else self.node_bias.index_select(0, flat)
        positions = self.positions.index_select(0, flat)  # [nodes, dim]
        biases = own + self.bias / 2  # [nodes]
        return positions.view(*nodes.shape, -1), biases.view(nodes.shape)

    def forward(self, pairs: Tensor) -> Tensor:
        """Return the logits of [2, batch] pairs."""
        return pair_logits(*self.look_up(pairs))


class GraphLoss(nn.Module):
    """An unbiased estimate of the negative log-likelihood of all ordered pairs, and of its gradient."""

    def __init__(self, likelihood: Bernoulli | None = None) -> None:
        super().__init__()
        self.likelihood = likelihood or Bernoulli()

    def forward(self, model: LatentSpace, sample: Sample) -> Tensor:
        return negative_log_likelihood(model.look_up, len(model.positions), sample, self.likelihood)


def negative_log_prior(model: LatentSpace, edges: int, position_weight: float, bias_weight: float) -> Tensor:
    """Return the Gaussian priors' term. Without one, a node that has no edge is pushed out for ever.

    The positions' variance is their own, so no scale has to suit every graph. What spreads a layout grows with the
    edges, so the prior is capped by their number; otherwise it would collapse a sparse graph into a point.
    """
    nodes, dim = model.positions.shape
    prior = position_weight * min(nodes, 0.6 * edges) * dim * (model.positions.square().mean() + 1).log()
    if model.node_bias is not None:
        prior = prior + bias_weight * model.node_bias.square().sum()
    return prior
