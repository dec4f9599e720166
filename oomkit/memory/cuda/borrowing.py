"""Planning a model that is on a real device: for the length of the plan, its tensors move to the pretended GPU."""

import gc
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from oomkit.memory import internals
from oomkit.memory.cuda.placement import Placement
from oomkit.memory.records.operators import map_leaves
from oomkit.support.patches import Patches

# The largest tensors whose values are copied. A plan reads no floats beyond a few, but it needs ids and lengths.
_MAX_FLOATS = 2**16
_MAX_INTEGERS = 2**24


def on_real_device() -> list[Tensor]:
    """Return every tensor that the program holds on an accelerator."""
    tensors = [value for value in gc.get_objects() if type(value) in (Tensor, torch.nn.Parameter)]
    on_device = [tensor for tensor in tensors if not tensor.is_cpu and not tensor.is_meta]
    return [tensor for tensor in on_device if tensor.layout is torch.strided and tensor.is_leaf]


def borrow(patches: Patches, placement: Placement, tensors: list[Tensor]) -> None:
    """Move real tensors to the pretended GPU until the patches end.

    Afterwards the tensors, their gradients and the optimizers' states are as they were.
    """
    if not tensors:
        return
    _restore_optimizers_later(patches)
    gradients = [(tensor, tensor.grad) for tensor in tensors if tensor.grad is not None and not tensor.grad.is_sparse]
    distinct = {id(tensor): tensor for tensor in tensors} | {id(gradient): gradient for _, gradient in gradients}
    storages: dict[int, torch.UntypedStorage] = {}  # a pretended one for each real one, which views may share
    for tensor in distinct.values():
        key = internals.storage_key(tensor)
        if key not in storages:
            length = tensor.untyped_storage().nbytes() // tensor.itemsize
            make = partial(torch.empty, length, dtype=tensor.dtype)
            storages[key] = placement.place(make, on_gpu=True).untyped_storage()
        twin = _twin(tensor, storages[key])
        internals.swap_contents(tensor, twin)
        patches.callback(internals.swap_contents, tensor, twin)
        if isinstance(tensor, torch.nn.Parameter):
            placement.storages.add_parameter(tensor)
    for tensor, gradient in gradients:
        tensor.grad = gradient


def _restore_optimizers_later(patches: Patches) -> None:
    optimizers = [value for value in gc.get_objects() if issubclass(type(value), Optimizer)]
    for optimizer in optimizers:
        if hasattr(optimizer, "state"):
            state = map_leaves(lambda leaf: leaf, dict(optimizer.state))  # new containers, with the same tensors
            patches.callback(_restore_state, optimizer, state)


def _twin(real: Tensor, storage: torch.UntypedStorage) -> Tensor:
    """Make a tensor on this storage with the real one's layout, and with its values if it is small."""
    with internals.untraced(), torch.no_grad():
        twin = torch.empty(0, dtype=real.dtype).set_(storage, real.storage_offset(), real.shape, real.stride())
        limit = _MAX_FLOATS if real.is_floating_point() else _MAX_INTEGERS
        if real.numel() <= limit and 0 not in real.stride():
            twin.copy_(real)
        return twin.requires_grad_(real.requires_grad)


def _restore_state(optimizer: Optimizer, state: dict[Tensor, Any]) -> None:
    optimizer.state.clear()
    optimizer.state.update(state)
