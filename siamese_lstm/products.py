"""The LSTM's matrix products, in float32 on the CPU.

torch gives them to MKL, which on AMD's processors does not use AVX-512. oneDNN does, and is up to twice as fast.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_CPU = torch.cpu.get_capabilities()
_USE_ONEDNN = bool(
    _CPU.get("sse4a")  # only AMD has these instructions
    and _CPU.get("avx512_f")
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
_SMALLEST = 64  # a product with a shorter side gains nothing
_STEP_ROWS, _STEP_WIDTH = 32, 256  # in a smaller step, the call costs more than it gains


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """rows @ weight.T + bias"""
    if _USE_ONEDNN and min(len(rows), *weight.shape) >= _SMALLEST:
        return _onednn(_padded(rows), weight, bias)[: len(rows)]
    return F.linear(rows, weight, bias)


def add_product(total: Tensor, rows: Tensor, matrix: Tensor) -> None:
    """total += rows @ matrix, for the few rows of one step."""
    if _USE_ONEDNN and len(rows) >= _STEP_ROWS and min(matrix.shape) >= _STEP_WIDTH:
        total += _onednn(rows, matrix.T)
    else:
        total.addmm_(rows, matrix)


def outer_sum(left: Tensor, right: Tensor) -> Tensor:
    """left.T @ right"""
    if _USE_ONEDNN and min(*left.shape, right.size(1)) >= _SMALLEST:
        return _onednn(_padded(right).T, _padded(left).T).T
    return left.T @ right


def _onednn(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def _padded(rows: Tensor) -> Tensor:
    """With rows of zeros up to one of eight sizes an octave, because oneDNN compiles and keeps a kernel a shape."""
    step = max(32, 1 << (len(rows).bit_length() - 4))
    return torch.cat([rows, rows.new_zeros(-len(rows) % step, rows.size(1))])
