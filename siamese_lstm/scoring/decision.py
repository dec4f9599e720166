"""How a model's opinions of a pair become one score, and from which score the pair counts as alike."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from siamese_lstm.scoring.calibration import calibrated, fit_weights, straight

_BLENDS = 0.5, 0.4, 0.6, 0.25, 0.75, 0.1, 0.9
_FOLDS = 5
_FEWEST_TO_REFIT = 30  # pairs, from which a new threshold or new curves replace an earlier run's


class Rule(NamedTuple):
    """A decision's values."""

    blend: float = 0.5  # the share of the last opinion against the first
    curves: np.ndarray | None = None  # where there are any, they replace the blend
    threshold: float = 0.5

    def apply(self, opinions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores = _blended(opinions, self.blend) if self.curves is None else calibrated(opinions, self.curves)
        return scores, scores >= self.threshold


class Decision(nn.Module):
    """Keeps the rule that validation has chosen, with the model's weights."""

    blend: Tensor
    threshold: Tensor
    curves: Tensor | None

    def __init__(self, is_binary: bool, opinions: int, calibrate: bool) -> None:
        super().__init__()
        self.is_binary = is_binary
        has_curves = calibrate and not is_binary
        self.register_buffer("blend", torch.tensor(0.5))
        self.register_buffer("threshold", torch.tensor(0.5))
        self.register_buffer("curves", torch.from_numpy(straight(opinions)).float() if has_curves else None)

    def forward(self, opinions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the score of each of [pairs, opinions], and whether it counts as alike."""
        curves = None if self.curves is None else self.curves.cpu().numpy()
        return Rule(float(self.blend), curves, float(self.threshold)).apply(opinions)

    def fit(self, opinions: np.ndarray, alike: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Choose the rule, and return what `forward` does under rules that did not know the labels.

        Each fold of the pairs is judged by a rule that was fitted to the other folds.
        """
        scores = np.empty(len(alike), opinions.dtype)
        guesses = np.empty(len(alike), bool)
        by_label = np.argsort(alike, kind="stable")  # so that all folds have the same mean
        for fold in range(min(_FOLDS, len(alike))):
            own = by_label[fold::_FOLDS]
            others = np.setdiff1d(by_label, own)
            scores[own], guesses[own] = self._best_rule(opinions[others], alike[others]).apply(opinions[own])

        rule = self._best_rule(opinions, alike)
        self.blend.fill_(rule.blend)
        self.threshold.fill_(rule.threshold)
        if self.curves is not None:
            self.curves.copy_(torch.from_numpy(rule.curves))
        return scores, guesses

    def _best_rule(self, opinions: np.ndarray, alike: np.ndarray) -> Rule:
        """Return a rule that suits these pairs, and owes nothing to any others."""
        rule = Rule(curves=None if self.curves is None else straight(opinions.shape[1]))
        if len(np.unique(alike)) < 2:
            return rule
        if self.curves is not None:
            rule = rule._replace(curves=fit_weights(opinions, alike))
        elif opinions.shape[1] > 1:
            rule = rule._replace(
                blend=max(_BLENDS, key=lambda share: np.corrcoef(_blended(opinions, share), alike)[0, 1])
            )
        if self.is_binary:
            scores, _ = rule.apply(opinions)
            rule = rule._replace(threshold=best_threshold(scores, alike > 0.5))
        return rule


def are_enough_to_refit(alike: np.ndarray) -> bool:
    return len(alike) >= _FEWEST_TO_REFIT and len(np.unique(alike)) > 1


def _blended(opinions: np.ndarray, share: float) -> np.ndarray:
    return (1 - share) * opinions[:, 0] + share * opinions[:, -1]


def best_threshold(scores: np.ndarray, truth: np.ndarray) -> float:
    """Return the threshold with the best accuracy, smoothed: on few pairs the sharp optimum is mostly luck."""
    candidates = np.quantile(scores, np.linspace(0, 1, 201))
    width = 0.5 * scores.std() * len(scores) ** -0.2 + 1e-12
    signs = np.where(truth, 1, -1)
    return float(max(candidates, key=lambda threshold: signs @ np.tanh((scores - threshold) / width)))
