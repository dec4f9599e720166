"""The tuned recipe's ranking of a node's next links. Two dimensions tell far from near, but cannot order the near.

So candidates from the neighbourhood and from the space are scored with both. The weights are those of a conditional
logit model (McFadden, 1974), fitted to the run's validation edges.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax
from torch import Tensor, nn

from latent_space.walks import Ends

# The weights that serve without validation edges, and that a few of those cannot move far. Each is of a logarithm.
PRIOR = {"walks": 1.1, "two": -0.2, "three": 0.0, "common": -0.2, "distance": -0.6, "degree": 0.2, "bias": 0.15}
_RIDGE = 30.0
_FLOOR = 0.003  # added to a chance, as a share of the node's highest, before its logarithm


class Candidates(NamedTuple):
    """What is known of some nodes' candidates. All are [nodes, candidates]."""

    ends: Ends
    distances: np.ndarray
    degrees: np.ndarray
    biases: np.ndarray  # the candidate's own

    def take(self, rows: np.ndarray) -> "Candidates":
        ends, *others = self
        return Candidates(Ends(*(part[rows] for part in ends)), *(part[rows] for part in others))

    def features(self) -> np.ndarray:
        """Return [nodes, candidates, features], in the order of `PRIOR`."""
        _, two, three, common = self.ends
        walks = self.ends.chances
        highest = walks.max(axis=1, keepdims=True, initial=1e-30)
        chances = (np.log(chance / highest + _FLOOR) for chance in (walks, two, three))
        return np.stack([*chances, *map(np.log1p, (common, self.distances, self.degrees)), self.biases], axis=2)


class LinkScorer(nn.Module):
    """Scores a node's candidates by a weighted sum of their features."""

    weights: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("weights", torch.tensor(list(PRIOR.values())))

    def forward(self, candidates: Candidates) -> np.ndarray:
        return candidates.features() @ self.weights.cpu().numpy()

    def fit(self, candidates: Candidates, hits: np.ndarray) -> np.ndarray:
        """Choose the weights, and return the candidates' scores under weights that did not know their `hits`.

        Each half of the nodes is scored with weights from the other half.
        """
        scores = np.empty(hits.shape)
        rows = np.arange(len(hits))
        for own, others in ((rows[::2], rows[1::2]), (rows[1::2], rows[::2])):
            scores[own] = candidates.take(own).features() @ _fit_weights(candidates.take(others), hits[others])
        self.weights.copy_(torch.from_numpy(_fit_weights(candidates, hits)))
        return scores


def _fit_weights(candidates: Candidates, hits: np.ndarray) -> np.ndarray:
    """Return the weights whose softmax over each node's candidates best finds its `hits`."""
    useful, prior = hits.any(axis=1), np.array(list(PRIOR.values()))
    features, listed = candidates.features()[useful].astype(float), candidates.ends.targets[useful] >= 0
    shares = hits[useful] / hits[useful].sum(axis=1, keepdims=True)

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        log_chances = log_softmax(np.where(listed, features @ weights, -1e4), axis=1)
        loss = _RIDGE * np.square(weights - prior).sum() / 2 - (shares * log_chances).sum()
        return loss, _RIDGE * (weights - prior) + np.tensordot(np.exp(log_chances) - shares, features, 2)

    best = minimize(loss_and_gradient, prior, jac=True, method="L-BFGS-B", options={"maxiter": 30})
    return best.x
