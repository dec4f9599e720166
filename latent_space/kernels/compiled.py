"""The sum over all pairs and its gradient in one compiled pass. `Bernoulli.all_pairs` is its plain-torch twin.

Each pair is visited once. The inner loops run along contiguous tiles and call no library function, so they vectorise.
There are three: as one, the root, `exp` and the division form a chain too long for the CPU to overlap with the next.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from latent_space.fix import SMOOTHING, Bernoulli
from oomkit.support.compiled import FAST, decay, f32, match_threads, takes_parallel_loop, takes_triton

_TILE = 512  # nodes: they, their gradient and the buffers stay in the L1 cache
_BAND = 120  # rows whose factors, each at most 2, are multiplied up before a logarithm; float32 ends at 2^128
_MIN_JOBS = 8  # so that the sum has one order, and one result, for up to this many threads


class CompiledBernoulli(Bernoulli):
    """The all-pairs sum of fix.py, from the quickest code that this device and process can run."""

    def all_pairs(self, positions: Tensor, biases: Tensor) -> Tensor:
        if takes_triton(positions) and positions.dtype == torch.float32:
            from latent_space.kernels.triton_kernel import AllPairs

            return AllPairs.apply(positions, biases)
        if not takes_parallel_loop(positions) or positions.dtype != torch.float32:
            return super().all_pairs(positions, biases)
        return _AllPairs.apply(positions, biases)


class _AllPairs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, positions: Tensor, biases: Tensor) -> Tensor:
        groups, size, dim = positions.shape
        # [groups, 1 + axes, width]: the bias and at least two axes, in rows that start on a cache line.
        nodes = positions.new_zeros(groups, 1 + max(dim, 2), size + -size % 16)
        nodes[:, 0, :size] = biases
        nodes[:, 1 : 1 + dim, :size] = positions.mT
        # A group's rows are dealt out to several jobs. Each has its own gradient, so there are no locks.
        jobs = -(-max(match_threads(), _MIN_JOBS) // groups)
        gradient = nodes.new_zeros(groups, jobs, *nodes.shape[1:])
        loss = torch.zeros(groups, jobs, dtype=torch.float64)
        _all_pairs(nodes, size, gradient, loss, nodes.new_empty(groups, jobs, 5, _TILE))
        ctx.save_for_backward(gradient.sum(dim=1)[:, : 1 + dim, :size])
        return loss.sum().float()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, Tensor]:
        gradient = outer * ctx.saved_tensors[0]
        return gradient[:, 1:].mT, gradient[:, 0]


# As a torch operator, the loop is seen by dispatch modes, and a memory plan can skip it.
@torch.library.custom_op("latent_space::all_pairs", mutates_args=("gradient", "loss", "scratch"))
def _all_pairs(nodes: Tensor, size: int, gradient: Tensor, loss: Tensor, scratch: Tensor) -> None:
    _all_pairs_loop(nodes.detach().numpy(), size, gradient.numpy(), loss.numpy(), scratch.numpy())


@numba.njit(parallel=True, cache=True)
def _all_pairs_loop(nodes: np.ndarray, size: int, gradient: np.ndarray, loss: np.ndarray, scratch: np.ndarray) -> None:
    groups, jobs = loss.shape
    for task in numba.prange(groups * jobs):
        group, job = np.int64(task) // jobs, np.int64(task) % jobs
        for left in range(0, size, _TILE):
            right = min(left + _TILE, size)
            for top in range(job, right - 1, jobs * _BAND):
                rows = top, min(top + jobs * _BAND, right - 1), jobs
                loss[group, job] += _band(nodes[group], gradient[group, job], scratch[group, job], rows, left, right)


@numba.njit(cache=True, **FAST)
def _band(
    nodes: np.ndarray, gradient: np.ndarray, scratch: np.ndarray, rows: tuple[int, int, int], left: int, right: int
) -> float:
    """Return the loss of the nodes in `range(*rows)` against later ones from `left` to `right`, and add its gradient.

    softplus(x) = max(x, 0) + log(1 + e) with e = exp(-|x|), and a sum of logarithms is the logarithm of a product. The
    product is kept less 1, so that the tiny e of a distant pair is not rounded away.
    """
    beyond, distances, logits, work, products = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4]
    beyond[:] = SMOOTHING
    products[:] = 0
    total = 0.0
    for i in range(*rows):
        start = max(left, i + 1)
        count = right - start
        for axis in range(3, len(nodes)):  # past the plane
            own, others = nodes[axis, i], nodes[axis, start:]
            for j in range(count):
                beyond[j] = (f32(SMOOTHING) if axis == 3 else beyond[j]) + (own - others[j]) * (own - others[j])

        bias, x, y = nodes[0, i], nodes[1, i], nodes[2, i]
        biases, xs, ys = nodes[0, start:], nodes[1, start:], nodes[2, start:]
        for j in range(count):
            distances[j] = np.sqrt(beyond[j] + (x - xs[j]) * (x - xs[j]) + (y - ys[j]) * (y - ys[j]))
            logits[j] = bias + biases[j] - distances[j]
        for j in range(count):
            work[j] = decay(logits[j])

        d_biases, d_xs, d_ys = gradient[0, start:], gradient[1, start:], gradient[2, start:]
        loss = d_bias = d_x = d_y = f32(0)
        for j in range(count):
            e, logit, distance = work[j], logits[j], distances[j]
            loss += max(logit, f32(0))
            products[j] = products[j] * (f32(1) + e) + e
            work[j] = pull = (f32(1) if logit > 0 else e) / ((f32(1) + e) * distance)  # the sigmoid over the distance
            sigmoid = pull * distance
            along_x, along_y = pull * (x - xs[j]), pull * (y - ys[j])
            d_bias += sigmoid
            d_x -= along_x
            d_y -= along_y
            d_biases[j] += sigmoid
            d_xs[j] += along_x
            d_ys[j] += along_y
        gradient[0, i] += d_bias
        gradient[1, i] += d_x
        gradient[2, i] += d_y
        total += float(loss)

        for axis in range(3, len(nodes)):
            own, others = nodes[axis, i], nodes[axis, start:]
            d_others = gradient[axis, start:]
            d_own = f32(0)
            for j in range(count):
                along = work[j] * (own - others[j])
                d_own -= along
                d_others[j] += along
            gradient[axis, i] += d_own
    for j in range(right - left):
        total += float(np.log1p(products[j]))
    return total
