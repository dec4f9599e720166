"""The books: which allocations of tensor memory are alive, and which were at the peak of each phase."""

from __future__ import annotations

import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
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
STEP, VALIDATION = "training step", "validation batch"
_MAX_POINTS = 2000
_LONG_RECORD = 100_000
_UNSETTLED = 8  # segments whose allocations may still turn out to be gradients or optimizer state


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
    module: Node | None = None
    operator: str = ""
    owner: str = TEMPORARIES
    born: int = 0
    graph: bool = False  # made while autograd was recording
    tensor: weakref.ref[torch.Tensor] | None = None  # of such an allocation: it dies if only a detached copy is kept
    batched: bool = False  # derived from data, and not from weights alone
    multi_hot: bool = False  # nearly all zeros; of a weight, that its input is
    zeros: bool = False
    table: bool = False  # a weight whose rows are looked up
    multiplied: bool = False  # a weight that is used whole, in a product
    cast_from: Allocation | None = None  # the weight that autocast made this copy of
    trainable: bool = False
    pairwise: Allocation | None = None  # the broadcast or outer product that this descends from
    writes: int = 0  # by operations in place, through any tensor on this storage
    discarded: bool = False  # part of a model that only a reference cycle was holding when the budget was passed
    extended: int = 0  # if `cat` has made it a little longer than an earlier one from the same line, its length
    unbacked: bool = False  # in a plan: not backed by memory
    unknown: bool = False  # in a plan: its values were not computed
    sample: Callable[[], torch.Tensor] | None = None  # of such values, where their distribution is known

    @property
    def in_graph(self) -> bool:
        return self.tensor is not None and self.tensor() is not None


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
    """What a kernel takes for itself while it runs."""

    bytes: int
    live_bytes: int  # of the tensors, at the time
    result: Allocation


class Ledger:
    """The log of live allocations, with those at the peak of each phase."""

    def __init__(self, plan: bool) -> None:
        self.phase = "setup"
        self.iteration: Iteration | None = None
        self.live: set[Allocation] = set()
        self.bytes = 0
        self.peaks: dict[str, Snapshot] = {}  # by phase
        self.survivors: Counter[Iteration | None] = Counter()  # live bytes, by the iteration that made them
        self.curve = [0]  # the live bytes at each allocation of this iteration; outside a plan, only their peak
        self.recorded: list[
            Allocation
        ] = []  # the allocations with a graph that this iteration has made, if it validates
        self.record: list[Event] | None = None  # kept for a pretended GPU
        self.drain: Callable[[], None] | None = None  # empties a long record, where nothing else will read it
        self.workspace: Workspace | None = None  # the one with which the card was fullest
        self.freed: list[Allocation] | None = None  # while someone is watching
        self._plan = plan
        self._lately = 0  # the peak since that was last asked for
        self._points: list[Point] = []
        self._recent: deque[Snapshot] = deque()
        self._clock = 0
        self._start_segment()

    def _start_segment(self) -> None:
        # The allocations at the peak are those born by then that are still alive or have died since. So a new peak
        # costs nothing, and the list is made once a segment.
        self._peak, self._peak_time = self.bytes, self._clock
        self._died: list[Allocation] = []
        self._busy = False

    def add(self, allocation: Allocation) -> None:
        self._clock += 1
        allocation.born, self._busy = self._clock, True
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
            self.recorded.append(allocation)
        if allocation.bytes:
            self.note(Request(allocation.born, allocation.bytes, self.phase, allocation.site))
        self._lately = max(self._lately, self.bytes)
        if self.bytes > self._peak:
            self._peak, self._peak_time, self._died = self.bytes, self._clock, []

    def remove(self, allocation: Allocation) -> None:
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
        if self.record is not None:
            self.record.append(event)
            if self.drain and len(self.record) > _LONG_RECORD:
                self.drain()

    def request(self, size: int) -> int:
        """Record device memory that is no tensor. The result is its key."""
        self._clock += 1
        self.note(Request(self._clock, size, self.phase))
        return self._clock

    @contextmanager
    def workspaces(self, *sizes: int) -> Iterator[None]:
        keys = [self.request(size) for size in sizes if size > 0]
        yield
        for key in keys:
            self.note(Free(key))

    @property
    def moment(self) -> int:
        """Blocks that are made from now on are `born` later."""
        return self._clock

    @property
    def highest(self) -> int:
        return max([self._peak, *(snapshot.bytes for snapshot in self.peaks.values())])

    def peak_lately(self) -> int:
        """Return the peak since this was last called."""
        peak, self._lately = self._lately, self.bytes
        return peak

    def loose(self) -> list[Allocation]:
        """Return the live allocations that are not the model's or the optimizer's."""
        return [allocation for allocation in list(self.live) if allocation.owner not in MODEL]

    @property
    def iteration_peak(self) -> int:
        return max(self.curve)

    def begin_iteration(self, iteration: Iteration) -> None:
        self.iteration, self.curve, self.recorded = iteration, [self.bytes], []

    def move(self, allocation: Allocation, phase: str, iteration: Iteration | None) -> None:
        """Correct when an allocation was made."""
        if allocation in self.live:
            self.survivors[allocation.iteration] -= allocation.bytes
            self.survivors[iteration] += allocation.bytes
        allocation.phase, allocation.iteration = phase, iteration

    def forget_host(self) -> None:
        """A device has come into use, so all that was counted until now turns out to be host memory."""
        for allocation in list(self.live):
            allocation.counted = False
            self.remove(allocation)
        self.peaks, self._points, self._recent, self.curve, self.recorded = {}, [], deque(), [0], []
        self.record = None if self.record is None else []
        self._start_segment()

    def close_segment(self) -> None:
        if self._busy:
            allocations = [
                allocation for allocation in list(self.live) if allocation.born <= self._peak_time
            ] + self._died
            snapshot = Snapshot(self.phase, self.iteration, self._peak, allocations)
            if self.phase not in self.peaks or snapshot.bytes > self.peaks[self.phase].bytes:
                self.peaks[self.phase] = snapshot
            self._recent.append(snapshot)
        if len(self._recent) > _UNSETTLED:
            self._points.append(self._recent.popleft().point())
        if len(self._points) >= _MAX_POINTS:  # halve the resolution, and keep the peaks
            pairs = zip(self._points[::2], self._points[1::2], strict=True)
            self._points = [max(pair, key=lambda point: sum(point.by_owner.values())) for pair in pairs]
        self._start_segment()

    def timeline(self) -> list[Point]:
        return self._points + [snapshot.point() for snapshot in self._recent]

    def now(self, *more: Allocation) -> Snapshot:
        return Snapshot(self.phase, self.iteration, self.bytes + sum(b.bytes for b in more), [*self.live, *more])
