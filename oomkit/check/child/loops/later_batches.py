"""The iterations that are still worth running in a loop that is cut: those with larger inputs than any so far."""

from collections.abc import Generator, Iterator
from itertools import islice
from typing import Any

from oomkit.check.child.loops.batches import DrawnByHand, may_grow
from oomkit.check.child.loops.probes import Probes
from oomkit.check.child.loops.state import Loop
from oomkit.check.child.monitor import TraceController
from oomkit.memory.analysis.report import where
from oomkit.memory.records.sites import Site
from oomkit.memory.tracing.batches import LARGER

# How many values of a `range` to try: enough to meet a schedule, or where sizes vary, each slice of the data.
_EPOCHS_TRIED, _STEPS_TRIED, _SLICES_TRIED = 3, 8, 5_000
_MAX_OPERATIONS = 200_000
_MUCH_LARGER, _MAX_PICKS = 1.25, 4  # for a whole epoch to run, or a step after so many
_LARGEST_OUTLIER = 64  # inputs of unknown sizes are taken to need at most this many times the memory of those seen
_LABELS_OUTLIER = 16  # and labels at most this many times what their sizes have been seen to change


class LargestBatchSearch:
    """After a loop is truncated, this runs the remaining batches that are larger than any seen."""

    def __init__(self, monitor: TraceController, not_seen: dict[str, None]) -> None:
        self._monitor, self._not_seen = monitor, not_seen
        self.by_hand, self.probes = DrawnByHand(), Probes(monitor)
        self._searched: set[Site] = set()

    def needs_more_iterations(self, loop: Loop) -> bool:
        """Tell whether to run on, which alone shows larger inputs where nothing can be searched."""
        return not (loop.batches.sizes or loop.values or self.by_hand.in_use) and may_grow(loop.input_sizes)

    def largest(self, loop: Loop, items: Iterator[Any]) -> Iterator[Any]:
        iterations, unsure = self.by_hand.search(self._monitor)
        yield from islice(items, iterations)
        now = self._monitor.progress()
        if loop.site not in self._searched:
            self._searched.add(loop.site)
            decodes = any(rise.rebuilt for rise in now.rising.values())  # that growth is projected
            if loop.values and not decodes:
                unsure |= yield from self._try_values(loop, loop.values[loop.iterations :])
            elif loop.batches.sizes and loop.is_innermost(now):
                largest, left = loop.batches.largest_in(items, self._monitor)
                loop.length = loop.length if left is None else loop.iterations + left
                unsure |= left is None and loop.batches.may_grow and not decodes
                while largest:
                    yield largest.pop()
            else:
                unsure |= loop.is_innermost(now) and self.needs_more_iterations(loop) and not decodes
        worst = now.live_bytes + _LARGEST_OUTLIER * (now.batch_peak - min(loop.levels))
        if loop.batches.only_labels_vary and loop.transients:
            worst = now.batch_peak + _LABELS_OUTLIER * (max(loop.transients) - min(loop.transients))
        if unsure and worst > (self._monitor.budget or 0):
            self._not_seen[f"the later batches of the loop at {where(*loop.site)}, which may be larger"] = None

    def _try_values(self, loop: Loop, values: range) -> Generator[int, None, bool]:
        """Try a range from its end, where a schedule is largest. Return whether larger inputs may remain."""
        probes, innermost = self.probes, loop.is_innermost(self._monitor.progress())
        varies = innermost and len(loop.input_sizes) > 1 and not self.by_hand.in_use
        most = _SLICES_TRIED if varies else _STEPS_TRIED if innermost else _EPOCHS_TRIED
        tried, iterations, start = (
            values[:: -max(-(-len(values) // most), 1)],
            loop.iterations,
            self._monitor.operations,
        )
        try:
            for value in tried:
                probes.loop, probes.failed = loop.site, False
                probes.larger = LARGER if innermost and loop.iterations - iterations < _MAX_PICKS else _MUCH_LARGER
                yield value
                if probes.loop:  # it has not run, so it does not count
                    loop.iterations -= 1
                    loop.input_sizes[probes.first_size or 0] += 1
                if probes.failed or self._monitor.operations - start > _MAX_OPERATIONS:
                    return varies and may_grow(loop.input_sizes)
        finally:
            probes.loop = None
        return varies and len(tried) < len(values) and may_grow(loop.input_sizes)
