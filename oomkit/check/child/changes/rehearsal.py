"""Trying a module on a few samples, to show that a batch in parts is the same computation."""

import gc
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from oomkit.check.child.changes.change import Change
from oomkit.check.child.changes.samples import Step, where_samples_meet
from oomkit.check.child.changes.slots import Generator
from oomkit.check.child.changes.state import ProgramState
from oomkit.memory import internals
from oomkit.memory.records.operators import Operator, dense_parts, describe, map_leaves, tensors_in
from oomkit.support.patches import pass_on

MIN_ROWS, _MAX_ROWS = 4, 5
_SHARED = slice(1, 3)  # the rows of the smaller run: in the larger they have other places, and neighbours
_TOLERANCE, _TOLERANCE_IN_16_BITS = 2e-3, 5e-2  # of the norm. TF32 rounds float32 to 10 bits.
_RANDOM = "draws random numbers, as dropout does, and parts would draw others"
_READS = "acts on the values of its tensors, which may be those of the whole batch"
_LEAVING_TORCH = {Tensor.tolist, Tensor.numpy, Tensor.__array__}
_ON_GRADIENTS = {Tensor.register_hook, Tensor.retain_grad}

RunOn = Callable[[Callable[[Tensor], Tensor]], Any]  # calls the module on what a function takes of each batched tensor


class _Refusal(Exception):
    """Ends a rehearsal, before an operation that could not be undone."""


class _Result(NamedTuple):
    steps: list[Step]
    leaves: list[Any]
    layout: Any


def why_not_in_parts(change: Change, module: nn.Module, run_on: RunOn, arguments: Any, size: int) -> str | None:
    """Return what the module does that parts would do differently, or None if it is shown to do nothing of the kind."""
    state = ProgramState([module], arguments, change.script.locator, values=False)
    if state.has_iterator:
        return "can reach an iterator, which each part might advance"
    rows = _SHARED.stop - _SHARED.start, min(size, _MAX_ROWS)
    results = []
    for chosen in _SHARED, slice(rows[1]):
        recorder = _Recorder()
        try:
            result = recorder.rehearse(run_on, chosen)
            changed = state.changed()
        finally:
            state.restore()
            torch.clear_autocast_cache()  # its casts have lost their graphs
        if recorder.has_left_a_tensor():
            change.stop(f"{type(module).__name__} keeps a tensor of each call, in a place that cannot be put back")
        if any(isinstance(slot, Generator) for slot in changed):
            return _RANDOM
        if changed:
            return "keeps something of each call, in an attribute or through a hook"
        if result is None:
            return recorder.reason
        results.append(result)
    few, many = results
    return where_samples_meet(few.steps, many.steps, rows) or _compare(few, many, rows, change.for_real)


def _compare(few: _Result, many: _Result, rows: tuple[int, int], has_values: bool) -> str | None:
    unjoinable = "returns something that has no row for each sample"
    if few.layout != many.layout or not tensors_in(many.leaves):
        return unjoinable
    in_16_bits = any(torch.is_autocast_enabled(device) for device in ("cpu", "cuda"))
    for part, whole in zip(few.leaves, many.leaves, strict=True):
        if not isinstance(whole, Tensor):
            if whole is not None:
                return unjoinable
        elif whole.layout is not torch.strided or (part.shape[:1], whole.shape[:1]) != (rows[:1], rows[1:]):
            return unjoinable
        elif has_values and not _is_close(part, whole[_SHARED], in_16_bits):
            return "gives a sample another result beside other samples"
    return None


def _kind_of(leaf: Any) -> type | None:
    """Stand in for a result that is no tensor, and may hold some."""
    return None if leaf is None else type(leaf)


def _is_close(found: Tensor, expected: Tensor, in_16_bits: bool) -> bool:
    if not expected.is_floating_point():
        return torch.equal(found, expected)
    tolerance = _TOLERANCE_IN_16_BITS if in_16_bits or expected.itemsize <= 2 else _TOLERANCE
    found, expected = (values.float().nan_to_num(0, 0, 0) for values in (found, expected))
    return bool((found - expected).norm() <= tolerance * expected.norm())


def _selects_by_value(op: Operator, named: dict[str, Any]) -> bool:
    if op.name == "index":
        return any(index.dtype == torch.bool for index in tensors_in(named["indices"]))
    return op.data_dependent


class _Recorder(internals.EagerDispatchMode):
    """Records one run, and refuses what it could not undo: random numbers, and writes to tensors from outside."""

    def __init__(self) -> None:
        super().__init__()
        self.reason: str | None = None
        self._steps: list[Step] = []
        self._inputs: dict[int, weakref.ref[Any]] = {}  # the storages of the samples
        self._is_copying = False
        self._made: dict[int, weakref.ref[Any]] = {}  # those that the run has made
        self._carried: set[int] = set()  # those of either kind that come from the samples, or have a graph

    def rehearse(self, run_on: RunOn, rows: slice) -> _Result | None:
        """Return the run's steps and a copy of its results, or None and a `reason`."""
        try:
            with saved_tensors_hooks(lambda tensor: None, self._unpack), _Watcher(self), self:
                result = run_on(partial(self._copy, rows))
            leaves, layout = internals.tree_flatten(result)
            self._check_graph(tensors_in(leaves))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self.reason = self.reason or f"does not run on a part of its batch ({type(error).__name__})"
        if self.reason:
            return None
        copies = [leaf.detach().clone() if isinstance(leaf, Tensor) else _kind_of(leaf) for leaf in leaves]
        return _Result(self._steps, copies, layout)

    def has_left_a_tensor(self) -> bool:
        if self._any_alive():
            gc.collect()
        return self._any_alive()

    def refuse(self, reason: str) -> NoReturn:
        self.reason = self.reason or reason
        raise _Refusal

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = describe(func), kwargs or {}
        if self._is_copying:
            return func(*args, **kwargs)
        named = internals.arguments_by_name(func, args, kwargs)
        self._check(op, named, args, kwargs)
        result = pass_on(func, *args, **kwargs)
        with internals.no_function_modes():
            inputs, outputs = tensors_in(named), tensors_in(result)
            self._follow(inputs, outputs)
            settings = map_leaves(lambda value: True if isinstance(value, Tensor) else value, named)
            shapes = [[tuple(tensor.shape) for tensor in tensors] for tensors in (inputs, outputs)]
        self._steps.append(Step(op, shapes[0], len(tensors_in(args[:1])), shapes[1], settings))
        return result

    def _copy(self, rows: slice, tensor: Tensor) -> Tensor:
        """Copy some samples, with no tie to the program's graph."""
        self._is_copying = True
        part = tensor.detach()[rows].requires_grad_(tensor.requires_grad).clone()
        self._is_copying = False
        self._inputs[key := internals.storage_key(part)] = weakref.ref(part.untyped_storage())
        self._carried.add(key)
        return part

    def _any_alive(self) -> bool:
        storages = self._made | self._inputs
        return any(storages[key]() is not None for key in self._carried)

    def _check(self, op: Operator, named: dict[str, Any], args: Any, kwargs: dict[str, Any]) -> None:
        drops_nothing = any(named.get(name) == 0 for name in ("dropout", "dropout_p"))
        if torch.Tag.nondeterministic_seeded in op.call.tags and not drops_nothing:
            self.refuse(_RANDOM)
        if op.name in ("_local_scalar_dense", "equal") or _selects_by_value(op, named):
            self.refuse(_READS)
        written = op.targets(args, kwargs)
        if "batch_norm" in op.name and named.get("training"):  # which does not declare it
            written.append(named.get("running_mean"))
        with internals.no_function_modes():
            if any(internals.storage_key(tensor) not in self._made for tensor in dense_parts(tensors_in(written))):
                self.refuse("writes to its input or to a tensor of its own, as batch norm does")

    def _follow(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        sources = set(map(internals.storage_key, dense_parts(inputs)))
        carries = not sources.isdisjoint(self._carried) or any(tensor.requires_grad for tensor in inputs)
        for tensor in dense_parts(outputs):
            if (key := internals.storage_key(tensor)) not in sources:  # it may have been a freed storage's
                self._inputs.pop(key, None)
                self._made[key] = weakref.ref(tensor.untyped_storage())
                self._carried.discard(key)
            if carries and key in self._made:
                self._carried.add(key)

    def _unpack(self, nothing: None) -> NoReturn:
        self.refuse("takes gradients itself")

    def _check_graph(self, outputs: list[Tensor]) -> None:
        """An operator's gradient keeps samples apart if the operator does. Of any other, nothing is known."""
        waiting: list[Any] = [tensor.grad_fn for tensor in outputs]
        seen: set[Any] = {None}
        while waiting:
            if (node := waiting.pop()) in seen:
                continue
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
            if (function := internals.function_of(node)) is None:
                continue
            if not function.__module__.startswith("oomkit.memory"):  # a kernel of the pretended GPU
                self.refuse(f"has a backward pass of its own, in {function.__name__}")
            if getattr(getattr(node, "kernel", None), "random", False):
                self.refuse(_RANDOM)


class _Watcher(TorchFunctionMode):
    """Refuses the calls that never reach an operator."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _LEAVING_TORCH:
            self._recorder.refuse(_READS)
        if func in _ON_GRADIENTS:
            self._recorder.refuse("watches the gradient of a tensor, which would be that of a part")
        return pass_on(func, *args, **kwargs or {})
