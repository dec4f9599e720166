"""Watching, in a real run, that no graph which `no_grad` has cut is needed after all. A plan sees only some steps."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from oomkit.check.child.changes.change import BACKWARD, Change
from oomkit.memory.internals import base_of, in_custom_function, tree_leaves
from oomkit.memory.records.sites import Site
from oomkit.support.patches import pass_on

# Their results carry no graph, whatever their input has.
_DETACHING = {Tensor.detach, Tensor.detach_, Tensor.data.__get__, Tensor.grad.__get__, torch.detach}  # type: ignore[attr-defined, union-attr]
_SHAPE_ONLY = "new_", "_like"
_FIRST_ARGUMENT_ONLY = Tensor.to, Tensor.type_as, Tensor.view_as, Tensor.expand_as, Tensor.reshape_as


class CutGraphs(TorchFunctionMode):
    """Follows the tensors that would have had a graph, from the calls that were cut to all that is made from them."""

    def __init__(self, change: Change) -> None:
        super().__init__()
        self._change = change
        self.cutting: Site | None = None  # the call that is running without its graph
        self._cut = WeakIdKeyDictionary()  # each such tensor, with that call's line

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = _graph_inputs(func, args, kwargs)
        site = next((self._cut[tensor] for tensor in inputs if tensor in self._cut), None)
        if site and func in BACKWARD:
            self._change.stop("it has cut a graph that a loss has begun to use", site)
        if self.cutting and any(tensor.requires_grad for tensor in inputs):
            site = self.cutting

        result = pass_on(func, *args, **(kwargs or {}))
        if func is Tensor.detach_:
            self._cut.pop(result, None)
        elif site and self._would_extend_graph(func):
            self._mark(tree_leaves(result), site)
            if getattr(func, "__name__", "") == "__setitem__":
                self._mark([args[0], base_of(args[0])], site)
        return result

    def _would_extend_graph(self, func: Callable[..., Any]) -> bool:
        """Tell whether, without the change, this call's result would have its inputs' graph."""
        records = self.cutting is not None or torch.is_grad_enabled() or in_custom_function()
        name = getattr(func, "__name__", "")
        takes_only_shape = any(part in name for part in _SHAPE_ONLY)
        return records and func not in _DETACHING and not takes_only_shape

    def _mark(self, values: Iterable[object], site: Site) -> None:
        for value in values:
            # A weight can be a result too, as of `weight.to(device)`.
            if isinstance(value, Tensor) and value.is_floating_point() and not isinstance(value, nn.Parameter):
                self._cut[value] = site


def _graph_inputs(func: Callable[..., Any], args: tuple[object, ...], kwargs: object) -> list[Tensor]:
    """Return the tensors whose graphs a call may extend."""
    given = args[:1] if func in _FIRST_ARGUMENT_ONLY else [args, kwargs]
    return [leaf for leaf in tree_leaves(given) if isinstance(leaf, Tensor)]
