"""What `torch.cuda` and `torch.accelerator` say of the pretended GPU.

Only the functions that reach the driver are replaced, so those that torch builds on them, such as
`max_memory_allocated`, follow.
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from oomkit.memory import internals
from oomkit.memory.cuda.placement import CUDA
from oomkit.memory.cuda.statistics import CountingAllocator
from oomkit.memory.cuda.usage import expandable_segments
from oomkit.memory.records.ledger import Ledger
from oomkit.memory.records.requests import EmptyCache, Event
from oomkit.memory.tracing.storages import Storages
from oomkit.support.cards import CONTEXT_BYTES, Card
from oomkit.support.patches import Patches, disguised

_NOTHING_TO_DO = {
    torch.cuda: "set_device synchronize set_stream ipc_collect set_sync_debug_mode",
    torch.cuda.nvtx: "range_push range_pop range_start range_end mark",
    torch.cuda.profiler: "start stop",
    torch.accelerator: "set_device_index set_device_idx synchronize set_stream empty_host_cache",
}


class FakeStream:
    """A stream or an event. All work is done as it is asked for, so there is never any to wait for."""

    device = CUDA
    device_index = 0
    cuda_stream = 0
    stream_id = 0
    device_type = 1  # CUDA's number

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        pass

    record = synchronize = wait = wait_stream = wait_event = is_capturing = __enter__ = __exit__ = _nothing

    def record_event(self, event: Any = None) -> "FakeStream":
        return event or FakeStream()

    def query(self) -> bool:
        return True

    def elapsed_time(self, other: Any) -> float:
        return 1.0


@dataclass(frozen=True)
class _Properties:
    name: str
    total_memory: int
    major: int
    minor: int
    multi_processor_count: int = 1


class Counters:
    """The allocator's statistics so far, for a program that reads them."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._follow(None)

    def _follow(self, record: list[Event] | None) -> None:
        self._record = record
        self._replayed = 0  # how many of its events
        self._allocator = CountingAllocator(expandable_segments())

    def current(self) -> CountingAllocator:
        """Replay the events since the last call, and return the allocator."""
        if self._record is not self._ledger.record:  # the record starts anew with the device's use
            self._follow(self._ledger.record)
        events = (self._record or [])[self._replayed :]
        self._allocator.run(events)
        self._replayed += len(events)
        return self._allocator

    def drain(self) -> None:
        """Replay the record and empty it, so that it does not grow without end."""
        self.current()
        if self._record:
            self._record.clear()
        self._replayed = 0


def install_runtime(patches: Patches, storages: Storages, counters: Counters, card: Card) -> None:
    """Replace the functions of `torch.cuda` and `torch.accelerator` that would reach the driver."""
    for module, names in _NOTHING_TO_DO.items():
        _stub(patches, module, names, lambda: None)
    _patch_device_queries(patches, card)
    _patch_memory_queries(patches, storages, counters, card)
    _patch_streams(patches)
    # The pretended tensors draw from the CPU's generator. This one only takes the seeds and states meant for CUDA's.
    patches.set(torch.cuda, "default_generators", (torch.Generator(),))
    internals.skip_cuda_start(patches)


def _patch_device_queries(patches: Patches, card: Card) -> None:
    major, minor = card.capability
    properties = _Properties(f"{card.name} (pretended)", card.bytes, major, minor)

    def is_bf16_supported(including_emulation: bool = True) -> bool:
        return including_emulation or major >= 8

    for module in (torch.cuda, torch.accelerator):
        _stub(patches, module, "is_available", lambda: True)
        _stub(patches, module, "device_count", lambda: 1)
        _stub(patches, module, "current_device current_device_index current_device_idx", lambda: 0)
    _stub(patches, torch.cuda, "get_device_properties", lambda: properties)
    _stub(patches, torch.cuda, "list_gpu_processes", lambda: f"{properties.name} has no other process")
    _replace(patches, torch.cuda, "is_bf16_supported", is_bf16_supported)
    _stub(patches, torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    _stub(patches, torch.backends.mps, "is_available", lambda: False)
    _stub(patches, torch.backends.cudnn, "is_acceptable", lambda: False)  # or an RNN would hand its weights to cuDNN


def _patch_memory_queries(patches: Patches, storages: Storages, counters: Counters, card: Card) -> None:
    def free_and_total() -> tuple[int, int]:
        return max(card.bytes - CONTEXT_BYTES - torch.cuda.memory_reserved(), 0), card.bytes

    def limit_to(fraction: float, device: Any = None) -> None:
        storages.own_limit = int(fraction * card.bytes)
        storages.budget = min(storages.budget or storages.own_limit, storages.own_limit)

    for module in (torch.cuda, torch.accelerator):
        _stub(patches, module, "reset_peak_memory_stats", lambda: counters.current().reset_peaks())
        _stub(patches, module, "reset_accumulated_memory_stats", lambda: counters.current().reset_totals())
        _stub(patches, module, "empty_cache", lambda: storages.ledger.note(EmptyCache()))
        _stub(patches, module, "mem_get_info get_memory_info", free_and_total)
    _replace(patches, torch.cuda, "set_per_process_memory_fraction", limit_to)
    _stub(patches, torch.cuda, "memory_snapshot", list)
    _stub(patches, torch.cuda, "get_allocator_backend", lambda: "native")
    _stub(patches, torch.cuda, "device_memory_used", lambda: torch.cuda.memory_reserved() + CONTEXT_BYTES)
    _stub(patches, torch.cuda, "memory_stats_as_nested_dict", lambda: counters.current().statistics())
    _stub(patches, torch.accelerator, "memory_stats", lambda: torch.cuda.memory_stats())
    internals.skip_memory_recorder(patches)


def _patch_streams(patches: Patches) -> None:
    """Replace streams, events and the contexts that select a device."""
    for module in (torch.cuda, torch.accelerator):
        _stub(patches, module, "current_stream default_stream", FakeStream)
        _stub(patches, module, "stream", nullcontext)
    _stub(patches, torch.cuda, "is_current_stream_capturing", lambda: False)
    for name in ("Stream", "Event", "device", "device_of"):
        patches.set(torch.cuda, name, type(name, (FakeStream,), {"idx": 0}))
    patches.set(torch.accelerator, "device_index", FakeStream)


def _stub(patches: Patches, module: ModuleType, names: str, answer: Callable[[], Any]) -> None:
    """Make each of these functions ignore its arguments and return `answer()`, if this version of torch has it."""
    for name in names.split():
        if hasattr(module, name):
            _replace(patches, module, name, lambda *args, **kwargs: answer())


def _replace(patches: Patches, module: ModuleType, name: str, function: Callable[..., Any]) -> None:
    """Replace a function in a package and in all its submodules, which call it through their own imports."""
    real = getattr(module, name)
    function = disguised(function, real)
    prefix = f"{module.__name__}."
    owners = [other for path, other in sys.modules.items() if f"{path}.".startswith(prefix)]
    for owner in owners:
        if vars(owner).get(name) is real:
            patches.set(owner, name, function)
    if getattr(module, name) is real:  # torch.backends wraps its modules
        patches.set(module, name, function)
