"""The operators that CUDA runs as one fused kernel, where the CPU takes several steps and keeps their results."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oomkit.memory import internals
from oomkit.memory.cuda.attention import attention
from oomkit.memory.cuda.autocast import Autocast
from oomkit.memory.cuda.fused import run_fused
from oomkit.memory.cuda.recurrent import CELLS, recurrent
from oomkit.memory.internals import OpOverload
from oomkit.memory.records.ledger import Ledger
from oomkit.memory.tracing.tracer import Tracer
from oomkit.support.patches import Patches

aten = torch.ops.aten


def install_kernels(
    patches: Patches, tracer: Tracer, capability: tuple[int, int], on_card: Callable[[Tensor], bool]
) -> None:
    """Register the kernels in torch's dispatcher, where every spelling of a call meets them."""
    autocast = Autocast(tracer)
    kernels: dict[OpOverload, Callable[..., Any]] = {
        aten.dropout.default: _dropout,
        aten.rms_norm.default: partial(_rms_norm, tracer),
        aten.softmax.int: partial(_softmax, tracer, aten.softmax.int),
        aten.log_softmax.int: partial(_softmax, tracer, aten.log_softmax.int),
        aten.scaled_dot_product_attention.default: partial(attention, tracer, capability),
    }
    for cell in CELLS:
        for call in (getattr(aten, cell).input, getattr(aten, cell).data):
            kernels[call] = partial(recurrent, tracer, autocast, call)

    def on_card_only(call: OpOverload, first: Tensor, *args: Any, **kwargs: Any) -> Any:
        with internals.no_function_modes():
            plain = first.layout is torch.strided and not first.is_nested and not internals.in_function_transform()
            if plain and on_card(first):
                return kernels[call](first, *args, **kwargs)
            return internals.decomposed(call, first, *args, **kwargs)

    library = internals.replaced_kernels(patches)
    with warnings.catch_warnings(action="ignore"):  # torch warns of any kernel that is replaced
        autocast.install(patches, library)
        for call in kernels:
            library.impl(call, partial(on_card_only, call), "AutogradCPU")
    # Inference mode skips autograd's kernels, and brings these operators to the tracer whole.
    patches.set(tracer, "composites", {call: partial(on_card_only, call) for call in kernels})


def _dropout(values: Tensor, probability: float, training: bool) -> Tensor:
    """Run dropout as native/Dropout.cpp does. The fused kernel keeps a mask of bytes, where the CPU's is of floats."""
    if training and 0 < probability < 1 and values.numel():
        return torch.native_dropout(values, probability, True)[0]
    return internals.decomposed(aten.dropout.default, values, probability, training)


def _rms_norm(
    tracer: Tracer, values: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Run RMS norm as native/layer_norm.cpp does: fused, unless the weight has another dtype."""
    if weight is not None and weight.dtype != values.dtype:
        return internals.decomposed(aten.rms_norm.default, values, shape, weight, eps)
    return run_fused(tracer, _RMSNorm(tracer.ledger, shape, eps), values, weight)[0]


@dataclass
class _RMSNorm:
    """The allocations of the fused RMS norm, as a `Kernel`."""

    ledger: Ledger
    shape: Sequence[int]
    eps: float | None
    random: bool = False

    def forward(self, values: Tensor, weight: Tensor | None) -> tuple[list[Tensor], list[Tensor]]:
        rows = values.shape[: -len(self.shape)]
        output = values.new_empty(values.shape)
        inverse_rms = values.new_empty(rows, dtype=torch.float32)
        return [output], [inverse_rms]

    def backward(self, gradients: Sequence[Tensor], values: Tensor, weight: Tensor | None) -> list[Tensor | None]:
        copies = [tensor.nbytes for tensor in (gradients[0], values) if not tensor.is_contiguous()]
        with self.ledger.workspaces(*copies):
            return [values.new_empty(values.shape), None if weight is None else torch.empty_like(weight)]

    def compute(self, values: Tensor, weight: Tensor | None) -> list[Tensor]:
        return [internals.decomposed(aten.rms_norm.default, values, self.shape, weight, self.eps)]


def _softmax(tracer: Tracer, call: OpOverload, values: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Run softmax as native/SoftMax.cpp does: from float16 to float32 in one kernel, with no converted copy.

    The CPU lacks that kernel, so only a tensor whose values are skipped takes it.
    """
    half_to_float = values.dtype == torch.float16 and dtype == torch.float32
    if half_to_float and tracer.storages.is_unbacked(values):
        kernel = aten._softmax if call is aten.softmax.int else aten._log_softmax
        return kernel(values, dim, half_to_float)
    return internals.decomposed(call, values, dim, dtype)
