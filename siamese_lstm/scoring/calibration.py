"""From a model's opinions to the labels' scale, by one rising curve an opinion.

A cosine is not linear in what people call similar, which is why MaLSTM (Mueller and Thyagarajan, 2016) ends in a
nonparametric regression. This one is additive, and its curves are monotone Bernstein polynomials.
"""

import numpy as np
from scipy.special import betainc

DEGREE = 8
_RIDGE = 1.0  # the pull towards the plain mean of the opinions, which keeps a few dozen pairs from bending the curves
_STRAIGHT_SHARE = 0.01  # of that mean is always kept, so that no curve is flat and ties what the model tells apart
_CONSTRAINT = 1e4  # the weight of the equation that the shares sum to 1


def straight(opinions: int) -> np.ndarray:
    """Return the weights that give the plain mean of the opinions."""
    return np.append(np.full(opinions * DEGREE, 1 / (opinions * DEGREE)), [0.0, 0.0])


def _basis(opinions: np.ndarray) -> np.ndarray:
    """Return soft steps at evenly spaced places, whose mean is the opinion itself, and the constants 0 and 1."""
    places = np.arange(1, DEGREE + 1)
    steps = betainc(places, places[::-1], opinions.clip(0, 1)[..., None].astype(float))  # [pairs, opinions, DEGREE]
    return np.column_stack([steps.reshape(len(steps), -1), np.zeros(len(steps)), np.ones(len(steps))])


def calibrated(opinions: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Blend [pairs, opinions] into one score a pair, between 0 and 1."""
    return (_basis(opinions) @ weights).clip(0, 1).astype(opinions.dtype)


def fit_weights(opinions: np.ndarray, alike: np.ndarray) -> np.ndarray:
    """Fit the curves by least squares. No weight is negative, so they rise, and all sum to 1, so they stay in range."""
    from scipy.optimize import nnls  # slow to import, and a predictor fits nothing

    prior = straight(opinions.shape[1])  # [weights]
    if not np.isfinite(opinions).all():  # a run that has diverged
        return prior
    ridge = _RIDGE * np.eye(len(prior))[:-2]  # the constants are free
    left = np.vstack([_basis(opinions), ridge, np.full(len(prior), _CONSTRAINT)])
    right = np.concatenate([alike, ridge @ prior, [_CONSTRAINT]])
    weights, _ = nnls(left, right)
    return (1 - _STRAIGHT_SHARE) * weights + _STRAIGHT_SHARE * prior
