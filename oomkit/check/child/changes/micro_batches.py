"""`micro_batches`: a module holds the activations of only a part of its batch at a time.

The parts run under checkpoints, and what follows sees their joined outputs, so the loss is that of the whole batch.
Each call is rehearsed first. If a module is not shown to keep its samples apart, its submodules get their turn.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from oomkit.check.child.changes.change import Call, Change, around_models, around_modules
from oomkit.check.child.changes.rehearsal import MIN_ROWS, Rehearsal
from oomkit.check.child.changes.replay import recomputed
from oomkit.memory import internals
from oomkit.memory.records.operators import is_wrapper, tensors_in
from oomkit.memory.records.sites import layer_being_built
from oomkit.support.patches import Patches, pass_on, passes_through

_PARTS = 8


class MicroBatches(Change):
    """Splits the batch of the outermost modules that allow it into up to eight parts."""

    def install(self, patches: Patches) -> None:
        self._refused: WeakSet[nn.Module] = WeakSet()
        self._shapes_tried: WeakKeyDictionary[nn.Module, set[Any]] = WeakKeyDictionary()
        self._thread = threading.local()
        if self.applied:
            around_modules(patches, self._call)
        else:
            around_models(patches, self._look)

    @passes_through
    def _look(self, call: Call, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Offer the change for a plan of its own, which alone can rehearse it."""
        if size := _batch_size(model, args, kwargs):
            self._note(model, _part_size(size))
        return call(model, *args, **kwargs)

    def _call(self, call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        is_free = not getattr(self._thread, "in_a_part", False) and module not in self._refused
        if not is_free or not (size := _batch_size(module, args, kwargs)):
            return pass_on(call, module, *args, **kwargs)
        leaves, layout = internals.tree_flatten((args, kwargs))

        def arguments(take: Callable[[Tensor], Tensor]) -> Any:
            return layout.unflatten([take(leaf) if _rows(leaf) == size else leaf for leaf in leaves])

        def run_on(take: Callable[[Tensor], Tensor]) -> Any:
            part, options = arguments(take)
            return self._run_part(call, module, *part, **options)

        step, shapes = _part_size(size), (module.training, *(tensor.shape for tensor in tensors_in(leaves)))
        tried = self._shapes_tried.setdefault(module, set())
        sizes = () if shapes in tried else (size, step, size % step or step)
        tried.add(shapes)
        if reason := _evident_obstacle(module) or Rehearsal(self, module, run_on, [args, kwargs]).obstacle(size, sizes):
            self._refused.add(module)
            self.refuse(f"{type(module).__name__} {reason}")
            return pass_on(call, module, *args, **kwargs)
        self._note(module, step)
        results = []
        for start in range(0, size, step):
            part, options = arguments(lambda tensor: tensor[start : start + step])  # noqa: B023
            results.append(recomputed(self, partial(self._run_part, call, module), [module], part, options)[0])
        outputs, layouts = zip(*map(internals.tree_flatten, results), strict=True)
        joined = [_joined(parts) if parts[0] is not None else None for parts in zip(*outputs, strict=True)]
        return layouts[0].unflatten(joined)

    @passes_through
    def _run_part(self, call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._thread.in_a_part = True
        try:
            return call(module, *args, **kwargs)
        finally:
            self._thread.in_a_part = False

    def _note(self, module: nn.Module, step: int) -> None:
        self._edits.setdefault(
            self.script.here(),
            f"run each {type(module).__name__} on parts of its batch, as "
            f"`torch.cat([checkpoint(module, part, use_reentrant=False) for part in x.split({step})])`",
        )


def _part_size(size: int) -> int:
    """No part has a single sample, which would broadcast where others do not."""
    return next(step for step in range(max(-(-size // _PARTS), 2), size + 1) if size % step != 1)


def _joined(parts: tuple[Tensor, ...]) -> Tensor:
    """Join them in their own order in memory, on which a later `view`, or the mask of a dropout, depends."""
    order = sorted(range(parts[0].ndim), key=lambda dim: -parts[0].stride()[dim])
    whole = torch.cat([part.permute(order) for part in parts], order.index(0))
    return whole if order == sorted(order) else whole.permute([order.index(dim) for dim in range(whole.ndim)])


def _rows(leaf: Any) -> int:
    return len(leaf) if isinstance(leaf, Tensor) and leaf.ndim and leaf.layout is torch.strided else 0


def _batch_size(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> int:
    """Return the size of the batch of a call that records a graph through several layers, or else 0."""
    if not torch.is_grad_enabled() or internals.in_function_transform() or next(module.children(), None) is None:
        return 0
    tensors = tensors_in([args, kwargs])
    size = next(filter(None, map(_rows, tensors)), 0)
    records = any(tensor.requires_grad for tensor in tensors) or any(w.requires_grad for w in module.parameters())
    return size if size >= MIN_ROWS and records and layer_being_built() is None else 0


def _evident_obstacle(module: nn.Module) -> str | None:
    """Return what speaks against even a rehearsal."""
    if any(vars(layer).get("batch_first") is False for layer in module.modules()):
        return "has a layer whose first dimension is time"
    if any(map(nn.parameter.is_lazy, module.parameters())):
        return "has weights that its first call makes"
    if any(is_wrapper(weight) or type(weight) is not nn.Parameter for weight in module.parameters()):
        return "has sharded or quantized weights"
    return None
