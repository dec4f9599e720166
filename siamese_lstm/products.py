"""The LSTM's matrix products, in float32 on the CPU.

torch gives those of ordinary tensors to its BLAS, which may leave the processor's widest instructions unused, as MKL
does on AMD's. Those of `to_mkldnn()` tensors go to oneDNN, which is then twice as fast.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_SMALLEST = 64  # a product with a shorter side gains nothing
_STEP_ROWS, _STEP_WIDTH = 32, 256  # in a smaller step, the call costs more than it gains


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """rows @ weight.T + bias"""
    if _has_onednn() and min(len(rows), *weight.shape) >= _SMALLEST:
        return _onednn(_padded(rows), weight.contiguous(), bias)[: len(rows)]
    return F.linear(rows, weight, bias)


def add_linear(total: Tensor, rows: Tensor, weight: Tensor) -> None:
    """total += rows @ weight.T, for the few rows of one step. `weight` is contiguous, or each step would copy it."""
    if _has_onednn() and len(rows) >= _STEP_ROWS and min(weight.shape) >= _STEP_WIDTH:
        total += _onednn(rows, weight, None)
    else:
        total.addmm_(rows, weight.T)


def outer_sum(left: Tensor, right: Tensor) -> Tensor:
    """left.T @ right"""
    if _has_onednn() and min(*left.shape, right.size(1)) >= _SMALLEST:
        return _onednn(_padded(left).T.contiguous(), _padded(right).T.contiguous(), None)
    return left.T @ right


def _has_onednn() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)


# oneDNN's tensors have no storage to count. As one operator, the product can be traced, and skipped by a plan.
@torch.library.custom_op("siamese_lstm::onednn_linear", mutates_args=())
def _onednn(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(rows.to_mkldnn(), weight, bias).to_dense()


@_onednn.register_fake
def _onednn_shape(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return rows.new_empty(len(rows), len(weight))


def _padded(rows: Tensor) -> Tensor:
    """With rows of zeros up to one of eight sizes an octave, because oneDNN compiles and keeps a kernel a shape."""
    step = max(32, 1 << (len(rows).bit_length() - 4))
    return torch.cat([rows, rows.new_zeros(-len(rows) % step, rows.size(1))])
