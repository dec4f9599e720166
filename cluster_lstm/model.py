"""An LSTM (Hochreiter and Schmidhuber, 1997) whose cell clusters within a batch, and a classifier around it.

In each hidden unit a sample has three values, its positions: tanh of the new cell, the last hidden state and the last
cell. The first, q, is drawn toward all the batch's positions p near it, with the weights
w = 1 / (1 + a·(q - p)²). The sensitivity a is a fifth gate. fix.py forms the sums over p without a cube.
"""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cluster_lstm.fix import tiled_sums

_STEPS_AT_ONCE = 16  # enough for an efficient product; all of a long sequence's gates would raise validation's peak
_STORED_STEPS, _STORED_SAMPLES = 64, 32  # for `stored_neighbours`; later time steps share the last one's


def neighbour_average(weighted: Tensor, total: Tensor, own: Tensor) -> Tensor:
    """Return Σ w·p / Σ w, as the original meant to. A sample is its own neighbour, so the total is at least 1."""
    return weighted / total


def real_steps(lengths: Tensor, time: int) -> Tensor:
    """Return [batch, time], false on the padding."""
    return torch.arange(time, device=lengths.device) < lengths[:, None]


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a copy that the host does not wait for, except on MPS, which could read the original after it is freed."""
    return tensor.to(device, non_blocking=device.type != "mps")


class ClusterLSTM(nn.Module):
    """Classifies [batch, time, features], given each sequence's length. Lengths on the host spare a GPU a wait.

    A sample's neighbours are the batch's other sequences that are still running, so its output depends on its batch.
    With `stored_neighbours`, evaluation uses samples kept from training instead, and then it does not.

    Args:
        features: of a time step.
        classes: how many there are.
        hidden: the width of the cell.
        clustering: false for a plain LSTM.
        stored_neighbours: whether to evaluate against samples kept from training.
        convolution: the width of a convolution over time ahead of the cell, or 0 for none.
        pooled: whether to classify from the mean and maximum over time too, and not only from the last state.
        dropout: its rate ahead of the cell and of the classifier.
        sums: forms Σ w·p and Σ w. The original forms a cube here.
        average: makes the new position of those sums.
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
        self.clustering = clustering
        self.pooled = pooled
        self.sums = sums
        self.average = average
        self.front = nn.Conv1d(features, hidden, convolution, padding="same") if convolution else None
        self.dropout = nn.Dropout(dropout)
        gates = 5 if clustering else 4  # in nn.LSTM's order (input, forget, cell, output), then the sensitivity
        self.from_input = nn.Linear(hidden if convolution else features, gates * hidden)
        self.from_hidden = nn.Linear(hidden, gates * hidden, bias=False)
        with torch.no_grad():
            self.from_input.bias[hidden : 2 * hidden] = 1  # the forget gate starts open
            # Near a = 0 every sample would get the batch's mean, and the ReLU would pass no gradient to get away.
            self.from_input.bias[4 * hidden :] = 100
        self.classify = nn.Linear(3 * hidden if pooled else hidden, classes)
        steps = _STORED_STEPS if stored_neighbours and clustering else 0
        self.register_buffer("stored", torch.zeros(steps, _STORED_SAMPLES, 3, hidden))
        self.register_buffer("stored_count", torch.zeros(steps, dtype=torch.int64))

    def adapt_to(self, typical_steps: int) -> None:
        """Suit the layers to the length of a typical sequence. That does nothing here: see tuned/model.py."""

    def forward(self, inputs: Tensor, lengths: Tensor) -> Tensor:
        inputs, lengths = self._encode(inputs, lengths)  # [batch, time, features or hidden]
        lengths, order = lengths.sort(descending=True, stable=True)  # so the sequences still running are the first rows
        counts = real_steps(lengths, inputs.size(1)).sum(dim=0).tolist()  # of the sequences still running, at each step
        lengths, order = to_device(lengths, inputs.device), to_device(order, inputs.device)
        hidden = cell = self.classify.weight.new_zeros(len(inputs), self.from_hidden.in_features)  # [batch, hidden]
        ended = []  # the last states of the sequences that have ended, the shortest first
        states = []
        for step, (gates, running) in enumerate(zip(self._gates_from(inputs[order]), counts, strict=True)):
            if running < len(hidden):
                ended.append(hidden[running:])
                hidden, cell = hidden[:running], cell[:running]
            hidden, cell = self._step(gates[:running], hidden, cell, step)  # [running, hidden]
            if self.pooled:
                states.append(F.pad(hidden, (0, 0, 0, len(inputs) - running)))
        summary = torch.cat([hidden, *reversed(ended)])  # [batch, hidden], each sequence's last state
        if self.pooled:
            over_time = torch.stack(states, dim=1)  # [batch, time, hidden], zero on the padding
            real = real_steps(lengths, inputs.size(1))  # [batch, time]
            highest = over_time.masked_fill(~real[..., None], -torch.inf).amax(dim=1)
            mean = over_time.sum(dim=1) / lengths[:, None]
            summary = torch.cat([summary, mean, highest], dim=1)  # [batch, 3 * hidden]
        logits = self.classify(self.dropout(summary))  # [batch, classes]
        return logits[order.argsort()]

    def _encode(self, inputs: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sequences that the cell reads, and their lengths."""
        if self.front:
            inputs = self.dropout(F.gelu(self.front(inputs.mT)).mT)
        return inputs, lengths

    def _gates_from(self, inputs: Tensor) -> Iterator[Tensor]:
        """Yield the inputs' share of each step's gates.

        It depends on no earlier step, so several steps take one product.
        """
        for steps in inputs.split(_STEPS_AT_ONCE, dim=1):
            yield from self.from_input(steps).unbind(1)  # [batch, gates * hidden]

    def _step(self, gates: Tensor, hidden: Tensor, cell: Tensor, step: int) -> tuple[Tensor, Tensor]:
        gates = (gates + self.from_hidden(hidden)).to(cell.dtype)  # under autocast too, the state stays in float32
        input_gate, forget_gate, candidate, output_gate, *fifth_gate = gates.split(cell.size(1), dim=1)
        new_cell = torch.addcmul(forget_gate.sigmoid() * cell, input_gate.sigmoid(), candidate.tanh())
        own = new_cell.tanh()  # [running, hidden]
        if self.clustering:
            positions = torch.stack([own, hidden, cell])  # [3, running, hidden]
            weighted, total = self._sums(positions, fifth_gate[0].relu(), step)
            own = self.average(weighted, total, own)
        return output_gate.sigmoid() * own, new_cell

    def _sums(self, positions: Tensor, sensitivity: Tensor, step: int) -> tuple[Tensor, Tensor]:
        """Return Σ w·p and Σ w around the first of each sample's three positions."""
        if len(self.stored):
            if not self.training:
                return self._sums_over_stored(positions, sensitivity, step)
            self._store(positions.detach(), min(step, _STORED_STEPS - 1))
        return self.sums(positions[0], sensitivity, positions.flatten(0, 1))

    def _store(self, positions: Tensor, step: int) -> None:
        count = min(positions.size(1), _STORED_SAMPLES)
        self.stored[step, :count] = positions[:, :count].transpose(0, 1)
        self.stored_count[step].clamp_(min=count)

    def _last_stored(self) -> int:
        return max(int(self.stored_count.count_nonzero()) - 1, 0)

    def _sums_over_stored(self, positions: Tensor, sensitivity: Tensor, step: int) -> tuple[Tensor, Tensor]:
        step = min(step, self._last_stored())  # a sequence may be longer than any in training
        neighbours = self.stored[step, : self.stored_count[step]].flatten(0, 1)  # [3 * samples, hidden]
        weighted, total = self.sums(positions[0], sensitivity, neighbours)
        # As in training, a sample's own three positions are among its neighbours.
        weights = (1 + sensitivity * (positions[0] - positions).square()).reciprocal()  # [3, running, hidden]
        return weighted + (weights * positions).sum(dim=0), total + weights.sum(dim=0)
