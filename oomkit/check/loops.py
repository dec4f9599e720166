"""Cutting a program's long loops short. `_has_seen_enough` alone decides where one ends, and by counts alone.

Only a loop whose turns are whole training steps or validation batches is cut. Its largest batches then run too, and
the trace is told for how long growing memory would have gone on growing.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

from oomkit.check.batches import Batches, DrawnByHand, may_grow
from oomkit.check.optimizers import Optimizers
from oomkit.memory.growth import ROUNDS_TO_SEE_GROWTH
from oomkit.memory.ledger import STEP, VALIDATION, Round
from oomkit.memory.monitor import Monitor, Progress, Rise
from oomkit.memory.report import where
from oomkit.memory.sites import Site

ROUNDS = ROUNDS_TO_SEE_GROWTH + 2
_MOST_MODELS = 8
_MOST_FETCHED_AHEAD = 2
_MOST_UNSEEN_STEPS = 200  # in the loops of a library that has no adapter
# Patience, in torch operations, of which a plan runs some 15,000 a second.
_WHOLE_LOOP = 60_000  # code after a validation loop may expect all of its results
_WHOLE_LOOP_BEFORE_TRAINING = 200_000  # which may be the training data
_PATIENCE = {  # in all, for each thing that a loop may have to wait for
    "an optimizer's step": 400_000,
    "a buffer to fill": 80_000,
    "the largest input": 60_000,
}
_LARGEST_OUTLIER = 64  # inputs of unknown sizes are taken to need at most this many times the memory of those seen


class Enough(BaseException):
    """Ends a program whose loops cannot be cut."""


@dataclass(eq=False)
class Loop:
    site: Site
    length: int | None
    start: Progress
    skipped_before: Counter[str]
    turns: int = 0
    builds: bool = False  # whether its last turn made new weights
    least_turns: int = 2
    least_rounds: int = ROUNDS
    batches: Batches = field(default_factory=Batches)
    input_sizes: Counter[int] = field(default_factory=Counter)
    levels: deque[int] = field(default_factory=lambda: deque(maxlen=4))  # live bytes after its last turns with a round
    early_rounds: dict[str, Round] = field(default_factory=dict)  # one of each kind
    period: int | None = None  # of a branch just forced, if memory was growing until then
    operations: int = 0  # as its last turn ended

    def rounds(self, now: Progress) -> Counter[str]:
        return now.rounds - self.start.rounds

    def is_innermost(self, now: Progress, kind: str) -> bool:
        """Whether a turn is about one round."""
        return self.rounds(now)[kind] <= self.turns + 1


class Loops:
    """Unless `cut`, it only tells the trace of their turns."""

    def __init__(self, monitor: Monitor, optimizers: Optimizers, cut: bool) -> None:
        self.monitor, self.optimizers, self.cut = monitor, optimizers, cut
        self.open: list[Loop] = []
        self.kinds_cut: set[str] = set()
        self.not_seen: dict[str, None] = {}
        self._skipped: Counter[str] = Counter()  # rounds
        self._patience = dict(_PATIENCE)
        self._searched: set[Site] = set()
        self._by_hand = DrawnByHand()
        self._drawing = 0  # how many loops are taking their next item

    def over(self, iterable: Iterable[Any], site: Site, length: int | None = None) -> Iterable[Any]:
        # A short list holds settings, such as sizes, and each may need other memory.
        if self.monitor.inside_module or (isinstance(iterable, list | tuple) and len(iterable) <= _MOST_MODELS):
            return iterable
        return self._follow(iter(iterable), site, length_of(iterable) if length is None else length)

    def turns(self, site: Site, length: int | None) -> Iterator[None]:
        return iter(self.over(repeat(None), site, length))

    def _follow(self, items: Iterator[Any], site: Site, length: int | None) -> Iterator[Any]:
        loop, cut = Loop(site, length, self.monitor.progress(), +self._skipped), False
        self.open.append(loop)
        try:
            while not (cut := self.cut and self._has_seen_enough(loop)):
                yield from self._turn(loop, items)
            for _ in range(self._turns_for_batches_by_hand(loop)):
                yield from self._turn(loop, items)
            largest = self._largest_batches(loop, items)
            while largest:
                yield from self._turn(loop, (largest.pop() for _ in range(1)))
        except _Exhausted:
            pass
        finally:
            self.open = [other for other in self.open if other is not loop]
            self._end(loop, cut)

    def _turn(self, loop: Loop, items: Iterator[Any]) -> Iterator[Any]:
        monitor = self.monitor
        monitor.loop_turned()
        weights, passes = monitor.weights_made, monitor.passes
        yield self._next(loop, items)  # straight away: a variable here would keep the last batch alive
        loop.turns, loop.builds = loop.turns + 1, monitor.weights_made > weights
        if monitor.passes > passes:
            self._after_round(loop)

    def _next(self, loop: Loop, items: Iterator[Any]) -> Any:
        with self._as_a_loop(), suppress(StopIteration):
            return loop.batches.measured(next(items)) if loop.levels and self.cut else next(items)
        raise _Exhausted

    @contextmanager
    def _as_a_loop(self) -> Iterator[None]:
        """What is drawn from a DataLoader meanwhile is not drawn by hand."""
        self._drawing += 1
        try:
            yield
        finally:
            self._drawing -= 1

    def _after_round(self, loop: Loop) -> None:
        self.monitor.step_ended()
        self.check_period(loop)
        now = self.monitor.progress()
        loop.levels.append(now.live_bytes)
        if not now.round or loop.rounds(now)[kind := now.round.loop] < 2:
            return
        loop.early_rounds.setdefault(kind, now.round)
        if loop.is_innermost(now, kind):
            loop.input_sizes[now.input_size] += 1
            rise, flat = now.rising.get(kind), max(loop.levels) - min(loop.levels)
            if rise and not rise.rebuilt and loop.turns >= ROUNDS and flat < rise.rate / 2:
                self.monitor.growth_has_ended(kind)

    def _has_seen_enough(self, loop: Loop) -> bool:
        if not loop.levels or loop.turns < loop.least_turns or loop.turns == loop.length:
            return False
        # A loop over a few models or settings is no training loop: each of its turns may need other memory.
        if loop.builds and loop.turns < _MOST_MODELS:
            return False
        now = self.monitor.progress()
        rounds, spent, loop.operations = loop.rounds(now), now.operations - loop.operations, now.operations
        kind = STEP if rounds[STEP] else VALIDATION
        rise = self.piling_up(loop, now, kind)
        if rounds[kind] < loop.least_rounds:
            return False
        if kind == VALIDATION:
            if loop.turns > 2 * rounds[kind] or (loop.turns < ROUNDS and rounds[kind] <= 2 * ROUNDS):
                return False
            if not (rise and (rise.graph or now.over_budget)) and self._is_short(loop, now):
                return False
        innermost = loop.is_innermost(now, kind) and not now.over_budget
        latest = now.rising.get(kind)  # a buffer that has begun to drop its oldest entries is not known to be full yet
        waits = {
            "an optimizer's step": self.optimizers.pending(now, training=kind == STEP),
            "a buffer to fill": innermost and latest and not latest.graph and (rise or not latest.rebuilt),
            "the largest input": innermost and not rise and not loop.batches.sizes and self._inputs_may_grow(loop),
        }
        for reason in (reason for reason, waiting in waits.items() if waiting and self._patience[reason] > 0):
            self._patience[reason] -= max(min(spent, (now.operations - loop.start.operations) // loop.turns), 1)
            return False
        return True

    def _inputs_may_grow(self, loop: Loop) -> bool:
        """Where there are no batches to search, the sizes that reach the model are all that is known."""
        return not self._by_hand.in_use and may_grow(loop.input_sizes)

    def _is_short(self, loop: Loop, now: Progress) -> bool:
        done = now.operations - loop.start.operations
        whole = done * loop.length // loop.turns if loop.length else done
        return whole <= (_WHOLE_LOOP if now.rounds[STEP] else _WHOLE_LOOP_BEFORE_TRAINING)

    def _largest_batches(self, loop: Loop, items: Iterator[Any]) -> list[Any]:
        """Those that the rest of the loop holds, as far as it can be searched."""
        now = self.monitor.progress()
        if loop.site in self._searched or not loop.is_innermost(now, STEP if loop.rounds(now)[STEP] else VALIDATION):
            return []
        self._searched.add(loop.site)
        with self._as_a_loop():
            largest, left = loop.batches.largest_in(items, self.monitor)
        if left is not None:
            loop.length = loop.turns + left
        elif not any(rise.rebuilt for rise in now.rising.values()):
            varies = loop.batches.may_grow if loop.batches.sizes else self._inputs_may_grow(loop)
            if varies:
                self._may_miss_a_batch(loop)
        return largest

    def _turns_for_batches_by_hand(self, loop: Loop) -> int:
        with self._as_a_loop():
            turns, unsure = self._by_hand.search(self.monitor)
        if unsure:
            self._may_miss_a_batch(loop)
        return turns

    def _may_miss_a_batch(self, loop: Loop) -> None:
        now = self.monitor.progress()
        if now.live_bytes + _LARGEST_OUTLIER * (now.round_peak - min(loop.levels)) > (self.monitor.budget or 0):
            self.not_seen[f"the later batches of the loop at {where(*loop.site)}, which may be larger"] = None

    def piling_up(self, loop: Loop, now: Progress, kind: str) -> Rise | None:
        """The memory that has grown since this loop's first turns, and has not been released in between."""
        rise, early = now.rising.get(kind), loop.early_rounds.get(kind)
        if not rise or not early or not now.round:
            return None
        if rise.rebuilt:
            same_pass = kind != now.round.loop or now.round.run == early.run
            return rise if loop.is_innermost(now, kind) or (same_pass and rise.first <= early.number) else None
        return rise if self.monitor.still_holds(early) else None

    def _end(self, loop: Loop, cut: bool) -> None:
        if not loop.levels:
            return
        now = self.monitor.progress()
        run = loop.rounds(now)
        if cut:
            self.monitor.rounds_skipped()
            self.kinds_cut.add(STEP if run[STEP] else VALIDATION)
        for kind in run:
            skipped = self._skipped[kind] - loop.skipped_before[kind]  # by the loops inside it
            # A library may have fetched a few batches that it has not run yet.
            turns = run[kind] if 0 < loop.turns - run[kind] <= _MOST_FETCHED_AHEAD else loop.turns
            later = (run[kind] + skipped) * max((loop.length or 0) - turns, 0) // turns if cut else 0
            self._skipped[kind] += later
            if rise := self.piling_up(loop, now, kind):
                endless = cut and loop.length is None
                if endless and rise.rebuilt:  # as decoding is, which goes on until the model writes its last token
                    self.not_seen[f"the end of the loop at {where(*loop.site)}, in which memory grows"] = None
                else:
                    self.monitor.growth_goes_on(kind, None if endless else skipped + later)

    def check_period(self, loop: Loop) -> None:
        """If a forced branch has freed what was piling up, a real run piles it up for one whole period."""
        if loop.period and not self.piling_up(loop, now := self.monitor.progress(), STEP):
            steps, turns = loop.rounds(now)[STEP], min(loop.period, loop.length or loop.period)
            self.monitor.growth_goes_on(STEP, turns * max(steps // loop.turns, 1) - steps, until_now=True)
        loop.period = None

    def get_batch(self, loader: Any, fetch: Callable[[], Any]) -> Any:
        if self.cut and not self.open and self.monitor.progress().rounds[STEP] > _MOST_UNSEEN_STEPS:
            self.monitor.rounds_skipped()
            self.not_seen[f"what follows the first {_MOST_UNSEEN_STEPS} steps of a library's own loop"] = None
            raise Enough
        self.monitor.batch_requested()
        by_hand = self.cut and self.open and not self._drawing and loader is not None
        return self._by_hand.draw(loader, fetch) if by_hand else fetch()


class _Exhausted(Exception):
    pass


def length_of(iterable: Any) -> int | None:
    with suppress(TypeError, OverflowError, NotImplementedError):
        return len(iterable)
    return None
