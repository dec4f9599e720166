"""What the rewritten program calls: at each loop, and at each condition that a short run would never see hold."""

import math
import operator
import sys
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from oomkit.check.child import arrays
from oomkit.check.child.loops.leaks import host_rate, piling_up
from oomkit.check.child.loops.no_hooks import NoHooks
from oomkit.check.child.loops.state import Branch, Loop
from oomkit.check.child.loops.stopping import MAX_MODELS
from oomkit.check.child.loops.truncation import Loops, length_of
from oomkit.memory.records.ledger import STEP
from oomkit.memory.records.sites import Site
from oomkit.memory.tracing.growth import ITERATIONS_TO_SEE_GROWTH
from oomkit.support.patches import pass_on

_BATCHES_BEFORE_FORCING = ITERATIONS_TO_SEE_GROWTH + 1
_BATCHES_AFTER_FORCING = 2  # what is forced may be the optimizer's first step
_MAX_MILESTONES = 16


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


class Hooks:
    """What the rewritten script calls in its loops and conditions."""

    def __init__(self, loops: Loops) -> None:
        self._loops, self._monitor = loops, loops.monitor
        self.forced: Site | None = None  # the latest condition that was made to hold ahead of its time
        self._counters: dict[tuple[Site, Hashable], _Counter] = {}
        self._last_forced: tuple[Loop, int] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return NoHooks, ()  # a function that is sent to another process runs there as it was written

    def over(self, iterable: Iterable[Any], line: int, skips: bool = False) -> Iterable[Any]:
        return self._loops.over(iterable, _site(line), skips=skips)

    def each(self, iterable: Iterable[Any], line: int) -> Iterable[Any]:
        """A comprehension. A short one, as over the views of a picture, is part of one step."""
        if isinstance(iterable, range) and len(iterable[: MAX_MODELS + 1]) <= MAX_MODELS:
            return iterable
        return self._loops.over(iterable, _site(line))

    def joins(self, function: Any) -> Any:
        return arrays.counted(function) if self._loops.cut else function

    def ends_iteration(self, line: int) -> bool:
        return self._loops.rest.probes.ends_iteration(_site(line), sys.exception())

    def together(self, line: int, combine: Any, *iterables: Any, **options: Any) -> Iterable[Any]:
        """`zip`, whose length is known from its parts."""
        lengths = [length for length in map(length_of, iterables) if length is not None]
        return self._loops.over(pass_on(combine, *iterables, **options), _site(line), min(lengths, default=None))

    def iterations(self, bounds: tuple[Any, Any] | None, line: int) -> Iterable[None]:
        return self._loops.iterations(_site(line), _distance(bounds))

    def remaining(self, bounds: tuple[Any, Any], line: int) -> None:
        """Correct the length of a `while a < b`, now that the pace of `a` is known."""
        loop, left = self._innermost(_site(line)), _distance(bounds)
        if not loop or left is None:
            return
        loop.distance = loop.distance or left
        if left < loop.distance:
            loop.length = math.ceil(loop.distance * loop.iterations / (loop.distance - left))

    def collects(self, results: tuple[Any, ...], line: int) -> None:
        """Note the lists to which a library's loop adds its results."""
        if (loop := self._innermost(_site(line))) and not loop.iterations:
            loop.results = [(result, len(result)) for result in results if type(result) is list]

    def _innermost(self, site: Site) -> Loop | None:
        return next((loop for loop in self._loops.open[-1:] if loop.site == site), None)

    def trims(self, buffer: Any, limit: Any, flushes_at: int | None, line: int) -> None:
        """Note a buffer's limit. One that is used whole once it `flushes_at` so many more is filled up, once."""
        if type(limit) is not int:
            return
        self._monitor.container_trimmed(site := _site(line), buffer, limit)
        if flushes_at is None or type(buffer) is not list or not self._loops.cut or not self._loops.open:
            return
        loop, now = self._loops.open[-1], self._monitor.progress()
        if (
            buffer
            and site not in loop.branches
            and (loop.ending or piling_up(loop, self._monitor, now, loop.kind(now)))
        ):
            buffer += buffer[-1:] * (limit + flushes_at - len(buffer))
            loop.branches[site], loop.period, self.forced = Branch(None, 0, 0), limit, site

    def breaks(self, value: Any, loop_line: int, is_bounded: bool) -> Any:
        """Return the value of a test that ends a loop. Made-up values do not end it, as real ones may not."""
        is_cut = any(loop.levels and loop.site.line == loop_line for loop in self._loops.open[-1:])
        if not self._loops.cut or not (is_bounded or is_cut) or not self._monitor.is_unknown(value):
            return value
        self._monitor.guessed("how soon a loop converges")
        return self._monitor.lowest

    def periodic(self, value: Any, when: bool, period: Any, loop_line: int, line: int) -> Any:
        """Return the value of `step % period == 0`. If it has not yet held in a training loop, it is made to, once."""
        if not self._loops.cut or type(value) not in (bool, int):
            return value
        if self._loops.rest.probes.loop:
            return not when
        loops = (loop for loop in reversed(self._loops.open) if loop.site.line == loop_line or not loop_line)
        if not (loop := next((loop for loop in loops if loop.levels or loop_line), None)):
            return value
        self._loops.check_period(loop)
        period = period if type(period) is int and period > 0 else None
        if period and not loop.levels:
            loop.windows.align(period)
        if (site := _site(line)) in loop.branches or not (loop.levels or loop.ending):
            return value
        if not loop.levels:
            loop.period, self.forced = max(period or 0, loop.period or 0), site
        elif bool(value) != when:
            now = self._monitor.progress()
            if (steps := loop.traced(now)[STEP]) < _BATCHES_BEFORE_FORCING:
                return value
            loop.least_batches = max(loop.least_batches, steps + _BATCHES_AFTER_FORCING)
            loop.period = period if piling_up(loop, self._monitor, now, STEP) else None
            self.forced = site
        loop.branches[site] = Branch(period, self._monitor.loose_bytes(), self._monitor.host.bytes)
        return when

    def threshold(self, left: Any, test: str, right: Any, ends: bool, line: int, column: int) -> Any:
        """Return the value of `epoch >= 10`.

        If the loop would get there, it is made to now. One that `ends` it is not.
        """
        return self._threshold(left, test, right, ends, _site(line), column)

    def milestone(self, value: Any, milestones: Any, line: int, column: int) -> Any:
        """Return the value of `epoch in (20, 40)`. Each that the loop would get to is made to hold, in turn."""
        if type(milestones) not in (list, tuple, set) or len(milestones) > _MAX_MILESTONES:
            return pass_on(operator.contains, milestones, value)
        if not all(type(number) is int for number in (value, *milestones)):
            return pass_on(operator.contains, milestones, value)
        site = _site(line)
        held = [self._threshold(value, "eq", number, False, site, (column, number)) for number in sorted(milestones)]
        return any(held)

    def _threshold(self, left: Any, test: str, right: Any, ends: bool, site: Site, place: Hashable) -> Any:
        value = pass_on(getattr(operator, test), left, right)
        steers = self._loops.cut and self._loops.open and not self._loops.rest.probes.loop
        if not steers or type(left) is not int or type(right) is not int:
            return value
        counter, beyond = self._observe((site, place), left), test in ("eq", "ge", "gt")
        if counter.forced and test not in ("eq", "ne"):
            return beyond
        counter.reached |= value == beyond and left >= right
        loop = counter.loop
        if counter.reached or left > right or not loop or loop not in self._loops.open or counter.step <= 0:
            return value
        if ends:
            if loop.length is None:
                loop.length = loop.iterations + (right - left) // counter.step + 1
            return value
        last_value = self._last_value(counter, loop)
        if last_value < right + (test in ("gt", "le")) or not (loop.levels or loop.ending):
            return value
        batches = loop.traced(self._monitor.progress())
        loop.least_iterations = max(loop.least_iterations, loop.iterations + 2)
        # One at a time, since a later stage may undo an earlier one.
        too_early = batches.total() < _BATCHES_BEFORE_FORCING and not loop.ending
        if too_early or self._last_forced == (loop, loop.iterations):
            return value
        loop.least_iterations = loop.iterations + 1 + _BATCHES_AFTER_FORCING
        counter.forced = counter.reached = True
        self.forced, self._last_forced = site, (loop, loop.iterations)
        if test not in ("eq", "ne"):
            self._begin_stage(loop, 0 if counter.outlives_loop else (right - left) // counter.step)
        return beyond

    def _begin_stage(self, loop: Loop, iterations_early: int) -> None:
        now = self._monitor.progress()
        if loop.levels:
            has_grown = bool(piling_up(loop, self._monitor, now, loop.kind(now)))
        else:
            has_grown = bool((trend := loop.windows.trend()) and trend.slope)
            loop.ending = False
            loop.windows.restart()
        if not has_grown and not host_rate(loop):
            loop.begin_late_stage(iterations_early)

    def _observe(self, key: tuple[Site, Hashable], value: int) -> _Counter:
        iterations = {loop: loop.iterations for loop in self._loops.open}
        counter = self._counters.setdefault(key, _Counter(value, iterations))
        if value != counter.value:
            counter.outlives_loop |= value > counter.value and bool(counter.loop) and counter.loop not in iterations
            counter.loop = next(
                (loop for loop in iterations if counter.iterations.get(loop, loop.iterations) != loop.iterations), None
            )
            counter.value, counter.step, counter.iterations = value, value - counter.value, iterations
        return counter

    def _last_value(self, counter: _Counter, loop: Loop) -> float:
        """Return the counter's final value in a full run."""
        if counter.outlives_loop:
            around = self._loops.open[: self._loops.open.index(loop) + 1]
            return counter.step * math.prod(other.length or math.inf for other in around)
        return counter.value + counter.step * ((loop.length or math.inf) - loop.iterations - 1)


def _distance(bounds: tuple[Any, Any] | None) -> int | None:
    return bounds[0] - bounds[1] if bounds and all(type(bound) is int for bound in bounds) else None


def _site(line: int) -> Site:
    return Site(sys._getframe(2).f_code.co_filename, line)
