"""From the allocations alive at a peak to their causes. Each is put down to the first cause that claims it."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from oomkit.memory.analysis.advice import Advisor
from oomkit.memory.analysis.findings import (
    DISCARDED,
    Finding,
    arithmetic,
    costliest,
    evaluation_finding,
    finding,
    growth_finding,
    is_like_a_cache,
    total,
)
from oomkit.memory.analysis.patterns import (
    describe_companions,
    describe_other_lines,
    is_square_matrix,
    logits_among,
    remedy_for_pairs,
    vocabulary_sizes,
)
from oomkit.memory.records.ledger import GRADIENTS, INPUTS, STATE, STEP, VALIDATION, WEIGHTS, Allocation, Snapshot
from oomkit.memory.tracing.growth import Growth
from oomkit.memory.tracing.lineage import WIDE, repeated_size
from oomkit.support.units import format_bytes

_MIN_SHARE = 0.03  # of the peak, for a finding


class Diagnosis:
    """The findings for a peak that passed the budget."""

    def __init__(
        self,
        peak: Snapshot,
        budget: int,
        growth: Growth | None,
        projected: int,
        advisor: Advisor,
        unused_graphs: bool = False,
        evaluation_needs_graph: bool = False,
    ) -> None:
        self.peak, self.budget, self.growth, self.projected, self.advisor = peak, budget, growth, projected, advisor
        self._unused_graphs = unused_graphs  # whether the program is known to make no backward pass at all
        self._evaluation_needs_graph = evaluation_needs_graph
        self._left = sorted(
            peak.allocations, key=lambda allocation: allocation.born or math.inf
        )  # a refused allocation was never born
        self._discarded = self._take(lambda allocation: allocation.discarded)
        shapes = {
            tuple(sorted(allocation.shape))
            for allocation in self._left
            if allocation.owner == WEIGHTS and allocation.trainable
        }

        def is_models(allocation: Allocation) -> bool:
            like_a_weight = tuple(sorted(allocation.shape)) in shapes
            by_product = allocation.phase in ("backward", "optimizer") and not allocation.pairwise
            return allocation.owner in (WEIGHTS, STATE) or (
                like_a_weight and (allocation.owner == GRADIENTS or by_product)
            )

        self._model = self._take(is_models)
        self.fixed_bytes = total(self._model)  # what no batch size changes
        # Of causes that are equally large, the earlier is named first.
        causes = (
            self._discarded_models,
            self._never_trained,
            self._old_graphs,
            self._copies,
            self._weights,
            self._multi_hot,
            self._pairwise,
            self._evaluation,
            self._cache,
            self._rest,
        )
        found = sorted((finding for cause in causes for finding in cause()), key=lambda finding: -finding.bytes)
        least = _MIN_SHARE * (peak.bytes + projected)
        self.findings = [finding for rank, finding in enumerate(found) if finding.bytes >= least or not rank]

    def _take(self, claims: Callable[[Allocation], object]) -> list[Allocation]:
        taken = [allocation for allocation in self._left if claims(allocation)]
        self._left = [allocation for allocation in self._left if not claims(allocation)]
        return taken

    def _finding(
        self,
        kind: str,
        allocation: Allocation,
        allocations: list[Allocation],
        cause: str,
        remedy: str,
        batched: bool = False,
        **more: Any,
    ) -> Finding:
        more |= {"phase": self.peak.phase, "smaller_batch_helps": batched and self.fixed_bytes < self.budget}
        return finding(kind, allocation, allocations, cause, remedy, self.advisor, **more)

    def _discarded_models(self) -> Iterator[Finding]:
        if allocations := self._discarded:
            cause = f"{DISCARDED}, with {format_bytes(total(allocations))}."
            yield self._finding("graph_growth", costliest(allocations), allocations, cause, "discarded_models")

    def _weights(self) -> Iterator[Finding]:
        waiting = self._discarded or (self.growth and self.growth.in_cycle)
        if waiting and self.peak.bytes - total(self._discarded) <= self.budget:
            return  # the model in use fits
        by_shape: dict[tuple[int, ...], list[Allocation]] = {}
        for allocation in self._model:
            by_shape.setdefault(tuple(sorted(allocation.shape)), []).append(allocation)
        all_weights = [allocation for allocation in self._model if allocation.owner == WEIGHTS]
        vocabularies = vocabulary_sizes(all_weights)
        ordinary = []
        for sides, allocations in by_shape.items():
            weights = [allocation for allocation in allocations if allocation.owner == WEIGHTS]
            wide = len(sides) == 2 and sides[1] >= max(WIDE, 6 * sides[0])
            stands_out = weights and (wide or weights[0].table) and max(sides, default=0) not in vocabularies
            if stands_out and total(allocations) >= _MIN_SHARE * self.peak.bytes:
                yield from self._large_weight(costliest(weights), allocations, total(weights))
            else:
                ordinary += allocations
        if weights := [allocation for allocation in ordinary if allocation.owner == WEIGHTS]:
            trained = 2 * total([allocation for allocation in weights if allocation.trainable]) > total(weights)
            trained &= len(weights) < len(ordinary) or self.peak.phase != "validation"
            kind, remedy = ("dense_optimizer_state", "model") if trained else ("frozen_table", "frozen_model")
            what = "The model itself" if len(ordinary) == len(self._model) else "The rest of the model"
            cause = f"{what}: {format_bytes(total(weights))} of weights{describe_companions(ordinary)}."
            cause += describe_other_lines(weights)
            yield self._finding(kind, costliest(weights), weights, cause, remedy, bytes=total(ordinary))

    def _large_weight(self, weight: Allocation, allocations: list[Allocation], own: int) -> Iterator[Finding]:
        size, width, companions = total(allocations), max(weight.shape), describe_companions(allocations)
        if not weight.trainable:
            cause = f"A frozen table of {arithmetic(weight)} is held whole, though a batch reads few of its rows."
            yield self._finding("frozen_table", weight, allocations, cause, "frozen_table")
            return
        if weight.table:
            verb = "updated" if companions else "held"
            cause = f"The table of {width:,} rows ({arithmetic(weight)}) is {verb} whole{companions}."
            yield self._finding("dense_optimizer_state", weight, allocations, cause, "table")
            return
        if weight.multi_hot and size > own:
            cause = f"The {width:,}-wide layer ({arithmetic(weight)}) is updated whole{companions}."
            yield self._finding("dense_optimizer_state", weight, allocations, cause, "table", bytes=size - own)
            size, companions = own, ""
        cause = f"A {width:,}-wide layer has weights of {arithmetic(weight)}{companions}."
        remedy = "multi_hot_layer" if weight.multi_hot else "wide_input" if weight.shape[1] == width else "wide_output"
        yield self._finding("wide_layer", weight, allocations, cause, remedy, bytes=size)

    def _never_trained(self) -> Iterator[Finding]:
        if self._unused_graphs and (
            allocations := self._take(lambda one: one.graph and one.phase == "forward" and not one.pairwise)
        ):
            largest = arithmetic(costliest(allocations))
            cause = f"Autograd keeps activations for a backward pass that never comes, above all {largest}."
            yield self._finding(
                "grad_in_eval", costliest(allocations), allocations, cause, "unused_graph", batched=True
            )

    def _old_graphs(self) -> Iterator[Finding]:
        now, growth = self.peak.iteration, self.growth
        makers = {(allocation.site, allocation.operator) for allocation in growth.kept} if growth else set()

        def is_old(allocation: Allocation) -> bool:
            return allocation.graph and allocation.iteration not in (None, now)

        def has_grown(allocation: Allocation) -> bool:
            """Tell what the growing lines have made. Another tensor may be old too, but it is there only once."""
            assert growth
            if is_old(allocation) or (growth.joined and allocation.operator in ("cat", "stack")):
                return True
            is_current = allocation.iteration == now and not growth.rebuilt and growth.last.loop in (STEP, VALIDATION)
            return (allocation.site, allocation.operator) in makers and not is_current

        if growth:
            if growth.rebuilt:  # all of one iteration's tensors are among those that it keeps
                largest = costliest(growth.kept)
                makers = {(largest.site, largest.operator)}
            yield growth_finding(growth, self.budget, total(self._take(has_grown)) + self.projected, self.advisor)
            return
        # A last output that lingers until its variable is assigned again is no graph.
        old = [allocation for allocation in self._left if is_old(allocation)]
        # Nor is one validation batch's graph a fault of its own: it should never have been recorded.
        lingers = len({allocation.iteration for allocation in old}) == 1 and all(
            allocation.phase == "validation" for allocation in old
        )
        if sum(allocation.bytes > 64 for allocation in old) > 2 and not lingers:
            allocation, loop = costliest(self._take(is_old)), (old[0].iteration or now or ("step",))[0]
            cause = f"The graph of an earlier {loop} is still alive, above all {arithmetic(allocation)}."
            yield self._finding("graph_growth", allocation, old, cause, "graph_growth", is_growth=True)

    def _copies(self) -> Iterator[Finding]:
        """Such as a checkpoint that was loaded onto the device, and is still held."""
        weights = [allocation for allocation in self._model if allocation.owner == WEIGHTS]
        kinds = {(allocation.shape, allocation.dtype) for allocation in weights}

        def is_copy(allocation: Allocation) -> bool:
            return (
                (allocation.shape, allocation.dtype) in kinds
                and not allocation.graph
                and not allocation.module
                and not allocation.cast_from
            )

        if weights and 2 * total(list(filter(is_copy, self._left))) >= total(weights):
            allocations = self._take(is_copy)
            cause = f"Tensors shaped like the weights are held beside them, {format_bytes(total(allocations))} in all."
            yield self._finding("frozen_table", costliest(allocations), allocations, cause, "copy")

    def _multi_hot(self) -> Iterator[Finding]:
        widths = {
            allocation.shape[1:]
            for allocation in self._model
            if len(allocation.shape) == 2 and allocation.shape[1] >= WIDE
        }

        def is_multi_hot(
            allocation: Allocation,
        ) -> bool:  # zeros on their way into a wide layer have not been filled in yet
            return (
                allocation.multi_hot or (allocation.zeros and allocation.shape[1:] in widths)
            ) and not repeated_size(allocation.shape)

        if allocations := self._take(is_multi_hot):
            allocation = costliest(allocations)
            cause = f"The input is built dense, {arithmetic(allocation)}, though nearly all of it is zeros."
            yield self._finding(
                "dense_input", allocation, allocations, cause, "dense_input", allocation.phase != "setup"
            )

    def _pairwise(self) -> Iterator[Finding]:
        while origins := [allocation.pairwise for allocation in self._left if allocation.pairwise]:
            origin = max(origins, key=lambda allocation: allocation.bytes)
            side = repeated_size(origin.shape)

            def is_related(allocation: Allocation, origin: Allocation = origin, side: int | None = side) -> bool:
                return (
                    allocation.pairwise is origin
                    or origin.shape in (allocation.shape, allocation.pairwise and allocation.pairwise.shape)
                    or (side is not None and allocation.shape.count(side) > 1)
                )

            allocations = self._take(is_related)
            cause = f"A tensor over all pairs, {arithmetic(origin)}"
            if len(allocations) > 1:
                size = format_bytes(total(allocations))
                cause += f"; with those made from it, {len(allocations)} are alive at once, {size} in all"
            remedy = remedy_for_pairs(origin, allocations)
            yield self._finding("pairwise_tensor", origin, allocations, f"{cause}.", remedy, origin.batched)
        if allocations := self._take(is_square_matrix):
            allocation = costliest(allocations)
            cause = f"A dense matrix over all pairs, {arithmetic(allocation)}."
            yield self._finding(
                "pairwise_tensor", allocation, allocations, cause, remedy_for_pairs(allocation, allocations)
            )

    def _cache(self) -> Iterator[Finding]:
        """Keys and values that earlier calls have left: a cache that was allocated whole, or passed the limit early."""

        def is_cached(allocation: Allocation) -> bool:
            is_kept = allocation.iteration != self.peak.iteration or allocation.extended
            made_by_layer = allocation.module is not None and allocation.phase == "validation" and not allocation.graph
            return bool(is_kept and made_by_layer and allocation.operator in ("cat", "zeros"))

        if self.peak.phase == "validation" and (
            allocations := self._take(lambda allocation: is_cached(allocation) and is_like_a_cache(allocation))
        ):
            cause = f"The model's cache of keys and values, above all {arithmetic(costliest(allocations))}."
            yield self._finding("kv_cache", costliest(allocations), allocations, cause, "cache", batched=True)

    def _evaluation(self) -> Iterator[Finding]:
        if self._evaluation_needs_graph:
            return
        if allocations := self._take(lambda allocation: allocation.graph and allocation.phase == "validation"):
            yield evaluation_finding(allocations, total(allocations), self.advisor, self.fixed_bytes < self.budget)

    def _rest(self) -> Iterator[Finding]:
        if allocations := self._take(lambda allocation: allocation.owner == INPUTS and allocation.phase == "setup"):
            cause = f"Data from the set-up is held whole, above all {arithmetic(costliest(allocations))}."
            yield self._finding("dense_input", costliest(allocations), allocations, cause, "data")
        if not (allocations := self._left):
            return
        if self.peak.phase in ("setup", "data", "optimizer"):
            remedy = "temporaries"
        elif self.peak.phase == "validation":
            remedy = "evaluation"
        elif (logits := logits_among(allocations)) and 3 * total(logits) >= total(allocations):
            remedy, allocations = "logits", logits
        else:
            remedy, allocations = "activations", [allocation for allocation in allocations if allocation not in logits]
        allocation = costliest(
            [allocation for allocation in allocations if allocation.phase != "backward"] or allocations
        )
        cause = f"One batch's activations and temporaries, above all {arithmetic(allocation)}."
        yield self._finding(
            "activations", allocation, allocations, cause, remedy, batched=True, bytes=total(self._left)
        )
