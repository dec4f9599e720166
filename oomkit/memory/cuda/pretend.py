"""A pretended GPU: its placement of tensors, kernels and runtime, and the few ways into torch that pass none."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from oomkit.memory import internals
from oomkit.memory.cuda.kernels import install_kernels
from oomkit.memory.cuda.placement import CPU, CUDA, Placement, is_gpu
from oomkit.memory.cuda.runtime import Counters, install_runtime
from oomkit.memory.cuda.workspaces import Workspaces
from oomkit.memory.records.requests import Request
from oomkit.memory.tracing.tracer import Tracer
from oomkit.support.cards import Card
from oomkit.support.patches import Patches, pass_on

_LEGACY_TYPES = "Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool"


def emulate_cuda(patches: Patches, tracer: Tracer, card: Card, named: bool) -> Placement:
    """Emulate a card. On one that the user has `named`, a program that never asks for a GPU runs there whole."""
    storages, ledger = tracer.storages, tracer.ledger
    placement, counters = Placement(storages), Counters(ledger)
    storages.pretending = True
    if ledger.record is None:
        ledger.record = [Request(held.born, held.bytes, held.phase, held.site) for held in ledger.live if held.bytes]
    if not storages.plan:
        ledger.drain = counters.drain
    patches.set(tracer, "after_operation", Workspaces(storages, card.capability))
    install_kernels(patches, tracer, card.capability, storages.counts if named else storages.on_device)
    install_runtime(patches, storages, counters, card)
    _default_device(patches, placement)
    _legacy_types(patches, placement)
    _generators(patches)
    patches.set(Tensor, "record_stream", lambda *_: None)  # which checks its stream before any mode sees it
    _loading(patches, placement)
    internals.in_autograd(patches, placement)
    internals.in_new_threads(patches, tracer, lambda: placement)
    return patches.enter_context(placement)


def _default_device(patches: Patches, placement: Placement) -> None:
    """`torch.set_default_device` is a mode too, but sits beneath every other."""
    follow = internals.DeviceContext.__torch_function__

    def with_default(context: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_gpu(context.device) and internals.makes_tensors(func) and kwargs.get("device") is None:
            return placement.place(partial(func, *args, **kwargs | {"device": CPU}), True)
        return pass_on(follow, context, func, types, args, kwargs)

    patches.set(internals.DeviceContext, "__torch_function__", with_default)


def _legacy_types(patches: Patches, placement: Placement) -> None:
    """`torch.cuda.FloatTensor` and its like: as a constructor, in `isinstance`, and as the default type."""

    class Legacy(type):
        on_cpu: Any

        def __call__(cls, *args: Any, **kwargs: Any) -> Tensor:
            return placement.place(partial(cls.on_cpu, *args), True)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, cls.on_cpu) and placement.holds(value)

    for name in (f"{kind}Tensor" for kind in _LEGACY_TYPES):
        on_cpu = getattr(torch, name)
        attributes = {"on_cpu": on_cpu, "dtype": on_cpu.dtype, "is_cuda": True, "__module__": "torch.cuda"}
        patches.set(torch.cuda, name, Legacy(name, (), attributes))

    def set_default_tensor_type(kind: Any) -> None:
        name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
        torch.set_default_dtype(getattr(torch, name.rpartition(".")[2]).dtype)
        torch.set_default_device(CUDA if ".cuda" in name else None)
        placement.storages.literals_on_device = ".cuda" in name  # `torch.Tensor([...])` passes no mode

    patches.set(torch, "set_default_tensor_type", set_default_tensor_type)


def _generators(patches: Patches) -> None:
    real = torch.Generator

    class OnCPU(type):
        def __call__(cls, device: Any = None) -> torch.Generator:
            return real()

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, real)

    patches.set(torch, "Generator", OnCPU("Generator", (), {}))


def _loading(patches: Patches, placement: Placement) -> None:
    """`torch.load` puts each storage where it was saved from, or where `map_location` says."""

    def restore(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage:
        if str(location) == "meta":
            return torch.UntypedStorage(storage.nbytes(), device="meta")
        if not is_gpu(location):
            return storage
        with internals.untraced():
            on_host = torch.empty(0, dtype=torch.uint8).set_(storage)
        return placement.place(on_host.clone, True).untyped_storage()

    patches.set(torch.serialization, "default_restore_location", restore)
