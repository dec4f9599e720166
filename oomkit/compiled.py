"""Numba's threads, kept in step with torch's."""

import numba
import torch


def match_threads() -> int:
    """Give the next parallel loop as many threads as torch has, and return that number."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    if torch.get_num_threads() != threads:  # both may use one OpenMP runtime, which Numba's start-up resets
        torch.set_num_threads(threads)
    return numba.get_num_threads()
