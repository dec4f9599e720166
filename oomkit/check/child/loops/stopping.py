"""Where a loop ends, by counts alone: once its memory is steady or regular.

That is judged from step to step if the loop runs a model, and otherwise over windows of iterations.
"""

from collections.abc import Collection, Iterator

from oomkit.check.child.loops.later_batches import LargestBatchSearch
from oomkit.check.child.loops.leaks import discards_models, piling_up
from oomkit.check.child.loops.optimizers import Optimizers
from oomkit.check.child.loops.state import BATCHES, Loop
from oomkit.check.child.monitor import Progress, Rise, TraceController
from oomkit.memory.records.ledger import STEP, VALIDATION
from oomkit.memory.records.sites import Site

MAX_MODELS = 8  # a loop over so few models or settings runs whole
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
    """Decides after each iteration of a loop whether further ones would show anything new about its memory.

    Waiting for something to show costs operations, and each kind of wait has a budget for the whole plan.
    """

    def __init__(
        self,
        monitor: TraceController,
        optimizers: Optimizers,
        later_batches: LargestBatchSearch,
        whole: Collection[Site],
    ) -> None:
        self._monitor = monitor
        self._optimizers = optimizers
        self._later_batches = later_batches
        self._patience = dict(_PATIENCE)
        self.whole = set(whole)  # the loops that are never cut

    def decide(self, loop: Loop) -> bool:
        """Return whether to cut the loop now. Call it once an iteration, as it charges that to any wait."""
        stopping = loop.stopping
        if loop.iterations < stopping.least_iterations or loop.iterations == loop.length or loop.site in self.whole:
            return False
        if loop.forcing.jumped and loop.to_come == 0:  # a late stage has run for as long as it would
            return True
        # A loop over a few models or settings is no training loop: each of its iterations may need other memory.
        if loop.builds and loop.iterations < MAX_MODELS:
            return False
        operations = self._monitor.operations
        average = (operations - loop.start.operations) // loop.iterations
        spent = min(operations - stopping.operations, average)
        stopping.operations = operations
        if loop.runs_model:
            return self._decide_by_batches(loop, spent)
        return self._decide_by_windows(loop, spent)

    def _decide_by_windows(self, loop: Loop, spent: int) -> bool:
        """Decide on a loop that no model's batches pace. It gets two last iterations, to force its branches in."""
        if loop.stopping.ending:
            return True
        if loop.builds:  # the layers of a model all count, and only discarded models can be projected
            return discards_models(loop, self._monitor)
        if loop.whole_cost(self._monitor.operations) <= _WHOLE_PLAIN_LOOP or loop.windows.trend() is None:
            return False
        may_train_later = self._optimizers.unused and not self._monitor.over_budget  # once a replay buffer is full
        if may_train_later and self._patience["an optimizer's step"] > 0:
            self._charge("an optimizer's step", spent)
            return False
        loop.stopping.ending = True
        loop.stopping.least_iterations = loop.iterations + 2
        return False

    def _decide_by_batches(self, loop: Loop, spent: int) -> bool:
        now = self._monitor.progress()
        kind = loop.kind(now)
        batches = loop.traced(now)[kind]
        if kind == VALIDATION and loop.iterations > 2 * batches:  # it is mostly something else
            if batches < BATCHES:
                return False
            return self._decide_by_windows(loop, spent)
        if batches < loop.stopping.least_batches:  # too few to see growth
            return False
        rise = piling_up(loop, self._monitor, now, kind)
        if kind == VALIDATION and _validation_runs_on(loop, now, batches, rise):
            return False
        for reason in self._reasons_to_wait(loop, now, kind, rise):
            if self._patience[reason] > 0:
                self._charge(reason, spent)
                return False
        return True

    def _reasons_to_wait(self, loop: Loop, now: Progress, kind: str, rise: Rise | None) -> Iterator[str]:
        """Yield what further iterations may still show, as keys of `_PATIENCE`."""
        if not loop.decodes and self._optimizers.pending(now, training=kind == STEP):
            yield "an optimizer's step"
        if now.over_budget or not loop.is_innermost(now, kind):
            return
        latest = now.rising.get(kind)  # a buffer that has begun to drop its oldest entries is not known to be full yet
        if latest and _may_be_a_buffer(latest, is_piling_up=rise is not None):
            yield "a buffer to fill"
        if not rise and self._later_batches.needs_more_iterations(loop):
            yield "the largest input"
        if not latest and loop.rises_since_forcing:
            yield "late growth"

    def _charge(self, reason: str, operations: int) -> None:
        self._patience[reason] -= max(operations, 1)


def _may_be_a_buffer(rise: Rise, is_piling_up: bool) -> bool:
    """Tell whether this growth may stop at a limit that is not known yet."""
    if rise.graph or rise.bounded:
        return False
    return is_piling_up or not rise.rebuilt


def _validation_runs_on(loop: Loop, now: Progress, batches: int, rise: Rise | None) -> bool:
    """Tell whether a validation loop has only begun, or is short enough to run whole."""
    if loop.iterations < BATCHES and batches <= 2 * BATCHES:
        return True
    if rise and (rise.graph or now.over_budget):
        return False
    is_before_training = not now.batches[STEP] and not loop.decodes
    affordable = _WHOLE_LOOP_BEFORE_TRAINING if is_before_training else _WHOLE_LOOP
    return loop.whole_cost(now.operations) <= affordable
