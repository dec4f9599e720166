"""From the allocations alive at a peak to their causes. Each is put down to the first cause that claims it."""

import math
from collections.abc import Callable, Iterator
from functools import partial

from oomkit.memory.analysis.advice import Advisor
from oomkit.memory.analysis.findings import (
    DISCARDED,
    Cause,
    Finding,
    arithmetic,
    costliest,
    evaluation_finding,
    growth_finding,
    is_like_a_cache,
    iteration_name,
)
from oomkit.memory.analysis.patterns import is_square_matrix, logits_among, remedy_for_pairs, shares_pairs
from oomkit.memory.analysis.weights import model_causes, sorted_shape, weights_among
from oomkit.memory.records.ledger import (
    GRADIENTS,
    INPUTS,
    STATE,
    STEP,
    VALIDATION,
    WEIGHTS,
    Allocation,
    Snapshot,
    total_bytes,
)
from oomkit.memory.tracing.growth import Growth
from oomkit.memory.tracing.lineage import WIDE, repeated_size
from oomkit.support.units import format_bytes

_MIN_SHARE = 0.03  # of the peak, for a finding


class Diagnosis:
    """The findings for a peak that passed the budget.

    Args:
        peak: The allocations to explain.
        budget: The bytes that it passed.
        growth: Memory that rises from one iteration to the next, if any does.
        projected: The bytes that the growth would add to the peak.
        advisor: Words the advice.
        never_backward: Whether the program is known to make no backward pass at all.
        evaluation_needs_graph: Whether its evaluation differentiates its inputs.
        only_infers: Whether it trains nothing.

    Attributes:
        findings: The causes, largest first.
        fixed_bytes: What no batch size changes: the weights, their gradients and the optimizer's state.
    """

    def __init__(
        self,
        peak: Snapshot,
        budget: int,
        growth: Growth | None,
        projected: int,
        advisor: Advisor,
        *,
        never_backward: bool,
        evaluation_needs_graph: bool,
        only_infers: bool,
    ) -> None:
        self._peak = peak
        self._budget = budget
        self._growth = growth
        self._projected = projected
        self._advisor = advisor
        self._never_backward = never_backward
        self._evaluation_needs_graph = evaluation_needs_graph
        self._only_infers = only_infers
        # In the order of their making. A refused allocation was never born, and comes last.
        self._unclaimed = sorted(peak.allocations, key=lambda allocation: allocation.born or math.inf)
        self._discarded = self._claim(lambda allocation: allocation.discarded)
        self._model = self._claim_model()
        self.fixed_bytes = total_bytes(self._model)
        self.findings = self._find_all()

    def _find_all(self) -> list[Finding]:
        # Each claims its allocations from what the earlier ones have left, and is named first if they are as large.
        found = [
            *self._discarded_models(),
            *self._unused_graphs(),
            *self._growing(),
            *self._old_graph(),
            *self._copies_of_weights(),
            *self._weights(),
            *self._multi_hot(),
            *self._pairwise(),
            *self._square_matrices(),
            *self._evaluation(),
            *self._cache(),
            *self._data_from_setup(),
            *self._activations(),
        ]
        found.sort(key=lambda finding: -finding.bytes)
        least = _MIN_SHARE * (self._peak.bytes + self._projected)
        return found[:1] + [finding for finding in found[1:] if finding.bytes >= least]

    def _claim(self, belongs: Callable[[Allocation], bool]) -> list[Allocation]:
        """Remove the allocations that pass this test from the unclaimed ones, and return them."""
        claimed = [allocation for allocation in self._unclaimed if belongs(allocation)]
        self._unclaimed = [allocation for allocation in self._unclaimed if not belongs(allocation)]
        return claimed

    def _claim_model(self) -> list[Allocation]:
        """Claim the weights, the optimizer's state, and the gradients and temporaries that are shaped like a weight."""
        shapes = {sorted_shape(weight) for weight in weights_among(self._unclaimed) if weight.trainable}

        def belongs_to_model(allocation: Allocation) -> bool:
            if allocation.owner in (WEIGHTS, STATE):
                return True
            is_from_update = allocation.phase in ("backward", "optimizer") and not allocation.pairwise
            return sorted_shape(allocation) in shapes and (allocation.owner == GRADIENTS or is_from_update)

        return self._claim(belongs_to_model)

    def _finding(self, cause: Cause, batched: bool = False) -> Finding:
        """Word a cause. A smaller batch helps one that is `batched`, unless the model alone passes the budget."""
        smaller_batch_helps = batched and self.fixed_bytes < self._budget
        return cause.to_finding(self._advisor, self._peak.phase, smaller_batch_helps)

    def _discarded_models(self) -> Iterator[Finding]:
        if allocations := self._discarded:
            text = f"{DISCARDED}, with {format_bytes(total_bytes(allocations))}."
            yield self._finding(Cause("graph_growth", text, "discarded_models", allocations, costliest(allocations)))

    def _unused_graphs(self) -> Iterator[Finding]:
        """Find the graph of a program that calls a model in training mode, and never calls `backward`."""

        def is_in_graph(allocation: Allocation) -> bool:
            return allocation.graph and allocation.phase == "forward" and not allocation.pairwise

        if not self._never_backward:
            return
        if allocations := self._claim(is_in_graph):
            shown = costliest(allocations)
            text = f"Autograd keeps activations for a backward pass that never comes, above all {arithmetic(shown)}."
            yield self._finding(Cause("grad_in_eval", text, "unused_graph", allocations, shown), batched=True)

    def _is_in_old_graph(self, allocation: Allocation) -> bool:
        return allocation.graph and allocation.iteration not in (None, self._peak.iteration)

    def _growing(self) -> Iterator[Finding]:
        """Find what the growing lines have made. Another tensor may be old too, but it is there only once."""
        growth = self._growth
        if not growth:
            return
        # If it is rebuilt, all of one iteration's tensors are among those that it keeps.
        growing = [costliest(growth.kept)] if growth.rebuilt else growth.kept
        makers = {(allocation.site, allocation.operator) for allocation in growing}
        excludes_current = not growth.rebuilt and growth.last.loop in (STEP, VALIDATION)

        def has_grown(allocation: Allocation) -> bool:
            if self._is_in_old_graph(allocation) or (growth.joined and allocation.operator in ("cat", "stack")):
                return True
            if excludes_current and allocation.iteration == self._peak.iteration:
                return False
            return (allocation.site, allocation.operator) in makers

        size = total_bytes(self._claim(has_grown)) + self._projected
        yield growth_finding(growth, self._budget, size, self._advisor, self._only_infers)

    def _old_graph(self) -> Iterator[Finding]:
        """Find the graph of an earlier iteration. Where steady growth was seen, that has claimed it already."""
        old = list(filter(self._is_in_old_graph, self._unclaimed))
        # A last output that lingers until its variable is assigned again is no graph.
        if sum(allocation.bytes > 64 for allocation in old) <= 2:
            return
        # Nor is one validation batch's graph a fault of its own: it should never have been recorded.
        iterations = {allocation.iteration for allocation in old}
        if len(iterations) == 1 and all(allocation.phase == "validation" for allocation in old):
            return
        self._claim(self._is_in_old_graph)
        shown = costliest(old)
        assert old[0].iteration  # or it would not be old
        name = iteration_name(old[0].iteration.loop, self._only_infers)
        text = f"The graph of an earlier {name} is still alive, above all {arithmetic(shown)}."
        yield self._finding(Cause("graph_growth", text, "graph_growth", old, shown, is_growth=True))

    def _copies_of_weights(self) -> Iterator[Finding]:
        """Find a copy of the weights, such as a checkpoint that was loaded onto the device and is still held."""
        weights = weights_among(self._model)
        kinds = {(weight.shape, weight.dtype) for weight in weights}

        def is_copy(allocation: Allocation) -> bool:
            is_from_forward = allocation.graph or allocation.module or allocation.cast_from
            return (allocation.shape, allocation.dtype) in kinds and not is_from_forward

        size = total_bytes(filter(is_copy, self._unclaimed))
        if weights and 2 * size >= total_bytes(weights):
            allocations = self._claim(is_copy)
            text = f"Tensors shaped like the weights are held beside them, {format_bytes(size)} in all."
            yield self._finding(Cause("frozen_table", text, "copy", allocations, costliest(allocations)))

    def _weights(self) -> Iterator[Finding]:
        awaits_collector = self._discarded or (self._growth and self._growth.in_cycle)
        if awaits_collector and self._peak.bytes - total_bytes(self._discarded) <= self._budget:
            return  # the model in use fits
        for cause in model_causes(self._model, self._peak.phase, min_bytes=_MIN_SHARE * self._peak.bytes):
            yield self._finding(cause)

    def _multi_hot(self) -> Iterator[Finding]:
        """Find wide inputs that are nearly all zeros."""
        wide_rows = {part.shape[1:] for part in self._model if len(part.shape) == 2 and part.shape[1] >= WIDE}

        def is_multi_hot(allocation: Allocation) -> bool:
            # Zeros on their way into a wide layer have not been filled in yet.
            is_unfilled = allocation.zeros and allocation.shape[1:] in wide_rows
            return (allocation.multi_hot or is_unfilled) and not repeated_size(allocation.shape)

        if allocations := self._claim(is_multi_hot):
            shown = costliest(allocations)
            text = f"The input is built dense, {arithmetic(shown)}, though nearly all of it is zeros."
            cause = Cause("dense_input", text, "dense_input", allocations, shown)
            yield self._finding(cause, batched=shown.phase != "setup")

    def _pairwise(self) -> Iterator[Finding]:
        """Find each broadcast or outer product with what was made from it, the largest first."""
        while origins := [allocation.pairwise for allocation in self._unclaimed if allocation.pairwise]:
            origin = max(origins, key=lambda allocation: allocation.bytes)
            allocations = self._claim(partial(shares_pairs, origin))
            text = f"A tensor over all pairs, {arithmetic(origin)}"
            if len(allocations) > 1:
                size = format_bytes(total_bytes(allocations))
                text += f"; with those made from it, {len(allocations)} are alive at once, {size} in all"
            cause = Cause("pairwise_tensor", f"{text}.", remedy_for_pairs(origin, allocations), allocations, origin)
            yield self._finding(cause, batched=origin.batched)

    def _square_matrices(self) -> Iterator[Finding]:
        if allocations := self._claim(is_square_matrix):
            shown = costliest(allocations)
            text = f"A dense matrix over all pairs, {arithmetic(shown)}."
            remedy = remedy_for_pairs(shown, allocations)
            yield self._finding(Cause("pairwise_tensor", text, remedy, allocations, shown))

    def _evaluation(self) -> Iterator[Finding]:
        """Find a graph that validation records for nothing."""
        if self._evaluation_needs_graph:
            return
        if graph := self._claim(lambda allocation: allocation.graph and allocation.phase == "validation"):
            yield evaluation_finding(graph, total_bytes(graph), self._advisor, self.fixed_bytes < self._budget)

    def _cache(self) -> Iterator[Finding]:
        """Find keys and values from earlier calls: a cache that was allocated whole, or passed the limit early."""

        def is_cached(allocation: Allocation) -> bool:
            is_kept = allocation.iteration != self._peak.iteration or allocation.extended_length > 0
            made_by_layer = allocation.module is not None and allocation.phase == "validation" and not allocation.graph
            return is_kept and made_by_layer and allocation.operator in ("cat", "zeros") and is_like_a_cache(allocation)

        if self._peak.phase != "validation":
            return
        if allocations := self._claim(is_cached):
            shown = costliest(allocations)
            text = f"The model's cache of keys and values, above all {arithmetic(shown)}."
            yield self._finding(Cause("kv_cache", text, "cache", allocations, shown), batched=True)

    def _data_from_setup(self) -> Iterator[Finding]:
        if allocations := self._claim(lambda allocation: allocation.owner == INPUTS and allocation.phase == "setup"):
            shown = costliest(allocations)
            text = f"Data from the set-up is held whole, above all {arithmetic(shown)}."
            yield self._finding(Cause("dense_input", text, "data", allocations, shown))

    def _activations(self) -> Iterator[Finding]:
        """Put all that is left down to one batch."""
        if not self._unclaimed:
            return
        remedy, allocations = _remedy_for_activations(self._unclaimed, self._peak.phase)
        before_backward = [allocation for allocation in allocations if allocation.phase != "backward"]
        shown = costliest(before_backward or allocations)
        text = f"One batch's activations and temporaries, above all {arithmetic(shown)}."
        cause = Cause("activations", text, remedy, allocations, shown, total_bytes(self._unclaimed))
        yield self._finding(cause, batched=True)


def _remedy_for_activations(allocations: list[Allocation], phase: str) -> tuple[str, list[Allocation]]:
    """Return the key of the remedy for a batch's allocations in this phase, and those of them that it is for."""
    if phase in ("setup", "data", "optimizer"):
        return "temporaries", allocations
    if phase == "validation":
        return "evaluation", allocations
    logits = logits_among(allocations)
    if logits and 3 * total_bytes(logits) >= total_bytes(allocations):
        return "logits", logits
    return "activations", [allocation for allocation in allocations if allocation not in logits]
