"""The causes that lie in the model: its large tables and layers, and its weights with their gradients and state."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from oomkit.memory.analysis.findings import Cause, arithmetic, costliest
from oomkit.memory.records.ledger import WEIGHTS, Allocation, total_bytes
from oomkit.memory.records.sites import Site
from oomkit.memory.tracing.lineage import WIDE
from oomkit.support.units import format_bytes

_OBLONG = 6  # a layer with one side so many times the other is no ordinary hidden layer


def weights_among(allocations: list[Allocation]) -> list[Allocation]:
    return [allocation for allocation in allocations if allocation.owner == WEIGHTS]


def sorted_shape(allocation: Allocation) -> tuple[int, ...]:
    """Return a shape that a weight shares with its gradient and its moments, even if those are transposed."""
    return tuple(sorted(allocation.shape))


def model_causes(model: list[Allocation], phase: str, min_bytes: float) -> Iterator[Cause]:
    """Yield a cause for each table or wide layer that takes `min_bytes` or more, and one for the rest of the model.

    `model` has the weights, gradients and optimizer state that were alive at a peak in this phase.
    """
    by_shape: dict[tuple[int, ...], list[Allocation]] = {}
    for allocation in model:
        by_shape.setdefault(sorted_shape(allocation), []).append(allocation)
    vocabularies = _vocabulary_sizes(weights_among(model))
    ordinary = []
    for sides, allocations in by_shape.items():
        if _stands_out(sides, weights_among(allocations), vocabularies) and total_bytes(allocations) >= min_bytes:
            yield from _large_weight(allocations)
        else:
            ordinary += allocations
    if weights_among(ordinary):
        yield _ordinary_weights(ordinary, phase, is_whole_model=len(ordinary) == len(model))


def _vocabulary_sizes(weights: list[Allocation]) -> set[int]:
    """Return the lengths of the tables for which sparse gradients are no cure.

    A language model scores every row in each step, and a deep encoder has most of its weights elsewhere.
    """
    matrices = [weight for weight in weights if len(weight.shape) == 2]
    tables = [weight for weight in matrices if weight.table]
    layers = [weight for weight in matrices if weight.multiplied]
    hidden_layers = [layer for layer in layers if max(layer.shape) < _OBLONG * min(layer.shape)]
    is_deep = total_bytes(hidden_layers) > total_bytes(tables) / 2
    scored = {layer.shape[0] for layer in layers}
    return {table.shape[0] for table in tables if is_deep or table.shape[0] in scored}


def _stands_out(sides: tuple[int, ...], weights: list[Allocation], vocabularies: set[int]) -> bool:
    """Tell whether weights of this sorted shape are a table or a wide layer, with a cure of its own."""
    if not weights or max(sides, default=0) in vocabularies:
        return False
    is_wide = len(sides) == 2 and sides[1] >= max(WIDE, _OBLONG * sides[0])
    return is_wide or weights[0].table


def _large_weight(allocations: list[Allocation]) -> Iterator[Cause]:
    """Yield the causes for a table or a wide layer, given with its gradient and optimizer state."""
    weights = weights_among(allocations)
    weight = costliest(weights)
    width = max(weight.shape)
    companions = _describe_companions(allocations)
    if not weight.trainable:
        text = f"A frozen table of {arithmetic(weight)} is held whole, though a batch reads few of its rows."
        yield Cause("frozen_table", text, "frozen_table", allocations, weight)
        return
    if weight.table:
        verb = "updated" if companions else "held"
        text = f"The table of {width:,} rows ({arithmetic(weight)}) is {verb} whole{companions}."
        yield Cause("dense_optimizer_state", text, "table", allocations, weight)
        return
    layer = f"A {width:,}-wide layer has weights of {arithmetic(weight)}"
    remedy = _wide_layer_remedy(weight)
    companion_bytes = total_bytes(allocations) - total_bytes(weights)
    if weight.multi_hot and companion_bytes:  # the layer acts as a table, so its update has a cure of its own
        text = f"The {width:,}-wide layer ({arithmetic(weight)}) is updated whole{companions}."
        yield Cause("dense_optimizer_state", text, "table", allocations, weight, companion_bytes)
        yield Cause("wide_layer", f"{layer}.", remedy, allocations, weight, total_bytes(weights))
    else:
        yield Cause("wide_layer", f"{layer}{companions}.", remedy, allocations, weight)


def _wide_layer_remedy(weight: Allocation) -> str:
    if weight.multi_hot:
        return "multi_hot_layer"
    return "wide_input" if weight.shape[1] == max(weight.shape) else "wide_output"  # [outputs, inputs]


def _ordinary_weights(allocations: list[Allocation], phase: str, is_whole_model: bool) -> Cause:
    """Return the cause for weights of which none stands out, given with their gradients and optimizer state."""
    weights = weights_among(allocations)
    subject = "The model itself" if is_whole_model else "The rest of the model"
    text = f"{subject}: {format_bytes(total_bytes(weights))} of weights{_describe_companions(allocations)}."
    text += _describe_lines(weights)
    mostly_trainable = 2 * total_bytes(weight for weight in weights if weight.trainable) > total_bytes(weights)
    only_evaluated = len(weights) == len(allocations) and phase == "validation"
    if mostly_trainable and not only_evaluated:
        return Cause("dense_optimizer_state", text, "model", weights, costliest(weights), total_bytes(allocations))
    return Cause("frozen_table", text, "frozen_model", weights, costliest(weights), total_bytes(allocations))


def _describe_lines(weights: list[Allocation]) -> str:
    """Name the lines that each make a fifth of the weights, if several do, as with a teacher or a moving average."""
    by_site: Counter[Site] = Counter()
    for weight in weights:
        by_site[weight.site] += weight.bytes
    sites = sorted(site for site, size in by_site.items() if 5 * size >= by_site.total())
    if len(sites) < 2:
        return ""
    places = ", ".join(f"{Path(site.file).name}:{site.line}" for site in sites)
    return f" They are made at {places}."


def _describe_companions(allocations: list[Allocation]) -> str:
    """List what comes with the weights, as in `, with 1 GiB of gradients and 2 GiB of optimizer state`."""
    by_owner: Counter[str] = Counter()
    for allocation in allocations:
        if allocation.owner != WEIGHTS:
            by_owner[allocation.owner] += allocation.bytes
    if not by_owner:
        return ""
    *first, last = (f"{format_bytes(size)} of {owner}" for owner, size in by_owner.items())
    return f", with {', '.join(first)} and {last}" if first else f", with {last}"
