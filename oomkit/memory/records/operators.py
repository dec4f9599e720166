"""What can be told of a torch operator, and of its arguments, without running it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from oomkit.memory.internals import OpOverload, has_kernel, schema_of, sparse_parts, unbatched, wrapped_tensors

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

    def targets(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return [args[index] if index < len(args) else kwargs.get(name) for index, name in self.written]


@cache
def describe(call: OpOverload) -> Operator:
    schema, name = schema_of(call), call.overloadpacket.__name__
    written = tuple((i, a.name) for i, a in enumerate(schema.arguments) if a.alias_info and a.alias_info.is_write)
    known = call.namespace not in ("prim", "profiler")
    in_python = call.namespace == "fsdp"  # whose kernels copy into their arguments without declaring it
    return Operator(
        call,
        name,
        composite=in_python
        or (known and has_kernel(call, "CompositeImplicitAutograd") and not has_kernel(call, "CPU")),
        view=not known or call.is_view or (torch.Tag.inplace_view in call.tags and not name.startswith("resize")),
        in_place=bool(written) and all(result.alias_info for result in schema.returns),
        pointwise=torch.Tag.pointwise in call.tags or name in ELEMENTWISE_LOSSES,
        reduction=torch.Tag.reduction in call.tags,
        data_dependent=torch.Tag.dynamic_output_shape in call.tags and "ctc" not in name,
        shape_only=name.startswith("new_") or name.endswith("_like"),
        written=written,
    )


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    found = []
    for entry in value.values() if isinstance(value, dict) else value if isinstance(value, _NESTING) else ():
        if isinstance(entry, Tensor):
            found.append(entry)
        elif isinstance(entry, _NESTING):
            found += tensors_in(entry)
    return found


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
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
        if (layout := tensor.layout) is torch.strided:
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
