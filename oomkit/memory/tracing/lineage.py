"""What an operation reveals of the allocations that it reads and makes. The diagnosis rests on these marks."""

import math
from collections.abc import Sequence

from torch import Tensor

from oomkit.memory.records.ledger import ACTIVATIONS, INPUTS, WEIGHTS, Allocation
from oomkit.memory.records.operators import Operator
from oomkit.support.units import KiB

_LOOKUPS = {"embedding", "_embedding_bag", "_embedding_bag_forward_only"}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "_cdist_forward", "_euclidean_dist"}
_SCATTERS = {"index_put_", "_index_put_impl_", "index_put", "scatter_", "scatter", "scatter_add_", "index_fill_"}
_COPIES = {"_to_copy", "clone", "stack", "cat"}
_ON_LOGITS = {"_log_softmax", "_to_copy", "clone"}
WIDE = 8192  # features or classes, from which a layer is worth a finding
_MULTI_HOT_WIDTH = 2048  # columns, from which a mostly empty input is worth a finding
_SIZEABLE = 64 * KiB


def mark_inputs(op: Operator, tensors: list[Tensor], inputs: list[Allocation]) -> None:
    if not inputs:
        return
    first = inputs[0]
    if op.name in _LOOKUPS or (op.name in ("index", "index_select") and first.owner == WEIGHTS):
        first.table = True
    elif op.name in _PRODUCTS:
        multi_hot = any(allocation.multi_hot and allocation.owner != WEIGHTS for allocation in inputs)
        for weight in (allocation.cast_from or allocation for allocation in inputs):
            if weight.owner == WEIGHTS and len(weight.shape) == 2:
                weight.multiplied = True
                weight.multi_hot |= multi_hot
    elif op.name in _SCATTERS | {"fill_", "copy_"} and first.zeros:
        if op.name in _SCATTERS or tensors[0].numel() * 20 < math.prod(first.shape[-1:]):
            _mark_multi_hot(first)
    elif op.in_place:
        first.zeros = False
    if op.in_place and first.owner != WEIGHTS:
        first.batched |= any(allocation.batched for allocation in inputs)


def mark_outside_tensor(allocation: Allocation, tensor: Tensor) -> None:
    """A tensor that no operation made, such as one from NumPy. Its values are real, so they can be looked at."""
    allocation.owner, allocation.batched = INPUTS, True
    if (
        tensor.ndim
        and tensor.size(-1) >= _MULTI_HOT_WIDTH
        and tensor.is_cpu
        and tensor.is_contiguous()
        and tensor.numel()
    ):
        sample = tensor.detach().view(-1)[: 2**18]
        if 0 < int(sample.count_nonzero()) < len(sample) / 20:
            _mark_multi_hot(allocation)


def _mark_multi_hot(allocation: Allocation) -> None:
    if allocation.shape and allocation.shape[-1] >= _MULTI_HOT_WIDTH and allocation.phase != "backward":
        allocation.multi_hot, allocation.batched, allocation.owner = True, True, INPUTS


def mark_result(allocation: Allocation, op: Operator, tensors: list[Tensor], inputs: list[Allocation]) -> None:
    allocation.operator = op.name
    allocation.zeros = op.name in ("zeros", "new_zeros", "zeros_like")
    allocation.batched = any(map(_is_data, inputs)) if inputs else math.prod(allocation.shape) > 1
    if allocation.phase == "data" or (allocation.phase == "setup" and not allocation.graph):
        allocation.owner, allocation.batched = INPUTS, True
    elif allocation.graph and allocation.phase == "validation":
        allocation.owner = ACTIVATIONS
    if op.name in _COPIES and inputs:
        if inputs[0].owner == WEIGHTS and not allocation.graph:  # a layer moved to a device is still made where it was
            source = inputs[0]
            allocation.table = source.table
            if op.name == "_to_copy" or source.counted != allocation.counted:
                allocation.site, allocation.module = source.site, source.module
            if allocation.phase == "setup":
                allocation.owner, allocation.trainable = WEIGHTS, source.trainable
        elif inputs[0].owner == WEIGHTS:
            allocation.cast_from = inputs[0]
        elif inputs[0].multi_hot and inputs[0].owner != WEIGHTS:
            _mark_multi_hot(allocation)
    elif op.name == "_to_dense" or (op.name in _SCATTERS and inputs[0].zeros):
        _mark_multi_hot(allocation)
    if op.name in _ON_LOGITS and inputs and inputs[0].graph and max(allocation.shape[-1:], default=0) >= WIDE:
        # The logits are freed, but the layer that made them is the cause.
        allocation.site, allocation.module = inputs[0].site, inputs[0].module
    if op.name == "cat" and inputs and (inputs[0].operator, inputs[0].site) == ("cat", allocation.site):
        allocation.extended = _new_length(tensors[0].shape, allocation.shape)
    if allocation.bytes >= _SIZEABLE and tensors and allocation.phase != "optimizer":
        allocation.pairwise = _pairwise_origin(allocation, op, tensors, inputs)


def _new_length(before: Sequence[int], after: Sequence[int]) -> int:
    return next((new for old, new in zip(before, after, strict=False) if new > old), 0)


def compares_samples(allocation: Allocation, op: Operator, inputs: list[Allocation]) -> bool:
    """Recognise the scores of in-batch negatives: rows of data against rows of data, and not within each sample."""
    if not allocation.graph or allocation.phase != "forward" or len(inputs) != 2 or not all(map(_is_data, inputs)):
        return False
    if op.name in ("mm", "_cdist_forward", "_euclidean_dist"):
        return len(allocation.shape) == 2
    shape = allocation.shape  # [samples, samples, features], broadcast from [samples, features]
    is_square = len(shape) == 3 and shape[0] == shape[1] != shape[2]
    return op.pointwise and is_square and any(source.shape == shape[1:] for source in inputs)


def _is_data(allocation: Allocation) -> bool:
    return allocation.batched and allocation.owner != WEIGHTS


def _pairwise_origin(
    allocation: Allocation, op: Operator, tensors: list[Tensor], inputs: list[Allocation]
) -> Allocation | None:
    count = math.prod(allocation.shape)
    if origins := [source.pairwise for source in inputs if source.pairwise and _keeps_pairs(allocation, op, source)]:
        origin = max(origins, key=lambda origin: origin.bytes)
        return allocation if count >= 4 * math.prod(origin.shape) and allocation.phase != "backward" else origin
    if allocation.phase == "backward":
        return None
    # An expanded tensor has a stride of 0, and no more elements than it had before.
    largest = max(math.prod(n for n, step in zip(t.shape, t.stride(), strict=True) if step) for t in tensors)
    square = repeated_size(allocation.shape) is not None
    if op.name in _PRODUCTS:
        grew = count >= 4 * largest and (square or all(map(_is_data, inputs[-2:])))
    else:
        grew = count >= 8 * largest and (
            op.pointwise if len(tensors) > 1 else square and op.name in ("repeat", "clone")
        )
    return allocation if grew else None


def _keeps_pairs(allocation: Allocation, op: Operator, source: Allocation) -> bool:
    """A product sums the pairs away, and a small mask is not the cause of the large tensor that it is applied
    to.
    """
    side = repeated_size(source.pairwise.shape) if source.pairwise else None
    if side and allocation.shape.count(side) > 1:
        return True
    alike = 1 / 4 <= math.prod(allocation.shape) / max(math.prod(source.shape), 1) <= 4
    return alike and op.name not in _PRODUCTS and "attention" not in op.name


def repeated_size(shape: tuple[int, ...]) -> int | None:
    """Return the n of an n × n in the shape."""
    return max((size for size in shape if size >= 16 and shape.count(size) > 1), default=None)
