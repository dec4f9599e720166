"""The sum over all pairs and its gradient in one pass, in Triton. `Bernoulli.all_pairs` in fix.py is its twin.

A program takes a few nodes against all the others of their group. So each pair is visited twice, and no two programs
write to the same node.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from latent_space.fix import SMOOTHING

_SMOOTHING = tl.constexpr(SMOOTHING)
_OWN, _DIFFERENCES = 16, 1024  # a program's nodes, and what it forms at once: more would spill from the registers


def tile_for(dim: int) -> tuple[int, int, int]:
    """Return the sides of a tile of differences: own nodes, other nodes and axes."""
    axes = triton.next_power_of_2(dim)
    return _OWN, max(_DIFFERENCES // _OWN // axes, 1), axes


class AllPairs(torch.autograd.Function):
    """Takes positions [groups, size, dim] and biases [groups, size]."""

    @staticmethod
    def forward(ctx: Any, positions: Tensor, biases: Tensor) -> Tensor:
        groups, size, dim = positions.shape
        positions, biases = positions.contiguous(), biases.contiguous()
        losses, d_positions, d_biases = map(torch.empty_like, (biases, positions, biases))
        grid = (groups * triton.cdiv(size, _OWN),)
        all_pairs[grid](positions, biases, losses, d_positions, d_biases, size, dim, *tile_for(dim))
        ctx.save_for_backward(d_positions, d_biases)
        return losses.sum() / 2

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, ...]:
        return tuple(outer * gradient for gradient in ctx.saved_tensors)


@triton.jit
def all_pairs(
    positions,
    biases,
    losses,
    d_positions,
    d_biases,
    size,
    dim,
    OWN: tl.constexpr,
    OTHERS: tl.constexpr,
    AXES: tl.constexpr,
):
    """Write each node's loss against all others of its group, and the gradient of the sum over the pairs."""
    blocks, axes = tl.cdiv(size, OWN), tl.arange(0, AXES)
    first = (tl.program_id(0) // blocks).to(tl.int64) * size  # the group's first node
    i = tl.program_id(0) % blocks * OWN + tl.arange(0, OWN)
    places, is_own = (first + i)[:, None] * dim + axes[None, :], (i < size)[:, None] & (axes < dim)[None, :]
    own, own_bias = tl.load(positions + places, is_own, 0.0), tl.load(biases + first + i, i < size, 0.0)
    loss, d_bias = tl.zeros([OWN, OTHERS], tl.float32), tl.zeros([OWN, OTHERS], tl.float32)
    d_own = tl.zeros([OWN, OTHERS, AXES], tl.float32)
    for start in range(0, size, OTHERS):
        j = start + tl.arange(0, OTHERS)
        is_other = (j < size)[:, None] & (axes < dim)[None, :]
        gaps = (
            own[:, None, :] - tl.load(positions + (first + j)[:, None] * dim + axes[None, :], is_other, 0.0)[None, :, :]
        )
        distance = tl.sqrt(tl.sum(gaps * gaps, 2) + _SMOOTHING)  # [OWN, OTHERS]
        logit = own_bias[:, None] + tl.load(biases + first + j, j < size, 0.0)[None, :] - distance
        is_pair, odds = (j < size)[None, :] & (i[:, None] != j[None, :]), tl.exp(-tl.abs(logit))
        # log(1 + x) would round away the tiny odds of a distant pair, and most pairs are distant.
        tail = tl.where(odds < 0.02, odds * (1 - odds * (0.5 - odds / 3)), tl.log(1 + odds))
        sigmoid = tl.where(is_pair, tl.where(logit > 0, 1.0, odds) / (1 + odds), 0.0)
        loss += tl.where(is_pair, tl.maximum(logit, 0.0) + tail, 0.0)
        d_bias += sigmoid
        d_own -= (sigmoid / distance)[:, :, None] * gaps
    tl.store(losses + first + i, tl.sum(loss, 1), i < size)
    tl.store(d_biases + first + i, tl.sum(d_bias, 1), i < size)
    tl.store(d_positions + places, tl.sum(d_own, 1), is_own)
