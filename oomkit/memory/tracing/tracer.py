"""The dispatch mode that sees every operation, and makes an allocation of each storage that it returns."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oomkit.memory import internals
from oomkit.memory.dryrun.joins import Repeats, repeats_joined
from oomkit.memory.dryrun.planner import Planner
from oomkit.memory.dryrun.shapes import Shapes, most_pointwise_bytes, results_in
from oomkit.memory.dryrun.values import Sample, sample_of
from oomkit.memory.internals import OpOverload, storage_key
from oomkit.memory.records.ledger import Allocation
from oomkit.memory.records.operators import (
    ELEMENTWISE_LOSSES,
    Args,
    Kwargs,
    Operator,
    dense_parts,
    describe,
    is_wrapper,
    tensors_in,
)
from oomkit.memory.records.sites import Site
from oomkit.memory.tracing import lineage
from oomkit.memory.tracing.shortfall import ConcatExtrapolator
from oomkit.memory.tracing.storages import Storages
from oomkit.support.patches import pass_on

_ADD = torch.ops.aten.add.Tensor
_JOINS = "cat", "stack"
# torch's numbers for the reduction of a loss.
_NO_REDUCTION = 0
_MEAN = 1


@dataclass(slots=True)
class _Call:
    """One call of an operator that may allocate."""

    op: Operator
    args: Args
    kwargs: Kwargs
    arguments: list[Tensor]  # the tensors among those
    tensors: list[Tensor]  # the strided tensors that hold their data
    inputs: list[Allocation]  # one for each of `tensors`
    recording: bool  # whether autograd records it
    sums_gradients: bool


class Tracer(internals.EagerDispatchMode):
    """The dispatch mode that records each storage which an operation returns."""

    def __init__(self, storages: Storages) -> None:
        super().__init__()
        self.storages = storages
        self.ledger = storages.ledger
        self.planner = Planner(storages.allocation_of, self.warn_uncertain) if storages.plan else None
        self.shortfall = ConcatExtrapolator(self.ledger)
        self.operations = 0
        self.uncertainties: dict[str, Site] = {}  # each reason, and where it first came up
        self.samples_meet = False  # whether a training step has compared the samples of its batch with each other
        self.fusing = False  # then a pointwise result takes no memory until another kind of operation reads it
        # Told of each operation (None for a fused kernel), its tensors and allocations, and if autograd records it.
        self.observer: Callable[[Operator | None, list[Tensor], list[Allocation], bool], None] = lambda *_: None
        # A pretended GPU has kernels of its own for some composite operators, and workspaces for others.
        self.composites: dict[OpOverload, Callable[..., Any]] = {}
        self.after_operation: Callable[[Operator, Args, Any], None] | None = None
        self.after_allocating: Callable[[], None] | None = None  # for `oomkit check`, which steers the program
        self.after_full_join: Callable[[list[Allocation]], None] = lambda parts: None
        self._shapes = Shapes(self.planner.count_selected if self.planner else _count_selected)
        self._recording_fused = False  # see `as_one_operation`
        self._unrecorded = False  # see `gradients_for_later`
        self._one_thread = threading.RLock()

    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        if internals.in_fake_mode():
            if self.storages.pretending and "device" in kwargs:
                kwargs = kwargs | {"device": torch.device("cpu")}
            return pass_on(func, *args, **kwargs)
        with internals.no_function_modes(), self._one_thread:
            return self._dispatch(describe(func), args, kwargs)

    def _dispatch(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Choose how to run an operation: as several others, untraced, or with a record of what it allocates."""
        self.operations += 1
        self.storages.count_deferred()
        if op.composite:
            return self._run_composite(op, args, kwargs)
        if op.name in ELEMENTWISE_LOSSES and not op.in_place and _reduction(args) != _NO_REDUCTION:
            return self._run_loss_then_reduce(op, args)
        if op.view and op.name != "lift_fresh":
            return pass_on(op.call, *args, **kwargs)
        if self.planner and op.name in _JOINS and not kwargs:
            repeats = repeats_joined(op, *args)
            if repeats:
                return self._join_repeats(op, repeats)
        return self._run_and_record(op, args, kwargs)

    def _run_composite(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Run an operator with the mode on again, so that those which it is made of come back here."""
        with self:
            if op.call in self.composites:
                return self.composites[op.call](*args, **kwargs)
            return internals.decomposed(op.call, *args, **kwargs)

    def _run_loss_then_reduce(self, op: Operator, args: Args) -> Tensor:
        """Run a loss and its reduction as two operations, so that the tensor between them is counted."""
        reduce = torch.mean if _reduction(args) == _MEAN else torch.sum
        with self:
            return reduce(pass_on(op.call, *args[:2], _NO_REDUCTION, *args[3:]))

    def _join_repeats(self, op: Operator, repeats: Repeats) -> Tensor:
        """Make the result of `cat` or `stack` at its full size, without a look at each of the parts."""
        with self:
            result = repeats.parts[0].new_zeros(repeats.shape)
        for allocation in self.storages.allocations_of(result):
            allocation.operator = op.name
            allocation.zeros = False
            allocation.unknown = True
            allocation.sample = None
        self.after_full_join(self.storages.allocations_of(repeats.parts))
        return result

    def _run_and_record(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        arguments = tensors_in([*args, *kwargs.values()])
        if any(map(is_wrapper, arguments)):
            return NotImplemented  # the subclass unwraps itself, and its plain tensors come back here
        tensors = dense_parts(arguments)
        inputs = self.storages.find_or_adopt(tensors, literal=op.view)
        if op.view:  # of a literal, which has just been adopted
            if self.after_allocating:
                self.after_allocating()
            return pass_on(op.call, *args, **kwargs)
        recording = self._announce(op, arguments, inputs)
        lineage.mark_inputs(op, tensors, inputs)
        # Autograd sums gradients in place, except under a dispatch mode. So such a sum counts once its terms are gone.
        sums_gradients = op.call is _ADD and self.ledger.phase == "backward" and len(arguments) == 2
        call = _Call(op, args, kwargs, arguments, tensors, inputs, recording or self._recording_fused, sums_gradients)

        result = self._run(call)

        counted = self._record_results(call, result)
        if counted and self.after_operation:
            self.after_operation(op, args, result)
        if self.after_allocating:
            self.after_allocating()
        return result

    def _announce(self, op: Operator | None, arguments: list[Tensor], inputs: list[Allocation]) -> bool:
        """Show the observer an operation that is about to run. Return whether autograd records it."""
        differentiable = torch.is_grad_enabled() and not self._unrecorded and not (op and op.shape_only)
        recording = differentiable and any(tensor.requires_grad for tensor in arguments)
        if recording:
            self.storages.find_leaves(arguments)
        self.observer(op, arguments, inputs, recording)
        return recording

    def _run(self, call: _Call) -> Any:
        """Plan the operation, or run it for real if its results fit."""
        if self.planner:
            self.planner.begin()
            return self.planner.run(call.op, call.args, call.kwargs, call.inputs, self._infer_results(call))
        expected = self._infer_results(call)
        if not call.sums_gradients:
            self._refuse_if_over_budget(call, expected)
        return pass_on(call.op.call, *call.args, **call.kwargs)

    def _infer_results(self, call: _Call) -> Any:
        """Return the results that the operation will make, where it matters: a meta kernel can take a millisecond."""
        op = call.op
        resizes = op.name.startswith("resize") or any(_is_empty_out(call.kwargs.get(name)) for _, name in op.written)
        if op.in_place and not resizes:
            return None
        if op.pointwise and not self.planner:
            upper_bound = most_pointwise_bytes(call.arguments)
            if not self.storages.would_pass(upper_bound, counted=True):
                return None
        return self._shapes.infer(op, call.args, call.kwargs, call.arguments)

    def _refuse_if_over_budget(self, call: _Call, expected: Any) -> None:
        results = [result for result in results_in(expected) if result.bytes]
        if not results:
            return
        device = _result_device(call)
        if device.type == "meta":
            return
        counted = self.storages.place_result(device, call.inputs)
        if self.storages.would_pass(sum(result.bytes for result in results), counted):
            refused = [self._new_allocation(call, one.shape, one.dtype, one.bytes, device) for one in results]
            self.storages.refuse(refused)

    def _record_results(self, call: _Call, result: Any) -> bool:
        """Record the storages that an operation has made or written to. Return whether any of them is counted."""
        op = call.op
        unknown = self.planner is not None and self.planner.leaves_unknown(op, call.inputs)
        sample = sample_of(op, call.args, call.kwargs, call.inputs) if unknown else None
        if self.fusing and not (op.pointwise or op.reduction):
            self.storages.materialise(call.tensors)
        outputs = [result, *op.targets(call.args, call.kwargs)] if op.written else result
        counted = False
        for tensor in dense_parts(tensors_in(outputs)):
            allocation = self.storages.allocation_of(tensor)
            size = tensor.untyped_storage().nbytes()
            if allocation is None or allocation.bytes != size:
                allocation = self._register_storage(call, tensor, size, result)
            elif not op.in_place:
                continue
            self._mark_written(call, allocation, tensor, unknown, sample)
            counted |= allocation.counted
        return counted

    def _register_storage(self, call: _Call, tensor: Tensor, size: int, result: Any) -> Allocation:
        """Count the new or resized storage of one tensor in an operation's result."""
        op = call.op
        allocation = self._new_allocation(call, tensor.shape, tensor.dtype, size, tensor.device)
        if op.name == "_pack_padded_sequence" and tensor is result[1]:  # the batch sizes stay on the host
            allocation.counted = not self.storages.has_device
        if allocation.graph:
            allocation.tensor = weakref.ref(tensor)
        if self.planner and storage_key(tensor) in self.planner.unbacked:
            allocation.unbacked = True
            allocation.unknown = True
        self.storages.register(allocation, tensor, deferred=call.sums_gradients, fused=self.fusing and op.pointwise)
        if op.name in _JOINS:
            self.storages.host.join(allocation, call.inputs)
        return allocation

    def _new_allocation(
        self, call: _Call, shape: Sequence[int], dtype: torch.dtype, size: int, device: torch.device
    ) -> Allocation:
        counted = self.storages.place_result(device, call.inputs)
        allocation = self.storages.new_allocation(shape, dtype, size, counted)
        allocation.graph = call.recording and allocation.phase != "backward"
        lineage.mark_result(allocation, call.op, call.tensors, call.inputs)
        self.samples_meet |= lineage.compares_samples(allocation, call.op, call.inputs)
        if self.shortfall.cuts:
            self.shortfall.follow(allocation, call.inputs)
        return allocation

    def _mark_written(
        self, call: _Call, allocation: Allocation, tensor: Tensor, unknown: bool, sample: Sample | None
    ) -> None:
        """Note a write to a tensor, and what a plan knows of its values after it."""
        allocation.writes += 1
        allocation.sample = sample
        if unknown and not _is_sparse_indices(call, tensor):
            allocation.unknown = True
        if self.planner and tensor is self.planner.chosen:
            allocation.unknown = False
            allocation.unbacked = False

    def warn_uncertain(self, reason: str) -> None:
        """List a reason under the report's "Uncertain", with the user's line that is running."""
        self.uncertainties.setdefault(reason, self.storages.locator.here())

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
        """Turn autograd on for a block. Where the program has it off, the trace still sees no graph being recorded."""
        self._unrecorded = not torch.is_grad_enabled()
        try:
            with torch.enable_grad():
                yield
        finally:
            self._unrecorded = False

    def fill(
        self,
        results: Sequence[Tensor | None],
        arguments: Sequence[Tensor | None],
        compute: Callable[[], Sequence[Tensor | None]],
    ) -> None:
        """Give the results of a fused kernel their values, which take no counted memory to compute."""
        made = self.storages.allocations_of(results)
        read = self.storages.allocations_of(arguments)
        skipped = any(allocation.unbacked for allocation in (*made, *read))
        with internals.untraced(), internals.below_cuda_autocast():
            values = [None] * len(results) if skipped else compute()
            for result, value in zip(results, values, strict=True):
                if result is None:
                    continue
                if value is not None:
                    result.copy_(value)
                elif not self.storages.is_unbacked(result):
                    result.zero_()
        unknown = skipped or any(source.unknown for source in read)
        for allocation in made:
            allocation.unknown = unknown
            allocation.sample = None


def _count_selected(mask: Tensor) -> int:
    return int(mask.count_nonzero())


def _reduction(args: Args) -> int:
    """Return the `reduction` among a loss's arguments. The dispatcher leaves out a default."""
    return args[2] if len(args) > 2 else _MEAN


def _result_device(call: _Call) -> torch.device:
    if named := call.kwargs.get("device"):
        return torch.device(named)
    return call.tensors[0].device if call.tensors else torch.device("cpu")


def _is_sparse_indices(call: _Call, tensor: Tensor) -> bool:
    """Tell whether a result is the indices of a sparse tensor, which a plan does compute."""
    return bool(call.arguments) and call.arguments[0].is_sparse and tensor.dtype == torch.int64


def _is_empty_out(out: Any) -> bool:
    """Tell whether this is an empty `out=` tensor, which is resized to hold the result."""
    return isinstance(out, Tensor) and not out.numel()
