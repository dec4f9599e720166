"""bitsandbytes: its operators know their results' shapes, so only its native calls and its outliers need a stand-in."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from oomkit.check.child.libraries import Context
from oomkit.support.patches import pass_on

# On more rows, CUDA's 4-bit product may dequantize the whole weight, by card and shape. From 1,537 it always does.
_ALWAYS_FUSED = 4
_PAGED = (
    "A paged optimizer's state is not counted: it is managed memory, which moves to the host when the card is full."
)


def adapt(module: ModuleType, context: Context) -> None:
    """Replace the native calls with functions that allocate what CUDA's would, and compute nothing."""
    if not context.loops.cut:
        return
    operators = torch.ops.bitsandbytes
    functional = module.functional
    patches = context.patches
    quantize = operators.int8_vectorwise_quant.default
    multiply = module.matmul_4bit

    def with_no_outliers(values: Tensor, threshold: float = 0.0) -> tuple[Tensor, Tensor, Tensor | None]:
        rows, scales, _ = quantize(values, 0.0)
        outliers = values.new_empty(0, dtype=torch.int64) if threshold else None
        return rows, scales, outliers

    def product(inputs: Tensor, rows: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        sums = inputs.new_empty(len(rows), len(weight), dtype=torch.int32)  # which CUDA scales into float16
        return sums.half().to(inputs.dtype), inputs.new_empty(0)

    def dequantizing(inputs: Tensor, packed: Tensor, quant_state: Any, *args: Any, **kwargs: Any) -> Tensor:
        is_fused = inputs.numel() // inputs.size(-1) <= _ALWAYS_FUSED
        _dequantized = None if is_fused else inputs.new_empty(quant_state.shape)  # alive for the length of the product
        return pass_on(multiply, inputs, packed, quant_state, *args, **kwargs)

    def on_the_host(*shape: int, dtype: torch.dtype = torch.float32, device: object = None) -> Tensor:
        if _PAGED not in context.notes:
            context.notes.append(_PAGED)
        return torch.empty(shape, dtype=dtype, device="cpu")

    patches.set(functional, "int8_vectorwise_quant", with_no_outliers)
    patches.set(operators, "int8_mixed_scaled_mm", product)
    if hasattr(operators, "gemm_4bit"):  # earlier versions dequantize in Python, where a plan sees it
        patches.set(module, "matmul_4bit", dequantizing)
    patches.set(functional, "get_paged", on_the_host)
    for name in ("fill", "prefetch_tensor", "optimizer_update_8bit_blockwise", "optimizer_update_32bit"):
        patches.set(functional, name, lambda *_, **__: None)
