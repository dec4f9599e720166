"""From a network to the bytes of a `torch.export` program whose sizes are free."""

import copy
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from oomkit.support.messages import InputError

_TOLERANCE = 1e-3  # float32 sums in another order stay far below this, and a size fixed by mistake far above


class Trial(NamedTuple):
    """Inputs with the outputs that the exported program must give for them."""

    inputs: tuple[Tensor, ...]
    expected: Tensor | tuple[Tensor, ...]  # from the run's own model


@dataclass
class Portable:
    """What a case hands to `oomkit export`.

    Args:
        network: the module to trace, or None for a model that is its `arrays`.
        free: for each input, the axes that may have any size.
        trials: inputs with their outputs, which are all checked. The first is traced, so none of its free sizes is 1.
        script: the module that becomes run_model.py, together with what it imports from oomkit and its own package.
        documents: file names, and what each holds as JSON.
        copies: file names, and the file that each is copied from.
        arrays: each becomes NAME.npy.
        save: fills a folder in another library's format.
    """

    network: nn.Module | None
    free: Sequence[Sequence[int]]
    trials: Sequence[Trial]
    script: ModuleType
    documents: Mapping[str, Any]
    copies: Mapping[str, Path] = field(default_factory=dict)
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)
    save: Callable[[Path], None] | None = None


def refuse_flagged(model: nn.Module) -> None:
    """Refuse a model that has a bug flag's part: a layer or a function from the case's module of defects."""
    for layer in model.modules():
        for part in (layer, *vars(layer).values()):
            part = getattr(part, "func", part)
            if getattr(part, "__module__", "").endswith(".bugs"):
                name = getattr(part, "__name__", type(part).__name__)
                raise InputError(f"This model has a bug flag's part, {name}. To export it, train it without bug=.")


def serialised(portable: Portable) -> bytes:
    """Return the program, once it has been loaded again and has passed every trial."""
    assert portable.network is not None
    network = _traceable_copy(portable.network)
    shapes = tuple(dict.fromkeys(axes, Dim.DYNAMIC) for axes in portable.free)
    try:
        program = torch.export.export(network, portable.trials[0].inputs, dynamic_shapes=shapes)
    except (RuntimeError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"torch.export cannot follow this model with free sizes: {reason}") from error
    _finish(program)
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    _check(torch.export.load(file).module(), portable.trials)
    return file.getvalue()


def _traceable_copy(network: nn.Module) -> nn.Module:
    network = copy.deepcopy(network).eval().requires_grad_(False)
    for weight in network.parameters():
        weight.data = weight.data.contiguous()  # torch.export.save takes a channels-last one for a part of another
    for layer in list(network.modules()):
        for name, child in layer.named_children():
            if isinstance(child, nn.LSTM | nn.GRU):
                setattr(layer, name, _AnyLength(child))
    return network


def _finish(program: ExportedProgram) -> None:
    """Leave torch's own operators only, no pickle, and no path of this machine."""
    program.example_inputs = None  # these would be pickled
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                node.target = _STOOD_FOR.get(node.target, node.target)
                node.meta.pop("stack_trace", None)
            module.recompile()


def _check(program: nn.Module, trials: Sequence[Trial]) -> None:
    for inputs, expected in trials:
        try:
            torch.testing.assert_close(program(*inputs), expected, rtol=_TOLERANCE, atol=_TOLERANCE)
        except (AssertionError, RuntimeError) as error:
            shape = list(inputs[0].shape)
            reason = " ".join(str(error).split())
            raise InputError(f"The program differs from the model on {shape}, and is not written: {reason}") from None


# torch finds the shape of an RNN's output by unrolling it, which fixes the length. So the trace gets a stand-in that
# has the same arguments and only states the shapes, and `_finish` puts torch's operator in its place.
_SETTINGS = "Tensor[] params, bool biases, int layers, float dropout, bool train, bool bidirectional, bool batch_first"
torch.library.define("oomkit::lstm", f"(Tensor input, Tensor[] hx, {_SETTINGS}) -> (Tensor, Tensor, Tensor)")
torch.library.define("oomkit::gru", f"(Tensor input, Tensor hx, {_SETTINGS}) -> (Tensor, Tensor)")
_STOOD_FOR = {
    torch.ops.oomkit.lstm.default: torch.ops.aten.lstm.input,
    torch.ops.oomkit.gru.default: torch.ops.aten.gru.input,
}


@torch.library.register_fake("oomkit::gru")
def _gru_shapes(inputs: Tensor, hidden: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    *_, bidirectional, _ = settings
    directions = 2 if bidirectional else 1
    states = inputs.new_empty(*inputs.shape[:2], directions * hidden.size(2))  # [time, batch, features]
    return states, torch.empty_like(hidden)


@torch.library.register_fake("oomkit::lstm")
def _lstm_shapes(inputs: Tensor, state: list[Tensor], *settings: Any) -> tuple[Tensor, Tensor, Tensor]:
    states, hidden = _gru_shapes(inputs, state[0], *settings)
    return states, hidden, torch.empty_like(state[1])


class _AnyLength(nn.Module):
    """An LSTM or a GRU that starts from zeros, as it is traced."""

    def __init__(self, rnn: nn.LSTM | nn.GRU) -> None:
        super().__init__()
        self.rnn = rnn

    def forward(self, inputs: Tensor) -> tuple[Tensor, Any]:
        rnn = self.rnn
        if rnn.batch_first:  # here and not in the operator, whose output would have other strides than the stand-in's
            inputs = inputs.transpose(0, 1)
        directions = 2 if rnn.bidirectional else 1
        zeros = inputs.new_zeros(directions * rnn.num_layers, inputs.size(1), rnn.hidden_size)
        # In the order of `_SETTINGS`: with no dropout, not training, and not batch first.
        settings = list(rnn.parameters()), rnn.bias, rnn.num_layers, 0.0, False, rnn.bidirectional, False
        if isinstance(rnn, nn.LSTM):
            states, *last = torch.ops.oomkit.lstm(inputs, [zeros, zeros], *settings)
        else:
            states, last = torch.ops.oomkit.gru(inputs, zeros, *settings)
        if rnn.batch_first:
            states = states.transpose(0, 1)
        return states, last
