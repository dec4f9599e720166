"""The original's defects, each as a part that replaces its cure in the model, or undoes Lightning's.

A part's first word is its flag: `bug=val_keeps_graphs` swaps it in, through configs/bug/ocr_crnn/. Of these, only
`val_keeps_graphs` costs memory.
"""

from functools import partial
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn

from ocr_crnn.model import CTCLoss


class KeepValidationGraphs(Callback):
    """val_keeps_graphs: no `torch.no_grad()`, and `total += loss`. No backward pass ever frees these graphs."""

    def on_validation_start(self, trainer: Trainer, task: Any) -> None:
        torch.set_grad_enabled(True)  # until Lightning's own no_grad block ends
        self.total: Any = 0
        task.validate_batch = partial(self._validate_batch, task)

    def _validate_batch(self, task: Any, batch: Any) -> tuple[Tensor, Tensor, Tensor]:
        log_probs, frames = task.model(batch.images, batch.widths)
        losses = task.loss(log_probs, frames, batch.targets, batch.lengths)
        self.total += losses.sum()
        return losses.detach() / batch.lengths.clamp(min=1).to(losses.device), log_probs, frames

    def on_validation_end(self, trainer: Trainer, task: Any) -> None:
        self.total = 0
        del task.validate_batch


class StayInTrainMode(Callback):
    """no_eval_mode: no `model.eval()`, so dropout goes on in validation. That costs accuracy, and no memory."""

    def on_validation_start(self, trainer: Trainer, task: LightningModule) -> None:
        task.train()


class NeverZeroGradients(Callback):
    """no_zero_grad: each step uses the sum of all gradients so far. They add up in place, so it costs no memory."""

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        task.optimizer_zero_grad = lambda *_: None


class AcrossImages(nn.Module):
    """gru_over_batch: without `batch_first`, the GRU takes the batch for time. It runs from one image to the next."""

    def __init__(self, cell: type[nn.GRU], inputs: int, hidden: int) -> None:
        super().__init__()
        self.gru = cell(inputs, hidden, bidirectional=True)

    def forward(self, columns: Tensor, frames: Tensor) -> Tensor:
        return self.gru(columns)[0]


class PaddedTargetLoss(CTCLoss):
    """padded_targets: every label counts as long as the longest, so its padding is taken for text."""

    def forward(
        self, log_probs: Tensor, frames: Tensor, targets: Tensor, lengths: Tensor, penalty: float = 0.0
    ) -> Tensor:
        return super().forward(log_probs, frames, targets, torch.full_like(lengths, targets.size(1)), penalty)
