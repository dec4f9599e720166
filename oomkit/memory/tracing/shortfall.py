"""What a program makes of the joined results of a cut loop, and how large that would be after the whole loop."""

import math
from typing import NamedTuple

from oomkit.memory.records.ledger import Allocation, Ledger
from oomkit.memory.records.sites import Site

_MIN_PARTS = 5


class Cut(NamedTuple):
    """A loop that was truncated, and by how much."""

    site: Site
    moments: range  # in which the loop ran
    scale: float  # all of its iterations, over those that ran


class _Short(NamedTuple):
    """A length that would be greater, had the loop not been cut."""

    length: int
    cut: Cut
    texts: int = 0  # how many have this length. A model may shift them by a token, and flatten them.

    def axes(self, shape: tuple[int, ...]) -> int:
        """Count the axes of this shape that have the length."""
        if not self.texts:
            return shape.count(self.length)
        lengths = self.length, max(self.length - 1, 2)
        is_flattened = len(shape) == 2 and any(shape[0] == self.texts * length for length in lengths)
        return sum(size in lengths for size in shape) or is_flattened


class ConcatExtrapolator:
    """Scales up the tensors that are joined from the results of a truncated loop."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.cuts: list[Cut] = []
        self.worst: tuple[int, Site] | None = None  # the peak, at full size
        self._short: dict[Allocation, _Short] = {}

    def follow(self, allocation: Allocation, inputs: list[Allocation]) -> None:
        """Call it with each new allocation, before that is counted."""
        origin = next((self._short[source] for source in inputs if source in self._short), None)
        if not origin and allocation.operator in ("cat", "stack") and allocation.shape:
            joined = (cut for cut in self.cuts if sum(part.born in cut.moments for part in inputs) >= _MIN_PARTS)
            origin = next((_Short(allocation.shape[0], cut) for cut in joined), None)
        if not origin or not origin.axes(allocation.shape):
            return
        self._short = {old: known for old, known in self._short.items() if old in self._ledger.live or old in inputs}
        self._short[allocation] = origin
        missing = sum(
            short.bytes * (known.cut.scale ** known.axes(short.shape) - 1)
            for short, known in self._short.items()
            if short.counted
        )
        peak = int(self._ledger.bytes + allocation.bytes + missing)
        if allocation.counted and (not self.worst or peak > self.worst[0]):
            self.worst = peak, origin.cut.site

    def add(self, cut: Cut, to_come: int) -> None:
        """Record a cut. The tokens that its loop was extending one by one, as decoding does, lack those `to_come`."""
        self.cuts.append(cut)
        for allocation in list(self._ledger.live):
            if allocation.extended and allocation.born in cut.moments and not allocation.dtype.is_floating_point:
                scale = 1 + to_come / allocation.extended
                self._short[allocation] = _Short(
                    allocation.extended, cut._replace(scale=scale), math.prod(allocation.shape) // allocation.extended
                )
