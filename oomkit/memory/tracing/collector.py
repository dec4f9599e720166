"""Control of Python's garbage collector in a plan, since tensors in reference cycles live until it runs.

It runs once enough new objects have piled up. A plan makes many of its own, so it would collect far more often than the
program alone does. So from the first iteration on it is held off, and is run only to see what it would free.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from oomkit.memory.records.ledger import MODEL, Allocation, Ledger
from oomkit.support.patches import Patches

_COLLECT_EVERY = 16  # iterations, after which it runs in any case
# Full collections are made rare. The oldest objects are mostly the libraries', and walking them takes a fifth of a
# plan's time.
_OLDEST_THRESHOLD = 1000
_OLD_SHARE = 4  # CPython collects the oldest objects once they have grown by a quarter


@dataclass
class Discarded:
    """Weights, gradients and optimizer state that the program had let go of, and only the collector has freed."""

    allocations: list[Allocation] = field(default_factory=list)
    objects: int = 0  # that were freed with them

    @property
    def bytes(self) -> int:
        return sum(allocation.bytes for allocation in self.allocations)


class Collector:
    """Decides when the garbage collector runs, and records what it frees, for the length of a plan."""

    def __init__(self, patches: Patches, ledger: Ledger) -> None:
        self._ledger = ledger
        self._threshold = gc.get_threshold()
        self._collect = gc.collect
        self._iterations: int | None = None  # since the last collection
        self._discarded = Discarded()
        self._asked = False  # whether the collection under way is the program's own
        self.times_asked = 0
        self._kept_alive: list[object] = []  # see `uncounted`
        patches.callback(gc.enable if gc.isenabled() else gc.disable)
        patches.callback(gc.set_threshold, *self._threshold)
        gc.set_threshold(*self._threshold[:2], _OLDEST_THRESHOLD)
        patches.set(gc, "collect", self._collect_as_asked)
        gc.callbacks.append(self._watch)
        patches.callback(gc.callbacks.remove, self._watch)

    def iteration_begins(self) -> None:
        """Hold the collector off, but collect the young objects now and then."""
        if self._iterations is None or self._iterations >= _COLLECT_EVERY:
            gc.disable()
            self._collect(1)
            self._iterations = 0
        self._iterations += 1

    def lifetime(self, kept: list[Allocation]) -> int | None:
        """Collect, and return for how many iterations a real run would hold these. None unless only a cycle does."""
        iterations = self._iterations or 1
        self._iterations = 0
        garbage = self._collect(1)
        if not garbage or any(allocation in self._ledger.live for allocation in kept):
            return None
        return max(self._threshold[0] * iterations // garbage, 1)

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """Keep alive what this block leaves behind, or its cycles would count as the program's garbage."""
        before = set(map(id, gc.get_objects(0)))
        yield
        if not gc.isenabled():
            self._kept_alive += [thing for thing in gc.get_objects(0) if id(thing) not in before]

    def sweep(self) -> Discarded:
        """Collect all garbage. Return what the collector has freed of models since the last sweep."""
        self._collect()
        discarded = self._discarded
        self._discarded = Discarded()
        return discarded

    def models_waiting(self, objects: int, models: int, used: bool) -> int:
        """Estimate how many of these discarded models, of so many objects each, a real run would hold at once.

        One that is `used` lives long enough to become old. Of the others, only a share is alive at the wrong moment.
        """
        young, middle = self._threshold[:2]
        objects = max(objects, 1)
        share_aged = 1 if used else min(objects / (young * max(middle, 1)), 1)
        all_objects = len(gc.get_objects()) + gc.get_freeze_count()
        room_in_oldest = all_objects // _OLD_SHARE // objects
        in_oldest = min(round(share_aged * models), room_in_oldest)
        in_younger = young // objects + middle
        return min(in_younger + in_oldest, models)

    def _collect_as_asked(self, generation: int = 2) -> int:
        """Stand in for `gc.collect`, to tell the program's own collections from the automatic ones."""
        self._asked = True
        self.times_asked += 1
        try:
            return self._collect(generation)
        finally:
            self._asked = False

    def _watch(self, stage: str, counts: dict[str, int]) -> None:
        """Record the models that a collection frees, unless the program asked for it. This is a callback of `gc`."""
        if stage == "start":
            self._ledger.freed = []
            return
        freed = self._ledger.freed or []
        self._ledger.freed = None
        of_models = [allocation for allocation in freed if allocation.owner in MODEL]
        if of_models and not self._asked:
            self._discarded.allocations += of_models
            self._discarded.objects += counts["collected"]
