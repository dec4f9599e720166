"""Memory that rises with every iteration of a loop, and where that leads.

It rises in two ways. Tensors are *kept*, as in a list. Or one is *rebuilt* a little larger, as a cache of keys and
values is by `cat`. Then each point of an iteration's curve of live bytes is a polynomial in the iteration's number.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from oomkit.memory.records.ledger import Allocation, Iteration, Ledger
from oomkit.memory.records.sites import Site
from oomkit.support.units import KiB, MiB, format_bytes

# The first iteration sets things up, and one or two more may be held for a while. Three in a row is a trend.
_ITERATIONS_IN_A_ROW = 3
ITERATIONS_TO_SEE_GROWTH = _ITERATIONS_IN_A_ROW + 2
CURVES_TO_SEE_GROWTH = 4  # three fix a parabola, and the fourth confirms it
_MIN_WITH_GRAPH, _MIN_WITHOUT = 16 * KiB, 1 * MiB  # an iteration; collecting a few predictions is no fault
_MIN_REBUILT = 1 * KiB


class Trend(NamedTuple):
    """One point of an iteration's curve: its live bytes, their rise since the one before, and how that rise rose."""

    bytes: int
    slope: int
    bend: int

    def after(self, iterations: int) -> int:
        return self.bytes + self.slope * iterations + self.bend * iterations * (iterations + 1) // 2


@dataclass
class Growth:
    """Memory that has risen in each iteration of a loop, and where that leads."""

    last: Iteration
    peak: int  # of that iteration
    rate: int  # bytes an iteration
    held: int  # by all iterations so far
    kept: list[Allocation]  # what one iteration left behind
    graph: bool  # whether that is still part of a graph
    total_iterations: int | None
    trends: Sequence[Trend] = ()  # if it is rebuilt
    streak: int = 0  # and for how many iterations it has been
    endless: bool = False  # the loop does not say how long it is
    joined: tuple[int, int] | None = None  # the live bytes as the kept tensors were joined, and an iteration's share
    collected: bool = False  # it follows a trend, but what rises is a collection of small tensors
    kept_at: Site | None = None
    is_view: bool = False  # what is kept is a small part of its storage
    in_cycle: bool = False  # only the garbage collector frees it
    stops_at: int | None = None  # the iteration from which as much is freed as is added

    @property
    def rebuilt(self) -> bool:
        return bool(self.trends)

    @property
    def iterations_to_come(self) -> int:
        total = self.total_iterations or 0
        return max(min(total, total if self.stops_at is None else self.stops_at) - self.last.number, 0)

    @property
    def final_peak(self) -> int:
        """Return the peak with the iterations that were not run."""
        return self._peak_after(self.iterations_to_come)

    def _peak_after(self, iterations: int) -> int:
        live, share = self.joined or (0, 0)
        iterations = iterations if self.stops_at is None else min(iterations, max(self.stops_at - self.last.number, 0))
        trends = [*(self.trends or [Trend(self.peak, self.rate, 0)]), Trend(live, self.rate + share, 0)]
        return max(self.peak, *(trend.after(iterations) for trend in trends))

    def passes(self, budget: int) -> int:
        """Return the iteration in which the budget is passed, if the loop is long enough."""
        if self.joined and (alone := replace(self, joined=None)).final_peak > budget:
            return alone.passes(budget)  # before the results could be joined
        return self.last.number + bisect_right(range(budget // self.rate + 2), budget, key=self._peak_after)

    def describe(self, budget: int | None) -> str:
        text = f"Memory grows by {format_bytes(self.rate)} with each {self.last.loop}"
        if budget is None or self.peak > budget:
            return text + "."
        if self.stops_at is not None and (highest := self._peak_after(self.stops_at)) <= budget:
            return f"{text}, up to {format_bytes(highest)}."
        length = f" of {self.total_iterations:,}" if self.total_iterations and not self.endless else ""
        if self.total_iterations and self.passes(budget) > self.total_iterations:
            return f"{text}, and reaches {format_bytes(self.final_peak)} by the last{length}."
        noun = self.last.loop.partition(" of ")[0]  # "iteration of the loop at ..." has been said
        return f"{text}, and passes {format_bytes(budget)} at {noun} {self.passes(budget):,}{length}."


def kept_from(ledger: Ledger, iteration: Iteration) -> list[Allocation]:
    return [allocation for allocation in ledger.loose() if allocation.iteration == iteration]


def find_kept(
    ledger: Ledger, iterations: list[Iteration], levels: Sequence[int], total_iterations: int | None, chained: bool
) -> Growth | None:
    """Called as the last of `iterations` ends, whose graph may be `chained` to an earlier one's.

    `levels` are the live bytes as each iteration ended.
    """
    earlier = iterations[1:-1][
        -_ITERATIONS_IN_A_ROW:
    ]  # the last iteration's own allocations may still be on their way out
    if (
        len(earlier) < _ITERATIONS_IN_A_ROW
        or min(ledger.survivors[iteration] for iteration in earlier) < _MIN_WITH_GRAPH
    ):
        return None
    kept = [kept_from(ledger, iteration) for iteration in earlier]
    least, rate, _ = sorted(sum(allocation.bytes for allocation in allocations) for allocations in kept)
    graph = chained or any(allocation.in_graph for allocation in kept[1])
    # A full buffer keeps each new tensor too, but drops an old one for it.
    if least < (_MIN_WITH_GRAPH if graph else _MIN_WITHOUT) or levels[-1] - levels[-1 - _ITERATIONS_IN_A_ROW] < least:
        return None
    held = sum(
        size for iteration, size in ledger.survivors.items() if iteration and iteration.loop == iterations[-1].loop
    )
    return Growth(iterations[-1], ledger.iteration_peak, rate, held, kept[1], graph, total_iterations)


def find_rebuilt(ledger: Ledger, iterations: list[Iteration], curves: Sequence[list[int]]) -> Growth | None:
    if len(curves) < CURVES_TO_SEE_GROWTH or len(set(map(len, curves))) > 1:
        return None
    highest: dict[tuple[int, int], int] = {}  # of the points that rise alike
    for a, b, c, d in zip(*curves, strict=True):
        slope, bend = d - c, (d - c) - (c - b)
        if b > a and bend >= 0 and bend == (c - b) - (b - a):  # batches of random sizes are never this regular
            highest[slope, bend] = max(highest.get((slope, bend), 0), d)
    rate = max(highest, default=(0, 0))[0]
    if rate < _MIN_REBUILT:
        return None
    last, earlier = iterations[-1], kept_from(ledger, iterations[-min(3, len(iterations))])
    collected = sum(allocation.bytes for allocation in earlier) >= rate / 2
    kept = earlier if collected else kept_from(ledger, last)
    trends = [Trend(size, *rise) for rise, size in highest.items()]
    held = sum(allocation.bytes for allocation in kept)
    if not kept:
        return None
    return Growth(
        last, max(curves[-1]), rate, held, kept, False, None, trends, CURVES_TO_SEE_GROWTH, collected=collected
    )
