"""From a model's opinions to the labels' scale, by one rising curve an opinion.

A cosine is not linear in what people call similar, which is why MaLSTM (Mueller and Thyagarajan, 2016) ends in a
nonparametric regression. This one is additive, and its curves are monotone Bernstein polynomials.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls
from scipy.special import betainc

DEGREE = 8
_RIDGE = 1.0  # the pull towards the plain mean of the opinions, which keeps a few dozen pairs from bending the curves
_STRAIGHT_SHARE = 0.01  # of that mean is always kept, so that no curve is flat and ties what the model tells apart
_CONSTRAINT = 1e4  # the weight of the equation that the shares sum to 1
_BLENDS = 0.5, 0.4, 0.6, 0.25, 0.75, 0.1, 0.9


class Decision(NamedTuple):
    """How a model's opinions of a pair become one score, and from which score the pair counts as alike."""

    is_binary: bool
    blend: float = 0.5  # the share of the last opinion against the first
    curves: np.ndarray | None = None  # where there are any, they replace the blend
    threshold: float = 0.5

    def apply(self, opinions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the score of each of [pairs, opinions], and whether it counts as alike."""
        scores = _blended(opinions, self.blend) if self.curves is None else calibrated(opinions, self.curves)
        return scores, scores >= self.threshold

    def fitted(self, opinions: np.ndarray, alike: np.ndarray) -> "Decision":
        """Return a decision of this kind that suits these pairs, and owes nothing to any others."""
        decision = Decision(self.is_binary, curves=None if self.curves is None else straight(opinions.shape[1]))
        if len(np.unique(alike)) < 2:
            return decision
        if self.curves is not None:
            decision = decision._replace(curves=fit_weights(opinions, alike))
        elif opinions.shape[1] > 1:
            blend = max(_BLENDS, key=lambda share: np.corrcoef(_blended(opinions, share), alike)[0, 1])
            decision = decision._replace(blend=blend)
        if self.is_binary:
            decision = decision._replace(threshold=best_threshold(decision.apply(opinions)[0], alike > 0.5))
        return decision


def _blended(opinions: np.ndarray, share: float) -> np.ndarray:
    return (1 - share) * opinions[:, 0] + share * opinions[:, -1]


def best_threshold(scores: np.ndarray, truth: np.ndarray) -> float:
    """Return the threshold with the best accuracy, smoothed: on few pairs the sharp optimum is mostly luck."""
    candidates = np.quantile(scores, np.linspace(0, 1, 201))
    width = 0.5 * scores.std() * len(scores) ** -0.2 + 1e-12
    signs = np.where(truth, 1, -1)
    return float(max(candidates, key=lambda threshold: signs @ np.tanh((scores - threshold) / width)))


def straight(opinions: int) -> np.ndarray:
    """Return the weights that give the plain mean of the opinions."""
    return np.append(np.full(opinions * DEGREE, 1 / (opinions * DEGREE)), [0.0, 0.0])


def _basis(opinions: np.ndarray) -> np.ndarray:
    """Soft steps from 0 to 1 at evenly spaced places, whose mean is the opinion itself; and the constants 0 and 1."""
    places = np.arange(1, DEGREE + 1)
    steps = betainc(places, places[::-1], opinions.clip(0, 1)[..., None].astype(float))  # [pairs, opinions, DEGREE]
    return np.column_stack([steps.reshape(len(steps), -1), np.zeros(len(steps)), np.ones(len(steps))])


def calibrated(opinions: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Blend [pairs, opinions] into one score a pair, between 0 and 1."""
    return (_basis(opinions) @ weights).clip(0, 1).astype(opinions.dtype)


def fit_weights(opinions: np.ndarray, alike: np.ndarray) -> np.ndarray:
    """Least squares over weights that are not negative, so curves rise, and sum to 1, so scores stay in range."""
    prior = straight(opinions.shape[1])  # [weights]
    if not np.isfinite(opinions).all():  # a run that has diverged
        return prior
    ridge = _RIDGE * np.eye(len(prior))[:-2]  # the constants are free
    left = np.vstack([_basis(opinions), ridge, np.full(len(prior), _CONSTRAINT)])
    right = np.concatenate([alike, ridge @ prior, [_CONSTRAINT]])
    weights, _ = nnls(left, right)
    return (1 - _STRAIGHT_SHARE) * weights + _STRAIGHT_SHARE * prior
