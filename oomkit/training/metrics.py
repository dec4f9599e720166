"""Ranking metrics that are right for scores on any scale."""

import numpy as np
import torch
from torch import Tensor
from torchmetrics.functional.classification import binary_auroc, binary_average_precision


def auc(scores: np.ndarray, positive: np.ndarray) -> float:
    """Return the area under the ROC curve, or NaN if there is only one class."""
    if not 0 < positive.sum() < len(positive):
        return np.nan
    return float(binary_auroc(*_as_ranks(scores, positive)))


def average_precision(scores: np.ndarray, positive: np.ndarray) -> float:
    return float(binary_average_precision(*_as_ranks(scores, positive)))


def _as_ranks(scores: np.ndarray, positive: np.ndarray) -> tuple[Tensor, Tensor]:
    """Replace scores by ranks in [0, 1]. torchmetrics would put others through a sigmoid, where extreme ones tie."""
    ranks = np.unique(scores, return_inverse=True)[1]
    return torch.from_numpy(ranks / len(ranks)), torch.from_numpy(positive.astype(np.int64))
