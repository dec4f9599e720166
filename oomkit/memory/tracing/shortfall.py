"""What a program makes of the joined results of a cut loop, and how large that would be after the whole loop."""

import math
from typing import NamedTuple

from oomkit.memory.records.ledger import Allocation, Ledger
from oomkit.memory.records.sites import Site

_MIN_PARTS = 5  # made in a cut loop, for a join to count as that loop's results


class Cut(NamedTuple):
    """A loop that was truncated, and by how much."""

    site: Site
    moments: range  # in which the loop ran
    scale: float  # all of its iterations, over those that ran


class _ShortLength(NamedTuple):
    """A length that would be greater, had the loop not been cut."""

    length: int
    cut: Cut
    texts: int = 0  # how many have this length. A model may shift them by a token, and flatten them.

    def axes(self, shape: tuple[int, ...]) -> int:
        """Count the axes of this shape that have the length."""
        if not self.texts:
            return shape.count(self.length)
        lengths = self.length, max(self.length - 1, 2)
        if matching := sum(size in lengths for size in shape):
            return matching
        is_flattened = len(shape) == 2 and any(shape[0] == self.texts * length for length in lengths)
        return int(is_flattened)

    def missing_bytes(self, allocation: Allocation) -> float:
        """Return how much larger an allocation would be after the whole loop."""
        return allocation.bytes * (self.cut.scale ** self.axes(allocation.shape) - 1)


class ConcatExtrapolator:
    """Scales up the tensors that are joined from the results of a truncated loop."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.cuts: list[Cut] = []
        self.worst: tuple[int, Site] | None = None  # the peak at full size, and the loop that it comes from
        self._short: dict[Allocation, _ShortLength] = {}

    def follow(self, allocation: Allocation, inputs: list[Allocation]) -> None:
        """Project the peak with a new allocation at full size, if it has a short length. Call it before counting it."""
        origin = self._origin(allocation, inputs)
        if not origin or not origin.axes(allocation.shape):
            return
        self._short = {old: length for old, length in self._short.items() if old in self._ledger.live or old in inputs}
        self._short[allocation] = origin
        missing = sum(length.missing_bytes(short) for short, length in self._short.items() if short.counted)
        peak = int(self._ledger.bytes + allocation.bytes + missing)
        if allocation.counted and (not self.worst or peak > self.worst[0]):
            self.worst = peak, origin.cut.site

    def _origin(self, allocation: Allocation, inputs: list[Allocation]) -> _ShortLength | None:
        """Return the short length that a result inherits from an input, or gets by joining a cut loop's results."""
        for source in inputs:
            if source in self._short:
                return self._short[source]
        if allocation.operator in ("cat", "stack") and allocation.shape:
            for cut in self.cuts:
                if sum(part.born in cut.moments for part in inputs) >= _MIN_PARTS:
                    return _ShortLength(allocation.shape[0], cut)
        return None

    def add(self, cut: Cut, to_come: int) -> None:
        """Record a cut. The tokens that its loop was extending one by one, as decoding does, lack those `to_come`."""
        self.cuts.append(cut)
        for allocation in list(self._ledger.live):
            length = allocation.extended_length
            if length and allocation.born in cut.moments and not allocation.dtype.is_floating_point:
                scale = 1 + to_come / length
                texts = math.prod(allocation.shape) // length
                self._short[allocation] = _ShortLength(length, cut._replace(scale=scale), texts)
