"""Finding the largest batches in the rest of a loop that is cut, by making them without running the model."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader

from oomkit.check.child.monitor import TraceController
from oomkit.memory.tracing.batches import LARGER, Place, cost_of, sizes_of

# How far the search goes where sizes vary. Where none has so far, it goes a quarter as far.
_MAX_BATCHES, _MAX_OPERATIONS, _MAX_COST = 100_000, 400_000, 2**28
_MAX_PICKS = 4
_TINY = 0.01
_MIN_DRAWN = 3  # fewer are a look at the data, and no training
_TIMES_FOR_A_LIMIT = 3  # a largest size that comes up this often is where the data is truncated


class Batches:
    """The sizes of the batches that a loop has run."""

    def __init__(self) -> None:
        self.sizes: dict[Place, Counter[int]] = {}
        self.count = 0

    def measured(self, batch: Any) -> Any:
        self.count += 1
        for place, size in sizes_of(batch):
            self.sizes.setdefault(place, Counter())[size] += 1
        return batch

    @property
    def may_grow(self) -> bool:
        return any(may_grow(sizes) for place, sizes in self.sizes.items() if place[-1] != "all")

    @property
    def only_labels_vary(self) -> bool:
        """Tell whether what varies is a tiny part of each batch, as the boxes beside pictures are."""
        totals = [sizes for place, sizes in self.sizes.items() if place[-1] == "all"]
        varying = sum(max(sizes) for sizes in totals if len(sizes) > 1)
        return 0 < varying < _TINY * sum(map(max, totals))

    def largest_in(self, items: Iterator[Any], monitor: TraceController) -> tuple[list[Any], int | None]:
        """Return the batches that are larger in some way than any that has run, and the number left, if the end is
        reached.
        """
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
            used = count / _MAX_BATCHES, cost / _MAX_COST, (monitor.operations - operations) / _MAX_OPERATIONS
            if max(used) > share or monitor.passes > passes:  # a batch that takes a model to make is not cheap
                return _distinct(picks, least), None
        return _distinct(picks, least), count


class DrawnByHand:
    """The DataLoaders that a program calls `next` on, where no loop runs over them."""

    def __init__(self) -> None:
        self._seen: WeakKeyDictionary[DataLoader[Any], Batches] = WeakKeyDictionary()
        self._largest: WeakKeyDictionary[DataLoader[Any], list[Any]] = WeakKeyDictionary()

    @property
    def in_use(self) -> bool:
        return any(batches.count >= _MIN_DRAWN and batches.sizes for batches in self._seen.values())

    def draw(self, loader: DataLoader[Any], fetch: Callable[[], Any]) -> Any:
        if self._largest.get(loader):
            return self._largest[loader].pop()
        return self._seen.setdefault(loader, Batches()).measured(fetch())

    def search(self, monitor: TraceController) -> tuple[int, bool]:
        """Have each loader give its largest batches next. Returns how many, and whether larger ones may remain."""
        most, unsure = 0, False
        for loader, batches in list(self._seen.items()):
            if loader not in self._largest and batches.count >= _MIN_DRAWN:
                self._largest[loader], left = batches.largest_in(iter(loader), monitor)
                most, unsure = max(most, len(self._largest[loader])), unsure or (left is None and batches.may_grow)
        return most, unsure


def may_grow(sizes: Counter[int]) -> bool:
    return len(sizes) > 1 and sizes[max(sizes)] < _TIMES_FOR_A_LIMIT


def _distinct(picks: dict[Place, Any], sizes: dict[Place, float]) -> list[Any]:
    by_size = sorted(picks, key=lambda place: -sizes[place])
    return list({id(picks[place]): picks[place] for place in by_size}.values())[:_MAX_PICKS]
