"""Telling a trace what the iterations that a plan leaves out would have added to its memory."""

from oomkit.memory.analysis.findings import costliest
from oomkit.memory.records.ledger import Allocation, Iteration
from oomkit.memory.records.sites import Site
from oomkit.memory.session import Trace
from oomkit.memory.tracing.collector import Discarded
from oomkit.memory.tracing.growth import Growth, Trend
from oomkit.memory.tracing.shortfall import Cut
from oomkit.support.units import MiB

_WORTH_A_SEARCH = 64 * MiB  # on the host, from which the limit of what keeps the tensors is looked for
_MANY = 10_000  # iterations, for a loop that does not say


class Projections:
    """Extrapolates the growth that a trace has seen."""

    def __init__(self, trace: Trace) -> None:
        self._iterations = trace.iterations
        self._ledger = trace.iterations.ledger
        self._storages = trace.storages
        self._shortfall = trace.tracer.shortfall
        self.endless_on_host: Site | None = None  # a loop of unknown length, in which the host's memory grows

    def batches(self, kind: str, iterations: int | None, until_now: bool = False) -> None:
        """Project the growth of steps or validation batches over so many more, or with None until memory is full.

        `until_now` says that it also lasted into the latest iteration, in which the program released it.
        """
        growth = self._iterations.growth.get(kind)
        if not growth:
            return
        last = self._iterations.last(kind)
        if until_now:
            growth.last = last
            growth.peak = self._ledger.iteration_peak
            if growth.collected:  # a collection weighs on that peak too
                growth.trends = ()
        if iterations is not None:
            reached = last if last.run == growth.last.run else growth.last
            growth.total_iterations = max(growth.total_iterations or 0, reached.number + iterations)
        elif budget := self._storages.budget:
            growth.total_iterations = max(growth.total_iterations or 0, growth.passes(budget))
            growth.endless = True

    def end_growth(self, kind: str) -> None:
        """Forget the growth of these steps or batches, as it has only filled a buffer."""
        self._iterations.growth.pop(kind, None)

    def leak(self, every: str, since: int, rate: int, times: int, to_come: int | None) -> None:
        """Project a leak over the remaining iterations.

        Args:
            every: What leaks each time, in the report's words, such as "iteration of the loop at train.py:9".
            since: The moment at which the latest of those began.
            rate: The bytes that each has kept.
            times: How many of them were seen to.
            to_come: How many more there would be, or None if that is not known.
        """
        current = self._ledger.iteration
        made = self._made_since(since)
        # The last step's own tensors are about to go.
        kept = [one for one in made if one.iteration != current or not one.graph] or made
        graph = any(one.in_graph and one.iteration != current for one in kept)
        growth = Growth(Iteration(every, times + 1), self._ledger.highest, rate, rate * times, kept, graph, None)
        self._add(growth, to_come)

    def regular_rise(self, every: str, since: int, trend: Trend, times: int, to_come: int | None) -> None:
        """Project the peak of a loop without a model along its `trend`. The other arguments are as for `leak`."""
        if kept := self._made_since(since):
            graph = any(allocation.in_graph for allocation in kept)
            growth = Growth(Iteration(every, times), trend.bytes, trend.slope, trend.slope * times, kept, graph, None)
            self._add(growth, to_come)

    def discarded_models(self, every: str, last: Discarded, models: int, used: bool) -> None:
        """Project how many of a loop's `models` would wait for the garbage collector, each like the `last`."""
        if collector := self._iterations.collector:
            second = Iteration(every, 2)  # by which the peak has one discarded model, or the one about to be
            waiting = collector.models_waiting(last.objects, models, used)
            growth = Growth(second, self._ledger.highest, last.bytes, last.bytes, last.allocations, False, models)
            growth.in_cycle = True
            growth.stops_at = waiting
            self._iterations.add_leak(growth)

    def host(self, loop: Site, since: int, last: int, rate: float, to_come: int | None) -> None:
        """Project a loop's growth on the host over its remaining iterations, up to the limit of its container.

        The loop began at the moment `since`, and its final iteration at the moment `last`.
        """
        host = self._storages.host
        expected = _MANY if to_come is None else to_come
        is_large = rate * expected > _WORTH_A_SEARCH
        latest = host.made_since(last) if is_large else []
        if latest:
            room = self._iterations.keeper_of(set(latest), costliest(latest).site).iterations_left
            if room is not None:
                to_come = room if to_come is None else min(to_come, room)
        if to_come is not None:
            host.extend(host.made_since(since), int(rate * to_come))
        elif is_large:
            self.endless_on_host = loop

    def missing_results(self, loop: Site, since: int, iterations: int, length: int) -> None:
        """Note that a loop has made the results of only so many `iterations`."""
        moments = range(since + 1, self._ledger.moment + 1)
        self._shortfall.add(Cut(loop, moments, length / iterations), length - iterations)

    @property
    def with_all_results(self) -> tuple[int, Site] | None:
        """Return the peak that the program's use of a cut loop's results would have at full size, and that loop."""
        return self._shortfall.worst

    def _made_since(self, moment: int) -> list[Allocation]:
        return [allocation for allocation in self._ledger.loose() if allocation.born > moment]

    def _add(self, growth: Growth, to_come: int | None) -> None:
        growth.endless = to_come is None
        if to_come is None:
            growth.total_iterations = growth.passes(self._storages.budget or 0)
        else:
            growth.total_iterations = growth.last.number + to_come
        self._iterations.add_leak(growth)
