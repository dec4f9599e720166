"""The original's defects, each as a part that replaces its cure in the model, or undoes Lightning's.

A part's first word is its flag: `bug=distance_cube` swaps it in, through configs/bug/cluster_lstm/. Of these,
`distance_cube` and `val_with_grad` cost memory.
"""

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor


def sums_from_cube(own: Tensor, sensitivity: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
    """distance_cube: all positions against all positions, of which two thirds are then sliced away.

    Autograd keeps the whole cube twice, and the weights, for every time step.
    """
    cube = (neighbours[:, :, None] - neighbours.T[None]) ** 2  # [3 * batch, hidden, 3 * batch]
    weights = 1 / (1 + sensitivity[:, :, None] * cube[: len(own)])  # the first neighbours are `own`
    return (weights * neighbours.T).sum(dim=2), weights.sum(dim=2)


def average_as_posted(weighted: Tensor, total: Tensor, own: Tensor) -> Tensor:
    """identity_average: Σ w·q / Σ w with the sample's own q. That is q, whatever the weights: a plain LSTM."""
    return total * own / total


class ValidateWithGradients(Callback):
    """val_with_grad: no `torch.no_grad()`, so a validation batch keeps all that a training batch would."""

    def on_validation_start(self, trainer: Trainer, task: LightningModule) -> None:
        torch.set_grad_enabled(True)  # until Lightning's own no_grad block ends
