"""`chunked_loss`: the logits of a large vocabulary are formed a chunk of positions at a time, inside their loss.

A wide layer returns a placeholder that takes no memory. What only rearranges its positions, or changes its type, is
done to the layer's input instead. Cross-entropy takes it as it is, and any other use forms the logits after all.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.weak import WeakIdKeyDictionary

from oomkit.check.child.changes.change import Change
from oomkit.memory.internals import tree_map_only
from oomkit.memory.records.operators import tensors_in
from oomkit.memory.tracing.lineage import WIDE
from oomkit.support.patches import Patches, pass_on, passes_through

_CHUNKS, _MIN_ROWS = 16, 32
_EDIT = (
    "split the last layer's input and the labels into chunks, and run that layer and `F.cross_entropy(..., "
    'reduction="sum")` on each under `torch.utils.checkpoint`'
)
_QUESTIONS = {"size", "dim", "numel", "__len__", "is_floating_point", "element_size"}
_ATTRIBUTES_WITH_VALUES = {"data", "T", "mT", "H", "mH", "real"}
_RESHAPES = {"view", "reshape", "flatten", "contiguous", "__getitem__"}
_SWAPS = {"transpose", "permute", "movedim"}


@dataclass
class _Logits:
    """`linear(inputs, weight, bias)` under an autocast, and then converted."""

    inputs: Tensor  # [..., width]
    weight: Tensor
    bias: Tensor | None
    autocast: torch.dtype | None
    dtype: torch.dtype
    classes_second: bool = False  # as cross-entropy takes them, and not last
    formed: Tensor | None = None

    def of(self, inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, self.autocast, enabled=self.autocast is not None):
            return F.linear(inputs, self.weight, self.bias).to(self.dtype)

    def form(self) -> Tensor:
        if self.formed is None:
            whole = self.of(self.inputs)
            whole = whole.movedim(-1, 1) if self.classes_second else whole
            if not torch.is_grad_enabled():  # a later use may need its graph
                return whole
            self.formed = whole
        return self.formed


class _Placeholder(torch.autograd.Function):
    """Logits without values. Only an `autograd.Function` of the script's own can bring a gradient here."""

    @staticmethod
    def forward(ctx: Any, logits: _Logits, *sources: Tensor | None) -> Tensor:
        ctx.logits = logits
        shape = *logits.inputs.shape[:-1], len(logits.weight)
        values = logits.inputs.new_full((), torch.nan, dtype=logits.dtype).expand(shape)
        return (values.movedim(-1, 1) if logits.classes_second else values).detach()  # so that it is no view

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        logits = ctx.logits
        rows = (gradient.movedim(1, -1) if logits.classes_second else gradient).to(logits.weight.dtype)
        flat, inputs = rows.flatten(0, -2), logits.inputs.flatten(0, -2).to(rows.dtype)
        return None, rows @ logits.weight, flat.T @ inputs, None if logits.bias is None else flat.sum(dim=0)


class ChunkedLoss(Change, TorchFunctionMode):
    """Keeps a wide layer's logits from being formed whole, where they go into `cross_entropy`."""

    def install(self, patches: Patches) -> None:
        self._deferred = WeakIdKeyDictionary()
        self._widths: set[torch.Size] = set()
        patches.enter_context(self)

    @passes_through
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.cross_entropy and args and torch.is_grad_enabled() and args[0].shape[1:2] in self._widths:
            self._edits[self.script.here()] = _EDIT
        logits = self._deferred.get(args[0]) if args and isinstance(args[0], Tensor) else None
        if logits and (result := self._without_values(logits, func, args, kwargs)) is not NotImplemented:
            return result
        if self._deferred and any(tensor in self._deferred for tensor in tensors_in([args, kwargs])):
            args, kwargs = tree_map_only(Tensor, self._formed, (args, kwargs))
        if func is F.linear and not kwargs and _is_head(*args[:2]):
            self._widths.add(args[1].shape[:1])
            if self.applied:
                inputs, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
                device = inputs.device.type
                autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
                return self._defer(_Logits(inputs, weight, bias, autocast, autocast or inputs.dtype))
        return func(*args, **kwargs)

    def _formed(self, tensor: Tensor) -> Tensor:
        return self._deferred[tensor].form() if tensor in self._deferred else tensor

    def _defer(self, logits: _Logits) -> Tensor:
        placeholder = _Placeholder.apply(logits, logits.inputs, logits.weight, logits.bias)
        self._deferred[placeholder] = logits
        return placeholder

    def _without_values(self, logits: _Logits, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the result of a call that does not need the logits' values, or else NotImplemented."""
        is_attribute = func.__name__ == "__get__"
        name = getattr(getattr(func, "__self__", func), "__name__", "") if is_attribute else func.__name__
        if name in _QUESTIONS or (is_attribute and name not in _ATTRIBUTES_WITH_VALUES):
            return pass_on(func, *args, **kwargs)
        if logits.formed is not None or not torch.is_grad_enabled():
            return NotImplemented
        if func is F.cross_entropy and (logits.classes_second or logits.inputs.ndim == 2):
            return _cross_entropy(logits, **signature(F.cross_entropy).bind(*args, **kwargs).arguments)
        if name == "float":
            return self._defer(replace(logits, dtype=torch.float32))
        if logits.classes_second or name not in _RESHAPES | _SWAPS or tensors_in([args[1:], kwargs]):
            return NotImplemented
        # A trial without memory tells whether the classes stay whole, and where each position goes.
        trial, classes = (
            pass_on(func, torch.empty(args[0].shape, device="meta"), *args[1:], **kwargs),
            len(logits.weight),
        )
        if name in _SWAPS:
            is_second = trial.ndim > 2 and trial.stride(1) == 1 and trial.movedim(1, -1).is_contiguous()
            return self._defer(replace(logits, classes_second=True)) if is_second else NotImplemented
        if trial.ndim < 2 or trial.size(-1) != classes or trial.stride(-1) != 1:
            return NotImplemented
        width, rows = logits.inputs.size(-1), logits.inputs.contiguous()
        strides = [stride // classes * width for stride in trial.stride()[:-1]]
        start = rows.storage_offset() + trial.storage_offset() // classes * width
        return self._defer(replace(logits, inputs=rows.as_strided((*trial.shape[:-1], width), (*strides, 1), start)))


def _is_head(inputs: Tensor, weight: Tensor) -> bool:
    recorded = torch.is_grad_enabled() and (inputs.requires_grad or weight.requires_grad)
    return recorded and inputs.ndim > 1 and weight.ndim == 2 and len(weight) >= max(WIDE, 6 * weight.size(1))


def _cross_entropy(logits: _Logits, input: Tensor, target: Tensor, reduction: str = "mean", **options: Any) -> Any:
    if target.is_floating_point() or options.get("size_average") is not None or options.get("reduce") is not None:
        return NotImplemented

    def losses(inputs: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits.of(inputs), labels, reduction="none", **options)

    size = max(-(-target.numel() // _CHUNKS), _MIN_ROWS)
    chunks = zip(logits.inputs.flatten(0, -2).split(size), target.flatten().split(size), strict=True)
    each = torch.cat([checkpoint(losses, *chunk, use_reentrant=False) for chunk in chunks]).view(target.shape)
    if reduction != "mean":
        return each.sum() if reduction == "sum" else each
    counted, weight = target != options.get("ignore_index", -100), options.get("weight")
    return each.sum() / (counted.sum() if weight is None else (weight[target * counted] * counted).sum())
