"""How large a batch is, whatever it is made of."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

Place = tuple[Any, ...]  # the keys that lead to a part of a batch, and last an axis or "all"
LARGER = 1.02  # batches that differ by less are not worth tracing
_MAX_PARTS = 16  # a longer list holds samples or tokens, and not a batch's fields
_TOKEN_COST = 32  # in floats


class _Part(NamedTuple):
    """An array, a text or a list of samples within a batch."""

    place: Place
    shape: tuple[int, ...]
    is_text: bool  # or tokens


def sizes_of(batch: Any, place: Place = ()) -> Iterator[tuple[Place, int]]:
    """Yield every size that a batch's memory may rise with: each array's axes, and their product."""
    for part in _parts(batch, place):
        for axis, size in enumerate(part.shape):
            yield (*part.place, axis), size
        yield (*part.place, "all"), math.prod(part.shape)


def cost_of(batch: Any) -> int:
    """Estimate the cost of building a batch, in floats. Text and its tokens are made one by one."""
    cost = 0
    for part in _parts(batch, ()):
        entry_cost = _TOKEN_COST if part.is_text else 1
        cost += math.prod(part.shape) * entry_cost
    return cost


def _parts(batch: Any, place: Place) -> Iterator[_Part]:
    if isinstance(batch, Tensor | np.ndarray):
        if not getattr(batch, "is_nested", False):
            dtype = str(batch.dtype)
            yield _Part(place, tuple(batch.shape), is_text="int" in dtype and "uint8" not in dtype)
    elif isinstance(batch, str):
        yield _Part(place, (len(batch),), is_text=True)
    elif isinstance(batch, list | tuple) and batch and _is_samples(batch):
        longest = max(len(sample) if isinstance(sample, str) else 1 for sample in batch)
        yield _Part(place, (len(batch), longest), is_text=True)
    else:
        yield from _parts_of_fields(batch, place)


def _parts_of_fields(batch: Any, place: Place) -> Iterator[_Part]:
    """Descend into a mapping, a graph, a sequence or a dataclass."""
    if isinstance(batch, Mapping):
        for name, field in batch.items():
            yield from _parts(field, (*place, name))
    elif hasattr(type(batch), "to_dict") and hasattr(type(batch), "num_nodes"):  # a graph of PyTorch Geometric
        yield from _parts(batch.to_dict(), place)
    elif isinstance(batch, list | tuple):
        for number, field in enumerate(batch):
            yield from _parts(field, (*place, min(number, _MAX_PARTS)))
    elif dataclasses.is_dataclass(batch):
        yield from _parts([getattr(batch, field.name, None) for field in dataclasses.fields(batch)], place)


def _is_samples(values: list[Any] | tuple[Any, ...]) -> bool:
    """Tell whether a list holds only texts or only numbers, and so is samples and not a batch's fields."""
    return all(isinstance(value, str) for value in values) or all(isinstance(value, int | float) for value in values)
