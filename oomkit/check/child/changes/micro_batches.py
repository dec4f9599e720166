"""`micro_batches`: a module holds the activations of only a part of its batch at a time.

The parts run under checkpoints, and what follows sees their joined outputs, so the loss is that of the whole batch.
Each call is rehearsed first. If a module is not shown to keep its samples apart, its submodules get their turn.
"""

import math
import threading
from collections.abc import Callable
from functools import partial
from operator import itemgetter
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


class _Batch:
    """The arguments of a call. Those with `size` rows hold its samples."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], size: int) -> None:
        self.arguments = [args, kwargs]
        self.size = size
        self.leaves, self._layout = internals.tree_flatten((args, kwargs))

    def taken(self, take: Callable[[Tensor], Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the arguments, with `take` applied to each tensor of samples."""
        return self._layout.unflatten([take(leaf) if _rows(leaf) == self.size else leaf for leaf in self.leaves])


class MicroBatches(Change):
    """Splits the batch of the outermost modules that allow it into up to eight parts."""

    def install(self, patches: Patches) -> None:
        self._refused: WeakSet[nn.Module] = WeakSet()
        self._shapes_tried: WeakKeyDictionary[nn.Module, set[tuple[object, ...]]] = WeakKeyDictionary()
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
        is_candidate = not getattr(self._thread, "in_a_part", False) and module not in self._refused
        size = _batch_size(module, args, kwargs) if is_candidate else 0
        if not size:
            return pass_on(call, module, *args, **kwargs)

        batch = _Batch(args, kwargs, size)
        run_part = partial(self._run_part, call, module)
        if reason := self._obstacle(module, run_part, batch):
            self._refused.add(module)
            self.refuse(f"{type(module).__name__} {reason}")
            return pass_on(call, module, *args, **kwargs)

        step = _part_size(size)
        self._note(module, step)
        results = []
        for start in range(0, size, step):
            part_args, part_kwargs = batch.taken(itemgetter(slice(start, start + step)))
            results.append(recomputed(self, run_part, [module], part_args, part_kwargs)[0])
        return _joined_results(results)

    def _obstacle(self, module: nn.Module, run_part: Call, batch: _Batch) -> str | None:
        """Rehearse the call, and return what the module does that keeps it from running in parts."""
        if reason := _evident_obstacle(module):
            return reason

        def run_on(take: Callable[[Tensor], Tensor]) -> Any:
            args, kwargs = batch.taken(take)
            return run_part(*args, **kwargs)

        # The sizes that it will meet are tried once for each mode and shape of its input.
        shapes = (module.training, *(tensor.shape for tensor in tensors_in(batch.leaves)))
        tried = self._shapes_tried.setdefault(module, set())
        sizes: tuple[int, ...] = ()
        if shapes not in tried:
            tried.add(shapes)
            step = _part_size(batch.size)
            last_step = batch.size % step or step
            sizes = batch.size, step, last_step
        return Rehearsal(self, module, run_on, batch.arguments).obstacle(batch.size, sizes)

    @passes_through
    def _run_part(self, call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._thread.in_a_part = True
        try:
            return call(module, *args, **kwargs)
        finally:
            self._thread.in_a_part = False

    def _note(self, module: nn.Module, step: int) -> None:
        self.edit_at.setdefault(
            self.script.here(),
            f"run each {type(module).__name__} on parts of its batch, as "
            f"`torch.cat([checkpoint(module, part, use_reentrant=False) for part in x.split({step})])`",
        )


def _part_size(size: int) -> int:
    """Return the rows of a part. None is left with a single sample, which would broadcast where others do not."""
    smallest = max(math.ceil(size / _PARTS), 2)
    return next(step for step in range(smallest, size + 1) if size % step != 1)


def _joined_results(results: list[Any]) -> Any:
    """Join the parts' results, tensor by tensor, into the result of the whole batch."""
    leaves, layouts = zip(*map(internals.tree_flatten, results), strict=True)
    joined = [None if parts[0] is None else _joined(parts) for parts in zip(*leaves, strict=True)]
    return layouts[0].unflatten(joined)


def _joined(parts: tuple[Tensor, ...]) -> Tensor:
    """Concatenate parts and keep their layout in memory, on which a later `view` or a dropout's mask depends."""
    order = sorted(range(parts[0].ndim), key=lambda dim: -parts[0].stride()[dim])
    whole = torch.cat([part.permute(order) for part in parts], order.index(0))
    if order == sorted(order):
        return whole
    return whole.permute([order.index(dim) for dim in range(whole.ndim)])


def _rows(leaf: object) -> int:
    if isinstance(leaf, Tensor) and leaf.ndim and leaf.layout is torch.strided:
        return len(leaf)
    return 0


def _batch_size(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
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
