"""A program's way through its phases, steps and validation batches, and the memory that grows along it."""

import weakref
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from oomkit.memory.internals import untraced
from oomkit.memory.records.ledger import (
    ACTIVATIONS,
    STEP,
    TEMPORARIES,
    VALIDATION,
    WEIGHTS,
    Allocation,
    Iteration,
    total_bytes,
)
from oomkit.memory.records.sites import Site
from oomkit.memory.tracing.collector import Collector
from oomkit.memory.tracing.growth import CURVES_TO_SEE_GROWTH, Growth, Join, find_kept, find_rebuilt, kept_from
from oomkit.memory.tracing.keeper import Keeper, find_keeper
from oomkit.memory.tracing.storages import Storages

_REMEMBERED = 8  # iterations of a loop, besides its first


@dataclass
class _History:
    """The first and the latest iterations of one loop."""

    iterations: list[Iteration] = field(default_factory=list)
    levels: deque[int] = field(default_factory=lambda: deque(maxlen=_REMEMBERED + 1))  # the live bytes as each ended
    curves: deque[list[int]] = field(default_factory=lambda: deque(maxlen=CURVES_TO_SEE_GROWTH))  # in a plan


class Iterations:
    """Follows the training steps and validation batches, and looks for growth across them."""

    def __init__(self, storages: Storages) -> None:
        self.storages = storages
        self.ledger = storages.ledger
        self.announced = False  # whether the loop reports its phases itself, as Lightning's does to a callback
        self.is_open = False  # whether an iteration is under way
        self.traced: Counter[str] = Counter()  # the iterations of each loop
        self.totals: dict[str, int | None] = {STEP: None, VALIDATION: None}  # the length of each loop, if announced
        self.skipped = False  # whether any iteration went untraced
        self.later_steps = 0  # traced after that
        self.growth: dict[str, Growth] = {}  # the latest of each loop
        self.validation_graph: list[Allocation] = []  # the largest graph that a validation batch has made
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()  # that have stepped
        self.has_optimizer = False  # whether one is known to have been built
        self.recomputes = False  # whether modules have run inside a backward pass, as under a checkpoint
        self.collector: Collector | None = None
        self.limits: dict[Site, tuple[int, int]] = {}  # the id of a container that this line trims, and to what length
        self._worst_past: Growth | None = None
        self._chained_at: Site | None = None  # the line that has tied this iteration's graph to an earlier one
        self._keepers: dict[tuple[Site, bool], tuple[Keeper, int]] = {}  # and when it was found; a search is slow
        self._history = {STEP: _History(), VALIDATION: _History()}
        storages.before_device = self._move_to_host

    @property
    def only_infers(self) -> bool:
        """Tell whether the program runs models and trains none, so that it has nothing to validate."""
        return not (self.announced or self.has_optimizer or self.traced[STEP])

    def _move_to_host(self) -> None:
        """Put the peak and the growth so far down to the host, as a device comes into use."""
        growth = self.worst_growth
        projected_peak = growth.final_peak if growth and self.storages.plan else 0
        self.storages.host.peak = max(self.ledger.highest, projected_peak)
        self.growth = {}
        self._worst_past = None

    def enter(self, phase: str) -> None:
        """Switch to a phase, unless it is the current one."""
        if phase != self.ledger.phase:
            self.storages.count_deferred()
            self.close_phase()
            self.ledger.phase = phase

    def close_phase(self) -> None:
        """End a phase, and give owners to what it leaves alive. Only now does it show what that was for."""
        if self.ledger.phase == "forward":
            for allocation in list(self.ledger.live):
                if allocation.owner == TEMPORARIES and allocation.phase == "forward":
                    allocation.owner = ACTIVATIONS
        elif self.ledger.phase in ("setup", "backward", "optimizer"):
            self.storages.label_model(self.optimizers)
        self.ledger.close_segment()

    def begin(self, loop: str, number: int | None = None) -> None:
        """Begin a training step or a validation batch. Without a `number`, it follows on from the loop's last."""
        previous = self.ledger.iteration
        self.enter("forward" if loop == STEP else "validation")
        self.ledger.close_segment()
        self.end()
        iterations = self._history[loop].iterations
        follows_step = previous is not None and previous.loop == STEP
        if loop == VALIDATION and (number == 1 or (number is None and follows_step)):  # a new validation pass
            iterations.clear()
        self.traced[loop] += 1
        if iterations:
            iteration = Iteration(loop, number or iterations[-1].number + 1, run=iterations[0].run)
        else:
            iteration = Iteration(loop, number or 1, run=self.traced[loop])
        iterations.append(iteration)
        del iterations[1:-_REMEMBERED]
        self.ledger.begin_iteration(iteration)
        self.is_open = True
        self._chained_at = None
        if self.collector:
            self.collector.iteration_begins()

    def end(self) -> None:
        """End the iteration under way, if there is one, and look for growth."""
        ledger = self.ledger
        if not self.is_open or ledger.iteration is None:
            return
        self.is_open = False
        self.validation_graph = max(self.validation_graph, ledger.validation_graph, key=total_bytes)
        loop = ledger.iteration.loop
        history = self._history[loop]
        history.levels.append(ledger.bytes)
        if self.storages.plan:
            history.curves.append(list(ledger.curve))
        chained = self._chained_at is not None
        found = find_kept(ledger, history.iterations, history.levels, self.totals[loop], chained)
        if not found:
            found = find_rebuilt(ledger, history.iterations, history.curves)
        known = self.growth.get(loop)
        if found:
            self._record_growth(loop, found, known)
        elif known and known.rebuilt and not known.total_iterations and ledger.iteration_peak <= known.peak:
            del self.growth[loop]  # a sliding window is full

    def _record_growth(self, loop: str, found: Growth, known: Growth | None) -> None:
        """Make `found` the loop's latest growth, in place of the `known` one."""
        self._explain(found)
        if self.collector and not found.rebuilt:
            lifetime = self.collector.lifetime(found.kept)
            if lifetime:
                found.in_cycle = True
                found.stops_at = lifetime
        if known:
            if known.total_iterations or found.peak < known.peak:
                self._worst_past = _worst(self._worst_past, known)
            if known.rebuilt and found.rebuilt and self.is_recent(known) and found.peak > known.peak:
                found.streak = known.streak + found.last.number - known.last.number
        self.growth[loop] = found

    def add_leak(self, growth: Growth) -> None:
        """Record growth that does not follow the steps or the validation batches."""
        if not growth.in_cycle:
            self._explain(growth)
        self._worst_past = _worst(self._worst_past, growth)

    def _explain(self, growth: Growth) -> None:
        """Find out what keeps the growing memory."""
        largest = max(growth.kept, key=lambda allocation: allocation.bytes)
        made_at = largest.site
        if growth.rebuilt and not growth.collected:
            growth.kept_at = made_at
            return
        # A graph may hang from a scalar. Without one, what matters is what is large.
        kept = {allocation for allocation in growth.kept if growth.graph or 8 * allocation.bytes >= largest.bytes}
        key = made_at, growth.graph
        if key not in self._keepers:
            self._keepers[key] = self.keeper_of(kept, made_at, growth.graph), growth.last.number
        keeper, found_in = self._keepers[key]
        growth.kept_at = keeper.site or self._chained_at
        growth.is_view = keeper.is_view
        if keeper.iterations_left is not None and not self._chained_at:
            growth.stops_at = found_in + keeper.iterations_left

    def keeper_of(self, kept: set[Allocation], made_at: Site, graph: bool = False) -> Keeper:
        """Find what holds the allocations that one iteration has left behind."""

        def is_kept(tensor: torch.Tensor) -> bool:
            if graph and not tensor.requires_grad:
                return False
            return not kept.isdisjoint(self.storages.allocations_of(tensor))

        with untraced():
            return find_keeper(is_kept, made_at, self.storages.locator.files, dict(self.limits.values()))

    def note_graph_inputs(self, inputs: list[Allocation], in_place: bool) -> None:
        """Note the line if autograd, in recording an operation on these, ties this iteration to an earlier one."""
        current = self.ledger.iteration
        if not current:
            return
        earlier = [source for source in inputs if source.iteration != current and source.owner != WEIGHTS]
        if not earlier:
            return
        writes_to_earlier = in_place and earlier[0] is inputs[0]
        if writes_to_earlier or any(source.in_graph for source in earlier):
            self._chained_at = self.storages.locator.here()

    def last(self, loop: str) -> Iteration:
        return self._history[loop].iterations[-1]

    @property
    def worst_growth(self) -> Growth | None:
        """Return the growth that leads to the highest peak."""
        return _worst(self._worst_past, *self.growth.values())

    def still_holds(self, iteration: Iteration) -> bool:
        """Tell whether a growing loop has kept what it made in this iteration."""
        growth = self.growth.get(iteration.loop)
        if growth is None:
            return False
        if growth.in_cycle:  # which a real run would not have collected yet
            return True
        return total_bytes(kept_from(self.ledger, iteration)) >= growth.rate / 4

    def is_recent(self, growth: Growth) -> bool:
        """Tell whether this growth was seen in the last few iterations of its loop."""
        last = self.last(growth.last.loop)
        return last.run == growth.last.run and last.number - growth.last.number <= CURVES_TO_SEE_GROWTH + 1

    def note_join(self, parts: Iterable[tuple[Allocation, int]]) -> None:
        """Note that `cat` or `stack` is about to copy so many bytes of each allocation, which a loop may have kept."""
        parts = list(parts)
        for growth in self.growth.values():
            if growth.rebuilt:
                continue
            kept = set(growth.kept)
            share = sum(size for allocation, size in parts if allocation in kept)
            if share:
                result_bytes = sum(size for _, size in parts)
                growth.joined = Join(self.ledger.bytes + result_bytes, share)

    def note_full_join(self, parts: list[Allocation]) -> None:
        """Note that these were joined into a tensor that already has room for the results of all iterations."""
        for growth in self.growth.values():
            if not set(growth.kept).isdisjoint(parts):
                growth.joined = Join(self.ledger.bytes, share=0)

    def reclassify_as_step(self) -> None:
        """Turn the validation batch under way into a training step, since it calls `backward`."""
        graph = self.ledger.validation_graph
        self.is_open = False
        self.ledger.phase = "forward"
        self.traced[VALIDATION] -= 1
        self.begin(STEP)
        for allocation in graph:
            self.ledger.move(allocation, "forward", self.ledger.iteration)
        overflow = self.storages.overflow
        if overflow and overflow.phase == "validation" and not self.traced[VALIDATION]:
            overflow.phase = "forward"


def _worst(*candidates: Growth | None) -> Growth | None:
    return max(filter(None, candidates), key=lambda growth: growth.final_peak, default=None)
