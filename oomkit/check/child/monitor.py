"""A trace as seen by one who steers the program: records of how far it has got, and a few things to tell it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from oomkit.memory.analysis.advice import Advisor
from oomkit.memory.analysis.report import Report
from oomkit.memory.cuda.attention import fused_attention
from oomkit.memory.internals import no_function_modes
from oomkit.memory.records.ledger import GRADIENTS, Iteration
from oomkit.memory.records.operators import dense_parts, tensors_in
from oomkit.memory.records.sites import Site
from oomkit.memory.session import Trace
from oomkit.memory.tracing.collector import Collector
from oomkit.memory.tracing.growth import Growth
from oomkit.memory.tracing.shortfall import Cut
from oomkit.support.patches import Patches


class Rise(NamedTuple):
    """Memory that has been growing in a loop until now."""

    first: int  # the number of the first iteration that is known to have added to it
    rate: int  # bytes an iteration
    graph: bool  # whether it is part of a graph
    rebuilt: bool  # whether it is made anew in each iteration, as a cache is by `cat`
    bounded: bool  # whether it is known where it stops


@dataclass(frozen=True)
class Progress:
    """How far a trace has come."""

    batches: Counter[str]  # the training steps and validation batches so far
    batch: Iteration | None  # the latest
    moment: int
    batch_peak: int
    live_bytes: int
    operations: int
    over_budget: bool
    rising: Mapping[str, Rise]


class TraceController:
    """The interface through which `check` reads a live trace and extrapolates it."""

    def __init__(
        self,
        budget: int | None,
        gpu: str | None,
        *,
        plan: bool,
        pretend: bool,
        own_packages: Sequence[str],
        lowest: bool = False,
    ) -> None:
        self._trace = trace = Trace(budget, plan=plan, own_packages=own_packages, gpu=gpu, pretend=pretend)
        self._iterations, self._storages, self._detector = trace.iterations, trace.storages, trace.detector
        self.budget, self.locator = trace.storages.budget, trace.storages.locator
        self.rests_on_a_guess = False  # whether one was made before the budget was passed
        self._lowest = lowest
        if planner := trace.tracer.planner:
            planner.lowest, planner.guessed = lowest, self._guessed

    def start(self, patches: Patches, expects_device: bool) -> None:
        """Start the trace. If the program `expects_device`, what its set-up makes on the host is not refused."""
        self._storages.expects_device = expects_device
        if self._storages.plan:
            self._iterations.collector = Collector(patches, self._iterations.ledger)
        patches.enter_context(self._trace)

    def _guessed(self) -> None:
        self.rests_on_a_guess |= self._storages.plan and not self._storages.overflow

    def compiled_code_begins(self) -> None:
        self._guessed()
        self._trace.tracer.fusing = self._lowest

    def compiled_code_ends(self, result: object) -> None:
        self._trace.tracer.fusing = False
        with no_function_modes():
            self._storages.materialise(dense_parts(tensors_in(result)))

    def fused_attention(self, query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> Tensor:
        return fused_attention(self._trace.tracer, query, key, value, grouped)

    def values_skipped(self, arguments: object) -> None:
        """Note that a kernel was skipped, which may have written to any float tensor among its arguments."""
        for allocation in self._storages.allocations_of(arguments):
            allocation.unknown |= allocation.dtype.is_floating_point
            allocation.sample = None

    # These four are asked for in every iteration of every loop, where a whole record would cost too much.

    @property
    def passes(self) -> int:
        return self._detector.passes

    @property
    def weights_made(self) -> int:
        return self._trace.weights_made

    @property
    def inside_module(self) -> bool:
        return self._detector.inside_module

    @property
    def operations(self) -> int:
        return self._trace.tracer.operations

    @property
    def moment(self) -> int:
        return self._iterations.ledger.moment

    @property
    def peak_bytes(self) -> int:
        return self._iterations.ledger.highest

    def loose_bytes(self) -> int:
        """Return the size of the live tensors that are not the model's or the optimizer's."""
        return sum(allocation.bytes for allocation in self._iterations.ledger.loose())

    @property
    def full_size_of_results(self) -> tuple[int, Site] | None:
        """Return the peak with the results that a cut loop has not made, if the program has joined them, and that
        loop.
        """
        return self._trace.tracer.shortfall.worst

    @property
    def used_device(self) -> bool:
        return self._storages.has_device

    def report(self, settings: dict[str, tuple[str, str]], own: Mapping[str, str]) -> Report:
        """Return the report, whose advice names these settings: by topic, a library and its words."""
        self._trace.advisor = Advisor(settings=settings, own=own)
        return self._trace.report

    def progress(self) -> Progress:
        iterations, ledger = self._iterations, self._iterations.ledger
        rising = {
            loop: Rise(
                growth.last.number - growth.streak + 1,
                growth.rate,
                growth.graph,
                growth.rebuilt,
                growth.stops_at is not None,
            )
            for loop, growth in iterations.growth.items()
            if iterations.is_recent(growth) or growth.in_cycle
        }
        over = self._storages.overflow is not None
        sizes = ledger.moment, ledger.iteration_peak, ledger.bytes
        return Progress(+iterations.traced, ledger.iteration, *sizes, self.operations, over, rising)

    def still_holds(self, iteration: Iteration) -> bool:
        return self._iterations.still_holds(iteration)

    def loop_turned(self) -> None:
        self._detector.turned()

    def step_ended(self) -> None:
        self._detector.end_step()

    def batch_requested(self) -> None:
        self._detector.fetching()

    def count_as_gradients(self, tensors: list[Tensor]) -> None:
        self._storages.label(tensors, GRADIENTS)

    def batches_skipped(self) -> None:
        self._iterations.skipped = True

    def extrapolate_growth(self, loop: str, iterations: int | None, until_now: bool = False) -> None:
        """Project the growth over so many more iterations, or with None until the budget is passed.

        `until_now` says that it also lasted into the latest iteration, in which the program released it.
        """
        if not (growth := self._iterations.growth.get(loop)):
            return
        last = self._iterations.last(loop)
        if until_now:
            growth.last, growth.peak = last, self._iterations.ledger.iteration_peak
        if iterations is not None:
            reached = last if last.run == growth.last.run else growth.last
            growth.total_iterations = max(growth.total_iterations or 0, reached.number + iterations)
        elif self.budget:
            growth.total_iterations, growth.endless = (
                max(growth.total_iterations or 0, growth.passes(self.budget)),
                True,
            )

    def extrapolate_leak(self, every: str, since: int, rate: int, times: int, to_come: int | None) -> None:
        """What was kept `since` that moment has been so many `times`, once for `every` such thing."""
        ledger = self._iterations.ledger
        # The last step's own tensors are about to go.
        kept = [allocation for allocation in ledger.loose() if allocation.born > since]
        kept = [
            allocation for allocation in kept if allocation.iteration != ledger.iteration or not allocation.graph
        ] or kept
        graph = any(allocation.in_graph and allocation.iteration != ledger.iteration for allocation in kept)
        growth = Growth(Iteration(every, times + 1), ledger.highest, rate, rate * times, kept, graph, None)
        growth.endless = to_come is None
        growth.total_iterations = growth.passes(self.budget or 0) if to_come is None else growth.last.number + to_come
        self._iterations.add_leak(growth)

    def scale_truncated_outputs(self, loop: Site, since: int, scale: float) -> None:
        self._trace.tracer.shortfall.cuts.append(Cut(loop, range(since + 1, self.moment + 1), scale))

    def growth_has_ended(self, loop: str) -> None:
        """It was a buffer, which is full now."""
        self._iterations.growth.pop(loop, None)
