"""What a loop keeps, other than in each step on the device: once an epoch or a period, on the host, or in cycles."""

from collections.abc import Callable, Generator, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from oomkit.check.child.loops.state import Loop
from oomkit.check.child.monitor import Progress, Rise, TraceController
from oomkit.memory.records.sites import Site, layer_being_built
from oomkit.memory.tracing.growth import Trend
from oomkit.support.units import MiB

_MIN_BYTES = 1 * MiB
_MIN_TIMES = 3
_MIN_ON_HOST = 256 * MiB  # in all
_PATIENCE = 60_000  # operations, in which a buffer with a limit may fill
_ENDLESS = 2**40  # iterations, for a loop that does not say


def repeat_leaks(loop: Loop, items: Iterator[Any], monitor: TraceController) -> Iterator[Any]:
    """Yield the further iterations that it takes to tell a leak from a result that is replaced, and project a leak."""
    repeater = _Repeater(loop, items, monitor)
    levels = loop.steps.levels
    if len(levels) > 1 and not loop.is_innermost(monitor.progress()):
        yield from repeater.on_device(levels[-1] - levels[-2], branch=None, period=1)
    for site, branch in list(loop.forcing.branches.items()):
        if branch.period:
            yield from repeater.on_device(monitor.loose_bytes() - branch.loose_bytes, site, branch.period)
            yield from repeater.on_host(monitor.host.bytes - branch.host_bytes, site, branch.period)


class _Repeater:
    """Repeats an epoch or a periodic branch that has left memory `rise` bytes higher, to see if it always does."""

    def __init__(self, loop: Loop, items: Iterator[Any], monitor: TraceController) -> None:
        self._loop = loop
        self._items = items
        self._monitor = monitor

    def on_device(self, rise: int, branch: Site | None, period: int) -> Iterator[Any]:
        """Repeat for as long as the rise could pass the budget, since a buffer may yet turn out to have a limit."""
        loop = self._loop
        monitor = self._monitor
        operations_before = monitor.operations
        times = 0
        moment = 0
        while True:
            done = times + 1 if branch else loop.iterations
            to_come = ((loop.length or _ENDLESS) - loop.forcing.jumped) // period - done
            if rise < _MIN_BYTES or not monitor.budget or monitor.peak_bytes + rise * to_come <= monitor.budget:
                return
            has_seen_enough = monitor.peak_bytes > monitor.budget or monitor.operations - operations_before > _PATIENCE
            if times >= _MIN_TIMES and has_seen_enough:
                break
            moment = monitor.moment
            iterations_before = loop.iterations
            rise = yield from self._once_more(branch, monitor.loose_bytes)
            if loop.iterations == iterations_before:  # there are no items left
                return
            if branch and branch not in loop.forcing.branches:  # it was not reached again
                return
            times += 1
        every = f"run of the branch at line {branch.line}" if branch else each_iteration(loop)
        monitor.projections.leak(every, moment, rise, times, to_come if loop.length else None)

    def on_host(self, rise: int, branch: Site, period: int) -> Iterator[Any]:
        """Repeat a fixed number of times, since the host has no budget to pass."""
        loop = self._loop
        monitor = self._monitor
        if loop.host.rate():  # each iteration adds to the host, and not just this branch
            return
        to_come = (loop.to_come or 0) // period
        for _ in range(_MIN_TIMES - 1):
            if rise * to_come < _MIN_ON_HOST or branch not in loop.forcing.branches:
                return
            moment = monitor.moment
            rise = yield from self._once_more(branch, lambda: monitor.host.bytes)
        if rise > 0:
            monitor.projections.host(loop.site, loop.start.moment, moment, rise, to_come)
            loop.host.is_projected = True

    def _once_more(self, branch: Site | None, live_bytes: Callable[[], int]) -> Generator[Any, None, int]:
        """Run the branch, or else one iteration, and return the bytes that this has added."""
        before = live_bytes()
        if branch:
            del self._loop.forcing.branches[branch]  # so it is forced again
            yield from islice(self._items, 2)  # in a second step, variables let go of the first one's tensors
        else:
            yield from islice(self._items, 1)
        return live_bytes() - before


def piling_up(loop: Loop, monitor: TraceController, now: Progress, kind: str) -> Rise | None:
    """Return the memory that has grown since this loop's first iterations, and has not been released in between."""
    rise = now.rising.get(kind)
    early = loop.steps.early.get(kind)
    if not rise or not early or not now.batch:
        return None
    must_be_held = not rise.rebuilt or rise.collected  # a tensor that is rebuilt leaves nothing of its early versions
    if must_be_held and not monitor.still_holds(early):
        return None
    if not rise.rebuilt or loop.is_innermost(now, kind):
        return rise
    same_pass = kind != now.batch.loop or now.batch.run == early.run
    return rise if same_pass and rise.first <= early.number else None


def project_regular_rise(loop: Loop, trend: Trend, monitor: TraceController) -> None:
    """Project the even growth of a loop without a model."""
    windows = loop.windows
    period = loop.forcing.period
    trend = trend._replace(bytes=max(trend.bytes, windows.peak))
    to_come = loop.to_come
    if period and monitor.live_bytes < windows.level:  # a forced branch has freed the pile
        to_come = max(min(period, loop.length or period) - loop.iterations, 0)

    width = windows.width
    if not windows.is_periodic or not width:
        monitor.projections.regular_rise(each_iteration(loop), loop.last_began, trend, loop.iterations, to_come)
        return
    # A periodic branch adds the memory, so it is counted by windows.
    every = f"run of {width:,} iterations at line {loop.site.line}"
    trend = trend._replace(slope=trend.slope * width)
    windows_to_come = None if to_come is None else to_come // width
    monitor.projections.regular_rise(every, windows.last_began, trend, loop.iterations // width, windows_to_come)


def each_iteration(loop: Loop) -> str:
    """Name a loop's iterations for a report, which puts "with each" before it."""
    return f"iteration of the loop at {Path(loop.site.file).name}:{loop.site.line}"


def look_for_discards(loop: Loop, monitor: TraceController) -> None:
    """After an iteration that has built a model, see whether the one before it waits for the garbage collector."""
    found = loop.discards.found
    none_so_far = len(found) >= _MIN_TIMES and not any(discarded.bytes for discarded in found[1:])
    if not none_so_far and not _script_collects(loop, monitor) and layer_being_built() is None:
        found.append(monitor.sweep())


def discards_models(loop: Loop, monitor: TraceController) -> bool:
    """Tell whether each of the loop's last iterations has left a model that nothing collects."""
    last = loop.discards.found[1:][-2:]  # the first may be from before the loop
    if not last or _script_collects(loop, monitor):
        return False
    return all(discarded.bytes >= _MIN_BYTES for discarded in last)


def _script_collects(loop: Loop, monitor: TraceController) -> bool:
    return monitor.collections_asked_for > loop.discards.collections_before
