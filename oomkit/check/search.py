"""`--fix`: the best changes that make a job fit, from as few plans as possible.

Candidates are taken best first. One is planned only if it could fit, going by what earlier plans held and by the most
that each change can save. That estimate only ever skips a plan: every figure that is reported is a plan's own.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import combinations

from oomkit.check.catalog import CHANGES, in_order, is_exact
from oomkit.check.trial import Planner, Trial

# A plan of a large model takes up to a minute, so these are counted.
_PLANS_FOR_ALTERNATIVES = 3  # once something fits, the search ends with this many
_MISSES_BEFORE_DOUBT = 3  # then all changes are planned together, to see whether anything can fit
_MAX_PLANS = 10
_MIN_SAVING = 0.01  # of the peak; a change that can save less is not worth its edit


def find_remedies(first: Trial, plan: Planner) -> tuple[list[Trial], dict[str, str]]:
    """Return the plans that fit, best first, or else the nearest miss; and why a change that was tried is not offered.

    `first` is over its budget, and has a survey.
    """
    search = _Search(first, plan)
    search.run()
    trials = [first, *(trial for trial in search.trials.values() if trial is not first and _is_usable(trial))]
    if within := [trial for trial in trials if trial.within]:
        minimal = [
            trial for trial in within if not any({*other.job.changes} < {*trial.job.changes} for other in within)
        ]
        return sorted(minimal, key=lambda trial: (trial.status != "ok", rank(trial.job.changes))), search.refused
    nearest = min(trials, key=lambda trial: (trial.total, trial.tensors, rank(trial.job.changes)))
    return ([] if nearest is first else [nearest]), search.refused


def _refusals(trial: Trial) -> dict[str, str]:
    """Return the changes that have found no place where they are exact, each with the reason."""
    return {name: why for name, why in trial.survey.refusals.items() if name not in trial.survey.how}


def _is_usable(trial: Trial) -> bool:
    return trial.status != "failed" and not trial.is_cut_short and not _refusals(trial)


def rank(changes: Collection[str]) -> tuple[bool, int, int]:
    """Exact before those that alter the numbers, then the fewest, then the quickest."""
    return not is_exact(changes), len(changes), sum(CHANGES[name].slowdown for name in changes)


class _Search:
    def __init__(self, first: Trial, plan: Planner) -> None:
        self.first, self.plan = first, plan
        self.trials: dict[frozenset[str], Trial] = {frozenset(): first}  # by the changes added to the job's own
        self.refused: dict[str, str] = {}
        self.useful = [name for name in in_order(first.survey.how) if self._is_useful(name)]

    def run(self) -> None:
        found = False
        for changes in sorted(self._candidates(), key=rank):
            plans = len(self.trials) - 1
            if plans >= (_PLANS_FOR_ALTERNATIVES if found else _MAX_PLANS):
                break
            if not changes.isdisjoint(self.refused) or not self._is_open(changes):
                continue
            if plans >= _MISSES_BEFORE_DOUBT and self._try_everything().status == "over_budget":
                return
            trial = self._try(changes)
            found |= trial.within and _is_usable(trial)
        if not found:
            self._try_everything()

    def _try_everything(self) -> Trial:
        self._try(self._everything())
        return self._try(self._everything())  # less what that has refused

    def _is_useful(self, name: str) -> bool:
        first = self.first
        if name in first.job.changes:
            return False
        if name == "expandable_segments":
            return first.job.gpu is not None
        if name == "offload" and any(finding["kind"] == "graph_growth" for finding in first.findings[:1]):
            return False  # it would move the leak to the host, and a plan would call that a fit
        enough = min(_MIN_SAVING * first.total, first.total + first.margin - first.room)
        return any(sum(held.values()) - _left(phase, held, [name]) >= enough for phase, held in first.survey.moments)

    def _candidates(self) -> Iterator[frozenset[str]]:
        for size in range(1, len(self.useful) + 1):
            sets = map(frozenset, combinations(self.useful, size))
            yield from (changes for changes in sets if not changes >= {"adam_8bit", "adafactor"})

    def _is_open(self, changes: frozenset[str]) -> bool:
        """Tell whether no plan of some of these changes has settled the matter."""
        return not any(
            trial.within or trial.status == "failed" or _least_needed(trial, changes - planned) > trial.room
            for planned, trial in self.trials.items()
            if planned < changes and not _refusals(trial)
        )

    def _everything(self) -> frozenset[str]:
        names = set(self.useful) - self.refused.keys()
        if "adafactor" in names:
            names -= {"single_tensor_step", "adam_8bit"}  # Adafactor steps that way already, and has less state
        for changes, trial in self.trials.items():
            if trial.status == "failed" and len(changes) == 1:
                names -= changes
        return frozenset(names)

    def _try(self, changes: frozenset[str]) -> Trial:
        if changes not in self.trials:
            names = in_order([*self.first.job.changes, *changes])
            unused = self.first.job.unused_graphs or self.first.survey.unused_graphs
            job = replace(self.first.job, changes=names, unused_graphs=unused)
            job = replace(job, survey=False, html=False, snapshot=False)
            self.trials[changes] = self.plan(job, f"with {', '.join(names)}")
            self.refused |= _refusals(self.trials[changes])
        return self.trials[changes]


def _least_needed(trial: Trial, changes: Collection[str]) -> float:
    """Return what the trial's job would need with these changes too, if each saved all that it can."""
    tensors = max(_left(phase, held, changes) for phase, held in trial.survey.moments)
    context = trial.memory.get("on_card", {}).get("context", 0)
    return tensors + context


def _left(phase: str, held: dict[str, int], changes: Collection[str]) -> float:
    left: dict[str, float] = dict(held)
    for saving in (saving for name in changes for saving in CHANGES[name].savings):
        if saving.phases is None or phase in saving.phases:
            left[saving.owner] *= 1 - saving.share
    return sum(left.values())
