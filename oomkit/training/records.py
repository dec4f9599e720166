"""The records of a validation or test pass: one array for each name, with one entry a sample."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

Records = dict[str, np.ndarray]


def as_records(outputs: Mapping[str, Any]) -> Records:
    """Copy a batch's outputs into plain arrays. A tensor would keep any graph that it has, and stay on the device."""
    return {name: _as_array(values) for name, values in outputs.items()}


def _as_array(values: Any) -> np.ndarray:
    if isinstance(values, np.ndarray):
        return values
    if not isinstance(values, Tensor):
        return np.array(values, dtype=object)
    values = values.detach().cpu()
    if values.dtype == torch.bfloat16:
        values = values.float()
    return values.numpy().copy()


def gather_batches(own: list[Records], processes: int) -> list[Records]:
    """Empty this process's list of batches, and return those of all processes in turn."""
    gathered: list[Records] = []
    while own:  # a batch at a time, since gathering makes several copies
        shares: list[Any] = [None] * processes
        torch.distributed.all_gather_object(shares, own.pop(0))
        gathered += shares
    return gathered


def join_batches(batches: list[Records]) -> Records:
    """Concatenate the batches, and empty them. Each array is freed as soon as it is copied."""
    return {name: _concatenate([batch.pop(name) for batch in batches]) for name in list(batches[0])}


def _concatenate(parts: list[np.ndarray]) -> np.ndarray:
    end = sum(map(len, parts))
    dtype = np.result_type(*{part.dtype for part in parts})
    whole = np.empty((end, *parts[0].shape[1:]), dtype)
    while parts:
        part = parts.pop()
        whole[end - len(part) : end] = part
        end -= len(part)
    return whole
