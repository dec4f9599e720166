"""What a loop keeps, other than in each step on the device: once an epoch or a period, on the host, or in cycles."""

from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from oomkit.check.child.loops.state import Loop
from oomkit.check.child.monitor import Progress, Rise, TraceController
from oomkit.memory.records.sites import Site, layer_being_built
from oomkit.memory.tracing.growth import Trend
from oomkit.support.units import MiB

_MIN_BYTES, _MIN_TIMES = 1 * MiB, 3
_MIN_ON_HOST = 256 * MiB  # in all
_PATIENCE = 60_000  # operations, in which a buffer with a limit may fill


def repeat_leaks(loop: Loop, items: Iterator[Any], monitor: TraceController) -> Iterator[Any]:
    """Yield the further iterations that it takes to tell a leak from a result that is replaced.

    A leak is then projected.
    """
    if len(loop.levels) > 1 and not loop.is_innermost(monitor.progress()):
        yield from _repeat(loop, items, monitor, loop.levels[-1] - loop.levels[-2], None, 1)
    for site, branch in list(loop.branches.items()):
        if branch.period:
            yield from _repeat(loop, items, monitor, monitor.loose_bytes() - branch.loose_bytes, site, branch.period)
            yield from _repeat_on_host(
                loop, items, monitor, monitor.host.bytes - branch.host_bytes, site, branch.period
            )


def _repeat(
    loop: Loop, items: Iterator[Any], monitor: TraceController, rise: int, branch: Site | None, period: int
) -> Iterator[Any]:
    def to_come() -> int:
        return ((loop.length or 2**40) - loop.jumped) // period - (times + 1 if branch else loop.iterations)

    start, times, moment = monitor.operations, 0, 0
    while rise >= _MIN_BYTES and monitor.budget and monitor.peak_bytes + rise * to_come() > monitor.budget:
        if times >= _MIN_TIMES and (monitor.peak_bytes > monitor.budget or monitor.operations - start > _PATIENCE):
            every = f"run of the branch at line {branch.line}" if branch else each_iteration(loop)
            monitor.projections.leak(every, moment, rise, times, to_come() if loop.length else None)
            return
        level, moment, iterations = monitor.loose_bytes(), monitor.moment, loop.iterations
        if branch:
            del loop.branches[branch]  # so it is forced again
        yield from islice(items, 2 if branch else 1)  # in a second step, variables let go of the first one's tensors
        if loop.iterations == iterations or (branch and branch not in loop.branches):
            return
        rise, times = monitor.loose_bytes() - level, times + 1


def _repeat_on_host(
    loop: Loop, items: Iterator[Any], monitor: TraceController, rise: int, branch: Site, period: int
) -> Iterator[Any]:
    to_come = (loop.to_come or 0) // period
    if host_rate(loop):  # each iteration adds to the host, and not just this branch
        return
    for _ in range(_MIN_TIMES - 1):
        if rise * to_come < _MIN_ON_HOST or loop.branches.pop(branch, None) is None:
            return
        level, moment = monitor.host.bytes, monitor.moment
        yield from islice(items, 2)
        rise = monitor.host.bytes - level
    if rise > 0:
        monitor.projections.host(loop.site, loop.start.moment, moment, rise, to_come)
        loop.host_projected = True


def piling_up(loop: Loop, monitor: TraceController, now: Progress, kind: str) -> Rise | None:
    """Return the memory that has grown since this loop's first iterations, and has not been released in between."""
    rise, early = now.rising.get(kind), loop.early_batches.get(kind)
    if not rise or not early or not now.batch:
        return None
    if rise.rebuilt and (not rise.collected or monitor.still_holds(early)):
        same_pass = kind != now.batch.loop or now.batch.run == early.run
        return rise if loop.is_innermost(now, kind) or (same_pass and rise.first <= early.number) else None
    return rise if monitor.still_holds(early) else None


def project_regular_rise(loop: Loop, trend: Trend, monitor: TraceController) -> None:
    """Project the even growth of a loop without a model."""
    windows, to_come = loop.windows, loop.to_come
    trend = trend._replace(bytes=max(trend.bytes, windows.peak))
    if loop.period and monitor.live_bytes < windows.level:  # a forced branch has freed the pile
        to_come = max(min(loop.period, loop.length or loop.period) - loop.iterations, 0)
    if not windows.is_periodic or not (width := windows.width):
        monitor.projections.regular_rise(each_iteration(loop), loop.began, trend, loop.iterations, to_come)
        return
    every, trend = f"run of {width:,} iterations at line {loop.site.line}", trend._replace(slope=trend.slope * width)
    monitor.projections.regular_rise(
        every, windows.last_began, trend, loop.iterations // width, to_come and to_come // width
    )


def each_iteration(loop: Loop) -> str:
    return f"iteration of the loop at {Path(loop.site.file).name}:{loop.site.line}"


def host_rate(loop: Loop) -> float:
    """Return the bytes that each iteration has lately kept on the host."""
    levels = list(loop.host_levels)
    if len(levels) < 2 or any(after <= before for (_, before), (_, after) in pairwise(levels)):
        return 0
    (first, low), (last, high) = levels[0], levels[-1]
    return (high - low) / (last - first)


def look_for_discards(loop: Loop, monitor: TraceController) -> None:
    """After an iteration that has built a model, see whether the one before it waits for the garbage collector."""
    none_so_far = len(loop.discards) >= _MIN_TIMES and not any(found.bytes for found in loop.discards[1:])
    if not none_so_far and monitor.collections_asked_for == loop.collections and layer_being_built() is None:
        loop.discards.append(monitor.sweep())


def discards_models(loop: Loop, monitor: TraceController) -> bool:
    last = loop.discards[1:][-2:]  # the first may be from before the loop
    collects = monitor.collections_asked_for > loop.collections
    return bool(last) and all(found.bytes >= _MIN_BYTES for found in last) and not collects
