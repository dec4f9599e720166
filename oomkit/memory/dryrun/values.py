"""What a plan assumes of the values that it does not compute.

- Checks of validity pass: no value is NaN or infinite, and no branch that only raises is taken.
- Choices, such as an `argmax` or a `topk`, are spread evenly.
- A tensor that is drawn at random or filled with a constant is known by a sample, and so is what is made of it
  element by element.
- Any other mask is partly set. How much of it is a guess, of which a plan takes one extreme.
"""

import dis
import math
import sys
from collections.abc import Callable
from functools import cache, partial
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from oomkit.memory.internals import untraced
from oomkit.memory.records.ledger import Allocation
from oomkit.memory.records.operators import Operator
from oomkit.memory.records.sites import INSTRUMENTS

Sample = Callable[[], Tensor]  # which is drawn only if it is needed
_SAMPLE = 1024
_FACTORIES = {"rand", "randn", "randint", "ones", "zeros", "full"}
_COPIES = {"_to_copy", "clone"}
_INVALID = {"isnan", "isinf", "isposinf", "isneginf"}
_WHOLE = {"all": torch.all, "_is_all_true": torch.all, "any": torch.any, "_is_any_true": torch.any}
# For each operator that chooses, the position of its `dim`, and the default of that.
_CHOOSES = {"argmax": (1, None), "argmin": (1, None), "max": (1, None), "min": (1, None), "topk": (2, -1)}
_CHOOSES |= {"sort": (1, -1), "multinomial": (9, -1)}


def sample_of(op: Operator, args: Any, kwargs: dict[str, Any], inputs: list[Allocation]) -> Sample | None:
    """Return a sample of the values of an operation's one result, if they can be told without its inputs' own."""
    if op.name in _FACTORIES and not op.in_place:
        resized = ([_SAMPLE] if isinstance(one, list) else one for one in args)
        return _once(op.call, *resized, dtype=kwargs.get("dtype"))
    if not inputs or op.in_place or not (op.pointwise or op.name in _COPIES):
        return None
    if (verdict := _validity(op, args)) is not None:
        return partial(torch.full, (_SAMPLE,), verdict)
    samples = (allocation.sample for allocation in inputs)
    if all(allocation.sample for allocation in inputs) and len(inputs) == sum(isinstance(one, Tensor) for one in args):
        drawn = [_of_view(one, next(samples)) if isinstance(one, Tensor) else one for one in args]
        return _once(op.call, *drawn, **{name: one for name, one in kwargs.items() if name in ("dtype", "alpha")})
    return None


def _of_view(view: Tensor, sample: Any) -> Sample:
    """Return the sample in an order of the view's own, since two views of a tensor pair different entries of it."""
    if view.is_contiguous() and not view.storage_offset():
        return sample
    return _once(torch.roll, sample, 1 + hash((view.storage_offset(), view.stride())) % (_SAMPLE - 1))


def _validity(op: Operator, args: Any) -> bool | None:
    """Return the answer of a test for NaN or infinity, as `isnan` and `isfinite` make them."""
    if op.name not in ("eq", "ne"):
        return False if op.name in _INVALID else None
    if args[0] is args[1]:
        return op.name == "eq"
    return op.name == "ne" if isinstance(args[1], float) and math.isinf(args[1]) else None


def _once(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Sample:
    drawn: list[Tensor] = []

    def sample() -> Tensor:
        if not drawn:
            with untraced(), torch.random.fork_rng(devices=[], device_type="cpu"):
                drawn.append(function(*(one() if callable(one) else one for one in args), **kwargs))
        return drawn[0]

    return sample


def stand_in(op: Operator, args: Any, kwargs: dict[str, Any], source: Allocation, result: Any) -> Tensor | None:
    """Give values to the result of a choice, or of `all` or `any`, over an unknown tensor. Return the choice."""
    if op.name in _WHOLE:
        result.fill_(_WHOLE[op.name](source.sample() if source.sample else torch.tensor([False, True])))
    if op.name not in _CHOOSES or not args[0].is_floating_point() or not args[0].ndim:
        return None
    chosen = result[-1] if isinstance(result, tuple) else result
    place, default = _CHOOSES[op.name]
    dim = kwargs.get("dim", args[place] if len(args) > place else default)
    if chosen.dtype != torch.int64 or not chosen.numel() or dim is None:
        return None
    along = chosen.movedim(dim, -1) if chosen.ndim == args[0].ndim else chosen[..., None]  # [..., choices]
    rows = torch.arange(along[..., 0].numel()).view(*along.shape[:-1], 1)
    along.copy_((rows + torch.arange(along.size(-1)) * (args[0].size(dim) // along.size(-1))) % args[0].size(dim))
    return chosen


def passing_answer() -> bool | None:
    """Return the truth with which the running program's test passes, if with the other it would only raise."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (frame.f_code.co_filename.startswith(INSTRUMENTS) or frame.f_code.co_name == "__torch_function__"):
        frame = frame.f_back
    while frame and _is_returned(frame.f_code, frame.f_lasti):  # by a helper such as `is_valid`
        frame = frame.f_back
    return frame and _passing(frame.f_code, frame.f_lasti)


@cache
def _is_returned(code: CodeType, offset: int) -> bool:
    following = (step.opname for step in dis.get_instructions(code) if step.offset > offset)
    return next((name for name in following if name not in ("PRECALL", "CALL")), None) == "RETURN_VALUE"


@cache
def _passing(code: CodeType, offset: int) -> bool | None:
    steps = list(dis.get_instructions(code))
    places = {step.offset: place for place, step in enumerate(steps)}

    def only_raises(start: int) -> bool:
        ends = (
            step for step in steps[start:] if step.opcode in dis.hasjrel or step.opname.startswith(("RAISE", "RETURN"))
        )
        return next(ends, steps[-1]).opname == "RAISE_VARARGS"

    # The truth is asked for by the jump itself, or by a call such as `.item()` just before it.
    here = max(place for at, place in places.items() if at <= offset)
    for place, step in enumerate(steps[here : here + 3], here):
        if step.opname.startswith("POP_JUMP") and step.opname.endswith(("TRUE", "FALSE")):
            jumps_if = step.opname.endswith("TRUE")
            return jumps_if if only_raises(place + 1) else not jumps_if if only_raises(places[step.argval]) else None
    return None
