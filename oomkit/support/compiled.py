"""What the cases' compiled loops share: threads kept in step with torch's, a quick `exp`, a heap, and prefetching."""

import os
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic

# Numba prefers TBB, whose threads would fight torch's for the cores. OpenMP's can be the very same ones.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
f32 = np.float32
# Sums may be reordered. Numba's `fastmath=True` would also refine an estimate for each division, which is slower.
FAST: dict[str, Any] = {"fastmath": {"reassoc", "contract", "nsz", "nnan", "ninf"}, "error_model": "numpy"}


class Choice:
    """Whether CUDA tensors go to the Triton kernels and not to their twins. `train` sets it from `triton=`."""

    triton = False
    was_consulted = False  # by the running model, which therefore has such a kernel


def takes_triton(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor is to go to a Triton kernel. Call it wherever there is one, on any device."""
    Choice.was_consulted = True
    return Choice.triton and tensor.is_cuda


class _Threads:
    """Which process has started Numba's threads."""

    owner: int | None = None


def takes_parallel_loop(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor can go to a parallel loop, and not to its twin.

    On GNU OpenMP, Numba kills a process that runs one after it was forked from a process that had.
    """
    return tensor.is_cpu and _Threads.owner in (None, os.getpid())


def match_threads() -> int:
    """Give the next parallel loop as many threads as torch has, and return that number."""
    _Threads.owner = os.getpid()
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    if torch.get_num_threads() != threads:  # both may use one OpenMP runtime, which Numba's start-up resets
        torch.set_num_threads(threads)
    return numba.get_num_threads()


@numba.njit(inline="always")
def decay(x: Any) -> Any:
    """exp(-|x|) in float32, as a polynomial: a call of the library's `exp` would keep the loop around it scalar."""
    # It is 2^k * 2^r with |r| <= 1/2, where the minimax polynomial is within 1e-7. The floor keeps slow subnormals out.
    exponent = max(-abs(x), f32(-60)) * f32(1.442695041)
    k = np.rint(exponent)
    r = exponent - k
    tail = f32(0.055507337) + r * (f32(0.009671513) + r * f32(0.0013264727))
    power = f32(f32(1) + r * (f32(0.69314698) + r * (f32(0.24022242) + r * tail)))
    return np.int32(power.view(np.int32) + (np.int32(k) << 23)).view(np.float32)  # k goes straight into the exponent


@numba.njit(inline="always")
def keep_best(scores: np.ndarray, numbers: np.ndarray, score: float, number: int) -> None:
    """Put an entry into a heap in place of its worst, which is the first. In a tie, the higher number is worse."""
    at = 0
    child = 1
    while child < len(scores):
        other = min(child + 1, len(scores) - 1)
        if scores[other] < scores[child] or (scores[other] == scores[child] and numbers[other] > numbers[child]):
            child = other
        if scores[child] > score or (scores[child] == score and numbers[child] < number):
            break
        scores[at], numbers[at] = scores[child], numbers[child]
        at = child
        child = 2 * at + 1
    scores[at], numbers[at] = score, number


@intrinsic
def prefetch(typing_context: Any, address: Any) -> Any:
    """Start loading a cache line. The rows lie at random in a huge table, so the hardware cannot guess the next."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = ir.IntType(8).as_pointer()
        integer = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, integer, integer, integer])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        for_writing = integer(1)
        all_cache_levels = integer(3)
        data = integer(1)  # and not instructions
        builder.call(prefetch, [builder.inttoptr(arguments[0], pointer), for_writing, all_cache_levels, data])

    return numba.void(numba.int64), generate
