"""The ledger: which allocations of tensor memory are alive, and which were at the peak of each phase."""

from __future__ import annotations

import math
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from oomkit.memory.records.modules import Node
from oomkit.memory.records.requests import Event, Free, Request
from oomkit.memory.records.sites import Site

OWNERS = ("weights", "gradients", "optimizer state", "saved activations", "inputs", "temporaries")
WEIGHTS, GRADIENTS, STATE, ACTIVATIONS, INPUTS, TEMPORARIES = OWNERS
MODEL = WEIGHTS, GRADIENTS, STATE
STEP = "training step"
VALIDATION = "validation batch"
_MAX_POINTS = 2000  # in the timeline
_LONG_RECORD = 100_000  # events
_RECENT_SEGMENTS = 8  # the last segments whose allocations may still turn out to be gradients or optimizer state


class Iteration(NamedTuple):
    """One training step, or a validation batch. `number` counts from 1 within a `run`."""

    loop: str
    number: int
    run: int = 0  # which validation pass


@dataclass(eq=False, slots=True)
class Allocation:
    """One storage, described by the tensor that it was made for. It keeps neither alive."""

    bytes: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    site: Site
    phase: str
    iteration: Iteration | None
    counted: bool = True  # False for host memory beside a device
    base_shape: tuple[int, ...] | None = None  # if it was first seen through a view, that of the tensor under it
    module: Node | None = None
    operator: str = ""
    owner: str = TEMPORARIES
    born: int = 0  # the ledger's `moment` when it was counted
    graph: bool = False  # made while autograd was recording
    tensor: weakref.ref[torch.Tensor] | None = None  # of such an allocation: it dies if only a detached copy is kept
    batched: bool = False  # derived from data, and not from weights alone
    multi_hot: bool = False  # nearly all zeros; of a weight, that its input is
    zeros: bool = False  # made as all zeros
    table: bool = False  # a weight whose rows are looked up
    multiplied: bool = False  # a weight that is used whole, in a product
    cast_from: Allocation | None = None  # the weight that autocast made this copy of
    trainable: bool = False
    pairwise: Allocation | None = None  # the broadcast or outer product that this descends from
    writes: int = 0  # by operations in place, through any tensor on this storage
    discarded: bool = False  # part of a model that only a reference cycle was holding when the budget was passed
    extended_length: int = 0  # set if `cat` has made it a little longer than an earlier one from the same line
    unbacked: bool = False  # in a plan: not backed by memory
    unknown: bool = False  # in a plan: its values were not computed
    sample: Callable[[], torch.Tensor] | None = None  # of such values, where their distribution is known

    @property
    def storage_shape(self) -> tuple[int, ...]:
        """Return a shape that accounts for all of `bytes`, which that of a view does not. Failing all, a flat one."""
        values = self.bytes // self.dtype.itemsize
        for shape in (self.shape, self.base_shape):
            if shape is not None and math.prod(shape) == values:
                return shape
        return (values,)

    @property
    def in_graph(self) -> bool:
        """Tell whether the tensor that autograd recorded is still alive, and not just a detached copy."""
        return self.tensor is not None and self.tensor() is not None


def total_bytes(allocations: Iterable[Allocation]) -> int:
    return sum(allocation.bytes for allocation in allocations)


@dataclass(eq=False)
class Snapshot:
    """The allocations alive at the highest point of a stretch of one phase."""

    phase: str
    iteration: Iteration | None
    bytes: int
    allocations: list[Allocation] = field(default_factory=list)

    def by_owner(self) -> dict[str, int]:
        totals = dict.fromkeys(OWNERS, 0)
        for allocation in self.allocations:
            totals[allocation.owner] += allocation.bytes
        return totals

    def point(self) -> Point:
        return Point(self.phase, self.iteration, self.by_owner())


class Point(NamedTuple):
    """A snapshot reduced to its totals."""

    phase: str
    iteration: Iteration | None
    by_owner: dict[str, int]


class Workspace(NamedTuple):
    """Temporary memory that a kernel takes while it runs."""

    bytes: int
    live_bytes: int  # of the tensors, at the time
    result: Allocation


class Ledger:
    """The log of live allocations, with those at the peak of each phase.

    Time is cut into segments, which end where a phase or an iteration does. Each leaves a snapshot of its peak.
    """

    def __init__(self, plan: bool) -> None:
        self.phase = "setup"
        self.iteration: Iteration | None = None
        self.live: set[Allocation] = set()
        self.bytes = 0
        self.peaks: dict[str, Snapshot] = {}  # by phase
        self.survivors: Counter[Iteration | None] = Counter()  # live bytes, by the iteration that made them
        self.curve = [0]  # the live bytes at each allocation of this iteration; outside a plan, only their peak
        self.validation_graph: list[Allocation] = []  # what this iteration has made in validation with autograd on
        self.record: list[Event] | None = None  # the allocator's requests and frees, kept for a pretended GPU
        self.drain: Callable[[], None] | None = None  # empties a long record, where nothing else will read it
        self.workspace: Workspace | None = None  # the one with which the card was fullest
        self.freed: list[Allocation] | None = None  # filled while the garbage collector runs
        self._plan = plan
        self._peak_lately = 0
        self._points: list[Point] = []
        self._recent: deque[Snapshot] = deque()
        self._clock = 0
        self._start_segment()

    def _start_segment(self) -> None:
        self._has_allocated = False
        self._mark_peak()

    def _mark_peak(self) -> None:
        # The allocations at the peak are those born by then that are still alive or have died since. So a new peak
        # costs nothing, and the list is made once a segment.
        self._peak = self.bytes
        self._peak_time = self._clock
        self._died: list[Allocation] = []

    def add(self, allocation: Allocation) -> None:
        """Date a new allocation, and count it unless it is host memory beside a device."""
        self._clock += 1
        allocation.born = self._clock
        self._has_allocated = True
        if not allocation.counted:
            return
        self.live.add(allocation)
        self.bytes += allocation.bytes
        self.survivors[allocation.iteration] += allocation.bytes
        if self._plan:
            self.curve.append(self.bytes)
        else:
            self.curve[0] = max(self.curve[0], self.bytes)
        if allocation.graph and allocation.phase == "validation":
            self.validation_graph.append(allocation)
        if allocation.bytes:
            self.note(Request(allocation.born, allocation.bytes, self.phase, allocation.site))
        self._peak_lately = max(self._peak_lately, self.bytes)
        if self.bytes > self._peak:
            self._mark_peak()

    def remove(self, allocation: Allocation) -> None:
        """Stop counting an allocation whose storage has been freed."""
        if allocation not in self.live:
            return
        self.live.remove(allocation)
        self.bytes -= allocation.bytes
        if self.freed is not None:
            self.freed.append(allocation)
        self.survivors[allocation.iteration] -= allocation.bytes
        if not self.survivors[allocation.iteration]:
            del self.survivors[allocation.iteration]
        if allocation.born <= self._peak_time:
            self._died.append(allocation)
        if allocation.bytes:
            self.note(Free(allocation.born))

    def note(self, event: Event) -> None:
        """Append an event to the allocator's record, if one is kept."""
        if self.record is not None:
            self.record.append(event)
            if self.drain and len(self.record) > _LONG_RECORD:
                self.drain()

    def request(self, size: int) -> int:
        """Record a request for device memory that is no tensor, and return its key."""
        self._clock += 1
        self.note(Request(self._clock, size, self.phase))
        return self._clock

    @contextmanager
    def workspaces(self, *sizes: int) -> Iterator[None]:
        """Record workspaces of these sizes as held for the length of the block."""
        keys = [self.request(size) for size in sizes if size > 0]
        yield
        for key in keys:
            self.note(Free(key))

    @property
    def moment(self) -> int:
        """Return the ledger's clock. Every allocation that is made from now on has a greater `born`."""
        return self._clock

    @property
    def highest(self) -> int:
        """Return the peak of the whole trace so far."""
        return max([self._peak, *(snapshot.bytes for snapshot in self.peaks.values())])

    def peak_lately(self) -> int:
        """Return the peak since this was last called."""
        peak = self._peak_lately
        self._peak_lately = self.bytes
        return peak

    def loose(self) -> list[Allocation]:
        """Return the live allocations that are not the model's or the optimizer's."""
        return [allocation for allocation in list(self.live) if allocation.owner not in MODEL]

    @property
    def iteration_peak(self) -> int:
        return max(self.curve)

    def begin_iteration(self, iteration: Iteration) -> None:
        self.iteration = iteration
        self.curve = [self.bytes]
        self.validation_graph = []

    def move(self, allocation: Allocation, phase: str, iteration: Iteration | None) -> None:
        """Reassign an allocation to another phase and iteration."""
        if allocation in self.live:
            self.survivors[allocation.iteration] -= allocation.bytes
            self.survivors[iteration] += allocation.bytes
        allocation.phase = phase
        allocation.iteration = iteration

    def forget_host(self) -> None:
        """Start the count again as a device comes into use: all that was counted until now was host memory."""
        for allocation in list(self.live):
            allocation.counted = False
            self.remove(allocation)
        self.peaks = {}
        self.curve = [0]
        self.validation_graph = []
        self._points = []
        self._recent = deque()
        if self.record is not None:
            self.record = []
        self._start_segment()

    def close_segment(self) -> None:
        """Add the current segment's peak to the phase's peaks and to the timeline, and start the next segment."""
        if self._has_allocated:
            still_alive = [allocation for allocation in list(self.live) if allocation.born <= self._peak_time]
            snapshot = Snapshot(self.phase, self.iteration, self._peak, still_alive + self._died)
            if self.phase not in self.peaks or snapshot.bytes > self.peaks[self.phase].bytes:
                self.peaks[self.phase] = snapshot
            self._recent.append(snapshot)
        if len(self._recent) > _RECENT_SEGMENTS:
            self._points.append(self._recent.popleft().point())
        if len(self._points) >= _MAX_POINTS:  # halve the resolution, and keep the peaks
            pairs = zip(self._points[::2], self._points[1::2], strict=True)
            self._points = [max(pair, key=lambda point: sum(point.by_owner.values())) for pair in pairs]
        self._start_segment()

    def timeline(self) -> list[Point]:
        """Return the peaks of the segments, in order."""
        return self._points + [snapshot.point() for snapshot in self._recent]

    def snapshot(self, *pending: Allocation) -> Snapshot:
        """Return the live allocations, together with `pending` ones that have not been counted."""
        return Snapshot(self.phase, self.iteration, self.bytes + total_bytes(pending), [*self.live, *pending])
