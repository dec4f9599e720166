"""Recording the operations of one trial call of a module, and ending it before any that could not be undone."""

import gc
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from oomkit.check.child.changes.change import ON_GRADIENTS
from oomkit.check.child.changes.samples import Step
from oomkit.memory import internals
from oomkit.memory.records.operators import Operator, dense_parts, describe, map_leaves, tensors_in
from oomkit.support.patches import pass_on

RANDOM = "draws random numbers, as dropout does, and parts would draw others"
_READS = "acts on the values of its tensors, which may be those of the whole batch"
_LEAVING_TORCH = {Tensor.tolist, Tensor.numpy, Tensor.__array__}

RunOn = Callable[[Callable[[Tensor], Tensor]], Any]  # calls the module on what a function takes of each batched tensor


class Recording(NamedTuple):
    """The steps of a call, and a copy of its results."""

    steps: list[Step]
    leaves: list[Any]
    layout: object  # of the leaves, as `tree_flatten` gives it


class _Refusal(Exception):
    """Ends a recorded call. The recorder has the reason."""

    pass


def _selects_by_value(op: Operator, named: dict[str, Any]) -> bool:
    if op.name == "index":
        return any(index.dtype == torch.bool for index in tensors_in(named["indices"]))
    return op.data_dependent


class Recorder(internals.EagerDispatchMode):
    """Records one run, and refuses what it could not undo: random numbers, and writes to tensors from outside."""

    def __init__(self, on_meta: bool) -> None:
        super().__init__()
        self._on_meta = on_meta  # then the samples have no values, and take no memory
        self.reason: str | None = None
        self._steps: list[Step] = []
        self._inputs: dict[int, weakref.ref[Any]] = {}  # the storages of the samples
        self._is_copying = False
        self._made: dict[int, weakref.ref[Any]] = {}  # those that the run has made
        self._carried: set[int] = set()  # those of either kind that come from the samples, or have a graph

    def record(self, run_on: RunOn, rows: slice) -> Recording | None:
        """Return the run's steps and a copy of its results, or None and a `reason`."""
        try:
            with saved_tensors_hooks(lambda tensor: None, self._unpack), _Watcher(self), self:
                result = run_on(partial(self._copy, rows))
            leaves, layout = internals.tree_flatten(result)
            self._check_graph(tensors_in(leaves))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            if self.reason is None:
                self.reason = f"does not run on a part of its batch ({type(error).__name__})"
        if self.reason:
            return None
        copies = [leaf.detach().clone() if isinstance(leaf, Tensor) else _kind_of(leaf) for leaf in leaves]
        return Recording(self._steps, copies, layout)

    def has_left_a_tensor(self) -> bool:
        """Tell whether the program still holds a tensor that came from the samples, or has the call's graph."""
        if self._any_alive():
            gc.collect()
        return self._any_alive()

    def refuse(self, reason: str) -> NoReturn:
        """End the call. The first reason stands, even if the module catches the error."""
        if self.reason is None:
            self.reason = reason
        raise _Refusal

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_copying:
            return func(*args, **kwargs)
        op = describe(func)
        named = internals.arguments_by_name(func, args, kwargs)
        self._check(op, named, args, kwargs)
        with internals.no_function_modes():
            if self._on_meta and any(tensor.is_meta for tensor in tensors_in(named)):
                args, kwargs = map_leaves(_on_meta, [args, kwargs])

        result = pass_on(func, *args, **kwargs)
        with internals.no_function_modes():
            inputs = tensors_in(named)
            outputs = tensors_in(result)
            self._follow(inputs, outputs)
            step = Step(
                op,
                inputs=[tuple(tensor.shape) for tensor in inputs],
                operands=len(tensors_in(args[:1])),
                outputs=[tuple(tensor.shape) for tensor in outputs],
                settings=map_leaves(lambda value: True if isinstance(value, Tensor) else value, named),
            )
        self._steps.append(step)
        return result

    def _copy(self, rows: slice, tensor: Tensor) -> Tensor:
        """Copy some samples, with no tie to the program's graph."""
        self._is_copying = True
        source = _on_meta(tensor) if self._on_meta else tensor.detach()
        part = source[rows].requires_grad_(tensor.requires_grad).clone()
        self._is_copying = False
        key = internals.storage_key(part)
        self._inputs[key] = weakref.ref(part.untyped_storage())
        self._carried.add(key)
        return part

    def _any_alive(self) -> bool:
        storages = self._made | self._inputs
        return any(storages[key]() is not None for key in self._carried)

    def _check(self, op: Operator, named: dict[str, Any], args: Any, kwargs: dict[str, Any]) -> None:
        """Refuse an operation that could not be undone, or whose effect depends on the whole batch."""
        drops_nothing = any(named.get(name) == 0 for name in ("dropout", "dropout_p"))
        if torch.Tag.nondeterministic_seeded in op.call.tags and not drops_nothing:
            self.refuse(RANDOM)
        if op.name in ("_local_scalar_dense", "equal") or _selects_by_value(op, named):
            self.refuse(_READS)
        if named.get("scale_grad_by_freq"):
            self.refuse("scales its gradients by counts over the whole batch")
        written = op.targets(args, kwargs)
        if "batch_norm" in op.name and named.get("training"):  # which does not declare it
            written.append(named.get("running_mean"))
        with internals.no_function_modes():
            if any(internals.storage_key(tensor) not in self._made for tensor in dense_parts(tensors_in(written))):
                self.refuse("writes to its input or to a tensor of its own, as batch norm does")

    def _follow(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Note the storages that an operation has made, and which of them come from the samples."""
        sources = set(map(internals.storage_key, dense_parts(inputs)))
        carries = not sources.isdisjoint(self._carried) or any(tensor.requires_grad for tensor in inputs)
        for tensor in dense_parts(outputs):
            key = internals.storage_key(tensor)
            if key not in sources:  # a new storage, whose key may have been a freed one's
                self._inputs.pop(key, None)
                self._made[key] = weakref.ref(tensor.untyped_storage())
                self._carried.discard(key)
            if carries and key in self._made:
                self._carried.add(key)

    def _unpack(self, nothing: None) -> NoReturn:
        self.refuse("takes gradients itself")

    def _check_graph(self, outputs: list[Tensor]) -> None:
        """Refuse a graph that may mix the samples on the way back.

        An operator's gradient keeps samples apart if the operator does. Of any other, nothing is known.
        """
        results = {(tensor.grad_fn, tensor.output_nr) for tensor in outputs if tensor.grad_fn}
        waiting = [tensor.grad_fn for tensor in outputs]
        seen = set()
        while waiting:
            node = waiting.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
            if not results.isdisjoint(node.next_functions):
                self.refuse("returns a tensor that another of its results is made from, a tie that joining would cut")
            function = internals.function_of(node)
            if function is None:
                continue
            if not function.__module__.startswith("oomkit.memory"):  # a kernel of the pretended GPU
                self.refuse(f"has a backward pass of its own, in {function.__name__}")
            if getattr(getattr(node, "kernel", None), "random", False):
                self.refuse(RANDOM)


class _Watcher(TorchFunctionMode):
    """Refuses the calls that never reach an operator."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _LEAVING_TORCH:
            self._recorder.refuse(_READS)
        if func in ON_GRADIENTS:
            self._recorder.refuse("watches the gradient of a tensor, which would be that of a part")
        return pass_on(func, *args, **(kwargs or {}))


def _kind_of(leaf: object) -> type | None:
    """Stand in for a result that is no tensor, and may hold some."""
    return None if leaf is None else type(leaf)


def _on_meta(value: Any) -> Any:
    if isinstance(value, Tensor) and not value.is_meta:
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value
