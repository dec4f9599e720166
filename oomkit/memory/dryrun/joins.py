"""`cat` and `stack` of a list that a plan has padded with repeats of a few results. There may be millions of them."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from oomkit.memory.records.operators import Operator

_MIN_PARTS = 256


class Repeats(NamedTuple):
    """The distinct tensors in such a list, and the shape of its join."""

    parts: list[Tensor]
    shape: list[int]


def repeats_joined(op: Operator, parts: Sequence[Tensor], dim: int = 0) -> Repeats | None:
    """Describe a `cat` or `stack` of a long list that is mostly repeats. None for any other."""
    if len(parts) < _MIN_PARTS or not parts[0].is_floating_point():
        return None
    counts = Counter(map(id, parts))
    distinct = list({id(part): part for part in parts}.values())
    if 2 * len(distinct) > len(parts):
        return None
    shape = list(parts[0].shape)
    if op.name == "stack":
        shape.insert(dim % (len(shape) + 1), len(parts))
    else:
        shape[dim] = sum(part.size(dim) * counts[id(part)] for part in distinct)
    return Repeats(distinct, shape)
