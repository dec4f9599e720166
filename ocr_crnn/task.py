"""The LightningModule: a step of training, a step of validation that keeps no graph, and the error rates.

The base class, oomkit/training/task.py, builds the optimizer. Its `validation_step` calls `evaluate` for each batch,
and `score` follows each pass. `why_unfinished` is asked at the end of a run.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from ocr_crnn.data import Batch
from ocr_crnn.fix import validation_step
from ocr_crnn.io.assets import Assets
from ocr_crnn.model import CRNN, CTCLoss, presence_loss
from ocr_crnn.scoring.decode import transcribe
from ocr_crnn.scoring.metrics import error_rates, why_still_misreading
from oomkit.training import Records, Schedule, Task

_OPTIMIZER = partial(AdamW, lr=1e-3, weight_decay=0.01, foreach=False)


class LineReader(Task):
    """Trains a network with CTC on `TextLines`.

    Args:
        assets: what the datamodule has learnt of the data (io/assets.py): the alphabet, and the images' form.
        model: makes the network from the number of symbols, and the images' channels and height.
        loss: by default `CTCLoss`.
        optimizer: makes the optimizer.
        schedule: of the learning rate.
        easing: the share of training in which the next two help the network off CTC's early plateau.
        blank_penalty: what is taken off the blank's log-probability at first.
        presence: whether to learn first which symbols a line holds, and bring CTC in gradually.
        overtime_at: `oomkit train` goes on as long again if a run of just this many epochs still misreads.
    """

    assets_type = Assets
    serving = "ocr_crnn.serve"
    monitor = "cer"
    higher_is_better = False
    # On a few dozen lines the error rate ties or jumps, and the end of the schedule is the safer choice.
    keeps_best_epoch = False
    gradient_clip_val = 5.0

    def __init__(
        self,
        assets: Assets,
        model: Callable[[int, int, int], nn.Module] = CRNN,
        loss: CTCLoss | None = None,
        optimizer: Callable[..., Optimizer] = _OPTIMIZER,
        schedule: Schedule | None = None,
        easing: float = 0.3,
        blank_penalty: float = 0.0,
        presence: bool = True,
        overtime_at: int | None = None,
    ) -> None:
        super().__init__(optimizer, schedule or Schedule(warmup=0.03, decay=0.6))
        self.assets = assets
        self.model = model(len(assets.alphabet), assets.channels, assets.height)
        self.loss = loss or CTCLoss()
        self.easing = easing
        self.blank_penalty = blank_penalty
        self.presence = presence
        self.overtime_at = overtime_at

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        easing_steps = max(self.easing * self.trainer.estimated_stepping_batches, 1)
        eased = min((self.global_step + 1) / easing_steps, 1)  # rises from 0, and is 1 once CTC is on its own
        log_probs, frames = self.model(batch.images, batch.widths)  # [batch, time, classes], [batch]
        losses = self.line_losses(log_probs, frames, batch, eased)  # [batch]
        if self.presence and eased < 1:
            losses = eased**2 * losses + presence_loss(log_probs, frames, batch.targets)
        return losses.sum() / batch.lengths.sum()

    def line_losses(self, log_probs: Tensor, frames: Tensor, batch: Batch, eased: float) -> Tensor:
        return self.loss(log_probs, frames, batch.targets, batch.lengths, self.blank_penalty * (1 - eased))

    def validate_batch(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Run fix.py's step, which records no graph. The original's validation did, and kept each one."""
        return validation_step(self.model, batch.images, batch.widths, batch.targets, batch.lengths, self.loss)

    def evaluate(self, batch: Batch) -> dict[str, Any]:
        losses, log_probs, frames = self.validate_batch(batch)
        lines = transcribe(log_probs, frames, self.assets)
        return {
            "loss": losses,
            "read": [line.text for line in lines],
            "doubts": [line.doubts for line in lines],
            "text": batch.texts,
            "index": batch.indices,
        }

    def score(self, records: Records) -> dict[str, float]:
        return error_rates(records["read"], records["text"], records["loss"])

    def why_unfinished(self, scores: dict[str, float]) -> str | None:
        return why_still_misreading(scores.get("cer", 0), cure="task.flat_start=true")

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        """Move a batch, but leave the widths and lengths on the host, where the networks and CTC read them."""
        images, targets = super().transfer_batch_to_device((batch.images, batch.targets), device, dataloader_idx)
        return batch._replace(images=images, targets=targets)
