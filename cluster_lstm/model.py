"""The clustering cell without its cube, and a classifier around it. Plain torch.

For each hidden unit, a sample's position q is drawn toward the positions p near it, with the weights
w = 1 / (1 + a (q - p)²). The sensitivity a is a fifth gate.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_TILE = 2**20  # weights formed at once
_STEPS_AT_ONCE = 16
_STORED_STEPS, _STORED_SAMPLES = 64, 32  # later steps share the last step's neighbours


def tiled_sums(own: Tensor, sensitivity: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
    """Σ w·p and Σ w, each [batch, hidden], over the [count, hidden] neighbours p.

    Autograd would keep batch × count × hidden weights for each time step. This keeps its inputs, and forms the
    weights again in the backward pass, a tile at a time.
    """
    return _TiledSums.apply(own, sensitivity, neighbours)


class _TiledSums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, sensitivity: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(own, sensitivity, neighbours)
        weighted, total = torch.empty_like(own), torch.empty_like(own)
        for rows, _, weights in _tiles(own, sensitivity, neighbours):
            weighted[rows], total[rows] = (weights * neighbours).sum(dim=1), weights.sum(dim=1)
        return weighted, total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_weighted: Tensor, d_total: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        own, sensitivity, neighbours = ctx.saved_tensors
        d_own, d_sensitivity, d_neighbours = map(torch.zeros_like, ctx.saved_tensors)
        for rows, gaps, weights in _tiles(own, sensitivity, neighbours):
            shared = -(d_weighted[rows, None] * neighbours + d_total[rows, None]) * weights.square() * gaps
            d_gaps = 2 * sensitivity[rows, None] * shared
            d_own[rows], d_sensitivity[rows] = d_gaps.sum(dim=1), (shared * gaps).sum(dim=1)
            d_neighbours += (d_weighted[rows, None] * weights - d_gaps).sum(dim=0)
        return d_own, d_sensitivity, d_neighbours


def _tiles(own: Tensor, sensitivity: Tensor, neighbours: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    height = max(_TILE // max(neighbours.numel(), 1), 1)
    for top in range(0, len(own), height):
        rows = slice(top, top + height)
        gaps = own[rows, None] - neighbours  # [height, count, hidden]
        yield rows, gaps, (1 + sensitivity[rows, None] * gaps.square()).reciprocal()


def neighbour_average(weighted: Tensor, total: Tensor, own: Tensor) -> Tensor:
    """Σ w·p / Σ w, as the original describes it. A sample is its own neighbour, so the total is at least 1."""
    return weighted / total


class ClusterLSTM(nn.Module):
    """Classifies [batch, time, features], given each sequence's length.

    A sample's neighbours are the batch's other sequences that are still running, so its output depends on its batch.
    With `stored_neighbours`, evaluation uses samples kept from training instead, and then it does not.
    """

    stored: Tensor
    stored_count: Tensor

    def __init__(
        self,
        features: int,
        classes: int,
        hidden: int = 128,
        clustering: bool = True,
        stored_neighbours: bool = False,
        convolution: int = 0,
        pooled: bool = False,
        dropout: float = 0.0,
        sums: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]] = tiled_sums,
        average: Callable[[Tensor, Tensor, Tensor], Tensor] = neighbour_average,
    ) -> None:
        super().__init__()
        self.clustering, self.pooled, self.sums, self.average = clustering, pooled, sums, average
        self.front = nn.Conv1d(features, hidden, convolution, padding="same") if convolution else None
        self.dropout = nn.Dropout(dropout)
        # The gates in nn.LSTM's order (input, forget, cell, output), then the sensitivity.
        self.from_input = nn.Linear(hidden if convolution else features, (4 + clustering) * hidden)
        self.from_hidden = nn.Linear(hidden, (4 + clustering) * hidden, bias=False)
        with torch.no_grad():
            self.from_input.bias[hidden : 2 * hidden] = 1
            # Near a = 0 every sample would get the batch's mean, and the ReLU would pass no gradient to get away.
            self.from_input.bias[4 * hidden :] = 100
        self.classify = nn.Linear((3 if pooled else 1) * hidden, classes)
        steps = _STORED_STEPS if stored_neighbours and clustering else 0
        self.register_buffer("stored", torch.zeros(steps, _STORED_SAMPLES, 3, hidden))
        self.register_buffer("stored_count", torch.zeros(steps, dtype=torch.int64))

    def forward(self, inputs: Tensor, lengths: Tensor) -> Tensor:
        if self.front:
            inputs = self.dropout(F.gelu(self.front(inputs.mT)).mT)
        lengths, order = lengths.sort(descending=True, stable=True)  # so the sequences still running are the first rows
        real = torch.arange(inputs.size(1), device=inputs.device) < lengths[:, None]  # [batch, time]
        hidden = cell = self.classify.weight.new_zeros(len(inputs), self.from_hidden.in_features)
        last, states = [], []
        # The inputs' share of the gates depends on no earlier step, so it is formed for several steps in one product.
        columns = (
            column
            for steps in inputs[order].split(_STEPS_AT_ONCE, dim=1)
            for column in self.from_input(steps).unbind(1)
        )
        for step, (column, running) in enumerate(zip(columns, real.sum(dim=0).tolist(), strict=True)):
            if running < len(hidden):
                last.append(hidden[running:])
                hidden, cell = hidden[:running], cell[:running]
            hidden, cell = self._step(column[:running], hidden, cell, step)
            states += [F.pad(hidden, (0, 0, 0, len(inputs) - running))] if self.pooled else []
        summary = torch.cat([hidden, *reversed(last)])
        if self.pooled:
            over_time = torch.stack(states, dim=1)
            highest = over_time.masked_fill(~real[..., None], -torch.inf).amax(dim=1)
            summary = torch.cat([summary, over_time.sum(dim=1) / lengths[:, None], highest], dim=1)
        return self.classify(self.dropout(summary))[order.argsort()]

    def _step(self, gates: Tensor, hidden: Tensor, cell: Tensor, step: int) -> tuple[Tensor, Tensor]:
        gates = (gates + self.from_hidden(hidden)).to(cell.dtype)
        admit, forget, candidate, emit, *sensitivity = gates.split(cell.size(1), dim=1)
        new_cell = torch.addcmul(forget.sigmoid() * cell, admit.sigmoid(), candidate.tanh())
        own = new_cell.tanh()
        if self.clustering:
            own = self.average(*self._sums(torch.stack([own, hidden, cell]), sensitivity[0].relu(), step), own)
        return emit.sigmoid() * own, new_cell

    def _sums(self, positions: Tensor, sensitivity: Tensor, step: int) -> tuple[Tensor, Tensor]:
        """`positions` is [3, batch, hidden], and the first of the three is what moves."""
        own, step = positions[0], min(step, _STORED_STEPS - 1)
        if len(self.stored) and self.training:
            count = min(len(own), _STORED_SAMPLES)
            self.stored[step, :count] = positions.detach()[:, :count].transpose(0, 1)
            self.stored_count[step].clamp_(min=count)
        if self.training or not len(self.stored):
            return self.sums(own, sensitivity, positions.flatten(0, 1))
        step = min(step, max(int(self.stored_count.count_nonzero()) - 1, 0))  # past the longest training sequence
        weighted, total = self.sums(own, sensitivity, self.stored[step, : self.stored_count[step]].flatten(0, 1))
        weights = (1 + sensitivity * (own - positions).square()).reciprocal()  # of the sample's own three positions
        return weighted + (weights * positions).sum(dim=0), total + weights.sum(dim=0)
