"""Whether a loop's memory has become steady or regular, for the loops in which no model marks the steps.

Iterations may be tiny and of many sizes, so memory is compared between windows of equally many of them.
"""

from collections import deque
from itertools import pairwise
from typing import NamedTuple

from oomkit.memory.tracing.batches import LARGER
from oomkit.memory.tracing.growth import Trend

_WINDOWS, _OPERATIONS = 4, 4_000  # the first window ends after so many
_ALIKE = 1.1  # the most by which the rises of regular growth differ


class _Window(NamedTuple):
    level: int  # the live bytes at its end
    peak: int


class Windows:
    """The memory of a loop's last few windows."""

    def __init__(self) -> None:
        self.peak = 0  # of the window under way
        self._width: int | None = None  # in iterations
        self._ended_at = 0
        self._last: deque[_Window] = deque(maxlen=_WINDOWS)

    def iteration_ended(self, iterations: int, operations: int, level: int) -> None:
        """`iterations` and `operations` are the loop's so far."""
        if self._width is None and operations >= _OPERATIONS:
            self._width = iterations
        if self._width and iterations - self._ended_at >= self._width:
            self._last.append(_Window(level, self.peak))
            self._ended_at, self.peak = iterations, 0

    @property
    def level(self) -> int:
        return self._last[-1].level

    def trend(self) -> Trend | None:
        """Return the peak and its rise an iteration, which is 0 if it is steady. None if it is not regular either."""
        if len(self._last) < _WINDOWS or not self._width:
            return None
        levels, peaks = zip(*self._last, strict=True)
        rises = [after - before for before, after in pairwise(levels)]
        if min(rises) > 0 and max(rises) <= _ALIKE * min(rises):
            # The peak rises faster than the level if a tensor is rebuilt, as the old one is then held too.
            rise = max(levels[-1] - levels[1], peaks[-1] - peaks[1]) // (_WINDOWS - 2)
            return Trend(peaks[-1], -(-rise // self._width), 0)
        if max(rises) < 0:
            return None  # it is freeing something, and the program may count on that
        is_steady = levels[-1] <= max(levels[:-1]) and peaks[-1] <= max(peaks[:-1]) and peaks[-1] <= LARGER * peaks[0]
        return Trend(peaks[-1], 0, 0) if is_steady else None
