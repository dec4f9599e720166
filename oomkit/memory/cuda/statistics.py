"""The allocator's model with the counters of `torch.cuda.memory_stats`, after c10/core/CachingDeviceAllocator.h."""

from dataclasses import asdict, dataclass
from typing import Any

from oomkit.memory.cuda.allocator import SMALL_SEGMENT, Allocator, Block
from oomkit.memory.records.requests import Request

_POOLS = "all", "small_pool", "large_pool"
_NAMES = "allocation", "segment", "inactive_split"
_NAMES_OF_BYTES = "allocated_bytes", "requested_bytes", "reserved_bytes", "inactive_split_bytes"
_SAME_ON_ONE_STREAM = {"active": "allocation", "active_bytes": "allocated_bytes"}
_ALWAYS_ZERO = "num_alloc_retries", "num_ooms", "num_oom_rejections", "num_sync_all_streams"


@dataclass(slots=True)
class _Stat:
    current: int = 0
    peak: int = 0
    allocated: int = 0
    freed: int = 0

    def change(self, amount: int) -> None:
        self.current += amount
        self.peak = max(self.peak, self.current)
        self.allocated += max(amount, 0)
        self.freed += max(-amount, 0)


class CountingAllocator(Allocator):
    """An allocator that keeps CUDA's statistics."""

    def __init__(self, expandable: bool) -> None:
        super().__init__(expandable=expandable)
        self._stats = {name: {pool: _Stat() for pool in _POOLS} for name in (*_NAMES, *_NAMES_OF_BYTES)}
        self._requested: dict[int, int] = {}

    def statistics(self) -> dict[str, Any]:
        """Return what `memory_stats_as_nested_dict` would."""
        stats: dict[str, Any] = {
            name: {pool: asdict(stat) for pool, stat in pools.items()} for name, pools in self._stats.items()
        }
        stats |= {name: stats[same] for name, same in _SAME_ON_ONE_STREAM.items()}
        stats |= dict.fromkeys(_ALWAYS_ZERO, 0)
        stats |= dict.fromkeys(("oversize_allocations", "oversize_segments"), asdict(_Stat()))
        calls = self._stats["segment"]["all"]
        return stats | {"max_split_size": -1, "num_device_alloc": calls.allocated, "num_device_free": calls.freed}

    def reset_peaks(self) -> None:
        for stat in self._every_stat():
            stat.peak = stat.current

    def reset_totals(self) -> None:
        for stat in self._every_stat():
            stat.allocated = stat.freed = 0

    def allocate(self, request: Request) -> None:
        super().allocate(request)
        self._requested[request.key] = request.bytes
        block = self.used[request.key]
        self._change(block.small, allocation=1, allocated_bytes=block.size, requested_bytes=request.bytes)

    def free(self, key: int) -> None:
        block = self.used[key]
        requested = self._requested.pop(key)
        self._change(block.small, allocation=-1, allocated_bytes=-block.size, requested_bytes=-requested)
        super().free(key)

    def reserve(self, address: int, size: int) -> None:
        super().reserve(address, size)
        self._change(size == SMALL_SEGMENT, segment=1, reserved_bytes=size)

    def unreserve(self, address: int, size: int) -> None:
        super().unreserve(address, size)
        self._change(size == SMALL_SEGMENT, segment=-1, reserved_bytes=-size)

    def _list(self, block: Block) -> None:
        super()._list(block)
        self._count_split(block, 1)

    def _unlist(self, block: Block) -> None:
        super()._unlist(block)
        self._count_split(block, -1)

    def _count_split(self, block: Block, sign: int) -> None:
        if (block.before or block.after) and not self.expandable:
            self._change(block.small, inactive_split=sign, inactive_split_bytes=sign * block.size)

    def _change(self, small: bool, **amounts: int) -> None:
        pool = "small_pool" if small else "large_pool"
        for name, amount in amounts.items():
            self._stats[name]["all"].change(amount)
            self._stats[name][pool].change(amount)

    def _every_stat(self) -> list[_Stat]:
        return [stat for pools in self._stats.values() for stat in pools.values()]
