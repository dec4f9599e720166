"""The dispatch mode that sees every operation, and makes an allocation of each storage that it returns."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from oomkit.memory import internals
from oomkit.memory.dryrun.joins import Repeats, repeats_joined
from oomkit.memory.dryrun.planner import Planner
from oomkit.memory.dryrun.shapes import Shapes, most_pointwise_bytes, results_in
from oomkit.memory.dryrun.values import sample_of
from oomkit.memory.internals import OpOverload, storage_key
from oomkit.memory.records.ledger import Allocation
from oomkit.memory.records.operators import ELEMENTWISE_LOSSES, Operator, dense_parts, describe, is_wrapper, tensors_in
from oomkit.memory.records.sites import Site
from oomkit.memory.tracing import lineage
from oomkit.memory.tracing.shortfall import ConcatExtrapolator
from oomkit.memory.tracing.storages import Storages
from oomkit.support.patches import pass_on

_JOINS = "cat", "stack"
_MEAN = 1  # torch's number for that reduction; 0 is none


class Tracer(internals.EagerDispatchMode):
    """The dispatch mode that records each storage which an operation returns."""

    def __init__(self, storages: Storages) -> None:
        super().__init__()
        self.storages, self.ledger = storages, storages.ledger
        self.doubts: dict[str, Site] = {}
        self.planner = Planner(storages.allocation_of, self.warn_uncertain) if storages.plan else None
        self.shortfall = ConcatExtrapolator(self.ledger)
        self.operations = 0
        self.samples_meet = False  # whether a training step has compared the samples of its batch with each other
        # Told of each operation (None for a fused kernel), its tensors and allocations, and if autograd records it.
        self.observer: Callable[[Operator | None, list[Tensor], list[Allocation], bool], None] = lambda *_: None
        # A pretended GPU has kernels of its own for some composite operators, and workspaces for others.
        self.composites: dict[OpOverload, Callable[..., Any]] = {}
        self.after_operation: Callable[[Operator, Any, Any], None] | None = None
        self.after_allocating: Callable[[], None] | None = None  # for one who steers the program
        self.joined_in_full: Callable[[list[Allocation]], None] = lambda parts: None
        self._shapes = Shapes(self.planner.selected if self.planner else lambda mask: int(mask.count_nonzero()))
        self.fusing = False  # then a pointwise result takes no memory until another kind of operation reads it
        self._recording_fused = self._unrecorded = False
        self._one_thread = threading.RLock()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if internals.in_fake_mode():
            on_host = {"device": torch.device("cpu")} if self.storages.pretending and "device" in (kwargs or ()) else {}
            return pass_on(func, *args, **(kwargs or {}) | on_host)
        with internals.no_function_modes(), self._one_thread:
            return self._dispatch(func, args, kwargs or {})

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        op, storages = describe(func), self.storages
        self.operations += 1
        storages.settle()
        if op.composite:
            with self:
                if func in self.composites:
                    return self.composites[func](*args, **kwargs)
                return internals.decomposed(func, *args, **kwargs)
        if op.name in ELEMENTWISE_LOSSES and not op.in_place and (reduction := (*args, _MEAN)[2]):
            with self:
                return (torch.mean if reduction == _MEAN else torch.sum)(pass_on(func, *args[:2], 0, *args[3:]))
        if op.view and op.name != "lift_fresh":
            return pass_on(func, *args, **kwargs)
        if self.planner and op.name in _JOINS and not kwargs and (repeats := repeats_joined(op, *args)):
            return self._join(op, repeats)
        arguments = tensors_in([*args, *kwargs.values()])
        if any(map(is_wrapper, arguments)):
            return NotImplemented  # the subclass unwraps itself, and its plain tensors come back here
        tensors = dense_parts(arguments)
        inputs = [storages.allocation_of(tensor) or storages.adopt(tensor, literal=op.view) for tensor in tensors]
        if op.view:  # of a literal, which has just been adopted
            if self.after_allocating:
                self.after_allocating()
            return pass_on(func, *args, **kwargs)
        recording = self._announce(op, arguments, inputs) or self._recording_fused
        lineage.mark_inputs(op, tensors, inputs)

        if self.planner:
            self.planner.begin()
        expected = self._expect(op, args, kwargs, arguments)

        def new_allocation(shape: Any, dtype: torch.dtype, size: int, device: torch.device) -> Allocation:
            allocation = storages.new_allocation(shape, dtype, size, storages.result_counts(device, inputs))
            allocation.graph = recording and allocation.phase != "backward"
            lineage.mark_result(allocation, op, tensors, inputs)
            self.samples_meet |= lineage.compares_samples(allocation, op, inputs)
            if self.shortfall.cuts:
                self.shortfall.follow(allocation, inputs)
            return allocation

        # Autograd sums gradients in place, except under a dispatch mode. So such a sum counts once its terms are gone.
        accumulates = func is torch.ops.aten.add.Tensor and self.ledger.phase == "backward" and len(arguments) == 2
        if not self.planner and not accumulates and (coming := [r for r in results_in(expected) if r.bytes]):
            device = torch.device(kwargs.get("device") or (tensors[0].device if tensors else "cpu"))
            size = sum(result.bytes for result in coming)
            if device.type != "meta" and storages.would_pass(size, storages.result_counts(device, inputs)):
                storages.refuse([new_allocation(result.shape, result.dtype, result.bytes, device) for result in coming])
        result = (
            self.planner.run(op, args, kwargs, inputs, expected) if self.planner else pass_on(func, *args, **kwargs)
        )

        unknown = bool(self.planner and self.planner.leaves_unknown(op, inputs))
        counted, sample = False, sample_of(op, args, kwargs, inputs) if unknown else None
        if self.fusing and not (op.pointwise or op.reduction):
            storages.materialise(tensors)
        for tensor in dense_parts(tensors_in([result, *op.targets(args, kwargs)] if op.written else result)):
            allocation, size = storages.allocation_of(tensor), tensor.untyped_storage().nbytes()
            if allocation is None or allocation.bytes != size:
                allocation = new_allocation(tensor.shape, tensor.dtype, size, tensor.device)
                if op.name == "_pack_padded_sequence" and tensor is result[1]:  # the batch sizes stay on the host
                    allocation.counted = not storages.has_device
                allocation.tensor = weakref.ref(tensor) if allocation.graph else None
                allocation.unbacked = allocation.unknown = bool(
                    self.planner and storage_key(tensor) in self.planner.unbacked
                )
                storages.register(allocation, tensor, later=accumulates, fused=self.fusing and op.pointwise)
                if op.name in _JOINS:
                    storages.host.join(allocation, inputs)
            elif not op.in_place:
                continue
            allocation.sample = sample
            allocation.writes += 1
            counted |= allocation.counted
            allocation.unknown |= unknown and not (arguments and arguments[0].is_sparse and tensor.dtype == torch.int64)
            if self.planner and tensor is self.planner.chosen:
                allocation.unknown = allocation.unbacked = False
        if counted and self.after_operation:
            self.after_operation(op, args, result)
        if self.after_allocating:
            self.after_allocating()
        return result

    def _join(self, op: Operator, repeats: Repeats) -> Tensor:
        """Make the result at its full size, without a look at each of the parts."""
        with self:
            result = repeats.parts[0].new_zeros(repeats.shape)
        for allocation in self.storages.allocations_of(result):
            allocation.operator, allocation.zeros, allocation.unknown, allocation.sample = op.name, False, True, None
        self.joined_in_full(self.storages.allocations_of(repeats.parts))
        return result

    def _announce(self, op: Operator | None, arguments: list[Tensor], inputs: list[Allocation]) -> bool:
        """Tell whether autograd records the operation."""
        differentiable = torch.is_grad_enabled() and not self._unrecorded and not (op and op.shape_only)
        recording = differentiable and any(tensor.requires_grad for tensor in arguments)
        if recording:
            self.storages.find_leaves(arguments)
        self.observer(op, arguments, inputs, recording)
        return recording

    def _expect(self, op: Operator, args: Any, kwargs: dict[str, Any], arguments: list[Tensor]) -> Any:
        """Return the results that the operation will make, where it matters: a meta kernel can take a millisecond."""
        resizes = op.name.startswith("resize") or any(_is_empty(kwargs.get(name)) for _, name in op.written)
        if op.in_place and not resizes:
            return None
        if op.pointwise and not self.planner and not self.storages.would_pass(most_pointwise_bytes(arguments), True):
            return None
        return self._shapes.expect(op, args, kwargs, arguments)

    def warn_uncertain(self, reason: str) -> None:
        self.doubts.setdefault(reason, self.storages.locator.here())

    @contextmanager
    def as_one_operation(self, arguments: list[Tensor]) -> Iterator[None]:
        """Count what is allocated in this block as the results of one operation on these tensors."""
        self._recording_fused = self._announce(None, arguments, self.storages.allocations_of(arguments))
        try:
            yield
        finally:
            self._recording_fused = False

    @contextmanager
    def gradients_for_later(self) -> Iterator[None]:
        """Turn autograd on, without that counting as the program's wish."""
        self._unrecorded = not torch.is_grad_enabled()
        try:
            with torch.enable_grad():
                yield
        finally:
            self._unrecorded = False

    def fill(self, results: Sequence[Any], arguments: Sequence[Any], compute: Callable[[], Sequence[Any]]) -> None:
        """Give such results their values, which take no counted memory to compute."""
        made, read = self.storages.allocations_of(results), self.storages.allocations_of(arguments)
        skipped = any(allocation.unbacked for allocation in (*made, *read))
        with internals.untraced(), internals.below_cuda_autocast():
            for result, value in zip(results, [None] * len(results) if skipped else compute(), strict=True):
                if value is not None:
                    result.copy_(value)
                elif result is not None and not any(
                    allocation.unbacked for allocation in self.storages.allocations_of(result)
                ):
                    result.zero_()
        for allocation in made:
            allocation.unknown, allocation.sample = skipped or any(source.unknown for source in read), None


def _is_empty(out: Any) -> bool:
    """An empty `out=` tensor is resized to hold the result."""
    return isinstance(out, Tensor) and not out.numel()
