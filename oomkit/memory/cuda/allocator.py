"""CUDA's caching allocator, after torch's c10/cuda/CUDACachingAllocator.cpp, whose names are in brackets.

It models one stream and the default settings, with or without `expandable_segments`.
"""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from oomkit.memory.records.requests import EmptyCache, Event, Free, Request, Unknown
from oomkit.support.units import MiB

_ROUNDING = 512  # [kMinBlockSize]
_MAX_SMALL = 1 * MiB  # a request up to this goes to the small pool [kSmallSize]
SMALL_SEGMENT, LARGE_SEGMENT = 2 * MiB, 20 * MiB  # [kSmallBuffer, kLargeBuffer]
_OWN_SEGMENT = 10 * MiB  # a request from this size on gets a segment of its own [kMinLargeAlloc]
_SEGMENT_ROUNDING = 2 * MiB  # [kRoundLarge]
_ENDLESS = LARGE_SEGMENT << 36  # the address range of an expandable segment


@dataclass
class Peaks:
    """The most that the allocator has handed out, and has reserved."""

    allocated: int = 0
    reserved: int = 0
    with_unknown: int = 0  # allocated, if a kernel takes all that it may need
    with_optional: int = 0  # and all that it may like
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
    return block.size, block.address


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Allocator:
    """A model of CUDA's caching allocator, on one stream."""

    def __init__(
        self, capacity: float = math.inf, expandable: bool = False, driver: Callable[[int], int] | None = None
    ) -> None:
        self.capacity, self.expandable = capacity, expandable
        self.allocated = self.reserved = 0
        self.peaks = Peaks()
        self.used: dict[int, Block] = {}
        self._free: dict[bool, list[Block]] = {True: [], False: []}  # of the small and the large pool, by fit
        self.segments: set[tuple[int, int]] = set()  # the address and size of each, or of each mapped page
        self._driver, self._lowest = driver or self._below_the_last, 0

    def run(self, record: Iterable[Event]) -> None:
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
        size = round_up(size, _ROUNDING)
        small = size <= _MAX_SMALL
        pool = self._free[small]
        if not pool or pool[-1].size < size:
            self.add_segment(_ENDLESS if self.expandable else _segment_size(size), small)
        block = self.take(pool[bisect_left(pool, (size, -math.inf), key=_by_fit)], size)
        if self.expandable:
            for page in _pages_of(block) - self.segments:
                self.reserve(*page)
        return block

    def add_segment(self, size: int, small: bool) -> Block:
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
        """Use the start of a free chunk. A rest that is too small to split off counts as allocated [should_split]."""
        self._unlist(block)
        left = block.size - size
        if left >= _ROUNDING if block.small or self.expandable else left > _MAX_SMALL:
            rest = Block(block.address + size, left, block.small, before=block, after=block.after)
            if rest.after:
                rest.after.before = rest
            block.size, block.after = size, rest
            self._list(rest)
        block.free = False
        self.allocated += block.size
        return block

    def _give_back(self, block: Block) -> None:
        """Free a chunk, and merge it with its free neighbours [free_block]."""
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
            for block in [block for block in pool if not block.before and not block.after]:
                self._unlist(block)
                self.unreserve(block.address, block.size)

    def _note_peaks(self, phase: str) -> None:
        peaks = self.peaks
        peaks.allocated, peaks.reserved = max(peaks.allocated, self.allocated), max(peaks.reserved, self.reserved)
        if self.reserved > self.capacity and peaks.full_in is None:
            peaks.full_in = phase


def _pages_of(block: Block) -> set[tuple[int, int]]:
    """An expandable segment holds memory only for the pages that have been used [map_block]."""
    page = SMALL_SEGMENT if block.small else LARGE_SEGMENT
    return {(start, page) for start in range(block.address // page * page, block.address + block.size, page)}


def _segment_size(size: int) -> int:
    """[get_allocation_size]"""
    if size <= _MAX_SMALL:
        return SMALL_SEGMENT
    return LARGE_SEGMENT if size < _OWN_SEGMENT else round_up(size, _SEGMENT_ROUNDING)


def _absorb_next(block: Block) -> None:
    assert block.after
    block.size, block.after = block.size + block.after.size, block.after.after
    if block.after:
        block.after.before = block
