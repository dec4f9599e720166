"""Finding the largest batches in the rest of a loop that is cut, by making them without running the model."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader

from oomkit.check.child.monitor import TraceController
from oomkit.memory.tracing.batches import LARGER, Place, cost_of, sizes_of

# How far the search goes where sizes vary. Where none has so far, it goes a quarter as far.
_MAX_BATCHES = 100_000
_MAX_OPERATIONS = 400_000
_MAX_COST = 2**28  # floats made
_MAX_PICKS = 4
_TINY = 0.01  # of a batch
_MIN_DRAWN = 3  # fewer are a look at the data, and no training
_TIMES_FOR_A_LIMIT = 3  # a largest size that comes up this often is where the data is truncated


class Batches:
    """The sizes of the batches that a loop has run."""

    def __init__(self) -> None:
        self.sizes: dict[Place, Counter[int]] = {}
        self.count = 0

    def measured(self, batch: Any) -> Any:
        """Note a batch's sizes, and hand it on."""
        self.count += 1
        for place, size in sizes_of(batch):
            self.sizes.setdefault(place, Counter())[size] += 1
        return batch

    @property
    def may_grow(self) -> bool:
        """Tell whether a later batch may be longer, along some axis, than any so far."""
        return any(may_grow(sizes) for place, sizes in self.sizes.items() if place[-1] != "all")

    @property
    def only_labels_vary(self) -> bool:
        """Tell whether what varies is a tiny part of each batch, as the boxes beside pictures are."""
        totals = [sizes for place, sizes in self.sizes.items() if place[-1] == "all"]
        varying = sum(max(sizes) for sizes in totals if len(sizes) > 1)
        return 0 < varying < _TINY * sum(map(max, totals))

    def largest_in(self, items: Iterator[Any], monitor: TraceController) -> tuple[list[Any], int | None]:
        """Search the remaining batches for those that are larger in some way than any that has run.

        Return them, and how many batches remained. That is None if the search ended before the data did.
        """
        if not self.sizes:
            return [], None
        to_beat = {place: LARGER * max(sizes) for place, sizes in self.sizes.items()}
        picks: dict[Place, Any] = {}
        count = cost = 0
        operations_before = monitor.operations
        passes_before = monitor.passes
        for batch in items:
            count += 1
            cost += cost_of(batch)
            for place, size in sizes_of(self.measured(batch)):
                if size > to_beat.get(place, 0):
                    to_beat[place] = size
                    picks[place] = batch
            operations = monitor.operations - operations_before
            effort = max(count / _MAX_BATCHES, cost / _MAX_COST, operations / _MAX_OPERATIONS)
            allowed = 1 if any(len(sizes) > 1 for sizes in self.sizes.values()) else 0.25
            if effort > allowed or monitor.passes > passes_before:  # a batch that takes a model to make is not cheap
                return _distinct(picks, to_beat), None
        return _distinct(picks, to_beat), count


class ManualLoaders:
    """The DataLoaders that a program calls `next` on, where no loop runs over them."""

    def __init__(self) -> None:
        self._seen: WeakKeyDictionary[DataLoader[Any], Batches] = WeakKeyDictionary()
        self._largest: WeakKeyDictionary[DataLoader[Any], list[Any]] = WeakKeyDictionary()

    @property
    def in_use(self) -> bool:
        return any(batches.count >= _MIN_DRAWN and batches.sizes for batches in self._seen.values())

    def draw(self, loader: DataLoader[Any], fetch: Callable[[], Any]) -> Any:
        """Return a loader's next batch: one of its largest if a search has found any, and otherwise its own next."""
        if self._largest.get(loader):
            return self._largest[loader].pop()
        return self._seen.setdefault(loader, Batches()).measured(fetch())

    def search(self, monitor: TraceController) -> tuple[int, bool]:
        """Have each loader give its largest batches next. Return how many, and whether larger ones may remain."""
        most = 0
        unsure = False
        for loader, batches in list(self._seen.items()):
            if loader in self._largest or batches.count < _MIN_DRAWN:
                continue
            largest, left = batches.largest_in(iter(loader), monitor)
            self._largest[loader] = largest
            most = max(most, len(largest))
            if left is None and batches.may_grow:
                unsure = True
        return most, unsure


def may_grow(sizes: Counter[int]) -> bool:
    """Tell whether these sizes vary, and show no sign of an upper limit."""
    return len(sizes) > 1 and sizes[max(sizes)] < _TIMES_FOR_A_LIMIT


def _distinct(picks: dict[Place, Any], sizes: dict[Place, float]) -> list[Any]:
    """Return the few largest picks. A batch that is the largest in several ways comes once."""
    by_size = sorted(picks, key=lambda place: -sizes[place])
    return list({id(picks[place]): picks[place] for place in by_size}.values())[:_MAX_PICKS]
