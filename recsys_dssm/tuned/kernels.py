"""Row-wise Adagrad from a factored gradient: a compiled loop for the CPU, and its plain-torch twin.

The gradient adds `weights[e] * values[rows[e]]` to the table's row `ids[e]`, for each entry e.
"""

import numba
import numpy as np
import torch
from torch import Tensor

from oomkit.support.compiled import match_threads, prefetch, takes_parallel_loop, takes_triton
from recsys_dssm.fix import update_rows
from recsys_dssm.tuned.factored import summed_rows
from recsys_dssm.tuned.halves import rounded, step_row

_LOOKAHEAD = 4  # entries between asking for a row and needing it: about one trip to memory


def update_in_torch(
    table: Tensor, squares: Tensor, ids: Tensor, rows: Tensor, weights: Tensor, values: Tensor, lr: float, eps: float
) -> None:
    distinct, gradient = summed_rows(ids, rows, weights, values)  # [touched], [touched, width]
    if table.dtype != torch.bfloat16:
        return update_rows(table, squares, distinct, gradient, lr, eps)
    exact = table[distinct].float()
    own = squares[distinct]
    update_rows(exact, own, torch.arange(len(distinct), device=distinct.device), gradient, lr, eps)
    table[distinct] = rounded(exact, distinct, own)
    squares[distinct] = own


def update(
    table: Tensor, squares: Tensor, ids: Tensor, rows: Tensor, weights: Tensor, values: Tensor, lr: float, eps: float
) -> None:
    """Update the rows touched, and their accumulators in `squares`, in place."""
    if takes_triton(table) and table.dtype in (torch.float32, torch.bfloat16):
        from recsys_dssm.tuned import triton_kernel

        return triton_kernel.update(table, squares, ids, rows, weights, values, lr, eps)
    if not takes_parallel_loop(table) or table.dtype not in (torch.float32, torch.bfloat16):
        return update_in_torch(table, squares, ids, rows, weights, values, lr, eps)
    # The id above the entry's position, in one integer: a plain sort is several times as fast as an argsort.
    keys = ids.long() << 32 | torch.arange(len(ids))
    scratch = torch.empty(match_threads(), table.size(1) + 32)  # padded, so that threads share no cache line
    _update(table, squares, keys, rows, weights, values, scratch, lr, eps)


# As a torch operator, the loop is seen by dispatch modes, and a memory plan can skip it.
@torch.library.custom_op("recsys_dssm::rowwise_adagrad", mutates_args=("table", "squares", "keys", "scratch"))
def _update(
    table: Tensor,
    squares: Tensor,
    keys: Tensor,
    rows: Tensor,
    weights: Tensor,
    values: Tensor,
    scratch: Tensor,
    lr: float,
    eps: float,
) -> None:
    keys.numpy().sort()
    mean_squares = torch.linalg.vector_norm(values, dim=1).square_() / values.size(1)  # [bags]
    table = table.view(torch.uint16) if table.dtype == torch.bfloat16 else table
    arrays = (tensor.numpy() for tensor in (table, squares, keys, rows, weights, values, mean_squares, scratch))
    _update_loop(*arrays, np.float32(lr), np.float32(eps))


@numba.njit(parallel=True, fastmath=True, cache=True, error_model="numpy")
def _update_loop(
    table: np.ndarray,
    squares: np.ndarray,
    keys: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    values: np.ndarray,
    mean_squares: np.ndarray,
    scratch: np.ndarray,
    lr: np.float32,
    eps: np.float32,
) -> None:
    threads = len(scratch)
    for thread in numba.prange(threads):
        # All entries of an id go to one thread. So there are no locks, and the result is the same for any number.
        at = _next_id(keys, len(keys) * thread // threads)
        end = _next_id(keys, len(keys) * (thread + 1) // threads)
        while at < end:
            first = at
            row = keys[first] >> 32
            while at < end and keys[at] >> 32 == row:
                at += 1
            if at + _LOOKAHEAD < end:
                _prefetch_row(table, squares, keys[at + _LOOKAHEAD] >> 32)
            if at == first + 1:  # as most ids of a large table are: the gradient is a multiple of one bag's
                entry = keys[first] & 0xFFFFFFFF
                factor = weights[entry]
                gradient = values[rows[entry]]
                squares[row] += factor * factor * mean_squares[rows[entry]]
            else:
                factor = np.float32(1)
                gradient = scratch[thread][: table.shape[1]]
                squares[row] += _sum_entries(keys[first:at], rows, weights, values, gradient)
            step = factor * lr / (np.sqrt(squares[row]) + eps)
            if table.itemsize == 2:
                step_row(table, row, squares[row], step, gradient)
            else:
                for column in range(len(gradient)):
                    table[row, column] -= step * gradient[column]


@numba.njit(inline="always")
def _prefetch_row(table: np.ndarray, squares: np.ndarray, row: int) -> None:
    prefetch(squares.ctypes.data + row * 4)
    for byte in range(0, table.strides[0], 64):
        prefetch(table.ctypes.data + row * table.strides[0] + byte)


@numba.njit(inline="always")
def _sum_entries(
    keys: np.ndarray, rows: np.ndarray, weights: np.ndarray, values: np.ndarray, gradient: np.ndarray
) -> np.float32:
    """Sum the entries of one id into `gradient`, and return its mean square."""
    width = len(gradient)
    for column in range(width):
        gradient[column] = 0
    for key in keys:
        entry = key & 0xFFFFFFFF
        weight = weights[entry]
        own = values[rows[entry]]
        for column in range(width):
            gradient[column] += weight * own[column]
    total = np.float32(0)
    for column in range(width):
        total += gradient[column] * gradient[column]
    return total / np.float32(width)


@numba.njit(cache=True)
def _next_id(keys: np.ndarray, at: int) -> int:
    """Return the first position from `at` on at which an id begins."""
    while 0 < at < len(keys) and keys[at] >> 32 == keys[at - 1] >> 32:
        at += 1
    return at
