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
_PARTIAL_WRITES = _SCATTERS | {"fill_", "copy_"}
_ON_LOGITS = {"_log_softmax", "_to_copy", "clone"}
WIDE = 8192  # features or classes, from which a layer is worth a finding
_MULTI_HOT_WIDTH = 2048  # columns, from which a mostly empty input is worth a finding
_MULTI_HOT_SPARSITY = 20  # fewer than one in so many of its entries are set
_MIN_PAIRWISE = 64 * KiB


def mark_inputs(op: Operator, tensors: list[Tensor], inputs: list[Allocation]) -> None:
    """Mark what an operation shows of its inputs: that they are tables, layers' weights, multi-hot rows or data."""
    if not inputs:
        return
    first = inputs[0]
    if op.name in _LOOKUPS or (op.name in ("index", "index_select") and first.owner == WEIGHTS):
        first.table = True
    elif op.name in _PRODUCTS:
        _mark_multiplied_weights(inputs)
    elif op.name in _PARTIAL_WRITES and first.zeros:
        row_length = math.prod(first.shape[-1:])
        if op.name in _SCATTERS or tensors[0].numel() * _MULTI_HOT_SPARSITY < row_length:
            _mark_multi_hot(first)
    elif op.in_place:
        first.zeros = False
    if op.in_place and first.owner != WEIGHTS:
        first.batched |= any(allocation.batched for allocation in inputs)


def _mark_multiplied_weights(operands: list[Allocation]) -> None:
    multi_hot = any(operand.multi_hot and operand.owner != WEIGHTS for operand in operands)
    for operand in operands:
        weight = operand.cast_from or operand
        if weight.owner == WEIGHTS and len(weight.shape) == 2:
            weight.multiplied = True
            weight.multi_hot |= multi_hot


def mark_outside_tensor(allocation: Allocation, tensor: Tensor) -> None:
    """Mark a tensor that no operation made, such as one from NumPy. Its values are real, so they can be looked at."""
    _mark_as_input(allocation)
    is_wide = tensor.ndim > 0 and tensor.size(-1) >= _MULTI_HOT_WIDTH
    if is_wide and tensor.is_cpu and tensor.is_contiguous() and tensor.numel():
        sample = tensor.detach().view(-1)[: 2**18]
        if 0 < int(sample.count_nonzero()) < len(sample) / _MULTI_HOT_SPARSITY:
            _mark_multi_hot(allocation)


def _mark_as_input(allocation: Allocation) -> None:
    allocation.owner = INPUTS
    allocation.batched = True


def _mark_multi_hot(allocation: Allocation) -> None:
    if allocation.shape and allocation.shape[-1] >= _MULTI_HOT_WIDTH and allocation.phase != "backward":
        allocation.multi_hot = True
        _mark_as_input(allocation)


def mark_result(allocation: Allocation, op: Operator, tensors: list[Tensor], inputs: list[Allocation]) -> None:
    """Mark a new allocation with what follows from the operation that makes it, and from that operation's inputs."""
    allocation.operator = op.name
    allocation.zeros = op.name in ("zeros", "new_zeros", "zeros_like")
    _mark_owner(allocation, inputs)
    if not inputs:
        return
    source = inputs[0]
    if op.name in _COPIES:
        _mark_copy(allocation, op, source)
    elif op.name == "_to_dense" or (op.name in _SCATTERS and source.zeros):
        _mark_multi_hot(allocation)
    if op.name in _ON_LOGITS and source.graph and max(allocation.shape[-1:], default=0) >= WIDE:
        _inherit_blame(allocation, source)  # the logits are freed, but the layer that made them is the cause
    if op.name == "cat" and source.operator == "cat" and source.site == allocation.site:
        allocation.extended_length = _new_length(tensors[0].shape, allocation.shape)
    if allocation.bytes >= _MIN_PAIRWISE and allocation.phase != "optimizer":
        allocation.pairwise = _pairwise_origin(allocation, op, tensors, inputs)


def _mark_owner(allocation: Allocation, inputs: list[Allocation]) -> None:
    """Mark whether a result comes from data, and set its owner where the phase tells that."""
    if inputs:
        allocation.batched = any(map(_is_data, inputs))
    else:
        allocation.batched = math.prod(allocation.shape) > 1
    if allocation.phase == "data" or (allocation.phase == "setup" and not allocation.graph):
        _mark_as_input(allocation)
    elif allocation.graph and allocation.phase == "validation":
        allocation.owner = ACTIVATIONS


def _mark_copy(allocation: Allocation, op: Operator, source: Allocation) -> None:
    if source.owner != WEIGHTS:
        if source.multi_hot:
            _mark_multi_hot(allocation)
        return
    if allocation.graph:
        allocation.cast_from = source
        return
    allocation.table = source.table
    if op.name == "_to_copy" or source.counted != allocation.counted:
        _inherit_blame(allocation, source)  # a layer moved to a device is still made where it was
    if allocation.phase == "setup":
        allocation.owner = WEIGHTS
        allocation.trainable = source.trainable


def _inherit_blame(allocation: Allocation, source: Allocation) -> None:
    allocation.site = source.site
    allocation.module = source.module


def _new_length(before: Sequence[int], after: Sequence[int]) -> int:
    """Return the new length of the first axis that has grown, or 0."""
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
    """Return the broadcast or outer product that a result descends from. That may be the result itself."""
    in_backward = allocation.phase == "backward"
    origins = [source.pairwise for source in inputs if source.pairwise and _keeps_pairs(allocation, op, source)]
    if origins:
        origin = max(origins, key=lambda origin: origin.bytes)
        is_far_larger = math.prod(allocation.shape) >= 4 * math.prod(origin.shape)
        return allocation if is_far_larger and not in_backward else origin
    if not in_backward and _forms_pairs(allocation, op, tensors, inputs):
        return allocation
    return None


def _forms_pairs(allocation: Allocation, op: Operator, tensors: list[Tensor], inputs: list[Allocation]) -> bool:
    """Tell whether a result is a product, a broadcast or a repetition that is far larger than each of its inputs."""
    count = math.prod(allocation.shape)
    largest_input = max(map(_stored_elements, tensors))
    is_square = repeated_size(allocation.shape) is not None
    if op.name in _PRODUCTS:
        return count >= 4 * largest_input and (is_square or all(map(_is_data, inputs[-2:])))
    if count < 8 * largest_input:
        return False
    if len(tensors) > 1:
        return op.pointwise
    return is_square and op.name in ("repeat", "clone")


def _stored_elements(tensor: Tensor) -> int:
    # An expanded tensor has a stride of 0, and no more elements than it had before.
    return math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)


def _keeps_pairs(allocation: Allocation, op: Operator, source: Allocation) -> bool:
    """Tell whether a result still has the pairs of this pairwise input.

    A product sums the pairs away, and a small mask is not the cause of the large tensor that it is applied to.
    """
    side = repeated_size(source.pairwise.shape) if source.pairwise else None
    if side and allocation.shape.count(side) > 1:
        return True
    ratio = math.prod(allocation.shape) / max(math.prod(source.shape), 1)
    return 1 / 4 <= ratio <= 4 and op.name not in _PRODUCTS and "attention" not in op.name


def repeated_size(shape: tuple[int, ...]) -> int | None:
    """Return the n of an n × n in the shape."""
    return max((size for size in shape if size >= 16 and shape.count(size) > 1), default=None)
