"""The LightningModule: a step of training, and the accuracy on held-out sequences.

The base class, oomkit/training/task.py, builds the optimizer. Its `validation_step` calls `evaluate` for each batch,
and `score` follows each pass. `to_inherit` picks the weights that fine-tuning starts from.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import AdamW, Optimizer

from cluster_lstm.data import Batch, Sequences
from cluster_lstm.io.assets import Assets
from cluster_lstm.kernels.compiled import compiled_sums
from cluster_lstm.model import ClusterLSTM
from oomkit.training import Records, Schedule, Task

_MODEL = partial(ClusterLSTM, sums=compiled_sums)
_OPTIMIZER = partial(AdamW, lr=5e-3, weight_decay=0.05, foreach=False)


class SequenceClassifier(Task):
    """Trains a `ClusterLSTM` on `Sequences`.

    Args:
        assets: what the datamodule has learnt of the data (io/assets.py): the classes, and the features' scale.
        model: makes the network from the numbers of features and classes. By default with fix.py's sums compiled.
        optimizer: makes the optimizer.
        schedule: of the learning rate.
        label_smoothing: as in `F.cross_entropy`.
        input_noise: Gaussian noise on the inputs in training, in standard deviations.
    """

    assets_type = Assets
    serving = "cluster_lstm.serve"
    model: ClusterLSTM
    monitor = "accuracy"
    keeps_best_epoch = False  # on a small validation set, an early epoch is often lucky
    gradient_clip_val = 1.0

    def __init__(
        self,
        assets: Assets,
        model: Callable[..., ClusterLSTM] = _MODEL,
        optimizer: Callable[..., Optimizer] = _OPTIMIZER,
        schedule: Schedule | None = None,
        label_smoothing: float = 0.0,
        input_noise: float = 0.0,
    ) -> None:
        super().__init__(optimizer, schedule or Schedule(warmup=0.05, decay=0.7))
        self.assets = assets
        self.model = assets.make_model(model)  # model(features, classes)
        self.label_smoothing = label_smoothing
        self.input_noise = input_noise

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        inputs, lengths, classes = batch  # [batch, time, features], [batch], [batch]
        if self.input_noise:
            is_real = inputs.any(dim=2, keepdim=True)
            inputs = inputs + self.input_noise * torch.randn_like(inputs) * is_real
        logits = self.model(inputs, lengths)  # [batch, classes]
        return F.cross_entropy(logits, classes, label_smoothing=self.label_smoothing)

    def evaluate(self, batch: Batch) -> dict[str, Tensor]:
        """Lightning runs this under `torch.no_grad()`, which the original's validation lacked."""
        inputs, lengths, classes = batch
        # A label that training lacks, -1, becomes one more class, which is never guessed.
        return {"guess": self.model(inputs, lengths).argmax(dim=1), "truth": classes % (len(self.assets.classes) + 1)}

    def score(self, records: Records) -> dict[str, float]:
        guess, truth = records["guess"], records["truth"]
        # From counts: torchmetrics' F1 forms the confusion matrix, which is classes × classes.
        count = partial(np.bincount, minlength=len(self.assets.classes) + 1)
        hits = count(truth[guess == truth])
        uses = count(guess) + count(truth)
        return {"accuracy": np.mean(guess == truth), "macro_f1": np.mean(2 * hits[uses > 0] / uses[uses > 0])}

    def to_inherit(self, weights: dict[str, Tensor], data: Sequences) -> dict[str, Tensor]:
        """Keep the rows of the classes that stay in the model, which come first among its own."""
        rows = torch.from_numpy(data.kept_classes)
        return {name: value[rows] if name.startswith("model.classify.") else value for name, value in weights.items()}

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        """Move a batch, but leave the lengths on the host, where they steer the model's loop."""
        inputs, lengths, classes = batch
        inputs, classes = super().transfer_batch_to_device((inputs, classes), device, dataloader_idx)
        return inputs, lengths, classes
