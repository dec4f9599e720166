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


class _Package:
    """Replaces functions in a package and in all its submodules, which call them through their own imports."""

    def __init__(self, patches: Patches, package: ModuleType) -> None:
        self._patches = patches
        self._package = package
        prefix = f"{package.__name__}."
        self._modules = [module for path, module in sys.modules.items() if f"{path}.".startswith(prefix)]

    def stub(self, names: str, answer: Callable[[], Any] = lambda: None) -> None:
        """Make each of these functions ignore its arguments and return `answer()`, if this version of torch has it."""
        for name in names.split():
            if hasattr(self._package, name):
                self.replace(name, lambda *args, **kwargs: answer())

    def replace(self, name: str, function: Callable[..., Any]) -> None:
        """Replace one function, under the real one's name and signature."""
        real = getattr(self._package, name)
        function = disguised(function, real)
        for module in self._modules:
            if vars(module).get(name) is real:
                self._patches.set(module, name, function)
        if getattr(self._package, name) is real:  # torch.backends wraps its modules
            self._patches.set(self._package, name, function)


def install_runtime(patches: Patches, storages: Storages, counters: Counters, card: Card) -> None:
    """Replace the functions of `torch.cuda` and `torch.accelerator` that would reach the driver."""
    cuda = _Package(patches, torch.cuda)
    accelerator = _Package(patches, torch.accelerator)
    cuda.stub("set_device synchronize set_stream ipc_collect set_sync_debug_mode")
    accelerator.stub("set_device_index set_device_idx synchronize set_stream empty_host_cache")
    _Package(patches, torch.cuda.nvtx).stub("range_push range_pop range_start range_end mark")
    _Package(patches, torch.cuda.profiler).stub("start stop")
    _patch_device_queries(patches, cuda, accelerator, card)
    _patch_memory_queries(cuda, accelerator, storages, counters, card)
    internals.skip_memory_recorder(patches)
    _patch_streams(patches, cuda, accelerator)
    # The pretended tensors draw from the CPU's generator. This one only takes the seeds and states meant for CUDA's.
    patches.set(torch.cuda, "default_generators", (torch.Generator(),))
    internals.skip_cuda_start(patches)


def _patch_device_queries(patches: Patches, cuda: _Package, accelerator: _Package, card: Card) -> None:
    major, minor = card.capability
    properties = _Properties(f"{card.name} (pretended)", card.bytes, major, minor)

    def is_bf16_supported(including_emulation: bool = True) -> bool:
        return including_emulation or major >= 8

    for package in (cuda, accelerator):
        package.stub("is_available", lambda: True)
        package.stub("device_count", lambda: 1)
        package.stub("current_device current_device_index current_device_idx", lambda: 0)
    cuda.stub("get_device_properties", lambda: properties)
    cuda.stub("list_gpu_processes", lambda: f"{properties.name} has no other process")
    cuda.replace("is_bf16_supported", is_bf16_supported)
    accelerator.stub("current_accelerator", lambda: torch.device("cuda"))
    _Package(patches, torch.backends.mps).stub("is_available", lambda: False)
    # Otherwise an RNN would hand its weights to cuDNN.
    _Package(patches, torch.backends.cudnn).stub("is_acceptable", lambda: False)


def _patch_memory_queries(
    cuda: _Package, accelerator: _Package, storages: Storages, counters: Counters, card: Card
) -> None:
    def free_and_total() -> tuple[int, int]:
        return max(card.bytes - CONTEXT_BYTES - torch.cuda.memory_reserved(), 0), card.bytes

    def limit_to(fraction: float, device: Any = None) -> None:
        storages.own_limit = int(fraction * card.bytes)
        storages.budget = min(storages.budget or storages.own_limit, storages.own_limit)

    for package in (cuda, accelerator):
        package.stub("reset_peak_memory_stats", lambda: counters.current().reset_peaks())
        package.stub("reset_accumulated_memory_stats", lambda: counters.current().reset_totals())
        package.stub("empty_cache", lambda: storages.ledger.note(EmptyCache()))
        package.stub("mem_get_info get_memory_info", free_and_total)
    cuda.replace("set_per_process_memory_fraction", limit_to)
    cuda.stub("memory_snapshot", list)
    cuda.stub("get_allocator_backend", lambda: "native")
    cuda.stub("device_memory_used", lambda: torch.cuda.memory_reserved() + CONTEXT_BYTES)
    cuda.stub("memory_stats_as_nested_dict", lambda: counters.current().statistics())
    accelerator.stub("memory_stats", lambda: torch.cuda.memory_stats())


def _patch_streams(patches: Patches, cuda: _Package, accelerator: _Package) -> None:
    """Replace streams, events and the contexts that select a device."""
    for package in (cuda, accelerator):
        package.stub("current_stream default_stream", FakeStream)
        package.stub("stream", nullcontext)
    cuda.stub("is_current_stream_capturing", lambda: False)
    for name in ("Stream", "Event", "device", "device_of"):
        patches.set(torch.cuda, name, type(name, (FakeStream,), {"idx": 0}))
    patches.set(torch.accelerator, "device_index", FakeStream)
