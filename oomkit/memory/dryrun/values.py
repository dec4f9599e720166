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
from oomkit.memory.records.operators import Args, Kwargs, Operator
from oomkit.memory.records.sites import INSTRUMENTS

Sample = Callable[[], Tensor]  # which is drawn only if it is needed
_SAMPLE_SIZE = 1024
_FACTORIES = {"rand", "randn", "randint", "ones", "zeros", "full"}
_COPIES = {"_to_copy", "clone"}
_INVALID = {"isnan", "isinf", "isposinf", "isneginf"}
_ALL_OR_ANY = {"all": torch.all, "_is_all_true": torch.all, "any": torch.any, "_is_any_true": torch.any}
# For each operator that returns indices, the position of its `dim`, and the default of that.
_CHOOSES = {
    "argmax": (1, None),
    "argmin": (1, None),
    "max": (1, None),
    "min": (1, None),
    "topk": (2, -1),
    "sort": (1, -1),
    "multinomial": (9, -1),  # it has no `dim`, so this position is past its arguments
}


def sample_of(op: Operator, args: Args, kwargs: Kwargs, inputs: list[Allocation]) -> Sample | None:
    """Return a sample of the values of an operation's one result, if they can be told without its inputs' own."""
    if op.in_place:
        return None
    if op.name in _FACTORIES:
        resized = ([_SAMPLE_SIZE] if isinstance(argument, list) else argument for argument in args)
        return _lazy(op.call, *resized, dtype=kwargs.get("dtype"))
    if not inputs or not (op.pointwise or op.name in _COPIES):
        return None
    answer = _validity(op, args)
    if answer is not None:
        return partial(torch.full, (_SAMPLE_SIZE,), answer)
    return _apply_to_samples(op, args, kwargs, inputs)


def _apply_to_samples(op: Operator, args: Args, kwargs: Kwargs, inputs: list[Allocation]) -> Sample | None:
    """Apply a pointwise operation to the samples of its inputs, if each has one."""
    samples = [allocation.sample for allocation in inputs if allocation.sample]
    tensor_count = sum(isinstance(argument, Tensor) for argument in args)
    if not len(samples) == len(inputs) == tensor_count:
        return None
    remaining = iter(samples)
    operands = [_of_view(value, next(remaining)) if isinstance(value, Tensor) else value for value in args]
    options = {name: value for name, value in kwargs.items() if name in ("dtype", "alpha")}
    return _lazy(op.call, *operands, **options)


def _of_view(view: Tensor, sample: Sample) -> Sample:
    """Return the sample in an order of the view's own, since two views of a tensor pair different entries of it."""
    if view.is_contiguous() and not view.storage_offset():
        return sample
    shift = 1 + hash((view.storage_offset(), view.stride())) % (_SAMPLE_SIZE - 1)
    return _lazy(torch.roll, sample, shift)


def _validity(op: Operator, args: Args) -> bool | None:
    """Return what a test for NaN or infinity gives on finite values, or None for any other operation.

    `isnan` and `isfinite` may arrive as comparisons: of a tensor with itself, or with infinity.
    """
    if op.name in _INVALID:
        return False
    if op.name not in ("eq", "ne"):
        return None
    if args[0] is args[1]:
        return op.name == "eq"
    if isinstance(args[1], float) and math.isinf(args[1]):
        return op.name == "ne"
    return None


def _lazy(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Sample:
    """Return a sample that calls the function on first use. Arguments that are samples are drawn then too."""
    drawn: list[Tensor] = []

    def sample() -> Tensor:
        if not drawn:
            with untraced(), torch.random.fork_rng(devices=[], device_type="cpu"):
                values = [argument() if callable(argument) else argument for argument in args]
                drawn.append(function(*values, **kwargs))
        return drawn[0]

    return sample


def fill_assumed_values(op: Operator, args: Args, kwargs: Kwargs, source: Allocation, result: Any) -> Tensor | None:
    """Give values to the result of a choice, or of `all` or `any`, over an unknown tensor. Return the choice."""
    if op.name in _ALL_OR_ANY:
        values = source.sample() if source.sample else torch.tensor([False, True])
        result.fill_(_ALL_OR_ANY[op.name](values))
    scores = args[0]
    if op.name not in _CHOOSES or not scores.is_floating_point() or not scores.ndim:
        return None
    indices = result[-1] if isinstance(result, tuple) else result
    position, default = _CHOOSES[op.name]
    dim = kwargs.get("dim", args[position] if len(args) > position else default)
    if indices.dtype != torch.int64 or not indices.numel() or dim is None:
        return None
    _spread_evenly(indices, scores, dim)
    return indices


def _spread_evenly(indices: Tensor, scores: Tensor, dim: int) -> None:
    """Fill in indices that are evenly spaced along `dim` of the scores, and shifted by one from row to row."""
    along = indices.movedim(dim, -1) if indices.ndim == scores.ndim else indices[..., None]  # [..., choices]
    rows = torch.arange(along[..., 0].numel()).view(*along.shape[:-1], 1)
    choices = along.size(-1)
    spacing = scores.size(dim) // choices
    along.copy_((rows + torch.arange(choices) * spacing) % scores.size(dim))


def non_raising_answer() -> bool | None:
    """Return the truth value that lets the program's running test pass, if the other one leads straight to a raise."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (frame.f_code.co_filename.startswith(INSTRUMENTS) or frame.f_code.co_name == "__torch_function__"):
        frame = frame.f_back
    while frame and _is_returned(frame.f_code, frame.f_lasti):  # by a helper such as `is_valid`
        frame = frame.f_back
    if frame is None:
        return None
    return _non_raising_answer_at(frame.f_code, frame.f_lasti)


@cache
def _is_returned(code: CodeType, offset: int) -> bool:
    """Tell whether the value that the instruction at this offset computes is returned at once."""
    following = (step.opname for step in dis.get_instructions(code) if step.offset > offset)
    return next((name for name in following if name not in ("PRECALL", "CALL")), None) == "RETURN_VALUE"


@cache
def _non_raising_answer_at(code: CodeType, offset: int) -> bool | None:
    steps = list(dis.get_instructions(code))
    index_of = {step.offset: index for index, step in enumerate(steps)}
    current = max(index for start, index in index_of.items() if start <= offset)
    # The truth is asked for by the jump itself, or by a call such as `.item()` just before it.
    for index, step in enumerate(steps[current : current + 3], current):
        if step.opname.startswith("POP_JUMP") and step.opname.endswith(("TRUE", "FALSE")):
            jumps_if = step.opname.endswith("TRUE")
            if _only_raises(steps, index + 1):
                return jumps_if
            if _only_raises(steps, index_of[step.argval]):
                return not jumps_if
            return None
    return None


def _only_raises(steps: list[dis.Instruction], start: int) -> bool:
    """Tell whether the bytecode from `start` on reaches a `raise` before any jump or return."""
    for step in steps[start:]:
        if step.opcode in dis.hasjrel or step.opname.startswith(("RAISE", "RETURN")):
            return step.opname == "RAISE_VARARGS"
    return False
