"""The sum over all pairs and its gradient in one compiled pass. `Bernoulli.all_pairs` is its plain-torch twin.

Each pair is visited once. The inner loops run along contiguous tiles and call no library function, so they vectorise.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from latent_space.model import SMOOTHING, Bernoulli
from oomkit.compiled import match_threads

_TILE = 512  # pairs: the buffers of a tile stay in the L1 cache
_LEAST_JOBS = 8  # so that the sum has one order, and one result, for up to this many threads
f32 = np.float32


class CompiledBernoulli(Bernoulli):
    def all_pairs(self, positions: Tensor, biases: Tensor) -> Tensor:
        if positions.device.type != "cpu" or positions.dtype != torch.float32:
            return super().all_pairs(positions, biases)
        return _AllPairs.apply(positions, biases)


class _AllPairs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, positions: Tensor, biases: Tensor) -> Tensor:
        groups, size, dim = positions.shape
        nodes = torch.cat([positions.mT, biases[:, None]], dim=1).contiguous()  # [groups, dim + 1, size]
        # A group's rows are dealt out to several jobs. Each has its own gradient, so there are no locks.
        jobs = -(-max(match_threads(), _LEAST_JOBS) // groups)
        gradient, loss = nodes.new_zeros(groups, jobs, dim + 1, size), torch.zeros(groups, jobs, dtype=torch.float64)
        _all_pairs(nodes, gradient, loss, nodes.new_empty(groups, jobs, 2, _TILE))
        ctx.save_for_backward(gradient.sum(dim=1))
        return loss.sum().float()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, Tensor]:
        gradient = outer * ctx.saved_tensors[0]
        return gradient[:, :-1].mT, gradient[:, -1]


# As a torch operator, the loop is seen by dispatch modes, and a memory plan can skip it.
@torch.library.custom_op("latent_space::all_pairs", mutates_args=("gradient", "loss", "scratch"))
def _all_pairs(nodes: Tensor, gradient: Tensor, loss: Tensor, scratch: Tensor) -> None:
    _all_pairs_loop(nodes.detach().numpy(), gradient.numpy(), loss.numpy(), scratch.numpy())


@numba.njit(parallel=True, cache=True)
def _all_pairs_loop(nodes: np.ndarray, gradient: np.ndarray, loss: np.ndarray, scratch: np.ndarray) -> None:
    groups, jobs = loss.shape
    for task in numba.prange(groups * jobs):
        group, job = np.int64(task) // jobs, np.int64(task) % jobs
        loss[group, job] = _rows(nodes[group], gradient[group, job], scratch[group, job], job, jobs)


@numba.njit(fastmath=True, cache=True, error_model="numpy")
def _rows(nodes: np.ndarray, gradient: np.ndarray, scratch: np.ndarray, first: int, stride: int) -> float:
    """Every `stride`-th node against all the nodes after it. The last row of `nodes` and `gradient` is the bias."""
    dim, size = len(nodes) - 1, nodes.shape[1]
    squares, pulls, total = scratch[0], scratch[1], 0.0
    for i in range(first, size, stride):
        for start in range(i + 1, size, _TILE):
            count = min(_TILE, size - start)
            for j in range(count):
                squares[j] = SMOOTHING
            for axis in range(dim):
                own, others = nodes[axis, i], nodes[axis, start:]
                for j in range(count):
                    squares[j] += (own - others[j]) * (own - others[j])

            own, others, theirs = nodes[dim, i], nodes[dim, start:], gradient[dim, start:]
            loss = mine = f32(0)
            for j in range(count):
                distance = np.sqrt(squares[j])
                softplus, sigmoid = _softplus_and_sigmoid(own + others[j] - distance)
                loss += softplus
                mine += sigmoid
                theirs[j] += sigmoid
                pulls[j] = sigmoid / distance
            gradient[dim, i] += mine
            total += float(loss)

            for axis in range(dim):
                own, others, theirs = nodes[axis, i], nodes[axis, start:], gradient[axis, start:]
                mine = f32(0)
                for j in range(count):
                    pull = pulls[j] * (own - others[j])
                    mine -= pull
                    theirs[j] += pull
                gradient[axis, i] += mine
    return total


@numba.njit(fastmath=True, inline="always", error_model="numpy")
def _softplus_and_sigmoid(x: Any) -> tuple[Any, Any]:
    # e = exp(-|x|) = 2^k * exp(r) with |r| <= log(2) / 2. The floor keeps slow subnormal numbers out.
    exponent = max(-abs(x), f32(-60))
    k = np.floor(exponent * f32(1.442695041) + f32(0.5))
    r = exponent - k * f32(0.6931471806)
    series = f32(1 / 6) + r * (f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720)))
    e = (f32(1) + r * (f32(1) + r * (f32(0.5) + r * series))) * np.int32((np.int32(k) + 127) << 23).view(np.float32)
    # log(1 + e) = 2 * atanh(s) with s = e / (2 + e) <= 1/3. One division serves it and the sigmoid.
    shared = f32(1) / ((f32(1) + e) * (f32(2) + e))
    s = e * (f32(1) + e) * shared
    t = max(s, f32(1e-9)) * max(s, f32(1e-9))
    log1p = s * (f32(2) + t * (f32(2 / 3) + t * (f32(2 / 5) + t * (f32(2 / 7) + t * (f32(2 / 9) + t * f32(2 / 11))))))
    return max(x, f32(0)) + log1p, (f32(1) if x > 0 else e) * (f32(2) + e) * shared
