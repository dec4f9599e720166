"""Accounting for the tensors that stay on the host while a device is in use."""

from collections import Counter

from oomkit.memory.records.ledger import Allocation, total_bytes
from oomkit.memory.records.sites import Site

_RISE = 1.25  # the factor by which the live bytes must rise before the line to blame is looked up again


class HostMemory:
    """The live bytes on the host, and their peak.

    An allocation can stand for more than its own bytes: for the results that a cut loop would have kept.
    """

    def __init__(self) -> None:
        self.live: dict[Allocation, int] = {}  # with the bytes that each stands for
        self.bytes = 0
        self.peak = 0
        self.site: Site | None = None  # the line that has made most of the peak
        self._blamed_at = 0  # the live bytes when that line was looked up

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
        """Spread `more` projected bytes over these allocations, in proportion to their sizes."""
        total = total_bytes(allocations)
        if not total:
            return
        for allocation in allocations:
            self.add(allocation, more * allocation.bytes // total)

    def join(self, whole: Allocation, parts: list[Allocation]) -> None:
        """Add the projected bytes of the parts of a `cat` or `stack` to its result."""
        if whole in self.live:
            projected = sum(self.live[part] - part.bytes for part in set(parts) if part in self.live)
            self.add(whole, projected)

    def _blame(self) -> None:
        by_site: Counter[Site] = Counter()
        for allocation, size in list(self.live.items()):
            by_site[allocation.site] += size
        self.site = max(by_site, key=by_site.__getitem__)
        self._blamed_at = self.bytes
