"""The tuned recipe's ranking of a node's next links. Two dimensions tell far from near, but cannot order the near.

So candidates from the neighbourhood and from the space are scored with both. The weights are those of a conditional
logit model (McFadden, 1974), fitted to the run's validation edges.
"""

import numpy as np
import torch
from scipy.special import log_softmax
from torch import Tensor, nn

from latent_space.graph.known import KnownEdges
from latent_space.model import LatentSpace
from latent_space.scoring.links import Candidates, LinkFinder

# The weights that serve without validation edges, and that a few of those cannot move far. Each is of a logarithm.
PRIOR = {"walks": 1.1, "two": -0.2, "three": 0.0, "common": -0.2, "distance": -0.6, "degree": 0.2, "bias": 0.15}
_RIDGE = 30.0
_FLOOR = 0.003  # added to a chance, as a share of the node's highest, before its logarithm


def features_of(candidates: Candidates) -> np.ndarray:
    """Return [nodes, candidates, features], in the order of `PRIOR`."""
    ends = candidates.ends
    walks = ends.chances
    highest = walks.max(axis=1, keepdims=True, initial=1e-30)
    chances = [np.log(chance / highest + _FLOOR) for chance in (walks, ends.two, ends.three)]
    amounts = [np.log1p(amount) for amount in (ends.common, candidates.distances, candidates.degrees)]
    return np.stack([*chances, *amounts, candidates.biases], axis=2)


class LinkScorer(nn.Module):
    """Scores a node's candidates by a weighted sum of their features."""

    weights: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("weights", torch.tensor(list(PRIOR.values())))

    def forward(self, candidates: Candidates) -> np.ndarray:
        return features_of(candidates) @ self.weights.cpu().numpy()

    def fit(self, candidates: Candidates, hits: np.ndarray) -> np.ndarray:
        """Choose the weights, and return the candidates' scores under weights that did not know their `hits`.

        Each half of the nodes is scored with weights from the other half.
        """
        scores = np.empty(hits.shape)
        rows = np.arange(len(hits))
        for own, others in ((rows[::2], rows[1::2]), (rows[1::2], rows[::2])):
            scores[own] = features_of(candidates.take(own)) @ _fit_weights(candidates.take(others), hits[others])
        self.weights.copy_(torch.from_numpy(_fit_weights(candidates, hits)))
        return scores


class RerankingFinder(LinkFinder):
    """Ranks candidates by a `LinkScorer`, and not by their probability."""

    def __init__(self, model: LatentSpace, known: KnownEdges, scorer: LinkScorer) -> None:
        super().__init__(model, known)
        self.scorer = scorer

    def scores(self, nodes: np.ndarray, candidates: Candidates) -> np.ndarray:
        return self.scorer(candidates)


def _fit_weights(candidates: Candidates, hits: np.ndarray) -> np.ndarray:
    """Return the weights whose softmax over each node's candidates best finds its `hits`."""
    from scipy.optimize import minimize  # slow to import, and a predictor fits nothing

    prior = np.array(list(PRIOR.values()))
    useful = hits.any(axis=1)
    features = features_of(candidates)[useful].astype(float)
    listed = candidates.ends.targets[useful] >= 0
    shares = hits[useful] / hits[useful].sum(axis=1, keepdims=True)

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        log_chances = log_softmax(np.where(listed, features @ weights, -1e4), axis=1)
        loss = _RIDGE * np.square(weights - prior).sum() / 2 - (shares * log_chances).sum()
        return loss, _RIDGE * (weights - prior) + np.tensordot(np.exp(log_chances) - shares, features, 2)

    best = minimize(loss_and_gradient, prior, jac=True, method="L-BFGS-B", options={"maxiter": 30})
    return best.x
