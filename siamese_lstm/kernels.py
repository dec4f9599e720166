"""The LSTM over the real tokens alone, with its own backward pass. `MaskedBiLSTM` is its plain-torch twin.

A dense batch spends work on padding, even when its pairs are of similar length. torch's packed LSTM does not, but on
the CPU it forms the weights' gradient anew at every step. Here a step is one small product and one compiled pass over
the gates. All that does not depend on the step before is one large product over the tokens of the batch.
"""

from itertools import accumulate, pairwise
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor, nn

from oomkit.compiled import FAST, decay, f32
from siamese_lstm.fix import MaskedBiLSTM
from siamese_lstm.products import add_linear, linear, outer_sum

_compile = numba.njit(cache=True, **FAST)  # the cache notices changes to this file, and not to `decay`


class RaggedBiLSTM(MaskedBiLSTM):
    def forward(self, states: Tensor, lengths: Tensor) -> Tensor:
        if not _is_compiled_for(states):
            return super().forward(states, lengths)
        return self._ragged(states.flatten(0, 1), torch.arange(states[..., 0].numel()).view(len(states), -1), lengths)

    def _ragged(self, words: Tensor, ids: Tensor, lengths: Tensor) -> Tensor:
        """The states of texts that are given as [texts, time] rows of `words`."""
        texts, time = ids.shape
        # The tokens go step by step, longest text first, so the texts still running are the first rows of each step.
        lengths, order = lengths.sort(descending=True, stable=True)
        running = torch.arange(int(lengths[0]))[:, None] < lengths  # [steps, texts]
        step, rank = running.nonzero(as_tuple=True)  # [tokens] each
        counts = running.sum(dim=1)  # [steps]
        starts = counts.cumsum(dim=0) - counts
        mirror = starts[lengths[rank] - 1 - step] + rank  # [tokens]; reverses each text, and is its own inverse
        places = order[rank] * time + step  # [tokens], in the padded batch
        sizes = counts.tolist()

        used, rows = ids.flatten()[places].unique(return_inverse=True)
        distinct = words.index_select(0, used)  # token i is distinct[rows[i]]
        from_start, from_end = (
            _run(self.onward[0], distinct, sizes, rows),
            _run(self.backward[0], distinct, sizes, rows[mirror]),
        )
        for one, other in zip(self.onward[1:], self.backward[1:], strict=True):
            tokens = self.dropout(torch.cat([from_start, from_end.index_select(0, mirror)], dim=1))
            from_start, from_end = _run(one, tokens, sizes), _run(other, tokens.index_select(0, mirror), sizes)
        tokens = torch.cat([from_start, from_end.index_select(0, mirror)], dim=1)  # [tokens, 2 * hidden]
        return tokens.new_zeros(texts * time, tokens.size(1)).index_copy_(0, places, tokens).view(texts, time, -1)


class WordwiseBiLSTM(RaggedBiLSTM):
    """Multiplies each word by the first layer's weights once, however often the batch holds it.

    This bypasses `forward`, so to hook or override that, use `RaggedBiLSTM`.
    """

    def read(self, words: Tensor, ids: Tensor, lengths: Tensor) -> Tensor:
        return self._ragged(words, ids, lengths) if _is_compiled_for(words) else super().read(words, ids, lengths)


def _is_compiled_for(inputs: Tensor) -> bool:
    return inputs.device.type == "cpu" and inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def _run(lstm: nn.Module, inputs: Tensor, sizes: list[int], rows: Tensor | None = None) -> Tensor:
    input_weight, weight, input_bias, bias = lstm.parameters()
    return _Direction.apply(inputs, input_weight, weight, input_bias + bias, sizes, rows)


class _Direction(torch.autograd.Function):
    """One direction of one layer, to [tokens, hidden]. Step t has sizes[t] of the tokens: `inputs`, or `rows` of it."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        input_weight: Tensor,
        weight: Tensor,
        bias: Tensor,
        sizes: list[int],
        rows: Tensor | None,
    ) -> Tensor:
        gates = linear(inputs, input_weight, bias)
        gates = gates if rows is None else gates.index_select(0, rows)  # [tokens, 4 * hidden]
        cell, hidden = (gates.new_empty(len(gates), weight.size(1)) for _ in range(2))
        _forward_steps(gates, cell, hidden, weight, sizes)
        ctx.save_for_backward(inputs, input_weight, weight, gates, cell, hidden, rows)
        ctx.sizes = sizes
        return hidden

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_hidden: Tensor) -> tuple[Tensor | None, ...]:
        inputs, input_weight, weight, gates, cell, hidden, rows = ctx.saved_tensors
        d_gates, d_cell = torch.empty_like(gates), cell.new_zeros(ctx.sizes[0], cell.size(1))
        d_hidden = d_hidden.clone(memory_format=torch.contiguous_format)
        _backward_steps(d_gates, d_cell, d_hidden, gates, cell, weight, ctx.sizes)
        sizes, later = torch.tensor(ctx.sizes), slice(ctx.sizes[0], None)  # the tokens that have one before them
        before = torch.arange(len(gates))[later] - sizes[:-1].repeat_interleave(sizes[1:])
        d_weight = outer_sum(d_gates[later], hidden.index_select(0, before))
        if rows is not None:
            d_gates = d_gates.new_zeros(len(inputs), d_gates.size(1)).index_add_(0, rows, d_gates)
        d_inputs = linear(d_gates, input_weight.T) if ctx.needs_input_grad[0] else None  # frozen vectors need none
        return d_inputs, outer_sum(d_gates, inputs), d_weight, d_gates.sum(dim=0), None, None


def _steps(sizes: list[int]) -> list[tuple[slice, slice]]:
    """The rows of each step, and of the same texts one step earlier. The first step has no earlier rows."""
    starts = [0, *accumulate(sizes)]
    earlier = [slice(0), *(slice(start, start + size) for start, size in zip(starts, sizes[1:], strict=False))]
    return [(slice(*bounds), before) for bounds, before in zip(pairwise(starts), earlier, strict=True)]


# As a torch operator, a loop is seen by dispatch modes, and a memory plan can skip it.
@torch.library.custom_op("siamese_lstm::forward_steps", mutates_args=("gates", "cell", "hidden"))
def _forward_steps(gates: Tensor, cell: Tensor, hidden: Tensor, weight: Tensor, sizes: list[int]) -> None:
    gate_rows, cells, hiddens = gates.numpy(), cell.numpy(), hidden.numpy()
    for now, before in _steps(sizes):
        if before.stop:
            add_linear(gates[now], hidden[before], weight)
        _cell(gate_rows[now], cells[before], cells[now], hiddens[now])


@torch.library.custom_op("siamese_lstm::backward_steps", mutates_args=("d_gates", "d_cell", "d_hidden"))
def _backward_steps(
    d_gates: Tensor, d_cell: Tensor, d_hidden: Tensor, gates: Tensor, cell: Tensor, weight: Tensor, sizes: list[int]
) -> None:
    gate_rows, cells, d_hiddens, d_gate_rows = gates.numpy(), cell.numpy(), d_hidden.numpy(), d_gates.numpy()
    transposed = weight.T.contiguous()  # [hidden, 4 * hidden]
    for now, before in reversed(_steps(sizes)):
        _cell_gradient(gate_rows[now], cells[before], cells[now], d_hiddens[now], d_cell.numpy(), d_gate_rows[now])
        if before.stop:
            add_linear(d_hidden[before], d_gates[now], transposed)


@_compile
def _cell(gates: np.ndarray, before: np.ndarray, cell: np.ndarray, hidden: np.ndarray) -> None:
    """Squashes the gates in place, and fills `cell` and `hidden`."""
    texts, size = cell.shape
    for text in range(texts):
        input_gate, forget_gate, candidate, output_gate = _quarters(gates[text])
        for j in range(size):
            input_gate[j] = _sigmoid(input_gate[j])
        for j in range(size):
            forget_gate[j] = _sigmoid(forget_gate[j])
        for j in range(size):
            candidate[j] = _tanh(candidate[j])
        for j in range(size):
            output_gate[j] = _sigmoid(output_gate[j])
        for j in range(size):
            kept = forget_gate[j] * before[text, j] if len(before) else f32(0)
            cell[text, j] = input_gate[j] * candidate[j] + kept
        for j in range(size):
            hidden[text, j] = output_gate[j] * _tanh(cell[text, j])


@_compile
def _cell_gradient(
    gates: np.ndarray,
    before: np.ndarray,
    cell: np.ndarray,
    d_hidden: np.ndarray,
    d_cell: np.ndarray,
    d_gates: np.ndarray,
) -> None:
    """Fills `d_gates`, and takes `d_cell` back by one step."""
    texts, size = cell.shape
    for text in range(texts):
        input_gate, forget_gate, candidate, output_gate = _quarters(gates[text])
        d_input_gate, d_forget_gate, d_candidate, d_output_gate = _quarters(d_gates[text])
        for j in range(size):
            squashed, d_squashed = _tanh(cell[text, j]), d_hidden[text, j] * output_gate[j]
            d_output_gate[j] = d_squashed * squashed * (f32(1) - output_gate[j])
            d_cell[text, j] += d_squashed * (f32(1) - squashed * squashed)
        for j in range(size):
            d_update = d_cell[text, j] * input_gate[j]
            d_input_gate[j] = d_update * candidate[j] * (f32(1) - input_gate[j])
            d_candidate[j] = d_update * (f32(1) - candidate[j] * candidate[j])
        for j in range(size):
            d_cell[text, j] *= forget_gate[j]
            d_forget_gate[j] = d_cell[text, j] * before[text, j] * (f32(1) - forget_gate[j]) if len(before) else f32(0)


@numba.njit(inline="always")
def _quarters(row: np.ndarray) -> tuple[np.ndarray, ...]:
    size = len(row) // 4
    return row[:size], row[size : 2 * size], row[2 * size : 3 * size], row[3 * size :]


@numba.njit(inline="always")
def _sigmoid(x: Any) -> Any:
    e = decay(x)
    return (f32(1) if x > 0 else e) / (f32(1) + e)


@numba.njit(inline="always")
def _tanh(x: Any) -> Any:
    return f32(2) * _sigmoid(x + x) - f32(1)
