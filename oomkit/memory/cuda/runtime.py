"""What `torch.cuda` and `torch.accelerator` say of the pretended GPU. Only the functions that reach the driver are
replaced, so those that torch builds on them, such as `max_memory_allocated`, follow.
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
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

    device, device_index, cuda_stream, stream_id = CUDA, 0, 0, 0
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
        self._record: list[Event] | None = None
        self._read, self._allocator = 0, CountingAllocator(expandable_segments())

    def current(self) -> CountingAllocator:
        if self._record is not self._ledger.record:  # the record starts anew with the device's use
            self._record, self._read = self._ledger.record, 0
            self._allocator = CountingAllocator(expandable_segments())
        events = (self._record or [])[self._read :]
        self._allocator.run(events)
        self._read += len(events)
        return self._allocator

    def drain(self) -> None:
        self.current()
        if self._record:
            self._record.clear()
        self._read = 0


def install_runtime(patches: Patches, storages: Storages, counters: Counters, card: Card) -> None:
    ledger, (major, minor) = storages.ledger, card.capability
    properties = _Properties(f"{card.name} (pretended)", card.bytes, major, minor)

    def free_and_total() -> tuple[int, int]:
        return max(card.bytes - CONTEXT_BYTES - torch.cuda.memory_reserved(), 0), card.bytes

    def limit_to(fraction: float, device: Any = None) -> None:
        storages.own_limit = int(fraction * card.bytes)
        storages.budget = min(storages.budget or storages.own_limit, storages.own_limit)

    def answer(module: ModuleType, names: str, function: Callable[[], Any]) -> None:
        for name in filter(partial(hasattr, module), names.split()):
            _replace(patches, module, name, lambda *args, **kwargs: function())

    for module, names in _NOTHING_TO_DO.items():
        answer(module, names, lambda: None)
    for module in (torch.cuda, torch.accelerator):
        answer(module, "is_available", lambda: True)
        answer(module, "device_count", lambda: 1)
        answer(module, "current_device current_device_index current_device_idx", lambda: 0)
        answer(module, "current_stream default_stream", FakeStream)
        answer(module, "stream", nullcontext)
        answer(module, "reset_peak_memory_stats", lambda: counters.current().reset_peaks())
        answer(module, "reset_accumulated_memory_stats", lambda: counters.current().reset_totals())
        answer(module, "empty_cache", lambda: ledger.note(EmptyCache()))
        answer(module, "mem_get_info get_memory_info", free_and_total)
    _replace(patches, torch.cuda, "set_per_process_memory_fraction", limit_to)
    answer(torch.cuda, "memory_snapshot", list)
    answer(torch.cuda, "list_gpu_processes", lambda: f"{properties.name} has no other process")
    answer(torch.cuda, "get_allocator_backend", lambda: "native")
    answer(torch.cuda, "device_memory_used", lambda: torch.cuda.memory_reserved() + CONTEXT_BYTES)
    internals.skip_memory_recorder(patches)
    answer(torch.cuda, "get_device_properties", lambda: properties)
    answer(torch.cuda, "memory_stats_as_nested_dict", lambda: counters.current().statistics())
    answer(torch.cuda, "is_current_stream_capturing", lambda: False)
    answer(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    answer(torch.accelerator, "memory_stats", lambda: torch.cuda.memory_stats())
    answer(torch.backends.mps, "is_available", lambda: False)
    answer(torch.backends.cudnn, "is_acceptable", lambda: False)  # or an RNN would hand its weights to cuDNN
    _replace(
        patches, torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation or major >= 8
    )
    for name in ("Stream", "Event", "device", "device_of"):
        patches.set(torch.cuda, name, type(name, (FakeStream,), {"idx": 0}))
    patches.set(torch.accelerator, "device_index", FakeStream)
    # The pretended tensors draw from the CPU's generator. This one only takes the seeds and states meant for CUDA's.
    patches.set(torch.cuda, "default_generators", (torch.Generator(),))
    internals.skip_cuda_start(patches)


def _replace(patches: Patches, module: ModuleType, name: str, function: Callable[..., Any]) -> None:
    """Wherever the package has it: its own submodules call it by their own name for it."""
    real, package = getattr(module, name), module.__name__
    function = disguised(function, real)
    for owner in [other for key, other in sys.modules.items() if f"{key}.".startswith(f"{package}.")]:
        if vars(owner).get(name) is real:
            patches.set(owner, name, function)
    if getattr(module, name) is real:  # torch.backends wraps its modules
        patches.set(module, name, function)
