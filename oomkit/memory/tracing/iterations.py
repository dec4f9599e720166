"""A program's way through its phases, steps and validation batches, and the memory that grows along it."""

import weakref
from collections import Counter, deque
from collections.abc import Iterable

import torch

from oomkit.memory.internals import untraced
from oomkit.memory.records.ledger import ACTIVATIONS, STEP, TEMPORARIES, VALIDATION, WEIGHTS, Allocation, Iteration
from oomkit.memory.records.sites import Site
from oomkit.memory.tracing.collector import Collector
from oomkit.memory.tracing.growth import CURVES_TO_SEE_GROWTH, Growth, find_kept, find_rebuilt, kept_from
from oomkit.memory.tracing.keeper import Keeper, find_keeper
from oomkit.memory.tracing.storages import Storages


class Iterations:
    """Follows the training steps and validation batches, and looks for growth across them."""

    def __init__(self, storages: Storages) -> None:
        self.storages, self.ledger = storages, storages.ledger
        self.announced = False  # whether the loop reports its phases itself
        self.is_open = False  # whether an iteration is under way
        self.traced: Counter[str] = Counter()
        self.totals: dict[str, int | None] = {STEP: None, VALIDATION: None}  # the length of each loop, if announced
        self.skipped = False  # whether any iteration went untraced
        self.later_steps = 0  # traced after that
        self.growth: dict[str, Growth] = {}  # the latest of each loop
        self.recorded: list[Allocation] = []  # the largest graph that a validation batch has made
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()  # that have stepped
        self.recomputes = False  # whether modules have run inside a backward pass, as under a checkpoint
        self._worst_past: Growth | None = None
        self._chained_at: Site | None = None  # the line that has tied this iteration's graph to an earlier one
        self._keepers: dict[tuple[Site, bool], tuple[Keeper, int]] = {}  # and when it was found; a search is slow
        self.collector: Collector | None = None
        self.limits: dict[Site, tuple[int, int]] = {}  # the id of a container that this line trims, and to what length
        self.has_optimizer = False  # whether one is known to have been built
        storages.before_device = self._move_to_host
        self._iterations: dict[str, list[Iteration]] = {STEP: [], VALIDATION: []}
        self._levels: dict[str, deque[int]] = {
            loop: deque(maxlen=9) for loop in self._iterations
        }  # as iterations ended
        self._curves: dict[str, deque[list[int]]] = {
            loop: deque(maxlen=CURVES_TO_SEE_GROWTH) for loop in self._iterations
        }

    @property
    def only_infers(self) -> bool:
        """Tell whether the program runs models and trains none, so that it has nothing to validate."""
        return not (self.announced or self.has_optimizer or self.traced[STEP])

    def _move_to_host(self) -> None:
        """A device comes into use, so all that has grown until now was the host's."""
        growth, host = self.worst_growth, self.storages.host
        host.peak = max(self.ledger.highest, growth.final_peak if growth and self.storages.plan else 0)
        self.growth, self._worst_past = {}, None

    def enter(self, phase: str) -> None:
        if phase != self.ledger.phase:
            self.storages.settle()
            self.close_phase()
            self.ledger.phase = phase

    def close_phase(self) -> None:
        """What is alive as a phase ends shows what it was for."""
        if self.ledger.phase == "forward":
            for allocation in list(self.ledger.live):
                if allocation.owner == TEMPORARIES and allocation.phase == "forward":
                    allocation.owner = ACTIVATIONS
        elif self.ledger.phase in ("setup", "backward", "optimizer"):
            self.storages.label_model(self.optimizers)
        self.ledger.close_segment()

    def begin(self, loop: str, number: int | None = None) -> None:
        previous = self.ledger.iteration
        self.enter("forward" if loop == STEP else "validation")
        self.ledger.close_segment()
        self.end()
        iterations = self._iterations[loop]
        if loop == VALIDATION and (number == 1 or (number is None and previous and previous.loop == STEP)):
            iterations.clear()
        self.traced[loop] += 1
        run = iterations[0].run if iterations else self.traced[loop]
        iterations.append(Iteration(loop, number or (iterations[-1].number + 1 if iterations else 1), run))
        del iterations[1:-8]
        self.ledger.begin_iteration(iterations[-1])
        self.is_open, self._chained_at = True, None
        if self.collector:
            self.collector.iteration_begins()

    def end(self) -> None:
        ledger = self.ledger
        if not self.is_open or ledger.iteration is None:
            return
        self.is_open, loop = False, ledger.iteration.loop
        self.recorded = max(
            self.recorded, ledger.recorded, key=lambda made: sum(allocation.bytes for allocation in made)
        )
        self._levels[loop].append(ledger.bytes)
        if self.storages.plan:
            self._curves[loop].append(list(ledger.curve))
        found = find_kept(ledger, self._iterations[loop], self._levels[loop], self.totals[loop], bool(self._chained_at))
        found = found or find_rebuilt(ledger, self._iterations[loop], self._curves[loop])
        known = self.growth.get(loop)
        if found:
            self._explain(found)
            if self.collector and not found.rebuilt and (lifetime := self.collector.lifetime(found.kept)):
                found.in_cycle, found.stops_at = True, lifetime
            if known and (known.total_iterations or found.peak < known.peak):
                self._worst_past = _worst(self._worst_past, known)
            if known and known.rebuilt and found.rebuilt and self.is_recent(known) and found.peak > known.peak:
                found.streak = known.streak + found.last.number - known.last.number
            self.growth[loop] = found
        elif known and known.rebuilt and not known.total_iterations and ledger.iteration_peak <= known.peak:
            del self.growth[loop]  # a sliding window is full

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
        if (key := (made_at, growth.graph)) not in self._keepers:
            self._keepers[key] = self.keeper_of(kept, made_at, growth.graph), growth.last.number
        keeper, since = self._keepers[key]
        growth.kept_at, growth.is_view = keeper.site or self._chained_at, keeper.is_view
        if keeper.iterations_left is not None and not self._chained_at:
            growth.stops_at = since + keeper.iterations_left

    def keeper_of(self, kept: set[Allocation], made_at: Site, graph: bool = False) -> Keeper:
        """Find what holds the allocations that one iteration has left behind."""

        def is_kept(tensor: torch.Tensor) -> bool:
            return tensor.requires_grad >= graph and not kept.isdisjoint(self.storages.allocations_of(tensor))

        with untraced():
            return find_keeper(is_kept, made_at, self.storages.locator.files, dict(self.limits.values()))

    def recording(self, inputs: list[Allocation], in_place: bool) -> None:
        """Autograd is about to record an operation on these."""
        if not (now := self.ledger.iteration):
            return
        earlier = [allocation for allocation in inputs if allocation.iteration != now and allocation.owner != WEIGHTS]
        if earlier and ((in_place and earlier[0] is inputs[0]) or any(allocation.in_graph for allocation in earlier)):
            self._chained_at = self.storages.locator.here()

    def last(self, loop: str) -> Iteration:
        return self._iterations[loop][-1]

    @property
    def worst_growth(self) -> Growth | None:
        return _worst(self._worst_past, *self.growth.values())

    def still_holds(self, iteration: Iteration) -> bool:
        """Tell whether a growing loop has kept what it made in this iteration."""
        growth = self.growth.get(iteration.loop)
        if growth is None or growth.in_cycle:  # which a real run would not have collected yet
            return growth is not None
        return sum(allocation.bytes for allocation in kept_from(self.ledger, iteration)) >= growth.rate / 4

    def is_recent(self, growth: Growth) -> bool:
        last = self.last(growth.last.loop)
        return last.run == growth.last.run and last.number - growth.last.number <= CURVES_TO_SEE_GROWTH + 1

    def joining(self, parts: Iterable[tuple[Allocation, int]]) -> None:
        """`cat` or `stack` is about to copy so many bytes of each of these."""
        parts = list(parts)
        for growth in self.growth.values():
            kept = set(growth.kept)
            if not growth.rebuilt and (share := sum(size for allocation, size in parts if allocation in kept)):
                growth.joined = self.ledger.bytes + sum(size for _, size in parts), share

    def joined_in_full(self, parts: list[Allocation]) -> None:
        """These have been joined into a tensor that has room for the results of all iterations."""
        for growth in self.growth.values():
            if not set(growth.kept).isdisjoint(parts):
                growth.joined = self.ledger.bytes, 0

    def mistook_for_validation(self) -> None:
        """The iteration under way calls `backward`, so it is a training step."""
        made = self.ledger.recorded
        self.is_open, self.ledger.phase = False, "forward"
        self.traced[VALIDATION] -= 1
        self.begin(STEP)
        for allocation in made:
            self.ledger.move(allocation, "forward", self.ledger.iteration)
        if (overflow := self.storages.overflow) and overflow.phase == "validation" and not self.traced[VALIDATION]:
            overflow.phase = "forward"


def _worst(*candidates: Growth | None) -> Growth | None:
    return max(filter(None, candidates), key=lambda growth: growth.final_peak, default=None)
