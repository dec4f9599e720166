"""A plan's requests in the form of CUDA's memory snapshots, which https://pytorch.org/memory_viz draws."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from oomkit.memory.cuda.allocator import LARGE_SEGMENT, SMALL_SEGMENT, Allocator
from oomkit.memory.records.requests import Event, Free, Request
from oomkit.memory.records.sites import Site

# These keep addresses to what the viewer's JavaScript can hold.
_TOP_ADDRESS = LARGE_SEGMENT << 24
_WIDEST_SEGMENT = LARGE_SEGMENT << 20
_PROJECTED = "the iterations that the plan did not run"


def snapshot(record: Sequence[Event], peak: int, grown_at: Site | None, expandable: bool) -> dict[str, Any]:
    """Return the allocator's history, and its segments at the end.

    If the record's tensors stay under the plan's `peak`, growth was projected. That is one block, at their highest.
    """
    levels = list(accumulate(_tensor_changes(record)))
    events = list(record)
    highest = max(levels, default=peak)
    if peak > highest:
        after = levels.index(highest) + 1
        events[after:after] = Request(-1, peak - highest, _PROJECTED, grown_at), Free(-1)
    allocator = _RecordingAllocator(expandable)
    allocator.run(events)
    return {"segments": allocator.describe_segments(), "device_traces": [allocator.trace]}


def _tensor_changes(record: Sequence[Event]) -> list[int]:
    """Return what each event adds to the live bytes of tensors."""
    sizes = {event.key: event.bytes for event in record if isinstance(event, Request) and event.site}
    changes = []
    for event in record:
        if isinstance(event, Request):
            changes.append(sizes.get(event.key, 0))
        elif isinstance(event, Free):
            changes.append(-sizes.get(event.key, 0))
        else:
            changes.append(0)
    return changes


@dataclass
class _Span:
    """A segment, or a run of adjacent pages of an expandable one."""

    start: int
    end: int
    small: bool


class _RecordingAllocator(Allocator):
    """An allocator that logs each of its actions, as CUDA's memory recorder does."""

    def __init__(self, expandable: bool) -> None:
        super().__init__(expandable=expandable, driver=self._next_address)
        self.trace: list[dict[str, Any]] = []
        self._requests: dict[int, Request] = {}
        self._address = _TOP_ADDRESS

    def allocate(self, request: Request) -> None:
        super().allocate(request)
        self._requests[request.key] = request
        self._note("alloc", self.used[request.key].address, request.bytes, _frames(request))

    def free(self, key: int) -> None:
        request = self._requests.pop(key)
        for action in "free_requested", "free_completed":
            self._note(action, self.used[key].address, request.bytes, _frames(request))
        super().free(key)

    def reserve(self, address: int, size: int) -> None:
        super().reserve(address, size)
        self._note("segment_map" if self.expandable else "segment_alloc", address, size, [])

    def unreserve(self, address: int, size: int) -> None:
        super().unreserve(address, size)
        self._note("segment_unmap" if self.expandable else "segment_free", address, size, [])

    def describe_segments(self) -> list[dict[str, Any]]:
        spans: list[_Span] = []
        for address, size in sorted(self.segments):
            if self.expandable and spans and spans[-1].end == address:
                spans[-1].end += size
            else:
                spans.append(_Span(address, address + size, small=size == SMALL_SEGMENT))
        return [self._describe(span.start, span.end, span.small) for span in spans]

    def _describe(self, start: int, end: int, small: bool) -> dict[str, Any]:
        inside = sorted((block.address, key) for key, block in self.used.items() if start <= block.address < end)
        blocks = []
        reached = start
        for address, key in inside:
            if address > reached:
                blocks.append(_block(reached, address - reached, None))
            blocks.append(_block(address, self.used[key].size, self._requests[key]))
            reached = address + self.used[key].size
        if end > reached:
            blocks.append(_block(reached, end - reached, None))
        in_use = sum(self.used[key].size for _, key in inside)
        return {
            "device": 0,
            "stream": 0,
            "address": start,
            "total_size": end - start,
            "allocated_size": in_use,
            "active_size": in_use,
            "requested_size": sum(block["requested_size"] for block in blocks),
            "segment_type": "small" if small else "large",
            "segment_pool_id": (0, 0),
            "is_expandable": self.expandable,
            "frames": [],
            "blocks": blocks,
        }

    def _next_address(self, size: int) -> int:
        self._address -= min(size, _WIDEST_SEGMENT)
        return self._address

    def _note(self, action: str, address: int, size: int, frames: list[dict[str, Any]]) -> None:
        entry = {"action": action, "addr": address, "size": size, "frames": frames}
        self.trace.append(entry | {"stream": 0, "time_us": len(self.trace)})


def _block(address: int, size: int, request: Request | None) -> dict[str, Any]:
    return {
        "address": address,
        "size": size,
        "requested_size": request.bytes if request else 0,
        "state": "active_allocated" if request else "inactive",
        "frames": _frames(request) if request else [],
    }


def _frames(request: Request) -> list[dict[str, Any]]:
    """Return the one frame that a plan knows: the user's line, named after its phase."""
    file, line = request.site or Site("a kernel's workspace", 0)
    return [{"filename": file, "line": line, "name": request.phase}]
