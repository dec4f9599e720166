"""The books of the host's tensors, beside those of a device."""

from collections import Counter

from oomkit.memory.records.ledger import Allocation
from oomkit.memory.records.sites import Site

_RISE = 1.25  # of the peak, after which its line is sought again


class HostMemory:
    """The live bytes on the host, and their peak.

    An allocation can stand for more than its own bytes: for the results that a cut loop would have kept.
    """

    def __init__(self) -> None:
        self.live: dict[Allocation, int] = {}  # with the bytes that each stands for
        self.bytes = self.peak = 0
        self.site: Site | None = None  # the line that has made most of the peak
        self._blamed_at = 0

    def add(self, allocation: Allocation, size: int) -> None:
        self.live[allocation] = self.live.get(allocation, 0) + size
        self.bytes += size
        self.peak = max(self.peak, self.bytes)
        if self.bytes > _RISE * self._blamed_at:
            self._blame()

    def remove(self, allocation: Allocation) -> None:
        self.bytes -= self.live.pop(allocation, 0)

    def made_since(self, moment: int) -> list[Allocation]:
        return [allocation for allocation in list(self.live) if allocation.born > moment]

    def extend(self, allocations: list[Allocation], more: int) -> None:
        """Let these stand for so many more bytes, each by its share."""
        own = sum(allocation.bytes for allocation in allocations)
        for allocation in allocations if own else ():
            self.add(allocation, more * allocation.bytes // own)

    def join(self, whole: Allocation, parts: list[Allocation]) -> None:
        """Let the result of `cat` or `stack` stand for all that its parts do."""
        if whole in self.live:
            self.add(whole, sum(self.live[part] - part.bytes for part in set(parts) if part in self.live))

    def _blame(self) -> None:
        by_site: Counter[Site] = Counter()
        for allocation, size in list(self.live.items()):
            by_site[allocation.site] += size
        self.site, self._blamed_at = max(by_site, key=by_site.__getitem__), self.bytes
