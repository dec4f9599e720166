"""Training the line reader, and its error rates."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from torchmetrics.functional.text import char_error_rate, word_error_rate

from ocr_crnn.fix import validation_step
from ocr_crnn.model import CRNN, CTCLoss, flat_start_loss, inked_frames, presence_loss
from ocr_crnn.samples import Assets, Batch
from ocr_crnn.serve.predict import ReadingLines
from ocr_crnn.serve.worst import DOUBTFUL
from oomkit.training import Schedule
from oomkit.training.task import Records

_OPTIMIZER = partial(AdamW, lr=1e-3, weight_decay=0.01, foreach=False)
_PLATEAU = 0.85  # the character error rate from which a network has not begun to read
_STUCK = 0.15  # and that from which it may be guessing a part of each line


class LineReader(ReadingLines):
    """Trains a network with CTC on `TextLines`, and scores it by character and word error rates."""

    assets_type = Assets
    monitor, higher_is_better = "cer", False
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
        flat_start: bool = False,
    ) -> None:
        super().__init__(optimizer, schedule or Schedule(warmup=0.03, decay=0.6))
        self.alphabet, self.height, self.channels = assets.alphabet, assets.height, assets.channels
        self.model, self.loss = model(len(self.alphabet), self.channels, self.height), loss or CTCLoss()
        self.bidi, self.overtime_at = assets.bidi, overtime_at
        self.easing, self.blank_penalty, self.presence = easing, blank_penalty, presence
        self.flat_start = flat_start

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        """Move a batch, but leave the widths and lengths on the host, where the networks and CTC read them."""
        images, targets = super().transfer_batch_to_device((batch.images, batch.targets), device, dataloader_idx)
        return batch._replace(images=images, targets=targets)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        eased = min((self.global_step + 1) / max(self.easing * self.trainer.estimated_stepping_batches, 1), 1)
        log_probs, frames = self.model(batch.images, batch.widths)
        losses = self.loss(log_probs, frames, batch.targets, batch.lengths, self.blank_penalty * (1 - eased))
        if self.flat_start and eased < 1:
            inked = inked_frames(batch.images, batch.widths, frames, log_probs.size(1))
            spread = flat_start_loss(log_probs, frames, batch.targets, batch.lengths, inked)
            losses = eased * losses + (1 - eased) * spread
        if self.presence and eased < 1:
            losses = eased**2 * losses + presence_loss(log_probs, frames, batch.targets)
        return losses.sum() / batch.lengths.sum()

    def evaluate(self, batch: Batch) -> dict[str, Any]:
        losses, log_probs, frames = validation_step(
            self.model, batch.images, batch.widths, batch.targets, batch.lengths, self.loss
        )
        read, _, confidences = zip(*self.read(log_probs, frames), strict=True)
        doubts = ["".join("?" if chance < DOUBTFUL else "." for chance in line) for line in confidences]
        return {"loss": losses, "read": read, "doubts": doubts, "text": batch.texts, "index": batch.indices}

    def score(self, records: Records) -> dict[str, float]:
        read, texts = records["read"].tolist(), records["text"].tolist()
        losses = records["loss"][np.isfinite(records["loss"])]  # infinite for a label that its image cannot hold
        return {
            "cer": float(char_error_rate(read, texts)),
            "wer": float(word_error_rate(read, texts)),
            "exact": np.mean(records["read"] == records["text"]),
            "loss": losses.mean() if len(losses) else np.nan,
        }

    def why_unfinished(self, scores: dict[str, float]) -> str | None:
        """Judge by the validation's error rate, which every process shares, unlike the training loss."""
        errors = scores.get("cer", 0)
        if errors > _PLATEAU:
            return "the network is still on CTC's plateau"
        if errors <= _STUCK:
            return None
        cure = "another seed= or a higher task.easing" if self.flat_start else "task.flat_start=true"
        return (
            f"the network still misreads {errors:.0%} of the characters (if the training loss has stalled above 0.5, "
            f"CTC may have settled on a wrong alignment: check the labels, and start anew with {cure})"
        )

    def headline(self, data: Any) -> str:
        ((label, _),) = Counter(data.splits["train"].table["text"].to_pylist()).most_common(1)
        texts = self.records["text"][:200].tolist()
        constant = char_error_rate([label] * len(texts), texts)
        return (
            f"the character error rate is {self.scores['cer']:.1%}, against {constant:.0%} "
            f"for always answering the commonest label. Of the lines, {self.scores['exact']:.0%} are read exactly"
        )
