"""What can be told of a torch operator, and of its arguments, without running it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from oomkit.memory.internals import OpOverload, has_kernel, schema_of, sparse_parts, unbatched, wrapped_tensors

# The arguments of an operator's call.
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# These form the loss of every element before they reduce it, in a tensor that they never return.
ELEMENTWISE_LOSSES = {"mse_loss", "smooth_l1_loss", "huber_loss"}
_NESTING = list, tuple, dict


@dataclass(frozen=True, eq=False)
class Operator:
    """What the tracer needs to know of one of torch's operators."""

    call: OpOverload
    name: str
    composite: bool  # made of other operators; only inference mode lets one reach a dispatch mode
    view: bool
    in_place: bool  # returns nothing but arguments that it wrote to
    pointwise: bool
    reduction: bool
    data_dependent: bool  # the shape of its result depends on values
    shape_only: bool  # it reads no values of its arguments, as `new_zeros` does, so autograd does not record it
    written: tuple[tuple[int, str], ...]  # position and name of the arguments that it changes

    def targets(self, args: Args, kwargs: Kwargs) -> list[Any]:
        """Return the arguments of a call that the operator writes to."""
        return [args[index] if index < len(args) else kwargs.get(name) for index, name in self.written]


@cache
def describe(call: OpOverload) -> Operator:
    """Read an operator's properties from its schema and its tags."""
    schema = schema_of(call)
    name = call.overloadpacket.__name__
    written = tuple(
        (position, argument.name)
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    )
    is_bookkeeping = call.namespace in ("prim", "profiler")  # like a view, it allocates nothing
    changes_view = torch.Tag.inplace_view in call.tags and not name.startswith("resize")
    return Operator(
        call,
        name,
        composite=not is_bookkeeping and _is_composite(call),
        view=is_bookkeeping or call.is_view or changes_view,
        in_place=bool(written) and all(result.alias_info for result in schema.returns),
        pointwise=torch.Tag.pointwise in call.tags or name in ELEMENTWISE_LOSSES,
        reduction=torch.Tag.reduction in call.tags,
        data_dependent=torch.Tag.dynamic_output_shape in call.tags and "ctc" not in name,
        shape_only=name.startswith("new_") or name.endswith("_like"),
        written=written,
    )


def _is_composite(call: OpOverload) -> bool:
    if call.namespace == "fsdp":  # its kernels are in Python, and copy into their arguments without declaring it
        return True
    return has_kernel(call, "CompositeImplicitAutograd") and not has_kernel(call, "CPU")


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors in a nest of lists, tuples and dicts."""
    if isinstance(value, Tensor):
        return [value]
    if not isinstance(value, _NESTING):
        return []
    entries = value.values() if isinstance(value, dict) else value
    found = []
    for entry in entries:
        if isinstance(entry, Tensor):
            found.append(entry)
        elif isinstance(entry, _NESTING):
            found += tensors_in(entry)
    return found


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Return a copy of a nest of lists, tuples and dicts, with the function applied to each leaf."""
    if type(value) in (list, tuple):
        return type(value)(map_leaves(function, entry) for entry in value)
    if isinstance(value, dict):
        return {name: map_leaves(function, entry) for name, entry in value.items()}
    return function(value)


def is_wrapper(tensor: Tensor) -> bool:
    """Recognise a subclass that holds other tensors, as a sharded or a quantized one does."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def dense_parts(tensors: list[Tensor]) -> list[Tensor]:
    """Return the strided tensors that hold these tensors' data."""
    parts = []
    for tensor in tensors:
        layout = tensor.layout
        if layout is torch.strided:
            if is_wrapper(tensor):
                parts += dense_parts(wrapped_tensors(tensor))
            elif (inner := unbatched(tensor)) is not tensor:
                parts += dense_parts([inner])
            elif not tensor.is_meta and not is_lazy(tensor):
                parts.append(tensor)
        elif layout is torch.sparse_coo:
            parts += sparse_parts(tensor)
        elif layout in (torch.sparse_csr, torch.sparse_bsr):
            parts += tensor.crow_indices(), tensor.col_indices(), tensor.values()
        elif layout in (torch.sparse_csc, torch.sparse_bsc):
            parts += tensor.ccol_indices(), tensor.row_indices(), tensor.values()
    return parts
