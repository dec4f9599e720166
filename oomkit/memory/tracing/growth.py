"""Memory that rises with every iteration of a loop, and where that leads.

It rises in two ways. Tensors are *kept*, as in a list. Or one is *rebuilt* a little larger, as a cache of keys and
values is by `cat`. Then each point of an iteration's curve of live bytes is a polynomial in the iteration's number.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from oomkit.memory.records.ledger import Allocation, Iteration, Ledger, total_bytes
from oomkit.memory.records.sites import Site
from oomkit.support.units import KiB, MiB, format_bytes

# The first iteration sets things up, and one or two more may be held for a while. Three in a row is a trend.
_ITERATIONS_IN_A_ROW = 3
ITERATIONS_TO_SEE_GROWTH = _ITERATIONS_IN_A_ROW + 2
CURVES_TO_SEE_GROWTH = 4  # three fix a parabola, and the fourth confirms it
# The least rise in an iteration that counts as growth.
_MIN_WITH_GRAPH = 16 * KiB
_MIN_WITHOUT_GRAPH = 1 * MiB  # collecting a few predictions is no fault
_MIN_REBUILT = 1 * KiB


class Trend(NamedTuple):
    """A parabola through one point of an iteration's curve of live bytes, over the iterations."""

    bytes: int  # in the latest iteration
    slope: int  # the first difference: the rise since the iteration before
    bend: int  # the second difference

    def after(self, iterations: int) -> int:
        """Extrapolate the live bytes by so many iterations."""
        return self.bytes + self.slope * iterations + self.bend * iterations * (iterations + 1) // 2


class Join(NamedTuple):
    """A `cat` or `stack` of the tensors that a loop has kept."""

    live_bytes: int  # with its result
    share: int  # the bytes that one iteration adds to that result


@dataclass
class Growth:
    """Memory that has risen in each iteration of a loop, and where that leads."""

    last: Iteration  # the latest in which it was seen
    peak: int  # of that iteration
    rate: int  # bytes an iteration
    held: int  # by all iterations so far
    kept: list[Allocation]  # what one iteration left behind
    graph: bool  # whether that is still part of a graph
    total_iterations: int | None
    trends: Sequence[Trend] = ()  # if it is rebuilt
    streak: int = 0  # and for how many iterations it has been
    endless: bool = False  # the loop does not say how long it is
    joined: Join | None = None
    collected: bool = False  # it follows a trend, but what rises is a collection of small tensors
    kept_at: Site | None = None  # the line that keeps the tensors
    is_view: bool = False  # what is kept is a small part of its storage
    in_cycle: bool = False  # only the garbage collector frees it
    stops_at: int | None = None  # the iteration from which as much is freed as is added

    @property
    def rebuilt(self) -> bool:
        return bool(self.trends)

    @property
    def iterations_to_come(self) -> int:
        """Return how many more iterations will add to it."""
        end = self.total_iterations or 0
        if self.stops_at is not None:
            end = min(end, self.stops_at)
        return max(end - self.last.number, 0)

    @property
    def final_peak(self) -> int:
        """Return the peak with the iterations that were not run."""
        return self.peak_after(self.iterations_to_come)

    def peak_after(self, iterations: int) -> int:
        if self.stops_at is not None:
            iterations = min(iterations, max(self.stops_at - self.last.number, 0))
        in_loop = self.trends or [Trend(self.peak, self.rate, 0)]
        join = self.joined or Join(0, 0)
        at_join = Trend(join.live_bytes, self.rate + join.share, 0)
        return max(self.peak, *(trend.after(iterations) for trend in (*in_loop, at_join)))

    def passes(self, budget: int) -> int:
        """Return the iteration in which the budget is passed, if the loop is long enough."""
        if self.joined:
            without_join = replace(self, joined=None)
            if without_join.final_peak > budget:  # before the results could be joined
                return without_join.passes(budget)
        candidates = range(budget // self.rate + 2)
        return self.last.number + bisect_right(candidates, budget, key=self.peak_after)

    def describe(self, budget: int | None, loop: str) -> str:
        """Say how fast it grows, and where that leads. `loop` is what to call an iteration."""
        text = f"Memory grows by {format_bytes(self.rate)} with each {loop}"
        if budget is None or self.peak > budget:
            return text + "."
        if self.stops_at is not None:
            highest = self.peak_after(self.stops_at)
            if highest <= budget:
                return f"{text}, up to {format_bytes(highest)}."
        length = f" of {self.total_iterations:,}" if self.total_iterations and not self.endless else ""
        if self.total_iterations and self.passes(budget) > self.total_iterations:
            return f"{text}, and reaches {format_bytes(self.final_peak)} by the last{length}."
        noun = loop.partition(" of ")[0]  # "iteration of the loop at ..." has been said
        return f"{text}, and passes {format_bytes(budget)} at {noun} {self.passes(budget):,}{length}."


def kept_from(ledger: Ledger, iteration: Iteration) -> list[Allocation]:
    """Return the live allocations that an iteration has made, apart from the model's and the optimizer's."""
    return [allocation for allocation in ledger.loose() if allocation.iteration == iteration]


def find_kept(
    ledger: Ledger, iterations: list[Iteration], levels: Sequence[int], total_iterations: int | None, chained: bool
) -> Growth | None:
    """Detect tensors that pile up, as the last of `iterations` ends.

    `levels` are the live bytes as each iteration ended. `chained` says that the last one's graph is tied to an earlier
    one's.
    """
    # The first iteration sets things up, and the last one's own allocations may still be on their way out.
    earlier = iterations[1:-1][-_ITERATIONS_IN_A_ROW:]
    if len(earlier) < _ITERATIONS_IN_A_ROW:
        return None
    if min(ledger.survivors[iteration] for iteration in earlier) < _MIN_WITH_GRAPH:
        return None
    kept_by_each = [kept_from(ledger, iteration) for iteration in earlier]
    least, median, _ = sorted(map(total_bytes, kept_by_each))
    kept = kept_by_each[1]
    graph = chained or any(allocation.in_graph for allocation in kept)
    if least < (_MIN_WITH_GRAPH if graph else _MIN_WITHOUT_GRAPH):
        return None
    # A full buffer keeps each new tensor too, but drops an old one for it.
    if levels[-1] - levels[-1 - _ITERATIONS_IN_A_ROW] < least:
        return None
    last = iterations[-1]
    held = sum(size for iteration, size in ledger.survivors.items() if iteration and iteration.loop == last.loop)
    return Growth(
        last, ledger.iteration_peak, rate=median, held=held, kept=kept, graph=graph, total_iterations=total_iterations
    )


def find_rebuilt(ledger: Ledger, iterations: list[Iteration], curves: Sequence[list[int]]) -> Growth | None:
    """Detect a tensor that is rebuilt larger in each iteration, from the last iterations' curves of live bytes."""
    if len(curves) < CURVES_TO_SEE_GROWTH or len(set(map(len, curves))) > 1:
        return None
    trends = _fit_trends(curves)
    rate = max((trend.slope for trend in trends), default=0)
    if rate < _MIN_REBUILT:
        return None
    last = iterations[-1]
    kept_earlier = kept_from(ledger, iterations[-min(3, len(iterations))])
    collected = total_bytes(kept_earlier) >= rate / 2
    kept = kept_earlier if collected else kept_from(ledger, last)
    if not kept:
        return None
    return Growth(
        last,
        peak=max(curves[-1]),
        rate=rate,
        held=total_bytes(kept),
        kept=kept,
        graph=False,
        total_iterations=None,
        trends=trends,
        streak=CURVES_TO_SEE_GROWTH,
        collected=collected,
    )


def _fit_trends(curves: Sequence[list[int]]) -> list[Trend]:
    """Fit a parabola to each point of four curves that rises along one. Of those that rise alike, keep the highest."""
    highest: dict[tuple[int, int], int] = {}  # by slope and bend
    for first, second, third, fourth in zip(*curves, strict=True):
        slope = fourth - third
        bend = slope - (third - second)
        bend_before = (third - second) - (second - first)
        if second > first and bend >= 0 and bend == bend_before:  # batches of random sizes are never this regular
            highest[slope, bend] = max(highest.get((slope, bend), 0), fourth)
    return [Trend(size, slope, bend) for (slope, bend), size in highest.items()]
