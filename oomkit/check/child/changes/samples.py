"""Whether the samples of a batch stay apart, from the operations that a module runs on two batches of different sizes.

An axis that is longer in the larger run holds the samples. No operation may work along that axis, lose it, or have it
twice. This needs no values, so it holds in a plan too.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from oomkit.memory.records.operators import Operator

Shape = tuple[int, ...]
_SIZES = {"size", "shape", "stride", "repeats", "N"}  # the arguments that may follow the size of the batch
_REARRANGE = {"transpose", "permute", "unsqueeze", "squeeze", "stack"}  # their `dim` is no axis that they work along
_ON_ANY_AXIS = {"_to_copy", "_unsafe_view", "clone", "copy_", "fill_", "repeat", "native_layer_norm"}
_ON_ANY_AXIS |= {"mm", "addmm", "bmm", "baddbmm"}  # a product over the samples loses their axis


class Step(NamedTuple):
    """One operation, without its values."""

    op: Operator
    inputs: list[Shape]  # those of its first argument come first
    operands: int  # how many tensors that argument has
    outputs: list[Shape]
    settings: dict[str, Any]  # its other arguments


class _SamplesMeet(Exception):
    pass


def where_samples_meet(small: Sequence[Step], large: Sequence[Step], rows: tuple[int, int]) -> str | None:
    """Return how the samples meet, or None if it is shown that they do not. The two runs had so many `rows`."""
    if [step.op for step in small] != [step.op for step in large]:
        return "runs other operations on a batch of another size"
    for few, many in zip(small, large, strict=True):
        try:
            _check(few, many, rows)
        except _SamplesMeet:
            return f"works across its batch, in {many.op.name}"
    return None


def _check(few: Step, many: Step, rows: tuple[int, int]) -> None:
    """Raise `_SamplesMeet` unless the operation treats each sample by itself."""
    if (len(few.inputs), len(few.outputs)) != (len(many.inputs), len(many.outputs)):
        raise _SamplesMeet
    if any(repr(few.settings[name]) != repr(many.settings[name]) for name in many.settings.keys() - _SIZES):
        raise _SamplesMeet  # such as a division by the size of the batch
    inputs = [_batch_axis(*shapes, rows) for shapes in zip(few.inputs, many.inputs, strict=True)]
    outputs = [_batch_axis(*shapes, rows) for shapes in zip(few.outputs, many.outputs, strict=True)]
    if many.op.shape_only:  # it may be the result of a pretended kernel, whose batch comes first or after the time
        is_apart = all(axis in (None, 0, 1) for axis in outputs)
    elif all(axis is None for axis in inputs):
        is_apart = True
    else:
        operands = zip(inputs[: many.operands], many.inputs, strict=False)
        keeps_axis = bool(outputs) and outputs[0] is not None
        is_apart = keeps_axis and not any(
            axis is not None and _works_along(many, axis, shape) for axis, shape in operands
        )
    if not is_apart:
        raise _SamplesMeet


def _batch_axis(few: Shape, many: Shape, rows: tuple[int, int]) -> int | None:
    if len(few) != len(many):
        raise _SamplesMeet
    axes = [axis for axis in range(len(many)) if few[axis] != many[axis]]
    if len(axes) > 1 or any(few[axis] * rows[1] != many[axis] * rows[0] for axis in axes):
        raise _SamplesMeet
    return axes[0] if axes else None


def _works_along(step: Step, axis: int, shape: Shape) -> bool:
    """Tell whether the operation may combine or reorder the entries of its first argument along this axis."""
    name, settings = step.op.name, step.settings
    if name in _REARRANGE or (name == "slice" and step.outputs[0] == shape):
        return False
    if name.startswith("index") and "indices" in settings:
        return any(settings["indices"][axis : axis + 1])
    if name == "embedding" or ("batch_norm" in name and settings.get("training") and axis != 1):
        return True
    for key in {"dim", "dims", "dimension"} & settings.keys():
        dims = [settings[key]] if isinstance(settings[key], int) else settings[key]
        return not dims or axis in [dim % len(shape) for dim in dims]
    if step.op.pointwise or step.op.view or name in _ON_ANY_AXIS or "batch_norm" in name:
        return False
    return axis != 0  # any other kernel, such as a convolution, takes its batch first
