"""The tuned recipe's training: on warped and mixed sequences."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cluster_lstm.data import Batch, Labelled, Sequences
from cluster_lstm.io.assets import Assets
from cluster_lstm.model import ClusterLSTM
from cluster_lstm.task import SequenceClassifier
from cluster_lstm.tuned.augment import mix, warp, warping_helps
from cluster_lstm.tuned.model import ResidualClusterLSTM
from oomkit.support.messages import log

# The most that warping is judged on, so that its cost does not grow with the data.
_TRIAL_SEQUENCES, _TRIAL_STEPS, _TRIAL_VALUES = 2000, 64, 2**21


class AugmentedClassifier(SequenceClassifier):
    """A `SequenceClassifier` that trains on warped and mixed sequences.

    Args:
        assets: those of the datamodule.
        model: makes the network.
        time_warp: the farthest that a step moves, as a share of its sequence, if a trial shows that warping helps.
        mixup: that method's α. With 0 nothing is mixed.
        **settings: those of `SequenceClassifier`.
    """

    warps: Tensor

    def __init__(
        self,
        assets: Assets,
        model: Callable[..., ClusterLSTM] = ResidualClusterLSTM,
        time_warp: float = 0.0,
        mixup: float = 0.0,
        **settings: Any,
    ) -> None:
        super().__init__(assets, model, **settings)
        self.time_warp = time_warp
        self.mixup = mixup
        self.register_buffer("warps", torch.tensor(False))  # saved with the weights, for a resumed run
        self._warping = False  # the same on the host, so that no step has to read it from a GPU

    def initialise(self, data: Sequences) -> None:
        if self.time_warp:
            self.warps.fill_(warping_helps(*_trial_sample(data), self.time_warp))
            log.info("Time warping %s these sequences.", "suits" if self.warps else "is off: it does not clearly suit")

    def on_train_start(self) -> None:
        self._warping = bool(self.time_warp and self.warps)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        inputs, lengths, classes = batch
        if self._warping:
            inputs = warp(inputs, lengths, self.time_warp)
        if self.mixup:
            inputs, classes = mix(inputs, lengths, F.one_hot(classes, len(self.assets.classes)).to(inputs), self.mixup)
        return super().training_step((inputs, lengths, classes), batch_idx)


def _trial_sample(data: Sequences) -> tuple[Tensor, Tensor]:
    """Return distinct training sequences in random order, stretched to one length, and their classes."""
    split = cast(Labelled, data.splits["train"])
    steps = min(int(np.median(split.series.lengths[split.rows])), _TRIAL_STEPS)
    count = min(_TRIAL_SEQUENCES, max(_TRIAL_VALUES // (steps * len(data.assets.mean)), 1))
    rows = np.random.default_rng(data.seed).permutation(np.unique(split.rows))[:count]
    inputs = torch.empty(len(rows), steps, len(data.assets.mean))
    for number, row in enumerate(rows):  # one at a time, so that none is padded to the longest
        sequence, _ = data.assets.scaled_batch(split.series, np.array([row]))  # [1, time, features]
        inputs[number] = F.interpolate(sequence.mT, steps, mode="linear", align_corners=True)[0].T
    return inputs, torch.from_numpy(split.classes[rows])
