"""Cutting a script's long loops short. Only a loop whose turns are whole steps or validation batches is cut."""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import repeat
from time import perf_counter
from typing import Any

from oomkit.memory import Trace
from oomkit.memory.growth import ROUNDS_TO_SEE_GROWTH
from oomkit.memory.ledger import STEP, VALIDATION, Round

ROUNDS = ROUNDS_TO_SEE_GROWTH + 2
_STEPS_BEFORE_FORCING = ROUNDS - 3  # so that steps follow whatever is forced, which may be the optimizer's first
# Code after a validation loop may expect all of its results, so that runs on for as long as it is quick.
_VALIDATION_SECONDS = 2.0
_MOST_MODELS = 8
_MOST_STEPS = 200  # in all, for loops inside libraries


class Enough(BaseException):
    """Ends a script whose loops cannot be cut."""


@dataclass
class _Loop:
    line: int
    frame: int
    length: int | None
    run: Counter[str]  # the rounds run, and those run or skipped, before it began
    meant: Counter[str]
    began: float = field(default_factory=perf_counter)
    turns: int = 0
    builds: bool = False  # whether its last turn made new weights
    reached: set[int] = field(default_factory=set)  # the lines of periodic conditions that have held
    witnesses: dict[str, Round] = field(default_factory=dict)  # an early round of each kind


class Loops:
    """The object that the rewritten loops call. Unless `cut`, it only tells the tracer of their turns."""

    def __init__(self, trace: Trace, cut: bool) -> None:
        self.trace, self.cut = trace, cut
        self.skipped: Counter[str] = Counter()
        self.totals: Counter[str] = Counter()  # the rounds, run or skipped, over which tensors pile up
        self.endless: set[str] = set()  # loops of unknown length in which tensors pile up
        self._cut: set[str] = set()
        self._open: list[_Loop] = []

    def over(self, iterable: Iterable[Any], line: int) -> Iterable[Any]:
        # A short list holds settings, such as sizes, and each may need other memory.
        if self.trace.detector.inside_module or (isinstance(iterable, list | tuple) and len(iterable) <= _MOST_MODELS):
            return iterable
        length = None
        with suppress(TypeError, OverflowError, NotImplementedError):
            length = len(iterable)  # type: ignore[arg-type]
        return self._follow(iter(iterable), self._begin(line, length))

    def turns(self, bounds: tuple[Any, Any] | None, line: int) -> Iterable[None]:
        length = bounds[0] - bounds[1] if bounds and all(type(bound) is int for bound in bounds) else None
        return self._follow(repeat(None), self._begin(line, length))

    def _begin(self, line: int, length: int | None) -> _Loop:
        return _Loop(line, id(sys._getframe(2)), length, +self.trace.traced, self.trace.traced + self.skipped)

    def _follow(self, items: Iterator[Any], loop: _Loop) -> Iterator[Any]:
        self._open.append(loop)
        cut = False
        try:
            while not (cut := self.cut and self._has_seen_enough(loop)):
                self.trace.detector.turned()
                weights = self.trace.weights_made
                # Yielded straight away: a variable here would keep the last batch alive.
                yield next(items)
                loop.turns, loop.builds = loop.turns + 1, self.trace.weights_made > weights
                if (now := self.trace.ledger.round) and self._rounds(loop)[now.loop] > 1:
                    loop.witnesses.setdefault(now.loop, now)
        except StopIteration:
            pass
        finally:
            self._open = [other for other in self._open if other is not loop]
            self._end(loop, cut)

    def _rounds(self, loop: _Loop) -> Counter[str]:
        return self.trace.traced - loop.run

    def _has_seen_enough(self, loop: _Loop) -> bool:
        rounds = self._rounds(loop)
        # A loop over a few models or settings is no training loop: each of its turns may need other memory.
        if loop.turns < 2 or loop.turns == loop.length or (loop.turns < _MOST_MODELS and loop.builds):
            return False
        if rounds[STEP]:
            return rounds[STEP] >= ROUNDS
        slow = perf_counter() - loop.began > _VALIDATION_SECONDS * (
            1 if self.trace.traced[STEP] else 8
        )  # it may make the data
        return loop.turns >= ROUNDS and rounds[VALIDATION] >= loop.turns and slow

    def _end(self, loop: _Loop, cut: bool) -> None:
        run, meant = self._rounds(loop), self.trace.traced + self.skipped - loop.meant
        self.trace.skipped |= cut
        self._cut |= {STEP if run[STEP] else VALIDATION} if cut else set()
        for kind, rounds in meant.items():
            skipped = rounds * max((loop.length or 0) - loop.turns, 0) // loop.turns if cut else 0
            self.skipped[kind] += skipped
            if kind in loop.witnesses and self.trace.still_holds(loop.witnesses[kind]):
                total = self.trace.last_round(kind).number + rounds + skipped - run[kind]
                self.totals[kind] = max(self.totals[kind], total)
                self.endless |= {kind} if cut and loop.length is None else set()

    def due(self, value: Any, when: bool, loop_line: int, line: int) -> Any:
        """The value of a periodic condition. If it has not yet held in a training loop, it is made to, once."""
        frame = id(sys._getframe(1))
        loop = next((loop for loop in reversed(self._open) if (loop.line, loop.frame) == (loop_line, frame)), None)
        if loop is None or type(value) is not bool or not self.cut or line in loop.reached:
            return value
        if loop.turns and (value == when or self._rounds(loop)[STEP] >= _STEPS_BEFORE_FORCING):
            loop.reached.add(line)
            return when
        return value

    def explains(self, error: Exception) -> bool:
        """Whether the script, having trained, tripped over getting fewer results from its loops than it expected."""
        if not self._cut or not self.trace.traced[STEP]:
            return False
        kinds = (ValueError, RuntimeError) if VALIDATION in self._cut else (ValueError,)
        about_sizes = re.search(r"size|shape|dimension|length|samples", str(error)) is not None
        return isinstance(error, IndexError | ZeroDivisionError) or (isinstance(error, kinds) and about_sizes)

    def on_batch(self) -> None:
        if self.cut and self.trace.traced[STEP] > _MOST_STEPS and not self._open:
            self.trace.skipped = True
            raise Enough

    def project(self) -> None:
        """Tell each growing loop how long it would have gone on."""
        for kind, growth in self.trace.growth.items():
            growth.total_rounds = max(growth.last.number, self.totals[kind])
            if kind in self.endless and (budget := self.trace.tracer.budget):  # it is taken to run until that is passed
                growth.total_rounds, growth.endless = max(growth.passes(budget), growth.total_rounds), True
