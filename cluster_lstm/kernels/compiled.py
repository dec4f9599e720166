"""The sums over neighbours as compiled loops. `tiled_sums` in fix.py is their plain-torch twin.

Hidden units are independent, so threads take whole units. With the unit as the first axis, the inner loop runs along
contiguous neighbours and vectorises.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from cluster_lstm.fix import tiled_sums
from oomkit.support.compiled import FAST, match_threads, takes_parallel_loop, takes_triton

_compile = numba.njit(parallel=True, cache=True, **FAST)


def compiled_sums(own: Tensor, sensitivity: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
    """Return what `tiled_sums` does, from the quickest code that this device and process can run."""
    if takes_triton(own) and own.dtype == torch.float32:
        from cluster_lstm.kernels.triton_kernel import Sums

        return Sums.apply(own, sensitivity, neighbours)
    if takes_parallel_loop(own):
        return _CompiledSums.apply(own, sensitivity, neighbours)
    return tiled_sums(own, sensitivity, neighbours)


class _CompiledSums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, sensitivity: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(own, sensitivity, neighbours)
        sums = own.new_empty(2, *own.T.shape)
        _run("sums", [tensor.T.contiguous() for tensor in (own, sensitivity, neighbours)], [sums])
        return sums[0].T.contiguous(), sums[1].T.contiguous()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_weighted: Tensor, d_total: Tensor) -> tuple[Tensor, ...]:
        inputs = [tensor.T.contiguous() for tensor in (*ctx.saved_tensors, d_weighted, d_total)]
        gradients = [torch.zeros_like(tensor) for tensor in inputs[:3]]
        _run("gradients", inputs, gradients)
        return tuple(gradient.T for gradient in gradients)


# As a torch operator, a loop is seen by dispatch modes, and a memory plan can skip it.
@torch.library.custom_op("cluster_lstm::neighbour_loop", mutates_args=("outputs",))
def _run(loop: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
    match_threads()
    arrays = [tensor.detach().numpy() for tensor in (*inputs, *outputs)]
    compiled = _sums if loop == "sums" else _gradients
    compiled(*arrays, arrays[0].dtype.type(1))


@_compile
def _sums(own: np.ndarray, sensitivity: np.ndarray, neighbours: np.ndarray, sums: np.ndarray, one: Any) -> None:
    for unit in numba.prange(len(own)):
        others = neighbours[unit]
        for i in range(own.shape[1]):
            position, a = own[unit, i], sensitivity[unit, i]
            weighted = total = one - one  # a literal would be float64, and halve the speed
            for j in range(len(others)):
                gap = position - others[j]
                weight = one / (one + a * gap * gap)
                weighted += weight * others[j]
                total += weight
            sums[0, unit, i], sums[1, unit, i] = weighted, total


@_compile
def _gradients(
    own: np.ndarray,
    sensitivity: np.ndarray,
    neighbours: np.ndarray,
    d_weighted: np.ndarray,
    d_total: np.ndarray,
    d_own: np.ndarray,
    d_sensitivity: np.ndarray,
    d_neighbours: np.ndarray,
    one: Any,
) -> None:
    for unit in numba.prange(len(own)):
        others, d_others = neighbours[unit], d_neighbours[unit]
        for i in range(own.shape[1]):
            position, a = own[unit, i], sensitivity[unit, i]
            by_weighted, by_total = d_weighted[unit, i], d_total[unit, i]
            d_position = d_a = one - one
            for j in range(len(others)):
                gap = position - others[j]
                weight = one / (one + a * gap * gap)
                shared = -(by_weighted * others[j] + by_total) * weight * weight * gap
                d_position += shared
                d_a += shared * gap
                d_others[j] += by_weighted * weight - (a + a) * shared
            d_own[unit, i], d_sensitivity[unit, i] = (a + a) * d_position, d_a
