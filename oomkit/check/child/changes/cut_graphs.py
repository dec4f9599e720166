"""Watching, in a real run, that no graph which `no_grad` has cut is needed after all. A plan sees only some steps."""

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
        given = args[:1] if func in _FIRST_ARGUMENT_ONLY else [args, kwargs]
        inputs = [leaf for leaf in tree_leaves(given) if isinstance(leaf, Tensor)]
        site = next((self._cut[tensor] for tensor in inputs if tensor in self._cut), None)
        if site and func in BACKWARD:
            self._change.stop("it has cut a graph that a loss has begun to use", site)
        if self.cutting and any(tensor.requires_grad for tensor in inputs):
            site = self.cutting
        result = pass_on(func, *args, **kwargs or {})
        name = getattr(func, "__name__", "")
        records = self.cutting or torch.is_grad_enabled() or in_custom_function()
        if func is Tensor.detach_:
            self._cut.pop(result, None)
        elif site and records and func not in _DETACHING and not any(part in name for part in _SHAPE_ONLY):
            written = [args[0], base_of(args[0])] if name == "__setitem__" else []
            for tensor in (*tree_leaves(result), *written):
                # A weight can be a result too, as of `weight.to(device)`.
                if isinstance(tensor, Tensor) and tensor.is_floating_point() and not isinstance(tensor, nn.Parameter):
                    self._cut[tensor] = site
        return result
