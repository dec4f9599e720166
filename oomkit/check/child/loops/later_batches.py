"""The iterations that are still worth running in a loop that is cut: those with larger inputs than any so far."""

import math
from collections.abc import Generator, Iterator
from itertools import islice
from typing import Any

from oomkit.check.child.loops.batches import ManualLoaders, may_grow
from oomkit.check.child.loops.probes import Probes
from oomkit.check.child.loops.state import Loop
from oomkit.check.child.monitor import Progress, TraceController
from oomkit.memory.analysis.report import where
from oomkit.memory.records.sites import Site
from oomkit.memory.tracing.batches import LARGER

# How many values of a `range` to try: enough to meet a schedule, or where sizes vary, each slice of the data.
_EPOCHS_TRIED = 3
_STEPS_TRIED = 8
_SLICES_TRIED = 5_000

_MAX_OPERATIONS = 200_000
_MUCH_LARGER = 1.25  # what an input has to be for a whole epoch to run, or for a step once _MAX_PICKS have
_MAX_PICKS = 4
_LARGEST_OUTLIER = 64  # inputs of unknown sizes are taken to need at most this many times the memory of those seen
_LABELS_OUTLIER = 16  # and labels at most this many times what their sizes have been seen to change


class LargestBatchSearch:
    """After a loop is truncated, this runs the remaining batches that are larger than any seen."""

    def __init__(self, monitor: TraceController, not_seen: dict[str, None]) -> None:
        self._monitor = monitor
        self._not_seen = not_seen
        self._searched: set[Site] = set()
        self.manual_loaders = ManualLoaders()
        self.probes = Probes(monitor)

    def needs_more_iterations(self, loop: Loop) -> bool:
        """Tell whether to run on, which alone shows larger inputs where nothing can be searched."""
        can_search = loop.steps.batches.sizes or loop.values or self.manual_loaders.in_use
        return not can_search and may_grow(loop.steps.input_sizes)

    def largest(self, loop: Loop, items: Iterator[Any]) -> Iterator[Any]:
        """Yield the items that are still worth running, and note it if a larger one could pass the budget."""
        iterations, unsure = self.manual_loaders.search(self._monitor)
        yield from islice(items, iterations)
        now = self._monitor.progress()
        if loop.site not in self._searched:
            self._searched.add(loop.site)
            unsure |= yield from self._search(loop, items, now)
        if unsure and _worst_case(loop, now) > (self._monitor.budget or 0):
            self._not_seen[f"the later batches of the loop at {where(*loop.site)}, which may be larger"] = None

    def _search(self, loop: Loop, items: Iterator[Any], now: Progress) -> Generator[Any, None, bool]:
        """Yield the loop's own larger items. Return whether still larger ones may remain."""
        decodes = any(rise.rebuilt for rise in now.rising.values())  # that growth is projected
        if loop.values and not decodes:
            return (yield from self._try_values(loop, loop.values[loop.iterations :]))
        if not loop.is_innermost(now):
            return False
        batches = loop.steps.batches
        if not batches.sizes:
            return not decodes and self.needs_more_iterations(loop)

        largest, left = batches.largest_in(items, self._monitor)
        if left is not None:
            loop.length = loop.iterations + left
        unsure = left is None and batches.may_grow and not decodes
        while largest:  # popped, so that none outlives its step
            yield largest.pop()
        return unsure

    def _try_values(self, loop: Loop, values: range) -> Generator[int, None, bool]:
        """Try a range from its end, where a schedule is largest. Return whether larger inputs may remain."""
        input_sizes = loop.steps.input_sizes
        innermost = loop.is_innermost(self._monitor.progress())
        varies = innermost and len(input_sizes) > 1 and not self.manual_loaders.in_use
        if varies:
            most = _SLICES_TRIED
        elif innermost:
            most = _STEPS_TRIED
        else:
            most = _EPOCHS_TRIED
        stride = max(math.ceil(len(values) / most), 1)

        tried_all = yield from self._probe(loop, values[::-stride], innermost)
        has_missed_some = stride > 1 or not tried_all
        return varies and has_missed_some and may_grow(input_sizes)

    def _probe(self, loop: Loop, values: range, innermost: bool) -> Generator[int, None, bool]:
        """Run each value as far as its model's call, and on if the input is larger. Return whether all were tried."""
        probes = self.probes
        iterations_before = loop.iterations
        operations_before = self._monitor.operations
        try:
            for value in values:
                picks = loop.iterations - iterations_before
                probes.begin(loop.site, larger=LARGER if innermost and picks < _MAX_PICKS else _MUCH_LARGER)
                yield value
                if probes.loop:  # it has not run, so it does not count
                    loop.iterations -= 1
                    loop.steps.input_sizes[probes.first_size or 0] += 1
                if probes.failed or self._monitor.operations - operations_before > _MAX_OPERATIONS:
                    return False
        finally:
            probes.loop = None
        return True


def _worst_case(loop: Loop, now: Progress) -> int:
    """Estimate the peak of a batch that is an outlier in size."""
    steps = loop.steps
    if steps.batches.only_labels_vary and steps.transients:
        return now.batch_peak + _LABELS_OUTLIER * (max(steps.transients) - min(steps.transients))
    return now.live_bytes + _LARGEST_OUTLIER * (now.batch_peak - min(steps.levels))
