"""Cutting a script's long loops short. Only a loop whose turns are whole steps or validation batches is cut."""

import re
import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import repeat
from time import perf_counter
from typing import Any

from oomkit.check.rewrite import NoHooks
from oomkit.memory import Trace
from oomkit.memory.growth import ROUNDS_TO_SEE_GROWTH, Growth
from oomkit.memory.ledger import STEP, VALIDATION, Round

ROUNDS = ROUNDS_TO_SEE_GROWTH + 2
_STEPS_BEFORE_FORCING = ROUNDS_TO_SEE_GROWTH + 1
_STEPS_AFTER_FORCING = 2  # what is forced may be the optimizer's first step
_BUFFER_SECONDS = 8.0  # in all, to see whether plain tensors pile up for ever or only fill a buffer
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
    known: dict[str, Growth]  # before it began
    began: float = field(default_factory=perf_counter)
    turns: int = 0
    builds: bool = False  # whether its last turn made new weights
    steps_wanted: int = ROUNDS
    levels: deque[int] = field(default_factory=lambda: deque(maxlen=4))  # live bytes after its last turns with a round
    reached: set[int] = field(default_factory=set)  # the lines of periodic conditions that have held
    period: int | None = None  # of the one just forced, if memory was growing until then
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
        self._buffer_deadline: float | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return NoHooks, ()  # a function that is sent to another process runs there as it was written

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
        run, meant = +self.trace.traced, self.trace.traced + self.skipped
        return _Loop(line, id(sys._getframe(2)), length, run, meant, dict(self.trace.growth))

    def _follow(self, items: Iterator[Any], loop: _Loop) -> Iterator[Any]:
        self._open.append(loop)
        cut = False
        try:
            while not (cut := self.cut and self._has_seen_enough(loop)):
                self.trace.detector.turned()
                weights, passes = self.trace.weights_made, self.trace.detector.passes
                # Yielded straight away: a variable here would keep the last batch alive.
                yield next(items)
                loop.turns, loop.builds = loop.turns + 1, self.trace.weights_made > weights
                if self.trace.detector.passes > passes:
                    self._after_round(loop)
        except StopIteration:
            pass
        finally:
            self._open = [other for other in self._open if other is not loop]
            self._end(loop, cut)

    def _rounds(self, loop: _Loop) -> Counter[str]:
        return self.trace.traced - loop.run

    def _after_round(self, loop: _Loop) -> None:
        self.trace.detector.end_step()
        self._check_period(loop)
        loop.levels.append(self.trace.ledger.bytes)
        if not (now := self.trace.ledger.round) or (rounds := self._rounds(loop)[now.loop]) < 2:
            return
        loop.witnesses.setdefault(now.loop, now)
        growth, flat = self._growth(loop, now.loop), max(loop.levels) - min(loop.levels)
        if growth and rounds <= loop.turns and len(loop.levels) == loop.levels.maxlen and flat < growth.rate / 2:
            del self.trace.growth[now.loop]  # it was a buffer, and is full now
            self.trace.growth |= loop.known

    def _growth(self, loop: _Loop, kind: str) -> Growth | None:
        growth = self.trace.growth.get(kind)
        return None if growth is loop.known.get(kind) else growth

    def _piles_up(self, loop: _Loop, kind: str) -> bool:
        return kind in loop.witnesses and self.trace.still_holds(loop.witnesses[kind])

    def _has_seen_enough(self, loop: _Loop) -> bool:
        # A loop over a few models or settings is no training loop: each of its turns may need other memory.
        if not loop.levels or loop.turns in (1, loop.length) or (loop.turns < _MOST_MODELS and loop.builds):
            return False
        rounds = self._rounds(loop)
        if rounds[STEP]:
            return rounds[STEP] >= loop.steps_wanted and not self._may_fill_a_buffer(loop, STEP)
        patience = _VALIDATION_SECONDS * (1 if self.trace.traced[STEP] else 8)  # before training, it may make the data
        if loop.turns < ROUNDS or rounds[VALIDATION] < loop.turns:
            return False
        growth = self._growth(loop, VALIDATION)
        lost = bool(growth and (growth.graph or self.trace.tracer.overflow))  # the rest is projected
        return lost or (perf_counter() - loop.began > patience and not self._may_fill_a_buffer(loop, VALIDATION))

    def _may_fill_a_buffer(self, loop: _Loop, kind: str) -> bool:
        growth = self._growth(loop, kind)
        if not growth or growth.graph or self.trace.tracer.overflow or self._rounds(loop)[kind] > loop.turns:
            return False
        self._buffer_deadline = self._buffer_deadline or perf_counter() + _BUFFER_SECONDS
        return perf_counter() < self._buffer_deadline

    def _end(self, loop: _Loop, cut: bool) -> None:
        if not loop.levels:
            return
        run, meant = self._rounds(loop), self.trace.traced + self.skipped - loop.meant
        self.trace.skipped |= cut
        self._cut |= {STEP if run[STEP] else VALIDATION} if cut else set()
        for kind, rounds in meant.items():
            skipped = rounds * max((loop.length or 0) - loop.turns, 0) // loop.turns if cut else 0
            self.skipped[kind] += skipped
            if self._piles_up(loop, kind):
                total = self.trace.last_round(kind).number + rounds + skipped - run[kind]
                self.totals[kind] = max(self.totals[kind], total)
                self.endless |= {kind} if cut and loop.length is None else set()

    def due(self, value: Any, when: bool, period: Any, loop_line: int, line: int) -> Any:
        """The value of a periodic condition. If it has not yet held in a training loop, it is made to, once."""
        frame = id(sys._getframe(1))
        loop = next((loop for loop in reversed(self._open) if (loop.line, loop.frame) == (loop_line, frame)), None)
        if loop is None or type(value) is not bool or not self.cut:
            return value
        self._check_period(loop)
        if line in loop.reached or not loop.levels:
            return value
        if value != when:
            if (steps := self._rounds(loop)[STEP]) < _STEPS_BEFORE_FORCING:
                return value
            loop.steps_wanted = max(loop.steps_wanted, steps + _STEPS_AFTER_FORCING)
            loop.period = period if type(period) is int and self._piles_up(loop, STEP) else None
        loop.reached.add(line)
        return when

    def _check_period(self, loop: _Loop) -> None:
        """If the forced branch has freed what was piling up, a real run piles it up for one whole period."""
        if loop.period and not self._piles_up(loop, STEP) and (growth := self.trace.growth.get(STEP)):
            growth.last = self.trace.last_round(STEP)
            growth.peak = self.trace.ledger.round_peak  # with its backward pass
            turns, steps_a_turn = min(loop.period, loop.length or loop.period), self._rounds(loop)[STEP] // loop.turns
            self.totals[STEP] = max(self.totals[STEP], loop.run[STEP] + turns * max(steps_a_turn, 1))
        loop.period = None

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
