"""Row-wise Adagrad from a factored gradient, in Triton. `update_in_torch` in kernels.py is its twin.

One program takes all entries of one distinct id. So no two write to the same row, and there are no atomics.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from recsys_dssm.tuned import halves

_MIX, _STEP = tl.constexpr(halves.MIX), tl.constexpr(halves.STEP)


def update(
    table: Tensor, squares: Tensor, ids: Tensor, rows: Tensor, weights: Tensor, values: Tensor, lr: float, eps: float
) -> None:
    ids, order = ids.long().sort(stable=True)
    distinct, counts = ids.unique_consecutive(return_counts=True)
    starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    entries = distinct, starts, rows[order].long(), weights[order], values.contiguous()
    is_half = table.dtype == torch.bfloat16
    bits = table.view(torch.int16) if is_half else table
    width = table.size(1)
    rowwise[(len(distinct),)](bits, squares, *entries, lr, eps, width, is_half, triton.next_power_of_2(width))


@triton.jit
def rowwise(
    table, squares, distinct, starts, rows, weights, values, lr, eps, width, HALF: tl.constexpr, BLOCK: tl.constexpr
):
    """The entries of the id `distinct[p]` run from `starts[p]` to `starts[p + 1]`. bfloat16 comes as its bits."""
    program, columns = tl.program_id(0), tl.arange(0, BLOCK)
    real, gradient = columns < width, tl.zeros([BLOCK], tl.float32)
    for entry in range(tl.load(starts + program), tl.load(starts + program + 1)):
        gradient += tl.load(weights + entry) * tl.load(values + tl.load(rows + entry) * width + columns, real, 0.0)
    row = tl.load(distinct + program)
    square = tl.load(squares + row) + tl.sum(gradient * gradient) / width
    tl.debug_barrier()  # every thread has read the accumulator, before one of them replaces it
    tl.store(squares + row, square)
    step, places = lr / (tl.sqrt(square) + eps) * gradient, table + row * width + columns
    if HALF:  # rounded as `halves.rounded` does
        exact = (tl.load(places, real, 0).to(tl.int32) << 16).to(tl.float32, bitcast=True) - step
        seed = ((square.to(tl.int32, bitcast=True).to(tl.int64) + row * _STEP) & 0xFFFFFFFF) * _MIX >> 16
        noise = ((seed + columns.to(tl.int64) * _STEP) >> 16 & 0xFFFF).to(tl.int32)
        tl.store(places, ((exact.to(tl.int32, bitcast=True) + noise) >> 16).to(tl.int16), real)
    else:
        tl.store(places, tl.load(places, real, 0.0) - step, real)
