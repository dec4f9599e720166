"""CUDA's caching allocator, after torch's c10/cuda/CUDACachingAllocator.cpp, whose names are in brackets.

It models one stream and the default settings, with or without `expandable_segments`.
"""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from oomkit.memory.records.requests import EmptyCache, Event, Free, Request, Unknown, round_up
from oomkit.support.units import MiB

_ROUNDING = 512  # [kMinBlockSize]
_MAX_SMALL = 1 * MiB  # a request up to this goes to the small pool [kSmallSize]
SMALL_SEGMENT = 2 * MiB  # [kSmallBuffer]
LARGE_SEGMENT = 20 * MiB  # [kLargeBuffer]
_OWN_SEGMENT = 10 * MiB  # a request from this size on gets a segment of its own [kMinLargeAlloc]
_SEGMENT_ROUNDING = 2 * MiB  # [kRoundLarge]
_ENDLESS = LARGE_SEGMENT << 36  # the address range of an expandable segment


@dataclass
class Peaks:
    """The most that the allocator has handed out, and has reserved."""

    allocated: int = 0
    reserved: int = 0
    with_unknown: int = 0  # allocated, if a kernel takes all that it may need
    with_optional: int = 0  # allocated, if a kernel takes all of a workspace that it could do without
    full_in: str | None = None  # the phase of the first request that the capacity could not meet


def replay(record: Iterable[Event], capacity: float = math.inf, expandable: bool = False) -> Peaks:
    """Return what CUDA's counters would show. A request that finds no room is noted, and then served all the same."""
    allocator = Allocator(capacity, expandable)
    allocator.run(record)
    return allocator.peaks


@dataclass(eq=False, slots=True)
class Block:
    """A part of a segment, linked to its neighbours there [Block]."""

    address: int
    size: int
    small: bool
    free: bool = True
    before: Block | None = None
    after: Block | None = None


def _by_fit(block: Block) -> tuple[int, int]:
    """Order free blocks for a best-fit search: the smallest first, and of those the lowest."""
    return block.size, block.address


class Allocator:
    """A model of CUDA's caching allocator, on one stream.

    Args:
        capacity: The bytes that the driver can give.
        expandable: Whether `expandable_segments` is on.
        driver: Returns the address of a new segment, given its size.
    """

    def __init__(
        self, capacity: float = math.inf, expandable: bool = False, driver: Callable[[int], int] | None = None
    ) -> None:
        self.capacity = capacity
        self.expandable = expandable
        self.allocated = 0
        self.reserved = 0
        self.peaks = Peaks()
        self.used: dict[int, Block] = {}  # by the key of its request
        self._free: dict[bool, list[Block]] = {True: [], False: []}  # of the small and the large pool, by fit
        self.segments: set[tuple[int, int]] = set()  # the address and size of each, or of each mapped page
        self._driver = driver or self._below_the_last
        self._lowest = 0

    def run(self, record: Iterable[Event]) -> None:
        """Apply these requests and frees in order."""
        for event in record:
            match event:
                case Request():
                    self.allocate(event)
                case Free(key):
                    self.free(key)
                case Unknown(size, optional=True):
                    self.peaks.with_optional = max(self.peaks.with_optional, self.allocated + size)
                case Unknown(size):
                    self.peaks.with_unknown = max(self.peaks.with_unknown, self.allocated + size)
                case EmptyCache():
                    self._release()

    def allocate(self, request: Request) -> None:
        self.used[request.key] = self._find_block(request.bytes)
        if self.reserved > self.capacity:  # the driver refuses, so all that is free goes back to it first
            self._release()
        self._note_peaks(request.phase)

    def free(self, key: int) -> None:
        self.allocated -= self.used[key].size
        self._give_back(self.used.pop(key))

    def reserve(self, address: int, size: int) -> None:
        """Take a segment or a page from the driver."""
        self.segments.add((address, size))
        self.reserved += size

    def unreserve(self, address: int, size: int) -> None:
        self.segments.remove((address, size))
        self.reserved -= size

    def _find_block(self, size: int) -> Block:
        """Take the smallest free block that fits, from a new segment if there is none."""
        size = round_up(size, _ROUNDING)
        small = size <= _MAX_SMALL
        pool = self._free[small]
        if not pool or pool[-1].size < size:
            self.add_segment(_ENDLESS if self.expandable else _segment_size(size), small)
        best_fit = pool[bisect_left(pool, (size, -math.inf), key=_by_fit)]
        block = self.take(best_fit, size)
        if self.expandable:
            for page in _pages_of(block) - self.segments:
                self.reserve(*page)
        return block

    def add_segment(self, size: int, small: bool) -> Block:
        """Add a free segment to the small or the large pool."""
        segment = Block(self._driver(size), size, small)
        self._list(segment)
        if not self.expandable:
            self.reserve(segment.address, size)
        return segment

    def _below_the_last(self, size: int) -> int:
        """Return the address of a new segment. In traces of real cards they mostly descend."""
        self._lowest -= size
        return self._lowest

    def take(self, block: Block, size: int) -> Block:
        """Use the start of a free block. A rest that is too small to split off counts as allocated."""
        self._unlist(block)
        left = block.size - size
        if self._should_split(block, left):
            rest = Block(block.address + size, left, block.small, before=block, after=block.after)
            if rest.after:
                rest.after.before = rest
            block.size = size
            block.after = rest
            self._list(rest)
        block.free = False
        self.allocated += block.size
        return block

    def _should_split(self, block: Block, left: int) -> bool:
        """Tell whether the bytes that a request leaves of a block become a free block of their own [should_split]."""
        if block.small or self.expandable:
            return left >= _ROUNDING
        return left > _MAX_SMALL

    def _give_back(self, block: Block) -> None:
        """Free a block, and merge it with its free neighbours [free_block]."""
        block.free = True
        if block.after and block.after.free:
            self._unlist(block.after)
            _absorb_next(block)
        if block.before and block.before.free:
            block = block.before
            self._unlist(block)
            _absorb_next(block)
        self._list(block)

    def _list(self, block: Block) -> None:
        insort(self._free[block.small], block, key=_by_fit)

    def _unlist(self, block: Block) -> None:
        pool = self._free[block.small]
        del pool[bisect_left(pool, _by_fit(block), key=_by_fit)]

    def _release(self) -> None:
        """Return wholly free segments, or free pages, to the driver [release_cached_blocks]."""
        if self.expandable:
            in_use = {page for block in self.used.values() for page in _pages_of(block)}
            for page in self.segments - in_use:
                self.unreserve(*page)
            return
        for pool in self._free.values():
            whole_segments = [block for block in pool if not block.before and not block.after]
            for block in whole_segments:
                self._unlist(block)
                self.unreserve(block.address, block.size)

    def _note_peaks(self, phase: str) -> None:
        peaks = self.peaks
        peaks.allocated = max(peaks.allocated, self.allocated)
        peaks.reserved = max(peaks.reserved, self.reserved)
        if self.reserved > self.capacity and peaks.full_in is None:
            peaks.full_in = phase


def _pages_of(block: Block) -> set[tuple[int, int]]:
    """Return the pages under a block. An expandable segment holds memory only for those once used [map_block]."""
    page = SMALL_SEGMENT if block.small else LARGE_SEGMENT
    return {(start, page) for start in range(block.address // page * page, block.address + block.size, page)}


def _segment_size(size: int) -> int:
    """Return the size of the segment that a request of this size gets [get_allocation_size]."""
    if size <= _MAX_SMALL:
        return SMALL_SEGMENT
    return LARGE_SEGMENT if size < _OWN_SEGMENT else round_up(size, _SEGMENT_ROUNDING)


def _absorb_next(block: Block) -> None:
    assert block.after
    block.size += block.after.size
    block.after = block.after.after
    if block.after:
        block.after.before = block
