"""Planning a model that is on a real device: for the length of the plan, its tensors move to the pretended GPU."""

import gc
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from oomkit.memory import internals
from oomkit.memory.cuda.placement import Placement
from oomkit.memory.operators import map_leaves
from oomkit.patches import Patches

_MOST_COPIED = 2**24  # elements. A plan reads no floats beyond a few, but it needs ids and lengths.


def on_real_device() -> list[Tensor]:
    """Every tensor that the program holds on an accelerator."""
    tensors = [value for value in gc.get_objects() if type(value) in (Tensor, torch.nn.Parameter)]
    return [t for t in tensors if not t.is_cpu and not t.is_meta and t.layout is torch.strided and t.is_leaf]


def borrow(patches: Patches, placement: Placement, tensors: list[Tensor]) -> None:
    """Afterwards the tensors, their gradients and the optimizers' states are as they were."""
    if not tensors:
        return
    for optimizer in [value for value in gc.get_objects() if issubclass(type(value), Optimizer)]:
        if hasattr(optimizer, "state"):
            patches.callback(_restore_state, optimizer, map_leaves(lambda leaf: leaf, dict(optimizer.state)))
    with warnings.catch_warnings(action="ignore"):
        gradients = [tensor.grad for tensor in tensors if tensor.grad is not None and not tensor.grad.is_sparse]
    twins: dict[int, torch.UntypedStorage] = {}
    for tensor in {id(tensor): tensor for tensor in (*tensors, *gradients)}.values():
        with internals.untraced():
            real, gradient = tensor.data, tensor.grad
            values = real.cpu() if real.numel() <= (2**16 if real.is_floating_point() else _MOST_COPIED) else None
        patches.callback(_restore, tensor, real, gradient)
        if (key := internals.storage_key(real)) not in twins:
            size = real.untyped_storage().nbytes() // real.itemsize
            twins[key] = placement.place(lambda n=size, t=real.dtype: torch.empty(n, dtype=t), True).untyped_storage()  # type: ignore[misc]
        with internals.untraced():
            twin = torch.empty(0, dtype=real.dtype).set_(twins[key], real.storage_offset(), real.shape, real.stride())
            if values is not None and 0 not in real.stride():
                twin.copy_(values)
            tensor.data = twin
        if isinstance(tensor, torch.nn.Parameter):
            placement.storages.add_parameter(tensor)


def _restore(tensor: Tensor, data: Tensor, gradient: Tensor | None) -> None:
    with internals.untraced():
        tensor.grad = None
        tensor.data = data
        if gradient is not None:
            gradient.data = gradient.data.to(data.device) if gradient.is_cpu else gradient.data
            tensor.grad = gradient


def _restore_state(optimizer: Any, state: dict[Any, Any]) -> None:
    optimizer.state.clear()
    optimizer.state.update(state)
