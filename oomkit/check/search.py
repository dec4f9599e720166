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
_MISSES_BEFORE_ALL = 3  # then all changes are planned together, to see whether anything can fit
_MAX_PLANS = 10
_MIN_SAVING = 0.01  # of the peak; a change that can save less is not worth its edit


def find_remedies(first: Trial, plan: Planner) -> tuple[list[Trial], dict[str, str]]:
    """Search for the changes that make a job fit. `first` is its plan, which is over the budget and has a survey.

    Return the plans that fit, best first, or else the nearest miss; and why each refused change is not offered.
    """
    search = _Search(first, plan)
    search.run()
    changed = [trial for trial in search.trials.values() if trial is not first and _is_usable(trial)]
    return _best([first, *changed]), search.refused


def _best(trials: list[Trial]) -> list[Trial]:
    """Return the plans that fit with no needless change, or else the one that comes nearer than the first."""
    within = [trial for trial in trials if trial.within]
    if within:
        fitting_sets = [set(trial.job.changes) for trial in within]
        minimal = [trial for trial in within if not any(other < set(trial.job.changes) for other in fitting_sets)]
        return sorted(minimal, key=lambda trial: (trial.status != "ok", rank(trial.job.changes)))
    nearest = min(trials, key=lambda trial: (trial.memory.total, trial.memory.tensors, rank(trial.job.changes)))
    return [] if nearest is trials[0] else [nearest]


def _refusals(trial: Trial) -> dict[str, str]:
    """Return the changes that have found no place where they are exact, each with the reason."""
    return {name: why for name, why in trial.survey.refusals.items() if name not in trial.survey.how}


def _is_usable(trial: Trial) -> bool:
    return trial.status != "failed" and not trial.is_cut_short and not _refusals(trial)


def rank(changes: Collection[str]) -> tuple[bool, int, int]:
    """Return the sort key of a set of changes: exact ones first, then the fewest, then the quickest."""
    return not is_exact(changes), len(changes), sum(CHANGES[name].slowdown for name in changes)


class _Search:
    """Plans sets of changes, best first, until enough of them fit or the plans are used up."""

    def __init__(self, first: Trial, plan: Planner) -> None:
        self.first = first
        self.plan = plan
        self.trials: dict[frozenset[str], Trial] = {frozenset(): first}  # by the changes added to the job's own
        self.refused: dict[str, str] = {}
        self.useful = [name for name in in_order(first.survey.how) if self._is_useful(name)]

    def run(self) -> None:
        """Plan each candidate that could fit. If none does, end with all changes together, for the nearest miss."""
        found = False
        for changes in sorted(self._candidates(), key=rank):
            plans = len(self.trials) - 1
            allowed = _PLANS_FOR_ALTERNATIVES if found else _MAX_PLANS
            if plans >= allowed:
                break
            if not changes.isdisjoint(self.refused) or self._is_settled(changes):
                continue
            if plans >= _MISSES_BEFORE_ALL:
                with_everything = self._try_everything()
                if with_everything.status == "over_budget":
                    return
            trial = self._try(changes)
            if trial.within and _is_usable(trial):
                found = True
        if not found:
            self._try_everything()

    def _try_everything(self) -> Trial:
        self._try(self._everything())
        return self._try(self._everything())  # less what that has refused

    def _is_useful(self, name: str) -> bool:
        """Tell whether a change could save enough, at some moment of the first plan, to be worth trying."""
        first = self.first
        if name in first.job.changes:
            return False
        if name == "expandable_segments":
            return first.job.gpu is not None
        if name == "offload" and first.survey.cause == "graph_growth":
            return False  # it would move the leak to the host, and a plan would call that a fit
        enough = min(_MIN_SAVING * first.memory.total, first.memory.needed - first.memory.limit)
        savings = (sum(held.values()) - _bytes_left(phase, held, [name]) for phase, held in first.survey.moments)
        return any(saving >= enough for saving in savings)

    def _candidates(self) -> Iterator[frozenset[str]]:
        for size in range(1, len(self.useful) + 1):
            sets = map(frozenset, combinations(self.useful, size))
            yield from (changes for changes in sets if not changes >= {"adam_8bit", "adafactor"})

    def _is_settled(self, changes: frozenset[str]) -> bool:
        """Tell whether the plan of a subset has made this one needless: it fit, it failed, or it was too far off."""
        for planned, trial in self.trials.items():
            if not planned < changes or _refusals(trial):
                continue
            if trial.within or trial.status == "failed" or _least_needed(trial, changes - planned) > trial.memory.limit:
                return True
        return False

    def _everything(self) -> frozenset[str]:
        """Return the largest set of changes that is still worth a plan."""
        names = set(self.useful) - self.refused.keys()
        if "adafactor" in names:
            names -= {"single_tensor_step", "adam_8bit"}  # Adafactor steps that way already, and has less state
        for changes, trial in self.trials.items():
            if trial.status == "failed" and len(changes) == 1:
                names -= changes
        return frozenset(names)

    def _try(self, changes: frozenset[str]) -> Trial:
        """Plan the job with these changes added, unless that has been done."""
        if changes not in self.trials:
            job = self.first.job.without_extras()
            names = in_order([*job.changes, *changes])
            unused_graphs = job.unused_graphs or self.first.survey.unused_graphs
            trial = self.plan(replace(job, changes=names, unused_graphs=unused_graphs), f"with {', '.join(names)}")
            self.trials[changes] = trial
            self.refused |= _refusals(trial)
        return self.trials[changes]


def _least_needed(trial: Trial, changes: Collection[str]) -> float:
    """Return what the trial's job would need with these changes too, if each saved all that it can."""
    tensors = max(_bytes_left(phase, held, changes) for phase, held in trial.survey.moments)
    return tensors + trial.memory.context


def _bytes_left(phase: str, held: dict[str, int], changes: Collection[str]) -> float:
    """Return what remains of the bytes `held` in this phase, if each change saves all that it can."""
    left: dict[str, float] = dict(held)
    for name in changes:
        for saving in CHANGES[name].savings:
            if saving.phases is None or phase in saving.phases:
                left[saving.owner] *= 1 - saving.share
    return sum(left.values())
