"""Following a program's loops, and cutting the long ones short where stopping.py says.

The iterations that may need more then run too, and growing memory is projected over the rest.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, repeat
from typing import Any

from torch.utils.data import DataLoader

from oomkit.check.child.loops.later_batches import LargestBatchSearch
from oomkit.check.child.loops.leaks import (
    discards_models,
    each_iteration,
    look_for_discards,
    piling_up,
    project_regular_rise,
    repeat_leaks,
)
from oomkit.check.child.loops.optimizers import Optimizers
from oomkit.check.child.loops.state import BATCHES, Discards, Loop
from oomkit.check.child.loops.stopping import MAX_MODELS, StopRule
from oomkit.check.child.loops.unfollowed import UnfollowedLoops
from oomkit.check.child.monitor import Progress, TraceController
from oomkit.memory.analysis.report import where
from oomkit.memory.records.ledger import STEP
from oomkit.memory.records.sites import Site
from oomkit.support.patches import pass_on, passes_through
from oomkit.support.units import format_bytes

_MAX_FETCHED_AHEAD = 2
_IDLE = 64  # iterations, after which a loop without an operation is only counted
_COSTLY_STEP = 4_000  # operations
_BATCHES_AGAIN = 3  # of such steps, a later epoch runs only so many
_WHOLE_IF_NEEDED = 600_000  # operations, in a second try, if the script has failed without all of a loop's results


class Loops:
    """Tracks the script's loops, and truncates them in a plan.

    Args:
        monitor: The trace, which is told where each iteration begins.
        optimizers: A training loop runs on until these have stepped.
        cut: Whether to truncate. A real run only tracks.
        whole: The loops that are never cut.
    """

    def __init__(self, monitor: TraceController, optimizers: Optimizers, cut: bool, whole: Collection[Site]) -> None:
        self.monitor = monitor
        self.optimizers = optimizers
        self.cut = cut
        self.open: list[Loop] = []  # outermost first
        self.has_cut = False
        self.not_seen: dict[str, None] = {}
        self.last_affordable: Site | None = None  # the latest loop that was cut, if it could be run whole
        self.unfollowed = UnfollowedLoops(monitor)
        self.later_batches = LargestBatchSearch(monitor, self.not_seen)
        self._stop_rule = StopRule(monitor, optimizers, self.later_batches, whole)
        self._cut_before_weights: dict[Site, None] = {}  # the loops that were cut before any model was built
        self._skipped: Counter[str] = Counter()  # batches
        self._drawing = 0  # how many loops are taking their next item

    def over(
        self, iterable: Iterable[Any], site: Site, length: int | None = None, skips: bool = False
    ) -> Iterable[Any]:
        """Follow a loop over these items. One that `skips` can leave an iteration halfway."""
        # A short list holds settings, such as sizes, and each may need other memory.
        if self.monitor.inside_module or (isinstance(iterable, list | tuple) and len(iterable) <= MAX_MODELS):
            return iterable
        values = _range_in(iterable) if skips else None
        items = pass_on(iter, iterable)
        if length is None:
            length = length_of(iterable)
        return self._follow(items, site, length, values)

    def iterations(self, site: Site, length: int | None) -> Iterator[None]:
        """Follow a loop that has no items, such as a `while`."""
        return iter(self.over(repeat(None), site, length))

    def tokens(self, site: Site, length: int | None) -> Iterator[None]:
        """Follow a loop that decodes, for a caller who gives its texts their full length afterwards."""
        if self.monitor.inside_module:
            return repeat(None)
        return self._follow(repeat(None), site, length, None, decodes=True)

    def get_batch(self, loader: DataLoader[Any] | None, fetch: Callable[[], Any]) -> Any:
        """Fetch a loader's next batch. If no loop is drawing it, the script has called `next` itself."""
        self.monitor.batch_requested()
        if self.cut and self.open and not self._drawing and loader is not None:
            return self.later_batches.manual_loaders.draw(loader, fetch)
        return fetch()

    def check_period(self, loop: Loop) -> None:
        """Project growth over one whole period, if a forced branch has freed what was piling up."""
        period = loop.forcing.period
        if not period or not loop.runs_model:
            return
        now = self.monitor.progress()
        if not piling_up(loop, self.monitor, now, STEP):
            steps = loop.traced(now)[STEP]
            steps_in_period = min(period, loop.length or period) * max(steps // loop.iterations, 1)
            self.monitor.projections.batches(STEP, steps_in_period - steps, until_now=True)
        loop.forcing.period = None

    def doubts(self) -> list[str]:
        """Return what the cuts have kept the plan from seeing."""
        doubts = list(self.not_seen)
        budget = self.monitor.budget
        if with_all_results := self.monitor.projections.with_all_results:
            peak, site = with_all_results
            if budget and peak > budget:
                size = format_bytes(peak)
                doubts.append(f"what is made of all the results of the loop at {where(*site)}, which may need {size}")
        if self.monitor.weights_made:  # such as a table for the words that a loop has met
            for site in self._cut_before_weights:
                doubts.append(f"the end of the loop at {where(*site)}, on which the model's size may depend")
        return doubts

    # While a loop runs

    def _follow(
        self, items: Iterator[Any], site: Site, length: int | None, values: range | None, decodes: bool = False
    ) -> Iterator[Any]:
        """Yield the items until the loop is cut, and then those that may still need more memory."""
        loop = self._begin(site, length, values, decodes)
        was_cut = False
        try:
            while not was_cut:
                yield from self._iteration(loop, items)
                if self.cut:
                    was_cut = self._stop_rule.decide(loop)
            items = self._worth_running(loop, items) if loop.runs_model else self._last_values(loop, items)
            while True:
                yield from self._iteration(loop, items)
        except _Exhausted:
            pass
        finally:
            self.open = [other for other in self.open if other is not loop]
            self._end(loop, was_cut)

    def _begin(self, site: Site, length: int | None, values: range | None, decodes: bool) -> Loop:
        loop = Loop(
            site,
            length,
            start=self.monitor.progress(),
            skipped_before=+self._skipped,  # a copy
            discards=Discards(self.monitor.collections_asked_for),
            values=values if length else None,
            decodes=decodes,
        )
        outer = self.open[-1] if self.open else None
        if outer and site in outer.costly_inner and not outer.builds:
            loop.stopping.least_batches = _BATCHES_AGAIN
        self.open.append(loop)
        return loop

    def _worth_running(self, loop: Loop, items: Iterator[Any]) -> Iterator[Any]:
        """Return the items that a cut loop with a model still runs: those that confirm a leak, then the largest."""
        leaks = () if self.monitor.progress().rising else repeat_leaks(loop, items, self.monitor)
        return chain(leaks, self.later_batches.largest(loop, items))

    def _last_values(self, loop: Loop, items: Iterator[Any]) -> Iterator[Any]:
        """Project a loop without a model, and yield its last number, at which a schedule is largest."""
        trend = loop.windows.trend()
        if trend and trend.slope and not loop.builds:
            project_regular_rise(loop, trend, self.monitor)
        else:
            yield from repeat_leaks(loop, items, self.monitor)
        loop.forcing.period = None
        if loop.values and loop.to_come:
            yield loop.values[-1]

    def _iteration(self, loop: Loop, items: Iterator[Any]) -> Iterator[Any]:
        """Yield the next item, and note what the script has done with it."""
        monitor = self.monitor
        monitor.iteration_began()
        weights_before = monitor.weights_made
        passes_before = monitor.passes
        operations_before = monitor.operations
        began = monitor.moment
        yield self._next(loop, items)  # straight away: a variable here would keep the last batch alive
        loop.iterations += 1
        if loop.iterations > _IDLE and not loop.runs_model:
            yield from self._while_idle(loop, items, operations_before)
        loop.builds = monitor.weights_made > weights_before
        with_batch = monitor.passes > passes_before
        if with_batch:
            self._after_batch(loop)
        if self.cut and monitor.operations > operations_before:
            self._after_work(loop, began, with_batch)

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

    def _next(self, loop: Loop, items: Iterator[Any]) -> Any:
        self._drawing += 1
        try:
            if loop.runs_model and self.cut:
                return loop.steps.batches.measured(pass_on(next, items))
            return pass_on(next, items)
        except StopIteration:
            raise _Exhausted from None
        finally:
            self._drawing -= 1
            self.later_batches.probes.first_size = None

    def _after_batch(self, loop: Loop) -> None:
        """Record an iteration that has called a model."""
        self.monitor.step_ended()
        self.check_period(loop)
        now = self.monitor.progress()
        steps = loop.steps
        loop.runs_model = True
        steps.levels.append(now.live_bytes)
        if not now.batch:
            return
        kind = now.batch.loop
        if loop.traced(now)[kind] < 2:
            return
        steps.early.setdefault(kind, now.batch)
        if not loop.is_innermost(now, kind):
            return
        steps.transients.append(now.batch_peak - now.live_bytes)
        steps.input_sizes[self.later_batches.probes.first_size or 0] += 1
        if _has_levelled_off(loop, now, kind):
            self.monitor.projections.end_growth(kind)

    def _after_work(self, loop: Loop, began: int, with_batch: bool) -> None:
        """Record an iteration that has run an operation."""
        monitor = self.monitor
        self.unfollowed.iteration_ended(with_batch)
        if loop.builds:
            look_for_discards(loop, monitor)
        peak = monitor.peak_lately()
        for around in self.open:
            around.windows.peak = max(around.windows.peak, peak)
        if not loop.stopping.ending:
            operations = monitor.operations - loop.start.operations
            loop.windows.iteration_ended(loop.iterations, operations, monitor.live_bytes, monitor.moment)
        if with_batch or not loop.runs_model:
            loop.last_began = began
            loop.host.levels.append((loop.iterations, monitor.host.bytes))

    # As it ends

    def _end(self, loop: Loop, was_cut: bool) -> None:
        if discards_models(loop, self.monitor):
            models = loop.length or loop.iterations
            last = loop.discards.found[-1]
            self.monitor.projections.discarded_models(each_iteration(loop), last, models, used=loop.runs_model)
        if was_cut:
            self._after_cut(loop)
        if not loop.runs_model:
            return
        now = self.monitor.progress()
        self._remember_for_next_time(loop, now, was_cut)
        for kind, batches in loop.traced(now).items():
            self._project_batches(loop, now, kind, batches, was_cut)

    def _after_cut(self, loop: Loop) -> None:
        monitor = self.monitor
        trains = loop.traced(monitor.progress())[STEP] > 0
        self.has_cut = True
        if loop.runs_model:
            monitor.batches_skipped()
        elif not monitor.weights_made:
            self._cut_before_weights[loop.site] = None
        if loop.length and not trains:
            if loop.results:
                loop.fill_results()
            else:
                monitor.projections.missing_results(loop.site, loop.start.moment, loop.iterations, loop.length)
            is_affordable = loop.whole_cost(monitor.operations) <= _WHOLE_IF_NEEDED
            self.last_affordable = loop.site if is_affordable else None
        rate = loop.host.rate()
        if rate and loop.to_come != 0 and not loop.host.is_projected:
            monitor.projections.host(loop.site, loop.start.moment, loop.last_began, rate, loop.to_come)

    def _remember_for_next_time(self, loop: Loop, now: Progress, was_cut: bool) -> None:
        """Decide whether this loop, when it comes round again, has to run whole or may run fewer steps."""
        if not was_cut and loop.distance and not now.batches[STEP] and self.optimizers.unused:
            self._stop_rule.whole.add(loop.site)  # it has filled a buffer to train on, and so has to each time
        steps = loop.traced(now)[STEP]
        is_costly = steps > 0 and now.operations - loop.start.operations > _COSTLY_STEP * steps
        if is_costly and self.open and not loop.forcing.branches and not now.rising:
            self.open[-1].costly_inner.add(loop.site)

    def _project_batches(self, loop: Loop, now: Progress, kind: str, batches: int, was_cut: bool) -> None:
        """Count the steps or validation batches that the loop has left out, and project their growth."""
        skipped_inside = self._skipped[kind] - loop.skipped_before[kind]
        skipped_after = _batches_after_cut(loop, batches, skipped_inside) if was_cut else 0
        self._skipped[kind] += skipped_after
        rise = piling_up(loop, self.monitor, now, kind)
        if not rise:
            return
        is_endless = was_cut and loop.length is None
        if not is_endless:
            self.monitor.projections.batches(kind, skipped_inside + skipped_after)
        elif rise.rebuilt:  # as decoding is, which goes on until the model writes its last token
            self.not_seen[f"the end of the loop at {where(*loop.site)}, in which memory grows"] = None
        else:
            self.monitor.projections.batches(kind, None)


class _Exhausted(Exception):
    """Takes the place of `StopIteration`, which cannot pass through a generator."""


def _range_in(iterable: Iterable[Any]) -> range | None:
    """Return the iterable if it is a range, also one inside a progress bar."""
    values = vars(iterable).get("iterable") if "tqdm" in type(iterable).__name__ else iterable
    return values if isinstance(values, range) else None


def _has_levelled_off(loop: Loop, now: Progress, kind: str) -> bool:
    """Tell whether what seemed to be growth has only filled a buffer."""
    rise = now.rising.get(kind)
    if not rise or rise.rebuilt or rise.bounded or loop.iterations < BATCHES:
        return False
    return max(loop.steps.levels) - min(loop.steps.levels) < rise.rate / 2


def _batches_after_cut(loop: Loop, batches: int, skipped_inside: int) -> int:
    """Estimate the batches of the iterations that a cut left out, from those of the iterations that ran."""
    iterations = loop.iterations
    if 0 < iterations - batches <= _MAX_FETCHED_AHEAD:  # a library has fetched a few that it has not run yet
        iterations = batches
    left_out = max((loop.length or 0) - loop.forcing.jumped - iterations, 0)
    return (batches + skipped_inside) * left_out // iterations


def length_of(iterable: Any) -> int | None:
    """Return the iterable's length, or None if it has none."""
    with suppress(TypeError, OverflowError, NotImplementedError):
        return len(iterable)
    return None
