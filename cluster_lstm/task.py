"""Training and scoring the sequence classifier."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import AdamW, Optimizer

from cluster_lstm.data import Assets, Sequences
from cluster_lstm.kernels import compiled_sums
from cluster_lstm.model import ClusterLSTM
from cluster_lstm.serve.predict import Classifying
from oomkit.training import Schedule
from oomkit.training.task import Records

_MODEL, _OPTIMIZER = partial(ClusterLSTM, sums=compiled_sums), partial(AdamW, lr=5e-3, weight_decay=0.05, foreach=False)


class SequenceClassifier(Classifying):
    """Trains a `ClusterLSTM` on `Sequences`, and scores it by accuracy and macro F1."""

    assets_type = Assets
    monitor = "accuracy"
    keeps_best_epoch = False  # on a small validation set, an early epoch is often lucky
    gradient_clip_val = 1.0

    def __init__(
        self,
        assets: Assets,
        model: Callable[[int, int], ClusterLSTM] = _MODEL,
        optimizer: Callable[..., Optimizer] = _OPTIMIZER,
        schedule: Schedule | None = None,
        label_smoothing: float = 0.0,
        input_noise: float = 0.0,
    ) -> None:
        super().__init__(optimizer, schedule or Schedule(warmup=0.05, decay=0.7))
        self.assets, self.classes = assets, assets.classes
        self.model = model(len(assets.mean), len(self.classes))
        self.label_smoothing, self.input_noise = label_smoothing, input_noise

    def to_inherit(self, weights: dict[str, Tensor], data: Sequences) -> dict[str, Tensor]:
        """Keep the rows of the classes that stay in the model, which come first among its own."""
        rows = torch.from_numpy(data.kept_classes)
        return {name: value[rows] if name.startswith("model.classify.") else value for name, value in weights.items()}

    def transfer_batch_to_device(
        self, batch: tuple[Tensor, Tensor, Tensor], device: torch.device, dataloader_idx: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Move a batch, but leave the lengths on the host, where they steer the model's loop."""
        inputs, lengths, classes = batch
        inputs, classes = super().transfer_batch_to_device((inputs, classes), device, dataloader_idx)
        return inputs, lengths, classes

    def training_step(self, batch: tuple[Tensor, Tensor, Tensor], batch_idx: int) -> Tensor:
        inputs, lengths, classes = batch
        if self.input_noise:
            inputs = inputs + self.input_noise * torch.randn_like(inputs) * inputs.any(dim=2, keepdim=True)
        return F.cross_entropy(self.model(inputs, lengths), classes, label_smoothing=self.label_smoothing)

    def evaluate(self, batch: tuple[Tensor, Tensor, Tensor]) -> dict[str, Tensor]:
        inputs, lengths, classes = batch
        # A label that training lacks is one more class, which is never guessed.
        return {"guess": self.model(inputs, lengths).argmax(dim=1), "truth": classes % (len(self.classes) + 1)}

    def score(self, records: Records) -> dict[str, float]:
        guess, truth = records["guess"], records["truth"]
        # From counts: torchmetrics' F1 forms the confusion matrix, which is classes × classes.
        hits, guessed, true = (
            np.bincount(classes, minlength=len(self.classes) + 1) for classes in (truth[guess == truth], guess, truth)
        )
        present = guessed + true > 0
        return {"accuracy": np.mean(guess == truth), "macro_f1": np.mean(2 * hits[present] / (guessed + true)[present])}

    def headline(self, data: Sequences) -> str:
        commonest = np.bincount(self.records["truth"]).max() / len(self.records["truth"])
        return (
            f"{self.scores['accuracy']:.1%} get their class, against {commonest:.1%} for always answering the commonest"
        )
