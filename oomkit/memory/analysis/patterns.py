"""What a group of allocations looks like: a vocabulary, logits, a matrix over pairs, or a model with its state."""

from collections import Counter
from pathlib import Path

from oomkit.memory.analysis.findings import total
from oomkit.memory.records.ledger import WEIGHTS, Allocation
from oomkit.memory.records.sites import Site
from oomkit.memory.tracing.lineage import WIDE, repeated_size
from oomkit.support.units import format_bytes

_DECOMPOSITIONS = ("svd", "_qr", "eig")  # in the names of their operators


def vocabulary_sizes(weights: list[Allocation]) -> set[int]:
    """Return the lengths of the tables for which sparse gradients are no cure.

    A language model scores every row in each step, and a deep encoder has most of its weights elsewhere.
    """
    tables = [allocation for allocation in weights if allocation.table and len(allocation.shape) == 2]
    layers = [allocation for allocation in weights if allocation.multiplied and len(allocation.shape) == 2]
    deep = total([layer for layer in layers if max(layer.shape) < 6 * min(layer.shape)]) > total(tables) / 2
    scored = {layer.shape[0] for layer in layers}
    return {table.shape[0] for table in tables if deep or table.shape[0] in scored}


def logits_among(allocations: list[Allocation]) -> list[Allocation]:
    """Wide tensors that come from a model's head and its loss, and not from each of its layers."""
    wide = [allocation for allocation in allocations if len(allocation.shape) > 1 and allocation.shape[-1] >= WIDE]
    makers = Counter(
        width for width, module in {(allocation.shape[-1], allocation.module) for allocation in wide} if module
    )
    return [allocation for allocation in wide if makers[allocation.shape[-1]] <= 2]


def is_square_matrix(allocation: Allocation) -> bool:
    least = 1024 if allocation.zeros or allocation.multi_hot else WIDE
    return len(allocation.shape) == 2 and (repeated_size(allocation.shape) or 0) >= least


def remedy_for_pairs(origin: Allocation, allocations: list[Allocation]) -> str:
    operators = {allocation.operator for allocation in allocations}
    if any(word in origin.operator for word in _DECOMPOSITIONS):
        return "decomposition"
    if "_safe_softmax" in operators:  # which only the plain formula inside scaled_dot_product_attention calls
        return "unfused_attention"
    if "_softmax" in operators and len(origin.shape) > 2:
        return "attention"
    return "pairwise_tensor" if origin.pairwise else "adjacency"


def describe_other_lines(weights: list[Allocation]) -> str:
    """A teacher or a moving average is as large as the model."""
    sizes: Counter[Site] = Counter()
    for allocation in weights:
        sizes[allocation.site] += allocation.bytes
    lines = sorted(site for site, size in sizes.items() if 5 * size >= total(weights))
    return f" They are made at {', '.join(f'{Path(file).name}:{line}' for file, line in lines)}." if lines[1:] else ""


def describe_companions(allocations: list[Allocation]) -> str:
    sizes: Counter[str] = Counter()
    for allocation in allocations:
        if allocation.owner != WEIGHTS:
            sizes[allocation.owner] += allocation.bytes
    parts = [f"{format_bytes(size)} of {owner}" for owner, size in sizes.items()]
    return ", with " + " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]])) if parts else ""
