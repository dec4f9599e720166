"""What is known of one running loop of the program."""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oomkit.check.child.loops.batches import Batches
from oomkit.check.child.loops.steady import Windows
from oomkit.check.child.monitor import Progress
from oomkit.memory.records.ledger import STEP, VALIDATION, Iteration
from oomkit.memory.records.sites import Site
from oomkit.memory.tracing.collector import Discarded
from oomkit.memory.tracing.growth import ITERATIONS_TO_SEE_GROWTH

BATCHES = ITERATIONS_TO_SEE_GROWTH + 2


class Branch(NamedTuple):
    """A condition such as `step % 500 == 0` that has held."""

    period: int | None
    loose_bytes: int  # just before it did
    host_bytes: int


@dataclass(eq=False)
class Loop:
    """The state of one running loop of the script."""

    site: Site
    length: int | None
    start: Progress
    skipped_before: Counter[str]
    values: range | None = None  # if it is a `for` statement over these numbers
    decodes: bool = False  # whether an adapter makes up for the tokens that a cut leaves out
    iterations: int = 0
    builds: bool = False  # whether its last iteration made new weights
    least_iterations: int = 2
    least_batches: int = BATCHES
    batches: Batches = field(default_factory=Batches)
    input_sizes: Counter[int] = field(default_factory=Counter)  # of each iteration's first call of a model
    levels: deque[int] = field(
        default_factory=lambda: deque(maxlen=4)
    )  # live bytes after its last iterations with a batch
    transients: list[int] = field(default_factory=list)  # by how much each batch's peak lay above the level after it
    early_batches: dict[str, Iteration] = field(default_factory=dict)  # one of each kind
    branches: dict[Site, Branch] = field(default_factory=dict)
    costly_inner: set[Site] = field(default_factory=set)  # loops in it with slow steps, no branches and no growth
    period: int | None = None  # of a branch just forced, if memory was growing until then
    operations: int = 0  # as its last iteration ended
    began: int = 0  # the moment at which its last iteration with an operation did
    distance: int | None = None  # of a `while a < b`: from a to b, at its start
    windows: Windows = field(default_factory=Windows)
    forced_at: int | None = None  # the iteration in which a late stage was last made to begin
    jumped: int = 0  # by how many iterations that was early, if nothing had grown until then
    host_projected: bool = False
    ending: bool = False  # whether it is steady, and runs on only so that its branches can be forced
    host_levels: deque[tuple[int, int]] = field(default_factory=lambda: deque(maxlen=4))  # iterations, and live bytes
    collections: int = 0  # that the program had asked for as it began
    results: list[tuple[list[Any], int]] = field(default_factory=list)  # a library's lists, with their first lengths
    discards: list[Discarded] = field(default_factory=list)  # of each iteration that has built a model

    def traced(self, now: Progress) -> Counter[str]:
        return now.batches - self.start.batches

    def kind(self, now: Progress) -> str:
        return STEP if self.traced(now)[STEP] else VALIDATION

    def is_innermost(self, now: Progress, kind: str | None = None) -> bool:
        """Tell whether each iteration is about one step or validation batch."""
        return self.traced(now)[kind or self.kind(now)] <= self.iterations + 1

    def whole_cost(self, operations: int) -> int:
        """Return the operations of all its iterations, or of those so far if its length is unknown."""
        done = operations - self.start.operations
        return done * self.length // self.iterations if self.length else done

    @property
    def to_come(self) -> int | None:
        return None if self.length is None else max(self.length - self.jumped - self.iterations, 0)

    def fill_results(self) -> None:
        """Repeat the last results in place of those left out, since a library counts on one for each input."""
        for results, first_length in self.results:
            if each := round((len(results) - first_length) / self.iterations):
                results += results[-each:] * ((self.length or 0) - self.iterations)

    @property
    def rises_since_forcing(self) -> bool:
        """Tell whether a stage that was made to begin may be keeping something, and has not run long enough to show."""
        is_recent = self.forced_at is not None and self.iterations - self.forced_at < BATCHES
        return is_recent and len(self.levels) > 1 and self.levels[-1] > self.levels[-2]

    def begin_late_stage(self, iterations_early: int) -> None:
        """Start looking for growth afresh, as a branch will now hold that would have later."""
        self.forced_at, self.jumped = self.iterations, max(iterations_early, self.jumped)
        self.early_batches.clear()
        self.host_levels.clear()
