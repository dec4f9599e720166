"""cuDNN's recurrent layers: one operation for all steps and layers, after native/cudnn/RNN.cpp.

NVIDIA publishes no size for the reserve or the workspace. Those here follow from what each must hold, and are
estimates, so a share of them goes into the margin.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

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

# For each cell: its gates, the values a unit that a layer keeps of each step, and the widest layer for which torch
# takes the algorithm PERSIST_STATIC_SMALL_H (use_rnn_persist_small_h). An LSTM keeps four gates, its cell and its
# output; a GRU keeps three gates from the input, three from the state, and its output.
CELLS = {"lstm": (4, 6, 192), "gru": (3, 7, 192), "rnn_tanh": (1, 2, 384), "rnn_relu": (1, 2, 384)}
# That algorithm's workspace, in values a unit and step. Only measurements show it: on an A100 with cuDNN 9.1, a layer
# of 192 units needs more than one of 256.
_SMALL_H_WORKSPACE = 20
_UNKNOWN_SHARE = 0.25


def recurrent(tracer: Tracer, autocast: Autocast, call: OpOverload, *args: Any) -> Any:
    """`aten.lstm`, `aten.gru` and their like, on padded or packed input."""
    if not torch.backends.cudnn.enabled:
        return internals.decomposed(call, *args)
    batch_sizes = args[1] if isinstance(args[3], list) else None
    values, states, weights, *settings = args if batch_sizes is None else (args[0], *args[2:])
    inputs = [values, *tensors_in(states), *weights]
    if torch.is_autocast_enabled("cuda"):
        # cudnn/AutocastRNN.cpp: always float16, and each call copies the weights into a flat buffer of its own.
        inputs = [*autocast.cast(inputs[: -len(weights)], torch.float16), *(weight.half() for weight in weights)]
    layers = _Layers(tracer.ledger, call, batch_sizes, len(tensors_in(states)), *settings)
    with internals.below_cuda_autocast():
        output, *last_states = run_fused(tracer, layers, *inputs)
    return output.transpose(0, 1) if layers.batch_first else output, *last_states


@dataclass
class _Layers:
    ledger: Ledger
    call: OpOverload
    batch_sizes: Tensor | None
    states: int
    has_biases: bool
    layers: int
    dropout: float
    training: bool
    bidirectional: bool
    batch_first: bool = False

    @property
    def random(self) -> bool:
        return self.training and self.dropout > 0

    def forward(self, values: Tensor, *rest: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        states = rest[: self.states]  # each [layers × directions, batch, width]
        values, directions = self._time_first(values), 1 + self.bidirectional
        gates, kept, widest_small = CELLS[self.call.overloadpacket.__name__]
        small = states[-1].size(-1) <= widest_small and self.batch_sizes is None and values.dtype != torch.float64
        unit = self._unit(values, states[-1])
        workspace = unit * (_SMALL_H_WORKSPACE if small else gates)
        reserve = unit * (kept * self.layers - 1 + self.random * (self.layers - 1)) if self.training else 0
        with self.ledger.workspaces(_copy_bytes(values)):
            outputs = [values.new_empty(*values.shape[:-1], directions * states[0].size(-1))]
            outputs += [values.new_empty(state.shape) for state in states]
            with self.ledger.workspaces(workspace):
                shape = *self._steps(values), reserve // unit * directions * states[-1].size(-1)
                reserved = values.new_empty(shape)
                self.ledger.note(Unknown(int(_UNKNOWN_SHARE * (workspace + reserve))))
        return outputs, [outputs[0], reserved]

    def backward(self, gradients: Sequence[Tensor], values: Tensor, *rest: Tensor) -> list[Tensor]:
        steps = self._time_first(values)
        gates, kept, _ = CELLS[self.call.overloadpacket.__name__]
        unit = self._unit(steps, rest[self.states - 1])
        with self.ledger.workspaces(_copy_bytes(steps), _copy_bytes(gradients[0])):
            results = [self._time_first(steps.new_empty(steps.shape)), *map(torch.empty_like, rest)]
            with self.ledger.workspaces(gates * unit):
                self.ledger.note(Unknown(int(_UNKNOWN_SHARE * (gates + kept * self.layers) * unit)))
        return results

    def compute(self, values: Tensor, *rest: Tensor) -> list[Tensor]:
        wide = torch.promote_types(values.dtype, torch.float32)  # some CPUs have no such kernel in half precision
        values, *others = (tensor.to(wide) for tensor in (values, *rest))
        states, weights = others[0] if self.states == 1 else others[: self.states], others[self.states :]
        settings = self.has_biases, self.layers, self.dropout, self.training, self.bidirectional
        if self.batch_sizes is None:
            results = internals.decomposed(self.call, self._time_first(values), states, weights, *settings, False)
        else:
            results = internals.decomposed(self.call, values, self.batch_sizes, states, weights, *settings)
        return [result.to(rest[-1].dtype) for result in results]

    def _time_first(self, values: Tensor) -> Tensor:
        return values.transpose(0, 1) if self.batch_first else values

    def _steps(self, values: Tensor) -> tuple[int, ...]:
        """[time, batch]. cuDNN is told the longest length, so packed input counts as padded."""
        return (
            tuple(values.shape[:2]) if self.batch_sizes is None else (len(self.batch_sizes), int(self.batch_sizes[0]))
        )

    def _unit(self, values: Tensor, state: Tensor) -> int:
        """Return the bytes of one value for each unit of a layer, at each step."""
        time, batch = self._steps(values)
        return time * batch * (1 + self.bidirectional) * state.size(-1) * values.itemsize


def _copy_bytes(tensor: Tensor) -> int:
    return 0 if tensor.is_contiguous() else tensor.numel() * tensor.itemsize
