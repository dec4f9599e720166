"""Where a tensor is. Those on the pretended GPU live on the CPU, and the tracer knows them by their lineage.

Every call into torch passes this one mode, which turns a GPU among its arguments into the CPU, and tells every caller,
torch's own Python code too, that such a tensor is on `cuda:0`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from oomkit.memory import internals
from oomkit.memory.records.operators import Args, Kwargs
from oomkit.memory.tracing.storages import Storages
from oomkit.support.patches import pass_on, passes_through

CPU = torch.device("cpu")
CUDA = torch.device("cuda", 0)
# What a tensor on the pretended GPU says of itself.
_ANSWERS = {
    Tensor.device.__get__: CUDA,
    Tensor.is_cuda.__get__: True,  # type: ignore[attr-defined]
    Tensor.is_cpu.__get__: False,  # type: ignore[attr-defined]
    Tensor.get_device: 0,
}
_device = torch.device


def is_gpu(device: Any) -> bool:
    """Tell whether a `device` argument names an accelerator. Any accelerator stands for the one card."""
    if isinstance(device, str | _device):
        return str(device).partition(":")[0] not in ("cpu", "meta")
    return type(device) is int


def legacy_type_name(kind: str | type) -> str:
    """Return the full name of a type such as `torch.cuda.FloatTensor`, which may be given by that name already."""
    return kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"


class Placement(TorchFunctionMode):
    """Tracks which tensors are on the emulated card, and which on the host."""

    def __init__(self, storages: Storages) -> None:
        super().__init__()
        self.storages = storages
        self.holds = storages.on_device  # whether a tensor is on the card
        self._special: dict[Any, Callable[..., Any]] = {
            Tensor.to: self._to,
            Tensor.cuda: lambda tensor, *_, **__: self.place(lambda: tensor, on_gpu=True),
            Tensor.cpu: lambda tensor, *_, **__: self.place(lambda: tensor, on_gpu=False),
            Tensor.type: self._type,
            Tensor.type_as: self._type_as,
            Tensor.__deepcopy__: self._deepcopy,
            Tensor.pin_memory: lambda tensor, *_, **__: tensor,
            torch.device: partial(_with_named_device, torch.device),
            internals.parse_to: self._parse_to,
        }

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        if func in _ANSWERS:
            return _ANSWERS[func] if self.holds(args[0]) else pass_on(func, *args)
        if special := self._special.get(func):
            return special(*args, **kwargs)
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        device = kwargs.get("device")
        if is_gpu(device):
            return self.place(partial(func, *args, **kwargs | {"device": CPU}), on_gpu=True)
        if device is not None and str(device) != "meta":
            return self.place(partial(func, *args, **kwargs), on_gpu=False)
        call = self.storages.call
        before = call.arguments
        call.arguments = args
        try:
            return pass_on(func, *args, **kwargs)
        finally:
            call.arguments = before

    def place(self, make: Callable[[], Any], on_gpu: bool) -> Any:
        """Make a tensor on the card or on the host. If `make` returns one from the other side, copy it over."""
        if on_gpu:
            self.storages.use_device()
        call = self.storages.call
        before = call.to_device
        call.to_device = on_gpu
        try:
            with internals.no_function_modes():
                made = pass_on(make)
                if not isinstance(made, Tensor) or made.is_meta or self.holds(made) == on_gpu:
                    return made
                return made.clone()
        finally:
            call.to_device = before

    def _to(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Stand in for `Tensor.to`, whose target may be a device, another tensor or only a dtype."""
        first_argument = args[0] if args else None
        target = kwargs.get("device", kwargs.get("other", first_argument))
        if isinstance(target, Tensor):
            return self.place(partial(tensor.to, *args, **kwargs), on_gpu=self.holds(target))
        if is_gpu(target):
            if "device" in kwargs:
                kwargs = kwargs | {"device": CPU}
            else:
                args = CPU, *args[1:]
            return self.place(partial(tensor.to, *args, **kwargs), on_gpu=True)
        if isinstance(target, str | _device) and str(target) != "meta":
            return self.place(partial(tensor.to, *args, **kwargs), on_gpu=False)
        return pass_on(tensor.to, *args, **kwargs)

    def _type_as(self, tensor: Tensor, other: Tensor) -> Tensor:
        return self.place(partial(tensor.type_as, other), on_gpu=self.holds(other))

    def _deepcopy(self, tensor: Tensor, memo: dict[int, Any]) -> Tensor:
        return self.place(partial(tensor.__deepcopy__, memo), on_gpu=self.holds(tensor))

    def _parse_to(self, *args: Any, **kwargs: Any) -> Any:
        """Read the arguments of `Module.to`, with `cuda:0` as the device of a tensor on the card."""
        if args and isinstance(args[0], Tensor) and self.holds(args[0]):
            args = CUDA, args[0].dtype, *args[1:]
        return _with_named_device(internals.parse_to, *args, **kwargs)

    def _type(self, tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Stand in for `Tensor.type`, whose types name the device too, as in `torch.cuda.FloatTensor`."""
        if dtype is None:
            return tensor.type().replace("torch.", "torch.cuda.") if self.holds(tensor) else tensor.type()
        if isinstance(dtype, torch.dtype):
            return tensor.type(dtype)
        name = legacy_type_name(dtype)
        return self.place(partial(tensor.type, name.replace(".cuda", "")), on_gpu=".cuda" in name)


@passes_through
def _with_named_device(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call with a device's number spelled as `cuda:N`. Bare, it means the machine's accelerator, and there is none."""
    if args and type(args[0]) is int:
        args = f"cuda:{args[0]}", *args[1:]
    if type(kwargs.get("device")) is int:
        kwargs["device"] = f"cuda:{kwargs['device']}"
    return function(*args, **kwargs)
