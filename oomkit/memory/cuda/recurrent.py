"""cuDNN's recurrent layers: one operation for all steps and layers, after native/cudnn/RNN.cpp.

NVIDIA publishes no size for the reserve or the workspace. Those here follow from what each must hold, and are
estimates, so a share of them goes into the margin.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oomkit.memory import internals
from oomkit.memory.cuda.autocast import Autocast
from oomkit.memory.cuda.fused import run_fused
from oomkit.memory.internals import OpOverload
from oomkit.memory.records.ledger import Ledger
from oomkit.memory.records.operators import tensors_in
from oomkit.memory.records.requests import Unknown
from oomkit.memory.tracing.tracer import Tracer


class Cell(NamedTuple):
    """What the memory of a kind of recurrent layer depends on."""

    gates: int
    kept: int  # the values that a layer keeps for the backward pass, for each unit and step
    widest_small: int  # the widest layer for which torch takes PERSIST_STATIC_SMALL_H (use_rnn_persist_small_h)


CELLS = {
    "lstm": Cell(gates=4, kept=6, widest_small=192),  # it keeps four gates, its cell and its output
    "gru": Cell(gates=3, kept=7, widest_small=192),  # three gates from the input, three from the state, and its output
    "rnn_tanh": Cell(gates=1, kept=2, widest_small=384),
    "rnn_relu": Cell(gates=1, kept=2, widest_small=384),
}
# The workspace of the algorithm PERSIST_STATIC_SMALL_H, in values for each unit and step. Only measurements show it: on
# an A100 with cuDNN 9.1, a layer of 192 units needs more than one of 256.
_SMALL_H_WORKSPACE = 20
_UNKNOWN_SHARE = 0.25


def recurrent(tracer: Tracer, autocast: Autocast, call: OpOverload, *args: Any) -> Any:
    """Run `aten.lstm`, `aten.gru` or their like in cuDNN's memory, on padded or packed input."""
    if not torch.backends.cudnn.enabled:
        return internals.decomposed(call, *args)
    is_packed = isinstance(args[3], list)  # its batch sizes come second, which moves the list of weights here
    if is_packed:
        values, batch_sizes, states, weights, *settings = args
    else:
        values, states, weights, *settings = args
        batch_sizes = None
    states = tensors_in(states)
    inputs = [values, *states, *weights]
    if torch.is_autocast_enabled("cuda"):
        # cudnn/AutocastRNN.cpp: always float16, and each call copies the weights into a flat buffer of its own.
        inputs = autocast.cast([values, *states], torch.float16)
        inputs += [weight.half() for weight in weights]
    layers = _Layers(tracer.ledger, call, batch_sizes, len(states), *settings)
    with internals.below_cuda_autocast():
        output, *last_states = run_fused(tracer, layers, *inputs)
    if layers.batch_first:
        output = output.transpose(0, 1)
    return output, *last_states


@dataclass
class _Layers:
    """The allocations of a stack of recurrent layers, as a `Kernel`. Its inputs are the values, states and weights."""

    ledger: Ledger
    call: OpOverload
    batch_sizes: Tensor | None  # of packed input
    state_count: int
    # The operator's own settings, in its order.
    has_biases: bool
    layers: int
    dropout: float
    training: bool
    bidirectional: bool
    batch_first: bool = False

    @property
    def random(self) -> bool:
        return self.training and self.dropout > 0

    @property
    def _cell(self) -> Cell:
        return CELLS[self.call.overloadpacket.__name__]

    @property
    def _directions(self) -> int:
        return 2 if self.bidirectional else 1

    def forward(self, values: Tensor, *rest: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        states = rest[: self.state_count]  # each [layers × directions, batch, width]
        values = self._time_first(values)
        width = states[-1].size(-1)
        is_small = width <= self._cell.widest_small and self.batch_sizes is None and values.dtype != torch.float64
        plane = self._plane_bytes(values, width)
        workspace_bytes = plane * (_SMALL_H_WORKSPACE if is_small else self._cell.gates)
        reserve_planes = self._reserve_planes()
        with self.ledger.workspaces(_copy_bytes(values)):
            output = values.new_empty(*values.shape[:-1], self._directions * states[0].size(-1))
            last_states = [values.new_empty(state.shape) for state in states]
            with self.ledger.workspaces(workspace_bytes):
                reserve = values.new_empty((*self._steps(values), reserve_planes * self._directions * width))
                self.ledger.note(Unknown(int(_UNKNOWN_SHARE * (workspace_bytes + reserve_planes * plane))))
        return [output, *last_states], [output, reserve]

    def backward(self, gradients: Sequence[Tensor], values: Tensor, *rest: Tensor) -> list[Tensor]:
        steps = self._time_first(values)
        cell = self._cell
        plane = self._plane_bytes(steps, width=rest[self.state_count - 1].size(-1))
        with self.ledger.workspaces(_copy_bytes(steps), _copy_bytes(gradients[0])):
            results = [self._time_first(steps.new_empty(steps.shape)), *map(torch.empty_like, rest)]
            with self.ledger.workspaces(cell.gates * plane):
                self.ledger.note(Unknown(int(_UNKNOWN_SHARE * (cell.gates + cell.kept * self.layers) * plane)))
        return results

    def compute(self, values: Tensor, *rest: Tensor) -> list[Tensor]:
        wide = torch.promote_types(values.dtype, torch.float32)  # some CPUs have no such kernel in half precision
        values, *others = (tensor.to(wide) for tensor in (values, *rest))
        states = others[0] if self.state_count == 1 else others[: self.state_count]
        weights = others[self.state_count :]
        settings = self.has_biases, self.layers, self.dropout, self.training, self.bidirectional
        if self.batch_sizes is None:
            results = internals.decomposed(self.call, self._time_first(values), states, weights, *settings, False)
        else:
            results = internals.decomposed(self.call, values, self.batch_sizes, states, weights, *settings)
        return [result.to(rest[-1].dtype) for result in results]

    def _time_first(self, values: Tensor) -> Tensor:
        return values.transpose(0, 1) if self.batch_first else values

    def _steps(self, values: Tensor) -> tuple[int, ...]:
        """Return [time, batch]. cuDNN is told the longest length, so packed input counts as padded."""
        if self.batch_sizes is None:
            return tuple(values.shape[:2])
        return len(self.batch_sizes), int(self.batch_sizes[0])

    def _plane_bytes(self, values: Tensor, width: int) -> int:
        """Return the size of a plane, [time, batch, directions × width]: one value for each unit and step."""
        time, batch = self._steps(values)
        return time * batch * self._directions * width * values.itemsize

    def _reserve_planes(self) -> int:
        """Return how many planes cuDNN reserves for the backward pass."""
        if not self.training:
            return 0
        planes = self._cell.kept * self.layers - 1  # the last layer's output is a tensor of its own
        if self.random:
            planes += self.layers - 1  # dropout between the layers
        return planes


def _copy_bytes(tensor: Tensor) -> int:
    """Return the size of the contiguous copy that cuDNN needs of a tensor, or 0 if it needs none."""
    return 0 if tensor.is_contiguous() else tensor.numel() * tensor.itemsize
