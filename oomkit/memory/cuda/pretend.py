"""Setting up the pretended GPU: its placement of tensors, kernels and runtime, and patches for what bypasses those."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from oomkit.memory import internals
from oomkit.memory.cuda.kernels import install_kernels
from oomkit.memory.cuda.placement import CPU, CUDA, Placement, is_gpu, legacy_type_name
from oomkit.memory.cuda.runtime import Counters, install_runtime
from oomkit.memory.cuda.workspaces import Workspaces
from oomkit.memory.records.operators import Args, Kwargs
from oomkit.memory.records.requests import Request
from oomkit.memory.tracing.tracer import Tracer
from oomkit.support.cards import Card
from oomkit.support.patches import Patches, pass_on

_LEGACY_TYPES = "Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool"


def emulate_cuda(patches: Patches, tracer: Tracer, card: Card, named: bool) -> Placement:
    """Emulate a card. On one that the user has `named`, a program that never asks for a GPU runs there whole."""
    storages = tracer.storages
    ledger = tracer.ledger
    placement = Placement(storages)
    counters = Counters(ledger)
    storages.pretending = True
    if ledger.record is None:
        ledger.record = [Request(held.born, held.bytes, held.phase, held.site) for held in ledger.live if held.bytes]
    if not storages.plan:
        ledger.drain = counters.drain
    patches.set(tracer, "after_operation", Workspaces(storages, card.capability))
    on_card = storages.counts if named else storages.on_device
    install_kernels(patches, tracer, card.capability, on_card)
    install_runtime(patches, storages, counters, card)
    _patch_default_device(patches, placement)
    _patch_legacy_types(patches, placement)
    _patch_generators(patches)
    patches.set(Tensor, "record_stream", lambda *_: None)  # which checks its stream before any mode sees it
    _patch_loading(patches, placement)
    internals.in_autograd(patches, placement)
    internals.in_new_threads(patches, tracer, lambda: placement)
    return patches.enter_context(placement)


def _patch_default_device(patches: Patches, placement: Placement) -> None:
    """Make `torch.set_default_device` reach the pretended GPU. It is a mode too, but sits beneath every other."""
    original = internals.DeviceContext.__torch_function__

    def with_default(
        context: internals.DeviceContext, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_gpu(context.device) and internals.makes_tensors(func) and kwargs.get("device") is None:
            return placement.place(partial(func, *args, **kwargs | {"device": CPU}), on_gpu=True)
        return pass_on(original, context, func, types, args, kwargs)

    patches.set(internals.DeviceContext, "__torch_function__", with_default)


def _patch_legacy_types(patches: Patches, placement: Placement) -> None:
    """Emulate `torch.cuda.FloatTensor` and its like: as a constructor, in `isinstance`, and as the default type."""

    class Legacy(type):
        on_cpu: Any

        def __call__(cls, *args: Any, **kwargs: Any) -> Tensor:
            return placement.place(partial(cls.on_cpu, *args), on_gpu=True)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, cls.on_cpu) and placement.holds(value)

    for kind in _LEGACY_TYPES:
        name = f"{kind}Tensor"
        on_cpu = getattr(torch, name)
        attributes = {"on_cpu": on_cpu, "dtype": on_cpu.dtype, "is_cuda": True, "__module__": "torch.cuda"}
        patches.set(torch.cuda, name, Legacy(name, (), attributes))

    def set_default_tensor_type(kind: str | type) -> None:
        name = legacy_type_name(kind)
        on_gpu = ".cuda" in name
        cpu_type = getattr(torch, name.rpartition(".")[2])
        torch.set_default_dtype(cpu_type.dtype)
        torch.set_default_device(CUDA if on_gpu else None)
        placement.storages.literals_on_device = on_gpu  # `torch.Tensor([...])` passes no mode

    patches.set(torch, "set_default_tensor_type", set_default_tensor_type)


def _patch_generators(patches: Patches) -> None:
    """Make `torch.Generator` give a generator on the CPU for any device, since that is where the tensors are."""
    real = torch.Generator

    class OnCPU(type):
        def __call__(cls, device: Any = None) -> torch.Generator:
            return real()

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, real)

    patches.set(torch, "Generator", OnCPU("Generator", (), {}))


def _patch_loading(patches: Patches, placement: Placement) -> None:
    """Make `torch.load` put a storage on the pretended GPU, if it was saved from one or `map_location` says so."""

    def restore(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage:
        if str(location) == "meta":
            return torch.UntypedStorage(storage.nbytes(), device="meta")
        if not is_gpu(location):
            return storage
        with internals.untraced():
            on_host = torch.empty(0, dtype=torch.uint8).set_(storage)
        return placement.place(on_host.clone, on_gpu=True).untyped_storage()

    patches.set(torch.serialization, "default_restore_location", restore)
