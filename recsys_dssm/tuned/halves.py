"""Tables in bfloat16: sums in float32, and stochastic rounding, by which steps far below the last bit still add up.

A row's noise follows from its number and its accumulator. So a resumed run, and each replica, rounds alike.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from oomkit.support.compiled import f32, prefetch
from recsys_dssm.fix import Bags

u32 = np.uint32
MIX, STEP = 0x2545F491, 0x9E3779B1  # odd constants: one scatters the rows, and one spreads a row's columns evenly
_LOOKAHEAD = 4


def rounded(rows: Tensor, ids: Tensor, squares: Tensor) -> Tensor:
    """Round float32 `rows` up or down to bfloat16, each with a chance that makes it right on average."""
    seeds = (squares.view(torch.int32).long() + ids * STEP & 0xFFFFFFFF) * MIX >> 16
    columns = torch.arange(rows.size(1), device=rows.device) * STEP
    noise = (seeds[:, None] + columns >> 16 & 0xFFFF).int()
    return (rows.view(torch.int32) + noise & -0x10000).view(torch.float32).bfloat16()


@numba.njit(inline="always")
def widened(half: Any) -> Any:
    return u32(u32(half) << u32(16)).view(f32)


@numba.njit(inline="always")
def step_row(table: np.ndarray, row: int, square: Any, step: Any, gradient: np.ndarray) -> None:
    """Subtract `step * gradient` from a row of bfloat16, given as its bits, and round as `rounded` does."""
    seed = u32((np.int64(f32(square).view(np.int32)) + row * STEP & 0xFFFFFFFF) * MIX >> 16)
    own = table[row]
    for column in range(len(own)):
        exact = f32(widened(own[column]) - step * gradient[column])
        noise = u32(u32(seed + u32(u32(column) * u32(STEP))) >> u32(16))
        own[column] = np.uint16(u32(exact.view(u32) + noise) >> u32(16))


def sum_half_rows(table: Tensor, bags: Bags) -> Tensor:
    """Return the bags' [batch, width] sums in float32, from a bfloat16 table on the CPU."""
    sums = torch.empty(len(bags.offsets) - 1, table.size(1))
    _sum_bags(table, *bags, sums)
    return sums


@torch.library.custom_op("recsys_dssm::sum_bags", mutates_args=("sums",))
def _sum_bags(table: Tensor, ids: Tensor, offsets: Tensor, weights: Tensor, sums: Tensor) -> None:
    _sum_loop(*(tensor.numpy() for tensor in (table.view(torch.uint16), ids, offsets, weights, sums)))


@numba.njit(fastmath=True, cache=True, nogil=True)
def _sum_loop(table: np.ndarray, ids: np.ndarray, offsets: np.ndarray, weights: np.ndarray, sums: np.ndarray) -> None:
    width = table.shape[1]
    for bag in range(len(sums)):
        total = sums[bag]
        total[:] = 0
        for entry in range(offsets[bag], offsets[bag + 1]):
            if entry + _LOOKAHEAD < len(ids):
                for column in range(0, width, 32):
                    prefetch(table.ctypes.data + (ids[entry + _LOOKAHEAD] * width + column) * 2)
            row = table[ids[entry]]
            weight = weights[entry]
            for column in range(width):
                total[column] += weight * widened(row[column])
