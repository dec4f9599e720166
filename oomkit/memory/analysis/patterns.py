"""What a group of activations looks like: logits, or a matrix over pairs."""

from collections import Counter

from oomkit.memory.records.ledger import Allocation
from oomkit.memory.tracing.lineage import WIDE, repeated_size

_DECOMPOSITIONS = ("svd", "_qr", "eig")  # in the names of their operators


def logits_among(allocations: list[Allocation]) -> list[Allocation]:
    """Return the wide tensors that come from a model's head and its loss, and not from each of its layers."""
    wide = [allocation for allocation in allocations if len(allocation.shape) > 1 and allocation.shape[-1] >= WIDE]
    makers = {(allocation.shape[-1], allocation.module) for allocation in wide if allocation.module}
    modules_by_width = Counter(width for width, _ in makers)
    return [allocation for allocation in wide if modules_by_width[allocation.shape[-1]] <= 2]


def is_square_matrix(allocation: Allocation) -> bool:
    """Recognise a large n × n matrix. One that is mostly zeros counts from a smaller n."""
    least = 1024 if allocation.zeros or allocation.multi_hot else WIDE
    side = repeated_size(allocation.shape) or 0
    return len(allocation.shape) == 2 and side >= least


def shares_pairs(origin: Allocation, allocation: Allocation) -> bool:
    """Tell whether an allocation is over the same pairs as the broadcast or product `origin`."""
    if allocation.shape == origin.shape:
        return True
    if allocation.pairwise and allocation.pairwise.shape == origin.shape:
        return True
    side = repeated_size(origin.shape)
    return side is not None and allocation.shape.count(side) > 1


def remedy_for_pairs(origin: Allocation, allocations: list[Allocation]) -> str:
    """Return the key of the remedy for a tensor over pairs, judging by the operators that made it and the others."""
    operators = {allocation.operator for allocation in allocations}
    if any(word in origin.operator for word in _DECOMPOSITIONS):
        return "decomposition"
    if "_safe_softmax" in operators:  # which only the plain formula inside scaled_dot_product_attention calls
        return "unfused_attention"
    if "_softmax" in operators and len(origin.shape) > 2:
        return "attention"
    return "pairwise_tensor" if origin.pairwise else "adjacency"
