"""`chunked_loss`: the logits of a large vocabulary are formed a chunk of positions at a time, inside their loss.

A wide layer returns a placeholder that takes no memory. What only rearranges its positions, or changes its type, is
done to the layer's input instead. Cross-entropy takes it as it is, and any other use forms the logits after all.
That is the same computation until a backward pass has run, after which the layer's weights may be others.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.weak import WeakIdKeyDictionary

from oomkit.check.child.changes.change import BACKWARD, ON_GRADIENTS, Change
from oomkit.memory.analysis.report import where
from oomkit.memory.internals import base_of, in_custom_function, tree_map_only
from oomkit.memory.records.operators import tensors_in
from oomkit.memory.records.sites import Site
from oomkit.memory.tracing.lineage import WIDE
from oomkit.support.patches import Patches, pass_on, passes_through

_CHUNKS = 16
_MIN_ROWS = 32
_EDIT = (
    "split the last layer's input and the labels into chunks, and run that layer and `F.cross_entropy(..., "
    'reduction="sum")` on each under `torch.utils.checkpoint`'
)
_UNSEEN_USE = "the logits go into an autograd.Function or another thread, where they cannot be formed"
_METADATA = {"size", "dim", "numel", "__len__", "is_floating_point", "element_size"}
_ATTRIBUTES_WITH_VALUES = {"data", "T", "mT", "H", "mH", "real"}
_RESHAPES = {"view", "reshape", "flatten", "contiguous", "__getitem__"}
_SWAPS = {"transpose", "permute", "movedim"}

_History = tuple[int, list[list[tuple[int, int]]]]  # the backward passes so far, and the marks of some tensors' writes


@dataclass(eq=False)
class _Head:
    """One call of `linear(inputs, weight, bias)`, under an autocast."""

    inputs: Tensor
    weight: Tensor
    bias: Tensor | None
    autocast: torch.dtype | None
    site: Site
    history: _History  # as it was called
    is_in_a_loss: bool = False
    logits: list[weakref.ref["_Logits"]] = field(default_factory=list)  # its result, and the forms of that

    def of(self, inputs: Tensor) -> Tensor:
        """Compute the logits of some inputs."""
        with torch.autocast(inputs.device.type, self.autocast, enabled=self.autocast is not None):
            return F.linear(inputs, self.weight, self.bias)

    def form_all(self) -> None:
        """Compute every form of the logits at once, so that a write to one reaches its views and none of its copies."""
        alive = list(filter(None, (reference() for reference in self.logits)))
        with torch.inference_mode(False), torch.enable_grad():
            for logits in alive:  # each comes after its source
                if logits.make:
                    logits.values = logits.make()
        for logits in alive:
            logits.make = None


@dataclass(eq=False)
class _Logits:
    """A head's result, or a rearranged or converted form of that."""

    head: _Head
    inputs: Tensor  # [..., width], rearranged alike
    dtype: torch.dtype
    make: Callable[[], Tensor] | None  # as the script would have; None once it has
    classes_second: bool = False  # as cross-entropy takes them, and not last
    values: Tensor | None = None


class _Placeholder(torch.autograd.Function):
    """Logits without values."""

    @staticmethod
    def forward(ctx: Any, change: Change, logits: _Logits, *sources: Tensor | None) -> Tensor:
        ctx.change = change
        ctx.site = logits.head.site
        shape = *logits.inputs.shape[:-1], len(logits.head.weight)
        values = logits.inputs.new_full((), torch.nan, dtype=logits.dtype).expand(shape)
        if logits.classes_second:
            values = values.movedim(-1, 1)
        return values.detach()  # so that it is no view

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        ctx.change.stop(_UNSEEN_USE, ctx.site)


class ChunkedLoss(Change, TorchFunctionMode):
    """Keeps a wide layer's logits from being formed whole, where they go into `cross_entropy`."""

    def install(self, patches: Patches) -> None:
        self._deferred = WeakIdKeyDictionary()
        self._widths: set[torch.Size] = set()
        self._backward_passes = 0
        patches.enter_context(self)

    @passes_through
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in BACKWARD:
            self._backward_passes += 1
        if not self.applied:
            self._look(func, args, kwargs)
            return func(*args, **kwargs)

        logits = self._deferred.get(args[0]) if args and isinstance(args[0], Tensor) else None
        if logits:
            result = self._without_values(logits, func, args, kwargs)
            if result is not NotImplemented:
                return result
        if self._deferred and any(tensor in self._deferred for tensor in tensors_in([args, kwargs])):
            args, kwargs = tree_map_only(Tensor, self._formed, (args, kwargs))
        if func is F.linear and not kwargs and _is_head(*args[:2]):
            return self._defer_head(*args)
        return func(*args, **kwargs)

    @passes_through
    def _look(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Offer the change at each cross-entropy over as many classes as a wide layer has outputs."""
        if func is F.linear and not kwargs and _is_head(*args[:2]):
            self._widths.add(args[1].shape[:1])
        elif func is F.cross_entropy and args and args[0].shape[1:2] in self._widths:
            self.edit_at[self.script.here()] = _EDIT

    def _formed(self, tensor: Tensor) -> Tensor:
        """Return the real logits for a placeholder, and any other tensor as it is."""
        logits = self._deferred.get(tensor)
        if not logits:
            return tensor
        if logits.values is None:
            head = logits.head
            self._check_unchanged(head)
            if in_custom_function():
                self.stop(_UNSEEN_USE, head.site)
            self.refuse(f"the logits of {where(*head.site)} are used for more than the loss, and so are formed whole")
            head.form_all()
        return logits.values

    def _check_unchanged(self, head: _Head) -> None:
        if head.history != self._history(head.inputs, head.weight, head.bias):
            self.stop(
                f"the logits of {where(*head.site)} are used after a backward pass or a write, too late to form them"
            )

    def _history(self, *tensors: Tensor | None) -> _History:
        return self._backward_passes, [self.script.writes_to(tensor) for tensor in tensors_in(tensors)]

    def _defer_head(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        device = inputs.device.type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        head = _Head(inputs, weight, bias, autocast, self.script.here(), self._history(inputs, weight, bias))
        return self._defer(_Logits(head, inputs, autocast or inputs.dtype, lambda: head.of(inputs)))

    def _defer(self, logits: _Logits) -> Tensor:
        placeholder = _Placeholder.apply(self, logits, logits.inputs, logits.head.weight, logits.head.bias)
        self._deferred[placeholder] = logits
        logits.head.logits.append(weakref.ref(logits))
        return placeholder

    def _without_values(
        self, logits: _Logits, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Return the result of a call that does not need the logits' values, or else NotImplemented."""
        if func in ON_GRADIENTS and logits.head.is_in_a_loss:
            self.stop(f"the gradient of the logits of {where(*logits.head.site)} is asked for, which chunks never form")
        if logits.values is not None:
            return NotImplemented
        if _reads_metadata(func):
            return pass_on(func, *args, **kwargs)
        if not torch.is_grad_enabled():
            return NotImplemented
        if func is F.cross_entropy and (logits.classes_second or logits.inputs.ndim == 2):
            return self._loss(logits, args, kwargs)
        derived = _derive(logits, func, args, kwargs)
        return self._defer(derived) if derived else NotImplemented

    def _loss(self, logits: _Logits, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._check_unchanged(logits.head)
        arguments = signature(F.cross_entropy).bind(*args, **kwargs).arguments
        loss = _cross_entropy(logits, **arguments)
        if loss is not NotImplemented:
            self.edit_at[self.script.here()] = _EDIT
            logits.head.is_in_a_loss = True
        return loss


def _is_head(inputs: Tensor, weight: Tensor) -> bool:
    """Tell whether this linear layer is trained through, and widens its input as a vocabulary's does."""
    recorded = torch.is_grad_enabled() and (inputs.requires_grad or weight.requires_grad)
    return recorded and inputs.ndim > 1 and weight.ndim == 2 and len(weight) >= max(WIDE, 6 * weight.size(1))


def _reads_metadata(func: Callable[..., Any]) -> bool:
    """Tell whether this method or attribute of a tensor needs only its shape, type and the like."""
    if func.__name__ != "__get__":
        return func.__name__ in _METADATA
    attribute = getattr(func, "__self__", func)
    return getattr(attribute, "__name__", "") not in _ATTRIBUTES_WITH_VALUES


def _derive(logits: _Logits, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> _Logits | None:
    """Describe the result of a call that only converts the logits or rearranges their positions, if this is one."""
    name = func.__name__
    rest = args[1:]
    derived = replace(logits, make=lambda: func(logits.values, *rest, **kwargs))
    if name == "float":
        return replace(derived, dtype=torch.float32)
    if logits.classes_second or name not in _RESHAPES | _SWAPS or tensors_in([rest, kwargs]):
        return None

    # A trial without memory tells whether the classes stay whole, and where each position goes.
    whole = torch.empty(args[0].shape, device="meta")
    trial = pass_on(func, whole, *rest, **kwargs)
    if base_of(trial) is not whole:  # a list of indices has made a copy, or a dtype another kind of view
        return None
    if name in _SWAPS:
        classes_second = trial.ndim > 2 and trial.stride(1) == 1 and trial.movedim(1, -1).is_contiguous()
        return replace(derived, classes_second=True) if classes_second else None
    classes = len(logits.head.weight)
    if trial.ndim < 2 or trial.size(-1) != classes or trial.stride(-1) != 1:
        return None
    return replace(derived, inputs=_viewed_like(logits.inputs, trial))


def _viewed_like(inputs: Tensor, view: Tensor) -> Tensor:
    """Take the positions of the inputs [..., width] that a view [..., classes] takes of their logits."""
    classes = view.size(-1)
    width = inputs.size(-1)
    rows = inputs.contiguous()
    strides = [stride // classes * width for stride in view.stride()[:-1]]
    start = rows.storage_offset() + view.storage_offset() // classes * width
    return rows.as_strided((*view.shape[:-1], width), (*strides, 1), start)


def _cross_entropy(logits: _Logits, input: Tensor, target: Tensor, reduction: str = "mean", **options: Any) -> Any:
    """Compute `F.cross_entropy` a chunk of positions at a time. Return NotImplemented for its rare forms."""
    if target.is_floating_point() or options.get("size_average") is not None or options.get("reduce") is not None:
        return NotImplemented
    head = logits.head
    dtype = logits.dtype

    def losses(inputs: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(head.of(inputs).to(dtype), labels, reduction="none", **options)

    size = max(math.ceil(target.numel() / _CHUNKS), _MIN_ROWS)
    chunks = zip(logits.inputs.flatten(0, -2).split(size), target.flatten().split(size), strict=True)
    each = torch.cat([checkpoint(losses, *chunk, use_reentrant=False) for chunk in chunks]).view(target.shape)
    if reduction == "sum":
        return each.sum()
    if reduction != "mean":
        return each
    counted = target != options.get("ignore_index", -100)
    weight = options.get("weight")
    if weight is None:
        return each.sum() / counted.sum()
    return each.sum() / (weight[target * counted] * counted).sum()
