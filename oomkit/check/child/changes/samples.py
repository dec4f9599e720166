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
    """Raised at an operation that is not shown to treat each sample by itself."""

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
    input_axes = [_batch_axis(*shapes, rows) for shapes in zip(few.inputs, many.inputs, strict=True)]
    output_axes = [_batch_axis(*shapes, rows) for shapes in zip(few.outputs, many.outputs, strict=True)]
    if not _keeps_apart(many, input_axes, output_axes):
        raise _SamplesMeet


def _keeps_apart(step: Step, input_axes: list[int | None], output_axes: list[int | None]) -> bool:
    """Tell whether an operation keeps the samples apart, given the axis that holds them in each of its tensors."""
    if step.op.shape_only:  # it may be the result of a pretended kernel, whose batch comes first or after the time
        return all(axis in (None, 0, 1) for axis in output_axes)
    if all(axis is None for axis in input_axes):
        return True
    if not output_axes or output_axes[0] is None:
        return False
    operands = zip(input_axes[: step.operands], step.inputs, strict=False)
    return not any(_works_along(step, axis, shape) for axis, shape in operands if axis is not None)


def _batch_axis(few: Shape, many: Shape, rows: tuple[int, int]) -> int | None:
    """Return the one axis that grows in step with the batch, or None if the shape does not change."""
    if len(few) != len(many):
        raise _SamplesMeet
    axes = [axis for axis in range(len(many)) if few[axis] != many[axis]]
    if len(axes) > 1 or any(few[axis] * rows[1] != many[axis] * rows[0] for axis in axes):
        raise _SamplesMeet
    return axes[0] if axes else None


def _works_along(step: Step, axis: int, shape: Shape) -> bool:
    """Tell whether the operation may combine or reorder the entries of its first argument along this axis."""
    name = step.op.name
    if name in _REARRANGE or (name == "slice" and step.outputs[0] == shape):
        return False
    if name.startswith("index") and "indices" in step.settings:
        return any(step.settings["indices"][axis : axis + 1])
    if name == "embedding":
        return True
    if "batch_norm" in name:  # in training it averages over all but the channels
        return bool(step.settings.get("training")) and axis != 1
    named_axes = _named_axes(step, len(shape))
    if named_axes is not None:
        return axis in named_axes
    if step.op.pointwise or step.op.view or name in _ON_ANY_AXIS:
        return False
    return axis != 0  # any other kernel, such as a convolution, takes its batch first


def _named_axes(step: Step, ndim: int) -> list[int] | None:
    """Return the axes that the operation's arguments tell it to work along, or None if it has no such argument."""
    key = next((key for key in ("dim", "dims", "dimension") if key in step.settings), None)
    if key is None:
        return None
    dims = step.settings[key]
    if isinstance(dims, int):
        return [dims % ndim]
    if not dims:  # as in a sum of everything
        return list(range(ndim))
    return [dim % ndim for dim in dims]
