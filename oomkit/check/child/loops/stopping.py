"""Where a loop ends, by counts alone: once its memory is steady or regular.

That is judged from step to step if the loop runs a model, and otherwise over windows of iterations.
"""

from collections.abc import Collection

from oomkit.check.child.loops.later_batches import LargestBatchSearch
from oomkit.check.child.loops.leaks import discards_models, piling_up
from oomkit.check.child.loops.optimizers import Optimizers
from oomkit.check.child.loops.state import BATCHES, Loop
from oomkit.check.child.monitor import Progress, TraceController
from oomkit.memory.records.ledger import STEP, VALIDATION
from oomkit.memory.records.sites import Site

MAX_MODELS = 8
# In torch operations, of which a plan runs some 15,000 a second.
_WHOLE_LOOP = 60_000  # code after a validation loop may expect all of its results
_WHOLE_LOOP_BEFORE_TRAINING = 200_000  # which may be the training data
_WHOLE_PLAIN_LOOP = 150_000  # without a model, such as one that prepares the data
_PATIENCE = {  # in all, for each thing that a loop may have to wait for
    "an optimizer's step": 400_000,
    "a buffer to fill": 80_000,
    "the largest input": 60_000,
    "late growth": 200_000,
}


class StopRule:
    """Decides after each iteration of a loop whether further ones would show anything new about its memory."""

    def __init__(
        self, monitor: TraceController, optimizers: Optimizers, rest: LargestBatchSearch, whole: Collection[Site]
    ) -> None:
        self._monitor, self._optimizers, self._rest = monitor, optimizers, rest
        self.whole = set(whole)  # the loops that are never cut
        self._patience = dict(_PATIENCE)

    def __call__(self, loop: Loop) -> bool:
        if loop.iterations < loop.least_iterations or loop.iterations == loop.length or loop.site in self.whole:
            return False
        if loop.jumped and loop.to_come == 0:  # a late stage has run for as long as it would
            return True
        # A loop over a few models or settings is no training loop: each of its iterations may need other memory.
        if loop.builds and loop.iterations < MAX_MODELS:
            return False
        operations = self._monitor.operations
        spent = min(operations - loop.operations, (operations - loop.start.operations) // loop.iterations)
        loop.operations = operations
        return self._has_seen_its_batches(loop, spent) if loop.levels else self._is_steady(loop, spent)

    def _is_steady(self, loop: Loop, spent: int) -> bool:
        """Decide on a loop that no model's batches pace. It gets two last iterations, to force its branches in."""
        if loop.ending:
            return True
        if loop.builds:  # the layers of a model all count, and only discarded models can be projected
            return discards_models(loop, self._monitor)
        if loop.whole_cost(self._monitor.operations) <= _WHOLE_PLAIN_LOOP or loop.windows.trend() is None:
            return False
        may_train_later = self._optimizers.unused and not self._monitor.over_budget  # once a replay buffer is full
        if not (may_train_later and self._waits_for("an optimizer's step", spent)):
            loop.ending, loop.least_iterations = True, loop.iterations + 2
        return False

    def _has_seen_its_batches(self, loop: Loop, spent: int) -> bool:
        now = self._monitor.progress()
        kind = loop.kind(now)
        batches, rise = loop.traced(now)[kind], piling_up(loop, self._monitor, now, kind)
        if kind == VALIDATION and loop.iterations > 2 * batches:  # it is mostly something else
            return batches >= BATCHES and self._is_steady(loop, spent)
        if batches < loop.least_batches:  # too few to see growth
            return False
        if kind == VALIDATION:  # it runs on if it has only begun, or is short anyway
            if loop.iterations < BATCHES and batches <= 2 * BATCHES:
                return False
            if not (rise and (rise.graph or now.over_budget)) and self._is_short(loop, now):
                return False
        innermost = loop.is_innermost(now, kind) and not now.over_budget
        latest = now.rising.get(kind)  # a buffer that has begun to drop its oldest entries is not known to be full yet
        may_fill = latest and not (latest.graph or latest.bounded) and (rise or not latest.rebuilt)
        waits = {
            "an optimizer's step": not loop.decodes and self._optimizers.pending(now, training=kind == STEP),
            "a buffer to fill": innermost and may_fill,
            "the largest input": innermost and not rise and self._rest.needs_more_iterations(loop),
            "late growth": innermost and not latest and loop.rises_since_forcing,
        }
        return not any(waiting and self._waits_for(reason, spent) for reason, waiting in waits.items())

    def _waits_for(self, reason: str, spent: int) -> bool:
        """Charge an iteration's operations to the patience for this. Tell whether there was any left."""
        has_patience = self._patience[reason] > 0
        self._patience[reason] -= max(spent, 1)
        return has_patience

    def _is_short(self, loop: Loop, now: Progress) -> bool:
        is_before_training = not now.batches[STEP] and not loop.decodes
        return loop.whole_cost(now.operations) <= (_WHOLE_LOOP_BEFORE_TRAINING if is_before_training else _WHOLE_LOOP)
