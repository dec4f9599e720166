"""What the rewritten script calls: at each loop, and at each condition that a short run would never see hold.

rewrite.py shows where each call goes. They run in every iteration, so each returns early where it can.
"""

import math
import operator
import sys
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from oomkit.check.child import arrays
from oomkit.check.child.loops.conditions import Conditions
from oomkit.check.child.loops.no_hooks import NoHooks
from oomkit.check.child.loops.state import Loop
from oomkit.check.child.loops.stopping import MAX_MODELS
from oomkit.check.child.loops.truncation import Loops, length_of
from oomkit.memory.records.sites import Site
from oomkit.support.patches import pass_on

_MAX_MILESTONES = 16


class Hooks:
    """What the rewritten script calls in its loops and conditions. Each `line` is the caller's own."""

    def __init__(self, loops: Loops) -> None:
        self._loops = loops
        self._monitor = loops.monitor
        self._probes = loops.later_batches.probes
        self._conditions = Conditions(loops)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return NoHooks, ()  # a function that is sent to another process runs there as it was written

    @property
    def has_forced(self) -> bool:
        """Tell whether any condition was made to hold ahead of its time."""
        return self._conditions.forced is not None

    # Loops

    def over(self, iterable: Iterable[Any], line: int, skips: bool = False) -> Iterable[Any]:
        """Follow a `for` loop."""
        return self._loops.over(iterable, _site(line), skips=skips)

    def each(self, iterable: Iterable[Any], line: int) -> Iterable[Any]:
        """Follow a comprehension over a range. A short one, as over the views of a picture, is part of one step."""
        if isinstance(iterable, range) and len(iterable[: MAX_MODELS + 1]) <= MAX_MODELS:
            return iterable
        return self._loops.over(iterable, _site(line))

    def together(self, line: int, combine: Callable[..., Any], *iterables: Any, **options: Any) -> Iterable[Any]:
        """Follow a loop over a `zip`, whose length is known from its parts."""
        lengths = [length for length in map(length_of, iterables) if length is not None]
        return self._loops.over(pass_on(combine, *iterables, **options), _site(line), min(lengths, default=None))

    def iterations(self, bounds: tuple[object, object] | None, line: int) -> Iterable[None]:
        """Follow a `while` loop. The `bounds` of `while a < b` are b and a."""
        return self._loops.iterations(_site(line), _distance(bounds))

    def remaining(self, bounds: tuple[object, object], line: int) -> None:
        """Correct the length of a `while a < b`, now that the pace of `a` is known."""
        loop = self._innermost(_site(line))
        left = _distance(bounds)
        if not loop or left is None:
            return
        if not loop.distance:
            loop.distance = left
        if left < loop.distance:
            loop.length = math.ceil(loop.distance * loop.iterations / (loop.distance - left))

    def ends_iteration(self, line: int) -> bool:
        """Catch the error that is being handled, if it only ends an iteration that was being tried."""
        return self._probes.absorb(_site(line), sys.exception())

    # What loops collect

    def collects(self, results: tuple[object, ...], line: int) -> None:
        """Note the lists to which a library's loop adds its results."""
        loop = self._innermost(_site(line))
        if loop and not loop.iterations:
            loop.results = [(result, len(result)) for result in results if type(result) is list]

    def joins(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return what to call in place of a function that is named like one of NumPy's joins."""
        return arrays.counted(function) if self._loops.cut else function

    def trims(self, buffer: object, limit: object, flushes_at: int | None, line: int) -> None:
        """Note a buffer's limit. One that is used whole once it `flushes_at` so many more is filled up, once."""
        if type(limit) is not int:
            return
        site = _site(line)
        self._monitor.container_trimmed(site, buffer, limit)
        if flushes_at is not None and type(buffer) is list and self._loops.cut and self._loops.open:
            self._conditions.fill_buffer(site, buffer, limit, flushes_at)

    # Conditions

    def breaks(self, value: Any, loop_line: int, is_bounded: bool) -> Any:
        """Return the value of a test that ends a loop. Made-up values do not end it, as real ones may not."""
        if not self._loops.cut:
            return value
        will_be_cut = any(loop.runs_model and loop.site.line == loop_line for loop in self._loops.open[-1:])
        if not (is_bounded or will_be_cut) or not self._monitor.is_unknown(value):
            return value
        self._monitor.guessed("how soon a loop converges")
        return self._monitor.lowest

    def periodic(self, value: Any, when: bool, period: object, loop_line: int, line: int) -> Any:
        """Return the value of `step % period == 0`. If it has not yet held in a training loop, it is made to, once."""
        if not self._loops.cut or type(value) not in (bool, int):
            return value
        if self._probes.loop:
            return not when
        loop = self._loop_around(loop_line)
        if not loop:
            return value
        known_period = period if type(period) is int and period > 0 else None
        return self._conditions.periodic(loop, _site(line), value, when, known_period)

    def threshold(self, left: Any, test: str, right: Any, ends: bool, line: int, column: int) -> Any:
        """Return the value of `epoch >= 10`. If the loop would get there it is made to now, unless that `ends` it."""
        return self._compare(left, test, right, ends, _site(line), column)

    def milestone(self, value: Any, milestones: Any, line: int, column: int) -> Any:
        """Return the value of `epoch in (20, 40)`. Each that the loop would get to is made to hold, in turn."""
        is_short = type(milestones) in (list, tuple, set) and len(milestones) <= _MAX_MILESTONES
        if not is_short or not all(type(number) is int for number in (value, *milestones)):
            return pass_on(operator.contains, milestones, value)
        site = _site(line)
        # Each is compared, also after one has held, so that each counter learns its pace.
        held = [self._compare(value, "eq", number, False, site, (column, number)) for number in sorted(milestones)]
        return any(held)

    def _compare(self, left: Any, test: str, right: Any, ends: bool, site: Site, place: Hashable) -> Any:
        value = pass_on(getattr(operator, test), left, right)
        steers = self._loops.cut and self._loops.open and not self._probes.loop
        if not steers or type(left) is not int or type(right) is not int:
            return value
        return self._conditions.threshold(site, place, value, left, test, right, ends)

    def _innermost(self, site: Site) -> Loop | None:
        """Return the innermost open loop, if it is the one at this line."""
        open_loops = self._loops.open
        return open_loops[-1] if open_loops and open_loops[-1].site == site else None

    def _loop_around(self, loop_line: int) -> Loop | None:
        """Return the open loop at this line. Where the test's function has none, return the innermost with a model."""
        for loop in reversed(self._loops.open):
            is_the_one = loop.site.line == loop_line if loop_line else loop.runs_model
            if is_the_one:
                return loop
        return None


def _distance(bounds: tuple[object, object] | None) -> int | None:
    if bounds is None:
        return None
    end, counter = bounds
    return end - counter if type(end) is int and type(counter) is int else None


def _site(line: int) -> Site:
    """Return a line of the file that has called a hook. Only a hook itself may call this: it counts frames."""
    return Site(sys._getframe(2).f_code.co_filename, line)
