"""What rewritten code calls in another process, to which one of its functions has been sent: hooks that do nothing."""

import operator
from collections.abc import Iterable
from itertools import repeat
from typing import Any


class NoHooks:
    """Has the methods of `Hooks`, and leaves the program as it was written."""

    def _unchanged(self, value: Any, *where: Any) -> Any:
        return value

    over = each = joins = collects = remaining = trims = breaks = periodic = _unchanged

    def ends_iteration(self, line: int) -> bool:
        return False

    def together(self, line: int, combine: Any, *iterables: Any, **options: Any) -> Iterable[Any]:
        return combine(*iterables, **options)

    def iterations(self, bounds: Any, line: int) -> Iterable[None]:
        return repeat(None)

    def threshold(self, left: Any, test: str, right: Any, *where: Any) -> Any:
        return getattr(operator, test)(left, right)

    def milestone(self, value: Any, milestones: Any, *where: Any) -> bool:
        return value in milestones
