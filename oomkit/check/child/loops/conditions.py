"""Making conditions hold that a short run would never reach, such as `step % 500 == 0` and `epoch >= 10`.

What they guard, an evaluation or a later stage of training, may need more memory than all before it.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from oomkit.check.child.loops.leaks import piling_up
from oomkit.check.child.loops.state import Branch, Loop
from oomkit.check.child.loops.truncation import Loops
from oomkit.memory.records.ledger import STEP
from oomkit.memory.records.sites import Site
from oomkit.memory.tracing.growth import ITERATIONS_TO_SEE_GROWTH

_BATCHES_BEFORE_FORCING = ITERATIONS_TO_SEE_GROWTH + 1
_BATCHES_AFTER_FORCING = 2  # what is forced may be the optimizer's first step

# The comparisons of a counter with a bound, by their names in `operator`.
_TRUE_ON_ARRIVAL = "eq", "ge", "gt"  # the others become false there
_FOR_ONE_VALUE = "eq", "ne"  # the others keep their new value from then on
_TURN_PAST_BOUND = "gt", "le"  # the others turn at the bound itself


@dataclass
class _Counter:
    """A number that is compared with a bound."""

    value: int
    iterations: dict[Loop, int]  # of the open loops, when it last changed
    step: int = 0  # by how much it did
    loop: Loop | None = None  # in whose iterations it rises
    outlives_loop: bool = False  # as a global step outlives an epoch
    forced: bool = False
    reached: bool = False


class Conditions:
    """Decides, in a plan, when a condition gets another value than the script has computed."""

    def __init__(self, loops: Loops) -> None:
        self._loops = loops
        self._monitor = loops.monitor
        self.forced: Site | None = None  # the latest condition that was made to hold ahead of its time
        self._counters: dict[tuple[Site, Hashable], _Counter] = {}
        self._last_forced: tuple[Loop, int] | None = None

    def fill_buffer(self, site: Site, buffer: list[Any], limit: int, flushes_at: int) -> None:
        """Fill up a list that is used whole once it is `flushes_at` past its `limit`, so that this happens once."""
        loop = self._loops.open[-1]
        if not buffer or site in loop.forcing.branches:
            return
        now = self._monitor.progress()
        if loop.stopping.ending or piling_up(loop, self._monitor, now, loop.kind(now)):
            buffer += buffer[-1:] * (limit + flushes_at - len(buffer))
            loop.forcing.branches[site] = Branch(None, 0, 0)
            loop.forcing.period = limit
            self.forced = site

    def periodic(self, loop: Loop, site: Site, value: int, when: bool, period: int | None) -> int:
        """Return the value for a test whose rare branch runs `when` it has that truth. Each loop takes it once."""
        self._loops.check_period(loop)
        if period and not loop.runs_model:
            loop.windows.align(period)
        if site in loop.forcing.branches or not (loop.runs_model or loop.stopping.ending):
            return value

        if not loop.runs_model:
            loop.forcing.period = max(period or 0, loop.forcing.period or 0)
            self.forced = site
        elif bool(value) != when:
            now = self._monitor.progress()
            steps = loop.traced(now)[STEP]
            if steps < _BATCHES_BEFORE_FORCING:
                return value
            loop.stopping.least_batches = max(loop.stopping.least_batches, steps + _BATCHES_AFTER_FORCING)
            loop.forcing.period = period if piling_up(loop, self._monitor, now, STEP) else None
            self.forced = site
        loop.forcing.branches[site] = Branch(period, self._monitor.loose_bytes(), self._monitor.host.bytes)
        return when

    def threshold(
        self, site: Site, place: Hashable, value: bool, count: int, test: str, bound: int, ends: bool
    ) -> bool:
        """Return the value for `count >= bound` or the like: what it will be, if the whole loop would get there.

        A test that `ends` the loop keeps its `value`, and only tells the loop's length.
        """
        counter = self._observe((site, place), count)
        on_arrival = test in _TRUE_ON_ARRIVAL
        if counter.forced and test not in _FOR_ONE_VALUE:
            return on_arrival
        if value == on_arrival and count >= bound:
            counter.reached = True
        loop = counter.loop
        is_approaching = not counter.reached and count <= bound and counter.step > 0
        if not is_approaching or loop is None or loop not in self._loops.open:
            return value

        iterations_away = (bound - count) // counter.step
        if ends:
            if loop.length is None:
                loop.length = loop.iterations + iterations_away + 1
            return value
        turns_at = bound + 1 if test in _TURN_PAST_BOUND else bound
        if self._last_value(counter, loop) < turns_at:
            return value
        self._force_when_due(site, counter, loop, test, iterations_away)
        return on_arrival if counter.reached else value

    def _force_when_due(self, site: Site, counter: _Counter, loop: Loop, test: str, iterations_away: int) -> None:
        """Count the bound as reached, once the loop has shown its memory without it. Until then, keep it running."""
        stopping = loop.stopping
        if not loop.runs_model and not stopping.ending:
            return
        batches = loop.traced(self._monitor.progress()).total()
        too_early = batches < _BATCHES_BEFORE_FORCING and not stopping.ending
        # One at a time, since a later stage may undo an earlier one.
        if too_early or self._last_forced == (loop, loop.iterations):
            stopping.least_iterations = max(stopping.least_iterations, loop.iterations + 2)
            return
        stopping.least_iterations = loop.iterations + 1 + _BATCHES_AFTER_FORCING
        counter.forced = counter.reached = True
        self.forced = site
        self._last_forced = loop, loop.iterations
        if test not in _FOR_ONE_VALUE:
            self._begin_stage(loop, 0 if counter.outlives_loop else iterations_away)

    def _begin_stage(self, loop: Loop, iterations_early: int) -> None:
        """Let the loop look for the growth of a late stage, unless memory was growing already."""
        if loop.runs_model:
            now = self._monitor.progress()
            has_grown = piling_up(loop, self._monitor, now, loop.kind(now)) is not None
        else:
            trend = loop.windows.trend()
            has_grown = trend is not None and trend.slope != 0
            loop.stopping.ending = False
            loop.windows.restart()
        if not has_grown and not loop.host.rate():
            loop.begin_late_stage(iterations_early)

    def _observe(self, key: tuple[Site, Hashable], value: int) -> _Counter:
        """Note a counter's value. If that has changed, learn its pace and the outermost loop that has moved on."""
        iterations = {loop: loop.iterations for loop in self._loops.open}
        counter = self._counters.setdefault(key, _Counter(value, iterations))
        if value == counter.value:
            return counter
        if value > counter.value and counter.loop and counter.loop not in iterations:
            counter.outlives_loop = True
        moved_on = (loop for loop in iterations if counter.iterations.get(loop, loop.iterations) != loop.iterations)
        counter.loop = next(moved_on, None)
        counter.step = value - counter.value
        counter.value = value
        counter.iterations = iterations
        return counter

    def _last_value(self, counter: _Counter, loop: Loop) -> float:
        """Return the counter's final value in a full run."""
        if counter.outlives_loop:
            around = self._loops.open[: self._loops.open.index(loop) + 1]
            return counter.step * math.prod(other.length or math.inf for other in around)
        return counter.value + counter.step * ((loop.length or math.inf) - loop.iterations - 1)
