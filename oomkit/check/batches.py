"""Finding the largest batches in the rest of a loop that is cut, by making them without running the model."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from oomkit.memory.batches import LARGER, Place, cost_of, sizes_of
from oomkit.memory.monitor import Monitor

# How far the search goes where sizes vary. Where none has so far, it goes a quarter as far.
_MOST_BATCHES, _MOST_OPERATIONS, _MOST_COST = 100_000, 400_000, 2**28
_MOST_PICKS = 4
_TIMES_FOR_A_LIMIT = 3  # a largest size that comes up this often is where the data is truncated


class Batches:
    def __init__(self) -> None:
        self.sizes: dict[Place, Counter[int]] = {}

    def measured(self, batch: Any) -> Any:
        for place, size in sizes_of(batch):
            self.sizes.setdefault(place, Counter())[size] += 1
        return batch

    @property
    def may_grow(self) -> bool:
        return any(may_grow(sizes) for place, sizes in self.sizes.items() if place[-1] != "all")

    def largest_in(self, items: Iterator[Any], monitor: Monitor) -> tuple[list[Any], int | None]:
        """The batches that are larger in some way than any that has run, and the number left, if the end is reached."""
        if not self.sizes:
            return [], None
        least = {place: LARGER * max(sizes) for place, sizes in self.sizes.items()}
        picks: dict[Place, Any] = {}
        count, cost, operations, passes = 0, 0, monitor.operations, monitor.passes
        for batch in items:
            count, cost = count + 1, cost + cost_of(batch)
            for place, size in sizes_of(self.measured(batch)):
                if size > least.get(place, 0):
                    least[place], picks[place] = size, batch
            share = 1 if any(len(sizes) > 1 for sizes in self.sizes.values()) else 0.25
            used = count / _MOST_BATCHES, cost / _MOST_COST, (monitor.operations - operations) / _MOST_OPERATIONS
            if max(used) > share or monitor.passes > passes:  # a batch that takes a model to make is not cheap
                return _distinct(picks, least), None
        return _distinct(picks, least), count


def may_grow(sizes: Counter[int]) -> bool:
    return len(sizes) > 1 and sizes[max(sizes)] < _TIMES_FOR_A_LIMIT


def _distinct(picks: dict[Place, Any], sizes: dict[Place, float]) -> list[Any]:
    by_size = sorted(picks, key=lambda place: -sizes[place])
    return list({id(picks[place]): picks[place] for place in by_size}.values())[:_MOST_PICKS]
