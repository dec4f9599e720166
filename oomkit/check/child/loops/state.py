"""What is known of one running loop of the script."""

from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from oomkit.check.child.loops.batches import Batches
from oomkit.check.child.loops.steady import Windows
from oomkit.check.child.monitor import Progress
from oomkit.memory.records.ledger import STEP, VALIDATION, Iteration
from oomkit.memory.records.sites import Site
from oomkit.memory.tracing.collector import Discarded
from oomkit.memory.tracing.growth import ITERATIONS_TO_SEE_GROWTH

BATCHES = ITERATIONS_TO_SEE_GROWTH + 2  # that a loop with a model runs at least
_LEVELS_KEPT = 4


@dataclass
class Stopping:
    """How long a loop has to run on."""

    least_iterations: int = 2
    least_batches: int = BATCHES
    ending: bool = False  # whether it is steady, and runs on only so that its branches can be forced
    operations: int = 0  # as it was last judged


@dataclass
class Steps:
    """What a loop's training steps or validation batches have shown."""

    batches: Batches = field(default_factory=Batches)  # the sizes of its items
    input_sizes: Counter[int] = field(default_factory=Counter)  # of each iteration's first call of a model
    levels: deque[int] = field(default_factory=lambda: deque(maxlen=_LEVELS_KEPT))  # live bytes after the last few
    transients: list[int] = field(default_factory=list)  # by how much each one's peak lay above the level after it
    early: dict[str, Iteration] = field(default_factory=dict)  # one of each kind, to see whether it is still held


class Branch(NamedTuple):
    """A condition such as `step % 500 == 0` that has held."""

    period: int | None
    loose_bytes: int  # just before it did
    host_bytes: int


@dataclass
class Forcing:
    """The conditions in a loop that were made to hold ahead of their time."""

    branches: dict[Site, Branch] = field(default_factory=dict)
    period: int | None = None  # of a branch just forced, if memory was growing until then
    stage_began: int | None = None  # the iteration in which a late stage was last made to begin
    jumped: int = 0  # by how many iterations that was early, if nothing had grown until then


@dataclass
class HostGrowth:
    """The tensors on the host as a loop's last few iterations ended."""

    levels: deque[tuple[int, int]] = field(default_factory=lambda: deque(maxlen=_LEVELS_KEPT))  # iterations, and bytes
    is_projected: bool = False

    def rate(self) -> float:
        """Return the bytes that each iteration has lately kept, or 0 unless each has kept some."""
        sizes = [size for _, size in self.levels]
        if len(sizes) < 2 or any(after <= before for before, after in pairwise(sizes)):
            return 0
        iterations = self.levels[-1][0] - self.levels[0][0]
        return (sizes[-1] - sizes[0]) / iterations


@dataclass
class Discards:
    """The models that a loop has built, and left to the garbage collector."""

    collections_before: int  # that the script had asked for as the loop began
    found: list[Discarded] = field(default_factory=list)  # after each iteration that has built a model


@dataclass(eq=False)
class Loop:
    """One running loop of the script."""

    # Known as it begins
    site: Site
    length: int | None
    start: Progress
    skipped_before: Counter[str]  # the batches that earlier cuts have left out
    discards: Discards
    values: range | None = None  # if it is a `for` statement over these numbers
    decodes: bool = False  # whether an adapter makes up for the tokens that a cut leaves out

    # Learnt as it runs
    iterations: int = 0
    runs_model: bool = False
    builds: bool = False  # whether its last iteration made new weights
    last_began: int = 0  # the moment at which its last iteration with an operation began
    distance: int | None = None  # of a `while a < b`: from a to b, at its start
    results: list[tuple[list[object], int]] = field(default_factory=list)  # a library's lists, and their first lengths
    costly_inner: set[Site] = field(default_factory=set)  # loops in it with slow steps, no branches and no growth

    stopping: Stopping = field(default_factory=Stopping)
    steps: Steps = field(default_factory=Steps)  # if it runs a model
    windows: Windows = field(default_factory=Windows)  # if it does not
    forcing: Forcing = field(default_factory=Forcing)
    host: HostGrowth = field(default_factory=HostGrowth)

    def traced(self, now: Progress) -> Counter[str]:
        """Count the steps and validation batches since the loop began."""
        return now.batches - self.start.batches

    def kind(self, now: Progress) -> str:
        """Tell whether it is a loop of training steps or of validation batches."""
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
        """Return the iterations that a full run would still make, if its length is known."""
        if self.length is None:
            return None
        return max(self.length - self.forcing.jumped - self.iterations, 0)

    def fill_results(self) -> None:
        """Repeat the last results in place of those left out, since a library counts on one for each input."""
        left_out = (self.length or 0) - self.iterations
        for results, first_length in self.results:
            per_iteration = round((len(results) - first_length) / self.iterations)
            if per_iteration:
                results += results[-per_iteration:] * left_out

    @property
    def rises_since_forcing(self) -> bool:
        """Tell whether a stage that was made to begin may be keeping something, and has not run long enough to show."""
        began = self.forcing.stage_began
        if began is None or self.iterations - began >= BATCHES:
            return False
        levels = self.steps.levels
        return len(levels) > 1 and levels[-1] > levels[-2]

    def begin_late_stage(self, iterations_early: int) -> None:
        """Start looking for growth afresh, as a branch will now hold that would have later."""
        self.forcing.stage_began = self.iterations
        self.forcing.jumped = max(iterations_early, self.forcing.jumped)
        self.steps.early.clear()
        self.host.levels.clear()
