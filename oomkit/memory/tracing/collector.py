"""Tensors in reference cycles live until Python's garbage collector runs.

It runs once enough new objects have piled up. A plan makes many of its own, so it would collect far more often than the
program alone does. So from the first iteration on it is held off, and is run only to see what it would free.
"""

import gc

from oomkit.memory.records.ledger import Allocation, Ledger
from oomkit.support.patches import Patches

_EVERY = 16  # iterations, after which it runs in any case
_RARELY = 1000  # the oldest objects are mostly the libraries', and walking them takes a fifth of a plan's time


class Collector:
    """Runs the garbage collector in its place, for the length of a plan."""

    def __init__(self, patches: Patches, ledger: Ledger) -> None:
        self._ledger, self._threshold = ledger, gc.get_threshold()
        self._iterations: int | None = None  # since the last collection
        patches.callback(gc.enable if gc.isenabled() else gc.disable)
        patches.callback(gc.set_threshold, *self._threshold)
        gc.set_threshold(*self._threshold[:2], _RARELY)

    def iteration_begins(self) -> None:
        if self._iterations is None or self._iterations >= _EVERY:
            gc.disable()
            gc.collect(1)
            self._iterations = 0
        self._iterations += 1

    def lifetime(self, kept: list[Allocation]) -> int | None:
        """Return for how many iterations a real run would hold these, if only a cycle does."""
        iterations, self._iterations = self._iterations or 1, 0
        garbage = gc.collect(1)
        if not garbage or any(allocation in self._ledger.live for allocation in kept):
            return None
        return max(self._threshold[0] * iterations // garbage, 1)
