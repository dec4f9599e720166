"""The sum over all pairs and its gradient in one compiled pass. `Bernoulli.all_pairs` is its plain-torch twin.

Each pair is visited once. The inner loops run along contiguous tiles and call no library function, so they vectorise.
They are short: as one loop, the root, `exp` and `log1p` form a chain too long for the CPU to overlap with the next.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from latent_space.model import SMOOTHING, Bernoulli
from oomkit.compiled import FAST, decay, f32, match_threads

_TILE = 1024  # pairs: the buffers of a tile stay in the L1 cache
_LEAST_JOBS = 8  # so that the sum has one order, and one result, for up to this many threads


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
        _all_pairs(nodes, gradient, loss, nodes.new_empty(groups, jobs, 4, _TILE))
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


@numba.njit(cache=True, **FAST)
def _rows(nodes: np.ndarray, gradient: np.ndarray, scratch: np.ndarray, first: int, stride: int) -> float:
    """Every `stride`-th node against all the nodes after it. The last row of `nodes` and `gradient` is the bias."""
    dim, size = len(nodes) - 1, nodes.shape[1]
    distances, logits, decays, pulls, total = scratch[0], scratch[1], scratch[2], scratch[3], 0.0
    for left in range(0, size, _TILE):  # outermost, so that the tile's nodes and gradient stay in the cache too
        right = min(left + _TILE, size)
        for i in range(first, right - 1, stride):
            start = max(left, i + 1)
            count = right - start
            for j in range(count):
                distances[j] = SMOOTHING
            for axis in range(dim):
                own, others = nodes[axis, i], nodes[axis, start:]
                for j in range(count):
                    distances[j] += (own - others[j]) * (own - others[j])

            own, others, theirs = nodes[dim, i], nodes[dim, start:], gradient[dim, start:]
            for j in range(count):
                distances[j] = np.sqrt(distances[j])
                logits[j] = own + others[j] - distances[j]
            for j in range(count):
                decays[j] = decay(logits[j])
            loss = mine = f32(0)
            for j in range(count):
                loss += max(logits[j], f32(0)) + _log1p(decays[j])  # the softplus
            for j in range(count):
                pulls[j] = (f32(1) if logits[j] > 0 else decays[j]) / ((f32(1) + decays[j]) * distances[j])
                sigmoid = pulls[j] * distances[j]
                mine += sigmoid
                theirs[j] += sigmoid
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


@numba.njit(inline="always")
def _log1p(e: Any) -> Any:
    """For e up to 1: 2 * atanh(s) with s = e / (2 + e) <= 1/3. The floor keeps slow subnormal numbers out."""
    s = e / (f32(2) + e)
    t = max(s, f32(1e-9)) * max(s, f32(1e-9))
    return s * (f32(2) + t * (f32(2 / 3) + t * (f32(2 / 5) + t * (f32(2 / 7) + t * (f32(2 / 9) + t * f32(2 / 11))))))
