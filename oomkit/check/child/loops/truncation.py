"""Following a program's loops, and cutting the long ones short where stopping.py says.

The iterations that may need more then run too, and growing memory is projected over the rest.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, repeat
from typing import Any

from oomkit.check.child.loops.later_batches import LargestBatchSearch
from oomkit.check.child.loops.leaks import (
    discards_models,
    each_iteration,
    host_rate,
    look_for_discards,
    piling_up,
    project_regular_rise,
    repeat_leaks,
)
from oomkit.check.child.loops.optimizers import Optimizers
from oomkit.check.child.loops.state import BATCHES, Loop
from oomkit.check.child.loops.stopping import MAX_MODELS, StopRule
from oomkit.check.child.loops.unfollowed import UnfollowedLoops
from oomkit.check.child.monitor import TraceController
from oomkit.memory.analysis.report import where
from oomkit.memory.records.ledger import STEP
from oomkit.memory.records.sites import Site
from oomkit.support.patches import pass_on, passes_through
from oomkit.support.units import format_bytes

_MAX_FETCHED_AHEAD = 2
_IDLE = 64  # iterations, after which a loop without an operation is only counted
_COSTLY_STEP, _BATCHES_AGAIN = 4_000, 3  # of steps with so many operations, a later epoch runs only so many
_WHOLE_IF_NEEDED = 600_000  # operations, in a second try, if the script has failed without all of a loop's results


class Loops:
    """Unless `cut`, it only tells the trace of their iterations."""

    def __init__(self, monitor: TraceController, optimizers: Optimizers, cut: bool, whole: Collection[Site]) -> None:
        self.monitor, self.optimizers, self.cut = monitor, optimizers, cut
        self.unfollowed = UnfollowedLoops(monitor)
        self.last_affordable: Site | None = None  # the latest loop that was cut, if it could be run whole
        self._cut_before_weights: dict[Site, None] = {}  # the loops that were cut before any model was built
        self.open: list[Loop] = []
        self.has_cut = False
        self.not_seen: dict[str, None] = {}
        self._skipped: Counter[str] = Counter()  # batches
        self.rest = LargestBatchSearch(monitor, self.not_seen)
        self._should_stop = StopRule(monitor, optimizers, self.rest, whole)
        self._drawing = 0  # how many loops are taking their next item

    def over(
        self, iterable: Iterable[Any], site: Site, length: int | None = None, skips: bool = False
    ) -> Iterable[Any]:
        """Follow a loop over these items. One that `skips` can leave an iteration halfway."""
        # A short list holds settings, such as sizes, and each may need other memory.
        if self.monitor.inside_module or (isinstance(iterable, list | tuple) and len(iterable) <= MAX_MODELS):
            return iterable
        values = vars(iterable).get("iterable") if "tqdm" in type(iterable).__name__ else iterable
        values = values if skips and isinstance(values, range) else None
        return self._follow(pass_on(iter, iterable), site, length_of(iterable) if length is None else length, values)

    def iterations(self, site: Site, length: int | None) -> Iterator[None]:
        return iter(self.over(repeat(None), site, length))

    def tokens(self, site: Site, length: int | None) -> Iterator[None]:
        """Follow a loop that decodes, for a caller who gives its texts their full length afterwards."""
        if self.monitor.inside_module:
            return repeat(None)
        return self._follow(repeat(None), site, length, None, decodes=True)

    def _follow(
        self, items: Iterator[Any], site: Site, length: int | None, values: range | None, decodes: bool = False
    ) -> Iterator[Any]:
        loop = Loop(site, length, self.monitor.progress(), +self._skipped, values if length else None, decodes)
        cut = False
        if self.open and site in self.open[-1].costly_inner and not self.open[-1].builds:
            loop.least_batches = _BATCHES_AGAIN
        loop.collections = self.monitor.collections_asked_for
        self.open.append(loop)
        try:
            while not (cut := self.cut and self._should_stop(loop)):
                yield from self._iteration(loop, items)
            items = self._worth_running(loop, items) if loop.levels else self._last_values(loop, items)
            while True:
                yield from self._iteration(loop, items)
        except _Exhausted:
            pass
        finally:
            self.open = [other for other in self.open if other is not loop]
            self._end(loop, cut)

    def _worth_running(self, loop: Loop, items: Iterator[Any]) -> Iterator[Any]:
        leaks = () if self.monitor.progress().rising else repeat_leaks(loop, items, self.monitor)
        return chain(leaks, self.rest.largest(loop, items))

    def _last_values(self, loop: Loop, items: Iterator[Any]) -> Iterator[Any]:
        """Project a loop without a model, and yield its last number, at which a schedule is largest."""
        if (trend := loop.windows.trend()) and trend.slope and not loop.builds:
            project_regular_rise(loop, trend, self.monitor)
        else:
            yield from repeat_leaks(loop, items, self.monitor)
        loop.period = None
        yield from loop.values[-1:] if loop.values and loop.to_come else ()

    def _iteration(self, loop: Loop, items: Iterator[Any]) -> Iterator[Any]:
        monitor = self.monitor
        monitor.loop_turned()
        weights, passes, operations, moment = monitor.weights_made, monitor.passes, monitor.operations, monitor.moment
        yield self._next(loop, items)  # straight away: a variable here would keep the last batch alive
        loop.iterations += 1
        if loop.iterations > _IDLE and not loop.levels:
            yield from self._while_idle(loop, items, operations)
        loop.builds = monitor.weights_made > weights
        if monitor.passes > passes:
            self._after_batch(loop)
        if self.cut and monitor.operations > operations:
            self._after_work(loop, moment, with_batch=monitor.passes > passes)

    @passes_through
    def _while_idle(self, loop: Loop, items: Iterator[Any], operations: int) -> Iterator[Any]:
        """Yield items at little cost, until an iteration has run an operation."""
        if self.monitor.operations == operations:
            for item in items:
                yield item
                loop.iterations += 1
                if self.monitor.operations != operations:
                    return
            raise _Exhausted

    def _after_work(self, loop: Loop, began: int, with_batch: bool) -> None:
        monitor = self.monitor
        self.unfollowed.iteration_ended(with_batch)
        if loop.builds:
            look_for_discards(loop, monitor)
        peak = monitor.peak_lately()
        for around in self.open:
            around.windows.peak = max(around.windows.peak, peak)
        if not loop.ending:
            operations = monitor.operations - loop.start.operations
            loop.windows.iteration_ended(loop.iterations, operations, monitor.live_bytes, monitor.moment)
        if with_batch or not loop.levels:
            loop.began = began
            loop.host_levels.append((loop.iterations, monitor.host.bytes))

    def _next(self, loop: Loop, items: Iterator[Any]) -> Any:
        self._drawing += 1
        try:
            return loop.batches.measured(pass_on(next, items)) if loop.levels and self.cut else pass_on(next, items)
        except StopIteration:
            raise _Exhausted from None
        finally:
            self._drawing -= 1
            self.rest.probes.first_size = None

    def _after_batch(self, loop: Loop) -> None:
        self.monitor.step_ended()
        self.check_period(loop)
        now = self.monitor.progress()
        loop.levels.append(now.live_bytes)
        if not now.batch or loop.traced(now)[kind := now.batch.loop] < 2:
            return
        loop.early_batches.setdefault(kind, now.batch)
        if loop.is_innermost(now, kind):
            loop.transients.append(now.batch_peak - now.live_bytes)
            loop.input_sizes[self.rest.probes.first_size or 0] += 1
            rise, flat = now.rising.get(kind), max(loop.levels) - min(loop.levels)
            if rise and not (rise.rebuilt or rise.bounded) and loop.iterations >= BATCHES and flat < rise.rate / 2:
                self.monitor.projections.end_growth(kind)

    def _end(self, loop: Loop, cut: bool) -> None:
        if discards_models(loop, self.monitor):
            models, used = loop.length or loop.iterations, bool(loop.levels)
            self.monitor.projections.discarded_models(each_iteration(loop), loop.discards[-1], models, used)
        if cut:
            self._after_cut(loop)
        if not loop.levels:
            return
        now = self.monitor.progress()
        run = loop.traced(now)
        if not cut and loop.distance and not now.batches[STEP] and self.optimizers.unused:
            self._should_stop.whole.add(loop.site)  # it has filled a buffer to train on, and so has to each time
        costly = now.operations - loop.start.operations > _COSTLY_STEP * run[STEP] > 0
        if costly and self.open and not loop.branches and not now.rising:
            self.open[-1].costly_inner.add(loop.site)
        for kind in run:
            skipped = self._skipped[kind] - loop.skipped_before[kind]  # by the loops inside it
            # A library may have fetched a few batches that it has not run yet.
            iterations = run[kind] if 0 < loop.iterations - run[kind] <= _MAX_FETCHED_AHEAD else loop.iterations
            later = (
                (run[kind] + skipped) * max((loop.length or 0) - loop.jumped - iterations, 0) // iterations
                if cut
                else 0
            )
            self._skipped[kind] += later
            if rise := piling_up(loop, self.monitor, now, kind):
                endless = cut and loop.length is None
                if endless and rise.rebuilt:  # as decoding is, which goes on until the model writes its last token
                    self.not_seen[f"the end of the loop at {where(*loop.site)}, in which memory grows"] = None
                else:
                    self.monitor.projections.batches(kind, None if endless else skipped + later)

    def _after_cut(self, loop: Loop) -> None:
        monitor, trains = self.monitor, loop.traced(self.monitor.progress())[STEP]
        self.has_cut = True
        if loop.levels:
            monitor.batches_skipped()
        elif not monitor.weights_made:
            self._cut_before_weights[loop.site] = None
        if loop.length and not trains:
            if loop.results:
                loop.fill_results()
            else:
                monitor.projections.missing_results(loop.site, loop.start.moment, loop.iterations, loop.length)
            self.last_affordable = loop.site if loop.whole_cost(monitor.operations) <= _WHOLE_IF_NEEDED else None
        if loop.to_come != 0 and not loop.host_projected and (rate := host_rate(loop)):
            monitor.projections.host(loop.site, loop.start.moment, loop.began, rate, loop.to_come)

    def check_period(self, loop: Loop) -> None:
        """Project growth over one whole period, if a forced branch has freed what was piling up."""
        if not loop.levels:
            return
        if loop.period and not piling_up(loop, self.monitor, now := self.monitor.progress(), STEP):
            steps, iterations = loop.traced(now)[STEP], min(loop.period, loop.length or loop.period)
            self.monitor.projections.batches(
                STEP, iterations * max(steps // loop.iterations, 1) - steps, until_now=True
            )
        loop.period = None

    def doubts(self) -> list[str]:
        """Return what the cuts have kept the plan from seeing."""
        doubts = list(self.not_seen)
        peak, site = self.monitor.projections.with_all_results or (0, None)
        if site and peak > (self.monitor.budget or peak):
            size = format_bytes(peak)
            doubts.append(f"what is made of all the results of the loop at {where(*site)}, which may need {size}")
        if self.monitor.weights_made:  # such as a table for the words that a loop has met
            for site in self._cut_before_weights:
                doubts.append(f"the end of the loop at {where(*site)}, on which the model's size may depend")
        return doubts

    def get_batch(self, loader: Any, fetch: Callable[[], Any]) -> Any:
        self.monitor.batch_requested()
        by_hand = self.cut and self.open and not self._drawing and loader is not None
        return self.rest.by_hand.draw(loader, fetch) if by_hand else fetch()


class _Exhausted(Exception):
    pass


def length_of(iterable: Any) -> int | None:
    with suppress(TypeError, OverflowError, NotImplementedError):
        return len(iterable)
    return None
