"""The checker's one way into a live trace: how far the script has got, and the events that the trace is told of."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from oomkit.check.child.projections import Projections
from oomkit.memory.analysis.advice import Advisor
from oomkit.memory.analysis.findings import costliest
from oomkit.memory.analysis.report import Report
from oomkit.memory.cuda.attention import fused_attention
from oomkit.memory.cuda.history import snapshot
from oomkit.memory.cuda.usage import expandable_segments
from oomkit.memory.internals import no_function_modes, storage_key
from oomkit.memory.records.ledger import GRADIENTS, STATE, Iteration
from oomkit.memory.records.operators import dense_parts, tensors_in
from oomkit.memory.records.requests import Free, Request
from oomkit.memory.records.sites import Site, library_being_imported
from oomkit.memory.session import Trace
from oomkit.memory.tracing.collector import Collector, Discarded
from oomkit.support.patches import Patches


class Rise(NamedTuple):
    """Memory that has been growing in a loop until now."""

    first: int  # the number of the first iteration that is known to have added to it
    rate: int  # bytes an iteration
    graph: bool  # whether it is part of a graph
    rebuilt: bool  # whether it is made anew in each iteration, as a cache is by `cat`
    collected: bool  # whether it is a collection of small tensors, which rises as evenly as a rebuilt one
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
    rising: Mapping[str, Rise]  # by kind of batch


class TraceController:
    """The interface through which `check` reads a live trace."""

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
        trace = Trace(budget, plan=plan, own_packages=own_packages, gpu=gpu, pretend=pretend)
        self._trace = trace
        self._iterations = trace.iterations
        self._storages = trace.storages
        self._detector = trace.detector
        self._has_swept = False

        self.budget = trace.storages.budget
        self.locator = trace.storages.locator
        self.host = trace.storages.host
        self.projections = Projections(trace)
        self.lowest = lowest  # whether guesses assume the least memory
        self.guesses: dict[str, None] = {}  # those that were made before the budget was passed
        self.has_worked = False  # whether the program has made a tensor, and not only its libraries' imports
        self.observers: list[Callable[[], None]] = []  # called after each operation that may allocate

        trace.tracer.after_allocating = self._after_allocating
        if planner := trace.tracer.planner:
            planner.lowest = lowest
            planner.guessed = self.guessed

    def start(self, patches: Patches, expects_device: bool) -> None:
        """Start the trace. If the program `expects_device`, what its set-up makes on the host is not refused."""
        self._storages.expects_device = expects_device
        if self._storages.plan:
            self._iterations.collector = Collector(patches, self._iterations.ledger)
        patches.enter_context(self._trace)

    def _after_allocating(self) -> None:
        if not self.has_worked:
            self.has_worked = not library_being_imported()
        if self._storages.overflow and not self._has_swept and self._iterations.collector:
            # As the budget is first passed, find the models that only wait for the garbage collector.
            self._has_swept = True
            for allocation in self.sweep().allocations:
                allocation.discarded = True
        for observer in self.observers:
            observer()

    def guessed(self, what: str) -> None:
        """Note that the plan takes one extreme of something that it cannot know."""
        if self._storages.plan and not self._storages.overflow:
            self.guesses[what] = None

    def compiled_code_begins(self) -> None:
        self.guessed("what torch.compile fuses")
        self._trace.tracer.fusing = self.lowest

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

    def is_unknown(self, value: object) -> bool:
        """Tell whether this is a tensor of whose values the plan knows nothing."""
        if not isinstance(value, Tensor):
            return False
        return any(allocation.unknown and not allocation.sample for allocation in self._storages.allocations_of(value))

    def writes_to(self, tensor: Tensor) -> list[tuple[int, int]]:
        """Return a mark that changes with a tensor's values. Unlike its version, it sees writes through `.data`."""
        with no_function_modes():
            parts = [(storage_key(part), self._storages.allocation_of(part)) for part in dense_parts([tensor])]
        return [(key, allocation.writes if allocation else 0) for key, allocation in parts]

    # These are asked for in every iteration of every loop, where a whole record would cost too much.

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

    @property
    def live_bytes(self) -> int:
        return self._iterations.ledger.bytes

    @property
    def over_budget(self) -> bool:
        return self._storages.overflow is not None

    @property
    def samples_meet(self) -> bool:
        return self._trace.tracer.samples_meet

    def peak_lately(self) -> int:
        return self._iterations.ledger.peak_lately()

    def loose_bytes(self) -> int:
        """Return the size of the live tensors that are not the model's or the optimizer's."""
        return sum(allocation.bytes for allocation in self._iterations.ledger.loose())

    @property
    def used_device(self) -> bool:
        return self._storages.has_device

    def report(self, settings: dict[str, tuple[str, str]], own: Mapping[str, str]) -> Report:
        """Return the report.

        Args:
            settings: By topic, the library in use and its name for that setting, for the advice to mention.
            own: By topic, the advice that suits this script better than the usual one.
        """
        self._trace.advisor = Advisor(settings=settings, own=own)
        return self._trace.report

    def snapshot(self, report: Report) -> dict[str, Any]:
        """Return the allocator's history. The kernels' workspaces are in it only if the report counts them."""
        record = self._iterations.ledger.record or []
        if not report.usage:
            tensors = {event.key for event in record if isinstance(event, Request) and event.site}
            record = [event for event in record if isinstance(event, Request | Free) and event.key in tensors]
        growth = self._iterations.worst_growth
        grown_at = costliest(growth.kept).site if growth else None
        return snapshot(record, report.peak_tensor_bytes, grown_at, expandable_segments())

    def progress(self) -> Progress:
        """Return a record of the trace as it is now."""
        iterations = self._iterations
        ledger = iterations.ledger
        rising = {
            kind: Rise(
                first=growth.last.number - growth.streak + 1,
                rate=growth.rate,
                graph=growth.graph,
                rebuilt=growth.rebuilt,
                collected=growth.collected,
                bounded=growth.stops_at is not None,
            )
            for kind, growth in iterations.growth.items()
            if iterations.is_recent(growth) or growth.in_cycle
        }
        return Progress(
            batches=+iterations.traced,  # a copy
            batch=ledger.iteration,
            moment=ledger.moment,
            batch_peak=ledger.iteration_peak,
            live_bytes=ledger.bytes,
            operations=self.operations,
            over_budget=self.over_budget,
            rising=rising,
        )

    def still_holds(self, iteration: Iteration) -> bool:
        """Tell whether something that this step or batch made is still alive."""
        return self._iterations.still_holds(iteration)

    def iteration_began(self) -> None:
        self._detector.turned()

    def step_ended(self) -> None:
        self._detector.end_step()

    def batch_requested(self) -> None:
        self._detector.fetching()

    def count_as_gradients(self, tensors: list[Tensor]) -> None:
        self._storages.label(tensors, GRADIENTS)

    def count_as_state(self, tensors: list[Tensor]) -> None:
        self._storages.label(tensors, STATE)

    def optimizer_built(self) -> None:
        self._iterations.has_optimizer = True

    def container_trimmed(self, site: Site, container: object, length: int) -> None:
        """Note that the script keeps this container to a length, so that its growth is projected only that far."""
        self._iterations.limits[site] = id(container), length

    @property
    def collections_asked_for(self) -> int:
        return self._iterations.collector.times_asked if self._iterations.collector else 0

    def uncounted(self) -> AbstractContextManager[None]:
        """Return a context whose garbage does not count as the program's."""
        return self._iterations.collector.uncounted() if self._iterations.collector else nullcontext()

    def sweep(self) -> Discarded:
        """Collect all garbage, and return the models among it."""
        return self._iterations.collector.sweep() if self._iterations.collector else Discarded()

    def batches_skipped(self) -> None:
        self._iterations.skipped = True
