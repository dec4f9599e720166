"""Running a program without its memory.

Small and integer operations run for real, so that lengths, ids and control flow stay right. A large result is
*unbacked*: an ordinary CPU tensor over address space that is never written, and so takes no memory and reads as zeros.
"""

import mmap
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oomkit.memory.dryrun.shapes import Result, results_in
from oomkit.memory.dryrun.values import passing_answer, stand_in
from oomkit.memory.internals import schema_of, storage_key
from oomkit.memory.records.ledger import Allocation
from oomkit.memory.records.operators import Operator, dense_parts, map_leaves, tensors_in
from oomkit.support.patches import pass_on
from oomkit.support.units import GiB, KiB, MiB, format_bytes

_LARGE_FLOATS, _LARGE_INTEGERS = 256 * KiB, 64 * MiB
_MAX_RUN_BLIND = 1 * GiB  # of inputs, for an operation whose results cannot be told ahead
_FINDS_OVERFLOW = "_amp_foreach_non_finite_check_and_unscale_"  # in a plan it finds none, or no optimizer would step
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


class Planner:
    """Skips large float operations, and returns unbacked tensors of the right shape for them."""

    def __init__(
        self, allocation_of: Callable[[Tensor], Allocation | None], warn_uncertain: Callable[[str], None]
    ) -> None:
        self._allocation_of, self._warn_uncertain = allocation_of, warn_uncertain
        self.unbacked: set[int] = set()  # the storages made for the current operation
        self.skipped = False  # whether its values went uncomputed
        self.chosen: Tensor | None = None  # its result that was given values all the same
        self.lowest = False  # whether guesses take the extreme of least memory
        self.guessed: Callable[[str], None] = lambda what: None

    def selected(self, mask: Tensor) -> int:
        """Return how many entries of a mask are set."""
        allocation = self._allocation_of(mask)
        if not allocation or not allocation.unknown:
            return int(mask.count_nonzero())
        self.skipped = True
        if allocation.sample:
            return round(mask.numel() * float(allocation.sample().bool().float().mean()))
        self._warn_uncertain("a mask depends on values that a plan does not compute, so all of it counts as set")
        self.guessed("how much of a mask is set")
        return min(mask.numel(), 1) if self.lowest else mask.numel()

    def begin(self) -> None:
        self.unbacked, self.skipped, self.chosen = set(), False, None

    def leaves_unknown(self, op: Operator, inputs: list[Allocation]) -> bool:
        """Tell whether the values of the operation that has just run are not those of a real run."""
        return op.name != _FINDS_OVERFLOW and (self.skipped or any(allocation.unknown for allocation in inputs))

    def run(self, op: Operator, args: Any, kwargs: dict[str, Any], inputs: list[Allocation], expected: Any) -> Any:
        result = self._run(op, args, kwargs, inputs, expected)
        if not inputs or not inputs[0].unknown or op.in_place:
            return result
        if isinstance(result, bool) and (passing := passing_answer()) is not None:
            return passing
        if (
            args
            and isinstance(args[0], Tensor)
            and all(one.bytes < _LARGE_INTEGERS for one in results_in(expected)[-1:])
        ):
            self.chosen = stand_in(op, args, kwargs, inputs[0], result)
        return result

    def _run(self, op: Operator, args: Any, kwargs: dict[str, Any], inputs: list[Allocation], expected: Any) -> Any:
        unbacked, unknown = (
            any(allocation.unbacked for allocation in inputs),
            any(allocation.unknown for allocation in inputs),
        )
        if op.name == "_local_scalar_dense" and unknown and args[0].is_floating_point():
            return 1.0  # a loss of 0 or NaN would end the loop or raise an alarm
        if op.name == _FINDS_OVERFLOW or (unknown and op.name == "_assert_async"):
            return None
        if unbacked and op.call.namespace == "c10d":  # only the handle of a collective is needed
            return op.call(*map_leaves(lambda part: part.new_empty(0) if isinstance(part, Tensor) else part, args))
        tensors = tensors_in([args, kwargs])
        on_meta = str(kwargs.get("device")) == "meta"
        if on_meta or any(not tensor.is_cpu for tensor in tensors) or not schema_of(op.call).returns + list(op.written):
            return pass_on(op.call, *args, **kwargs)
        if op.name == "nms" and unknown:  # on boxes that are all alike it would compare every pair
            self.skipped = True
            return torch.arange(len(args[0]))
        if op.name == "_embedding_bag_backward" and args[9]:
            return self._sparse_bag_gradient(op, args)
        if op.name == "_pack_padded_sequence" and unbacked:
            return self._packed(op, *args)
        if op.name.startswith("_sparse_coo_tensor"):
            return pass_on(op.call, *args, **kwargs)  # it only wraps its arguments
        if unbacked and any(tensor.is_sparse for tensor in tensors) and (result := self._sparse(op, args, kwargs)):
            return result[0]
        if op.in_place or expected is not None:
            results = results_in(expected)
            if not op.in_place and not any(result.bytes for result in results):
                return pass_on(op.call, *args, **kwargs)  # views and numbers
            if not (self.skipped or unbacked or any(map(_is_large, results))):
                try:
                    return _finite(pass_on(op.call, *args, **kwargs)) if unknown else pass_on(op.call, *args, **kwargs)
                except (RuntimeError, IndexError) as error:
                    # It may only have choked on stand-in values, or lack a kernel that CUDA has for this dtype.
                    if not unknown and not isinstance(error, NotImplementedError):
                        raise
            return self._skip(op, args, kwargs, expected)
        if unbacked and op.name in ("equal", "allclose"):
            return False
        if any(str(result.type) != "Tensor" for result in schema_of(op.call).returns) and not op.data_dependent:
            return pass_on(op.call, *args, **kwargs)
        if (size := sum(allocation.bytes for allocation in inputs if allocation.unbacked)) > _MAX_RUN_BLIND:
            raise NotImplementedError(f"{op.name} cannot be planned, and its {format_bytes(size)} are too much to run.")
        if unknown and op.data_dependent:
            self._warn_uncertain(f"the size of {op.name}'s result depends on values that a plan does not compute")
        elif unbacked:
            self._warn_uncertain(f"{op.name} cannot be planned, so it ran for real, on zeros")
        return pass_on(op.call, *args, **kwargs)

    def _skip(self, op: Operator, args: Any, kwargs: dict[str, Any], expected: Any) -> Any:
        self.skipped = True
        if not op.in_place:
            return map_leaves(lambda result: self._make(result) if isinstance(result, Result) else result, expected)
        targets = op.targets(args, kwargs)
        for target, result in zip(tensors_in(targets), results_in(expected), strict=False):
            if target.shape != result.shape:  # an `out=` that was to be resized
                target.set_(self._make(result).untyped_storage(), 0, result.shape, result.stride)
        returned = len(schema_of(op.call).returns)
        return None if not returned else targets[0] if returned == 1 else tuple(targets)

    def _make(self, result: Result) -> Tensor:
        if result.bytes < _LARGE_FLOATS:
            return torch.empty_strided(result.shape, result.stride, dtype=result.dtype).zero_()
        if sys.platform == "win32":
            pages = mmap.mmap(-1, result.bytes)
        else:
            pages = mmap.mmap(-1, result.bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        untouched = torch.frombuffer(pages, dtype=torch.uint8)
        self.unbacked.add(storage_key(untouched))
        return torch.empty(0, dtype=result.dtype).set_(untouched.untyped_storage(), 0, result.shape, result.stride)

    def _packed(self, op: Operator, padded: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        steps, batch_sizes = pass_on(op.call, torch.zeros(padded.shape[:2]), *rest)
        self.skipped = True
        return self._make(Result.dense((len(steps), *padded.shape[2:]), padded.dtype)), batch_sizes

    def _sparse_bag_gradient(self, op: Operator, args: Any) -> Tensor:
        gradient, ids, rows = args[0], args[1], args[6]
        self.skipped = True
        values = self._make(Result.dense((len(ids), gradient.size(1)), gradient.dtype))
        return torch.sparse_coo_tensor(ids[None].long(), values, (rows, gradient.size(1)), check_invariants=False)

    def _sparse(self, op: Operator, args: Any, kwargs: dict[str, Any]) -> tuple[Any] | None:
        """Sparse gradients have no meta kernels. Run on tables one column wide, which finds the rows, and widen."""
        tables = [tensor for tensor in tensors_in([args, kwargs]) if tensor.ndim]
        if op.name in ("mm", "addmm", "_sparse_addmm", "_to_dense"):
            self.skipped = True
            shape = (tables[-2].size(0), tables[-1].size(1)) if "mm" in op.name else tables[0].shape
            return (
                None
                if tables[-1].is_sparse and "mm" in op.name
                else (self._make(Result.dense(shape, tables[-1].dtype)),)
            )
        if any(t.shape != tables[0].shape or t.ndim != 2 or (t.is_sparse and t.dense_dim() != 1) for t in tables):
            return None
        self.skipped = True
        if op.in_place and not args[0].is_sparse:
            return (args[0],)
        narrow_args, narrow_kwargs = map_leaves(_narrow, [args, kwargs])
        result = op.call(*narrow_args, **narrow_kwargs)
        if not isinstance(result, Tensor) or result.ndim != 2:
            return (result,)
        if not result.is_sparse:
            return (self._make(Result.dense(tables[0].shape, result.dtype)),)
        if op.in_place and _entries(result) == _entries(args[0]):
            return (args[0],)
        values = self._make(Result.dense((_entries(result), tables[0].size(1)), result.dtype))
        wide = _coo(dense_parts([result])[0], values, tables[0].shape, result.is_coalesced())
        if op.in_place:
            args[0].data = wide
        return (args[0] if op.in_place else wide,)


def _finite(result: Any) -> Any:
    """A loss made from stand-in values may be NaN, and the program may check for that."""
    is_number = isinstance(result, Tensor) and not result.ndim and result.is_floating_point()
    return result.nan_to_num_(1, 1, -1) if is_number else result


def _is_large(result: Result) -> bool:
    return result.bytes >= (_LARGE_FLOATS if result.dtype.is_floating_point else _LARGE_INTEGERS)


def _entries(sparse: Tensor) -> int:
    return len(dense_parts([sparse])[1])


def _coo(indices: Tensor, values: Tensor, shape: Any, coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=coalesced, check_invariants=False)


def _narrow(value: Any) -> Any:
    if not isinstance(value, Tensor) or not value.ndim:
        return value
    if value.is_sparse:
        return _coo(
            dense_parts([value])[0],
            torch.zeros(_entries(value), 1, dtype=value.dtype),
            (len(value), 1),
            value.is_coalesced(),
        )
    return torch.zeros(len(value), 1, dtype=value.dtype)
