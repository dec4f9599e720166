"""A pretended GPU. Its tensors live on the CPU, and the tracer knows them by their descent."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._python_dispatch import _disable_current_modes

from oomkit.check.patching import Patches
from oomkit.memory.operators import dense_parts
from oomkit.memory.tracer import Tracer

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
# These would act on a GPU if they saw one, so they are told the truth.
_TOLD_THE_TRUTH = ("torch", "pytorch_lightning", "lightning", "lightning_fabric", "oomkit")
_LEGACY_TYPES = ("Float", "Double", "Half", "Long", "Int", "Byte", "Bool")


def _caller_is_fooled(depth: int = 2) -> bool:
    return (sys._getframe(depth).f_globals.get("__name__") or "").partition(".")[0] not in _TOLD_THE_TRUTH


def _is_gpu(device: Any) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith(("cuda", "mps")))


class PretendedGPU(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer
        tracer.simulating = True

    def holds(self, tensor: Any) -> bool:
        if not self.tracer.has_device or not isinstance(tensor, Tensor):
            return False
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            return any((block := self.tracer.block_of(part)) and block.counted for part in dense_parts([tensor]))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__" and func.__self__ in (Tensor.device, Tensor.is_cuda):
            if _caller_is_fooled() and self.holds(args[0]):
                return CUDA if func.__self__ is Tensor.device else True
        elif func is torch.lstm and torch.is_autocast_enabled("cpu"):  # or torch picks a kernel that some CPUs lack
            args = args[0].to(torch.get_autocast_dtype("cpu")), *args[1:]
        elif func is Tensor.pin_memory:
            return args[0]
        elif func is Tensor.cuda or func is Tensor.cpu:
            return self.place(lambda: args[0], func is Tensor.cuda)
        elif func is Tensor.to:
            return self._to(args, kwargs, _caller_is_fooled())
        elif func is Tensor.type and len(args) > 1 and hasattr(args[1], "cpu_type"):
            return self.place(partial(args[0].type, args[1].cpu_type), True)
        elif kwargs.get("device") is not None and func is not torch._C._nn._parse_to:
            # torch's own `device=other.device` reads `cpu`, though the other tensor is on the pretended GPU.
            follows = self.tracer.has_device and self.tracer.ledger.phase not in ("setup", "data")
            if _is_gpu(kwargs["device"]):
                return self.place(partial(func, *args, **kwargs | {"device": CPU}), True)
            if torch.device(kwargs["device"]) == CPU:
                return self.place(partial(func, *args, **kwargs), follows and not _caller_is_fooled())
        elif kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        before, self.tracer.outer_arguments = self.tracer.outer_arguments, args
        try:
            return func(*args, **kwargs)
        finally:
            self.tracer.outer_arguments = before

    def _to(self, args: Any, kwargs: dict[str, Any], fooled: bool) -> Tensor:
        tensor, *rest = args
        target = kwargs.get("device", rest[0] if rest else None)
        if isinstance(target, Tensor):
            return self.place(partial(tensor.to, *rest, **kwargs), self.holds(target))
        if _is_gpu(target):
            rest, kwargs = (rest, kwargs | {"device": CPU}) if "device" in kwargs else ([CPU, *rest[1:]], kwargs)
            return self.place(partial(tensor.to, *rest, **kwargs), True)
        if fooled and isinstance(target, str | torch.device) and str(target) == "cpu":
            return self.place(partial(tensor.to, *rest, **kwargs), False)
        return tensor.to(*rest, **kwargs)

    def place(self, make: Callable[[], Any], on_gpu: bool) -> Any:
        """Make a tensor on one side, or copy it there if it turns out to be one from the other side."""
        if on_gpu:
            self.tracer.use_device()
        before, self.tracer.simulated_device = self.tracer.simulated_device, on_gpu
        try:
            made = make()
            if not isinstance(made, Tensor) or made.is_meta or self.holds(made) == on_gpu:
                return made
            return made.clone()
        finally:
            self.tracer.simulated_device = before

    def install(self, patches: Patches) -> None:
        self._patch_queries(patches)
        self._patch_precision(patches)
        self._patch_kernels(patches)
        default_device, run_backward = DeviceContext.__torch_function__, torch.autograd._engine_run_backward

        def with_default(context: DeviceContext, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if _is_gpu(context.device) and func in _device_constructors() and (kwargs or {}).get("device") is None:
                return self.place(partial(func, *args, **(kwargs or {}) | {"device": CPU}), True)
            return default_device(context, func, types, args, kwargs)

        def backward(*args: Any, **kwargs: Any) -> Any:
            with self:  # for the user's code that a backward pass runs, such as a checkpoint's
                return run_backward(*args, **kwargs)

        patches.set(DeviceContext, "__torch_function__", with_default)
        patches.set(torch.autograd, "_engine_run_backward", backward)
        patches.set(torch.serialization, "default_restore_location", lambda storage, location: storage)
        for name in _LEGACY_TYPES:
            patches.set(torch.cuda, f"{name}Tensor", self._legacy_type(getattr(torch, f"{name}Tensor")))
        patches.enter_context(self)

    def _legacy_type(self, cpu_type: Any) -> type:
        def make(cls: type, *args: Any) -> Tensor:
            return self.place(partial(cpu_type, *args), True)

        return type(cpu_type.__name__, (), {"cpu_type": cpu_type, "__new__": make})

    def _patch_queries(self, patches: Patches) -> None:
        ledger, size = self.tracer.ledger, self.tracer.budget or 0
        card = SimpleNamespace(name="pretended GPU", total_memory=size, major=8, minor=0, multi_processor_count=1)
        event = SimpleNamespace(record=lambda *_: None, synchronize=lambda: None, elapsed_time=lambda _: 1.0)
        answers: dict[str, Callable[[], Any]] = {
            "is_available is_bf16_supported": lambda: True,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "set_device synchronize empty_cache reset_peak_memory_stats reset_max_memory_allocated": lambda: None,
            "set_per_process_memory_fraction set_rng_state set_rng_state_all": lambda: None,
            "get_rng_state": torch.get_rng_state,
            "get_rng_state_all": lambda: [torch.get_rng_state()],
            "get_device_name memory_summary": lambda: card.name,
            "get_device_properties": lambda: card,
            "get_device_capability": lambda: (card.major, card.minor),
            "memory_allocated memory_reserved": lambda: ledger.bytes,
            "max_memory_allocated max_memory_reserved": lambda: max(ledger.round_peak, ledger.bytes),
            "mem_get_info": lambda: (max(size - ledger.bytes, 0), size),
        }

        def pretend(owner: Any, name: str, answer: Callable[[], Any]) -> None:
            real = getattr(owner, name)
            patches.set(owner, name, lambda *args, **kw: answer() if _caller_is_fooled() else real(*args, **kw))

        def pretend_class(name: str, instance: Callable[[], Any]) -> None:
            def new(cls: type, *args: Any, **kwargs: Any) -> Any:
                return instance()

            patches.set(torch.cuda, name, type(name, (getattr(torch.cuda, name),), {"__new__": new}))

        for names, answer in answers.items():
            for name in names.split():
                pretend(torch.cuda, name, answer)
                if "rng_state" in name:  # transformers' Trainer takes these from the module that defines them
                    pretend(torch.cuda.random, name, answer)
        pretend(torch.accelerator, "is_available", lambda: True)
        pretend(torch.accelerator, "current_accelerator", lambda: CUDA)
        pretend_class("Event", lambda: event)
        pretend_class("device", nullcontext)

    def _patch_precision(self, patches: Patches) -> None:
        autocast, scaler = torch.autocast.__init__, torch.amp.GradScaler.__init__

        def autocast_on_cpu(context: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
            if _is_gpu(device_type):  # bfloat16 is as large as float16, and needs no loss scaling
                device_type, dtype = "cpu", torch.bfloat16
            autocast(context, device_type, dtype, *args, **kwargs)

        patches.set(torch.autocast, "__init__", autocast_on_cpu)
        patches.set(torch.amp.GradScaler, "__init__", lambda own, *_, **__: scaler(own, "cpu", enabled=False))

    def _patch_kernels(self, patches: Patches) -> None:
        """Where CUDA's choice of kernel changes the memory, make the same choice."""
        attention, dropout = F.scaled_dot_product_attention, F.dropout
        foreach_devices = optimizer._get_foreach_kernels_supported_devices

        def fused_attention(
            query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0.0, *args: Any, **kwargs: Any
        ) -> Tensor:
            # With dropout the CPU would form the whole matrix, and CUDA does not.
            return attention(query, key, value, attn_mask, 0.0 if self.holds(query) else dropout_p, *args, **kwargs)

        def fused_dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
            if training and 0 < p < 1 and not inplace and self.holds(input):
                return torch.native_dropout(input, p, True)[0]  # keeps a mask of bytes, not of floats
            return dropout(input, p, training, inplace)

        patches.set(F, "scaled_dot_product_attention", fused_attention)
        patches.set(F, "dropout", fused_dropout)
        patches.set(
            optimizer,
            "_get_foreach_kernels_supported_devices",
            lambda: foreach_devices() + ["cpu"] * self.tracer.has_device,
        )
