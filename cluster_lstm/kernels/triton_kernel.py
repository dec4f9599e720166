"""The sums over neighbours in Triton. `tiled_sums` in fix.py is their twin.

A program keeps a tile of rows and hidden units in its registers, and walks over the other side of the pairs. The
gradient takes one kernel for each side, so that no two programs write to the same place.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 8, 32  # rows and hidden units


def _grid(like: Tensor) -> tuple[int, int]:
    return triton.cdiv(len(like), TILE[0]), triton.cdiv(like.size(1), TILE[1])


class Sums(torch.autograd.Function):
    """Takes `own` and `sensitivity` [batch, hidden], and `neighbours` [count, hidden]."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*inputs)
        own, sensitivity, neighbours = (tensor.contiguous() for tensor in inputs)
        weighted, total = torch.empty_like(own), torch.empty_like(own)
        sums[_grid(own)](own, sensitivity, neighbours, weighted, total, len(own), *neighbours.shape, *TILE)
        return weighted, total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_weighted: Tensor, d_total: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        inputs = [tensor.contiguous() for tensor in (*ctx.saved_tensors, d_weighted, d_total)]
        d_own, d_sensitivity, d_neighbours = map(torch.empty_like, inputs[:3])
        sizes = len(d_own), *d_neighbours.shape, *TILE
        own_gradients[_grid(d_own)](*inputs, d_own, d_sensitivity, *sizes)
        neighbour_gradients[_grid(d_neighbours)](*inputs, d_neighbours, *sizes)
        return d_own, d_sensitivity, d_neighbours


@triton.jit
def _tile(height, hidden, ROWS: tl.constexpr, UNITS: tl.constexpr):
    """Return this program's hidden units [1, UNITS], the places of its tile, and which of those exist."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    units = (tl.program_id(1) * UNITS + tl.arange(0, UNITS))[None, :]
    return units, rows * hidden + units, (rows < height) & (units < hidden)


@triton.jit
def sums(own, sensitivity, neighbours, weighted, total, batch, count, hidden, ROWS: tl.constexpr, UNITS: tl.constexpr):
    units, places, real = _tile(batch, hidden, ROWS, UNITS)
    q, a = tl.load(own + places, real, 0.0), tl.load(sensitivity + places, real, 0.0)
    first, second = tl.zeros([ROWS, UNITS], tl.float32), tl.zeros([ROWS, UNITS], tl.float32)
    for j in range(count):
        p = tl.load(neighbours + j * hidden + units, units < hidden, 0.0)
        weight = 1 / (1 + a * (q - p) * (q - p))
        first += weight * p
        second += weight
    tl.store(weighted + places, first, real)
    tl.store(total + places, second, real)


@triton.jit
def own_gradients(
    own,
    sensitivity,
    neighbours,
    d_weighted,
    d_total,
    d_own,
    d_sensitivity,
    batch,
    count,
    hidden,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
):
    units, places, real = _tile(batch, hidden, ROWS, UNITS)
    q, a = tl.load(own + places, real, 0.0), tl.load(sensitivity + places, real, 0.0)
    by_weighted, by_total = tl.load(d_weighted + places, real, 0.0), tl.load(d_total + places, real, 0.0)
    d_q, d_a = tl.zeros([ROWS, UNITS], tl.float32), tl.zeros([ROWS, UNITS], tl.float32)
    for j in range(count):
        p = tl.load(neighbours + j * hidden + units, units < hidden, 0.0)
        weight = 1 / (1 + a * (q - p) * (q - p))
        shared = -(by_weighted * p + by_total) * weight * weight * (q - p)
        d_q += shared
        d_a += shared * (q - p)
    tl.store(d_own + places, 2 * a * d_q, real)
    tl.store(d_sensitivity + places, d_a, real)


@triton.jit
def neighbour_gradients(
    own,
    sensitivity,
    neighbours,
    d_weighted,
    d_total,
    d_neighbours,
    batch,
    count,
    hidden,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
):
    units, places, real = _tile(count, hidden, ROWS, UNITS)
    p, d_p = tl.load(neighbours + places, real, 0.0), tl.zeros([ROWS, UNITS], tl.float32)
    for i in range(batch):
        at, exists = i * hidden + units, units < hidden
        q, a = tl.load(own + at, exists, 0.0), tl.load(sensitivity + at, exists, 0.0)
        by_weighted, by_total = tl.load(d_weighted + at, exists, 0.0), tl.load(d_total + at, exists, 0.0)
        weight = 1 / (1 + a * (q - p) * (q - p))
        d_p += by_weighted * weight + 2 * a * (by_weighted * p + by_total) * weight * weight * (q - p)
    tl.store(d_neighbours + places, d_p, real)
