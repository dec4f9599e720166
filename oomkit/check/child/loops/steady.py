"""Whether a loop's memory has become steady or regular, for the loops in which no model marks the steps.

Iterations may be tiny and of many sizes, so memory is compared between windows of equally many of them.
"""

import math
from collections import deque
from itertools import pairwise
from typing import NamedTuple

from oomkit.memory.tracing.batches import LARGER
from oomkit.memory.tracing.growth import Trend

_WINDOWS = 4
_OPERATIONS = 4_000  # the first window ends after so many
_ALIKE = 1.1  # the most by which the rises of regular growth differ


class _Window(NamedTuple):
    level: int  # the live bytes at its end
    peak: int
    moment: int  # at its end


class Windows:
    """The memory of a loop's last few windows."""

    def __init__(self) -> None:
        self.peak = 0  # of the window under way
        self.width: int | None = None  # in iterations
        self.is_periodic = False  # whether the width is a multiple of a branch's period
        self._ended_at = 0
        self._last: deque[_Window] = deque(maxlen=_WINDOWS)

    def iteration_ended(self, iterations: int, operations: int, level: int, moment: int) -> None:
        """Close the window if it is full. `iterations` and `operations` are the loop's so far."""
        if self.width is None and operations >= _OPERATIONS:
            self.width = iterations
        if self.width and iterations - self._ended_at >= self.width:
            self._last.append(_Window(level, self.peak, moment))
            self._ended_at = iterations
            self.peak = 0

    def restart(self) -> None:
        self._last.clear()

    def align(self, period: int) -> None:
        """Give each window as many runs of a periodic branch, unless that is too rare to show in them."""
        if self.width and period <= _WINDOWS * self.width and not self.is_periodic:
            self.width = math.ceil(self.width / period) * period
            self.is_periodic = True
            self.restart()

    @property
    def last_began(self) -> int:
        """Return the moment at which the last whole window began."""
        return self._last[-2].moment

    @property
    def level(self) -> int:
        return self._last[-1].level

    def trend(self) -> Trend | None:
        """Return the peak and its rise an iteration, which is 0 if it is steady. None if it is not regular either."""
        if len(self._last) < _WINDOWS or not self.width:
            return None
        levels, peaks, _ = zip(*self._last, strict=True)
        rises = [after - before for before, after in pairwise(levels)]
        if min(rises) > 0 and max(rises) <= _ALIKE * min(rises):
            # The peak rises faster than the level if a tensor is rebuilt, as the old one is then held too.
            rise = max(levels[-1] - levels[1], peaks[-1] - peaks[1]) // (_WINDOWS - 2)
            return Trend(peaks[-1], math.ceil(rise / self.width), 0)
        if max(rises) < 0:
            return None  # it is freeing something, and the program may count on that
        is_steady = levels[-1] <= max(levels[:-1]) and peaks[-1] <= max(peaks[:-1]) and peaks[-1] <= LARGER * peaks[0]
        return Trend(peaks[-1], 0, 0) if is_steady else None
