"""The sequence classifier as `oomkit export` takes it."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from cluster_lstm.io.assets import Assets
from cluster_lstm.io.series import Series
from cluster_lstm.model import ClusterLSTM, real_steps
from cluster_lstm.serve import standalone
from oomkit.export import Portable, Trial, refuse_flagged
from oomkit.support.messages import InputError

_TRIAL_LENGTHS = [300, 41, 186], [1], [2, 1], [7, 33, 1, 12, 33]


class _Classifier(nn.Module):
    """The model's own layers and step, in a loop that is part of the program. A Python loop would fix the length.

    The model drops a sequence from the batch once it has ended. Here all run on, and the ended ones are masked.
    """

    def __init__(self, model: ClusterLSTM, assets: Assets) -> None:
        super().__init__()
        self.model = copy.deepcopy(model)
        self.mean, self.scale = (nn.Buffer(torch.tensor(values)) for values in (assets.mean, assets.scale))
        self.model._sums = self._sums  # type: ignore[method-assign,assignment]
        self.last_stored = model._last_stored()
        # torch.export takes every size to be at least 2. With this much padding that holds after the last halving too.
        self.margin = 2 ** getattr(model, "halvings", 0)

    def forward(self, values: Tensor, lengths: Tensor) -> Tensor:
        """Map unscaled [batch, time, features], padded with anything, to the probabilities [batch, classes]."""
        values = nn.functional.pad(values, (0, 0, 0, self.margin))
        real = real_steps(lengths, values.size(1))[..., None]
        inputs = torch.where(real, (values - self.mean) / self.scale, 0).nan_to_num()
        inputs, lengths = self.model._encode(inputs, lengths)  # [batch, time, features or hidden]
        longest = lengths.max()

        def advance(step: Tensor, hidden: Tensor, cell: Tensor, total: Tensor, highest: Tensor) -> tuple[Tensor, ...]:
            gates = self.model.from_input(inputs.index_select(1, step[None])[:, 0])  # [batch, gates * hidden]
            state, cell = self.model._step(gates, hidden, cell, step)  # type: ignore[arg-type]
            running = (step < lengths)[:, None]
            hidden = torch.where(running, state, hidden)
            return step + 1, hidden, cell, total + running * hidden, torch.maximum(highest, hidden)

        zeros = inputs.new_zeros(inputs.size(0), self.model.from_hidden.in_features)  # [batch, hidden]
        start = lengths.new_zeros(()), zeros, zeros.clone(), zeros.clone(), zeros - torch.inf
        _, summary, _, total, highest = torch.while_loop(lambda step, *_: step < longest, advance, start)
        if self.model.pooled:
            summary = torch.cat([summary, total / lengths[:, None], highest], dim=1)  # [batch, 3 * hidden]
        return self.model.classify(summary).softmax(dim=1)

    def _sums(self, positions: Tensor, sensitivity: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
        """Return Σ w·p and Σ w over the stored neighbours and a sample's own positions. An empty slot has no weight."""
        row = step.clamp(max=self.last_stored)[None]
        stored = self.model.stored.index_select(0, row)[0]  # [slots, 3, hidden]
        filled = real_steps(self.model.stored_count.index_select(0, row), stored.size(0))[0]  # [slots]
        stored = stored[:, :, None]
        own, others = ((1 + sensitivity * (positions[0] - p).square()).reciprocal() for p in (positions, stored))
        others = others * filled[:, None, None, None]  # [slots, 3, batch, hidden]
        return (own * positions).sum(0) + (others * stored).sum((0, 1)), own.sum(0) + others.sum((0, 1))


def portable(model: ClusterLSTM, assets: Assets) -> Portable:
    refuse_flagged(model)
    if model.clustering and not len(model.stored):
        raise InputError(
            "This cell's answer for a sequence depends on the others in its batch, so no program can give predict's. "
            "To export it, train with model.stored_neighbours=true, as recipe=tuned does."
        )
    rng = np.random.default_rng(0)
    trials = []
    for lengths in map(np.array, _TRIAL_LENGTHS):
        noise = rng.standard_normal((lengths.sum(), len(assets.mean)), dtype=np.float32)
        series = Series(assets.mean + assets.scale * noise, lengths, None)
        rows = np.arange(len(lengths))
        inputs = torch.from_numpy(series.padded(rows)), torch.from_numpy(lengths)
        trials.append(Trial(inputs, model(*assets.scaled_batch(series, rows)).softmax(dim=1)))
    settings = {"classes": assets.classes.to_pylist(), "features": len(assets.mean)}
    settings |= {"feature_names": assets.features, "missing": assets.missing}
    return Portable(_Classifier(model, assets), [(0, 1), (0,)], trials, standalone, {"settings.json": settings})
