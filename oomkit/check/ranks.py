"""`--nproc auto`: the fewest ranks with which a sharded script fits."""

import math
from dataclasses import replace
from typing import NamedTuple

from oomkit.check.job import Job
from oomkit.check.trial import Planner, Trial
from oomkit.support.units import format_bytes

_FIRST = 8
_SMALL = 4, 2, 1
_MOST = 1024
_WORTH_IT = 0.98  # of the memory. If twice the ranks leave more than this, what is left is not sharded.


class Fewest(NamedTuple):
    """The result of a search for the fewest ranks."""

    ranks: int | None  # None if no number was found to fit
    trial: Trial  # with that many, or else the plan that ended the search
    one_fewer: Trial | None = None


def find_fewest(job: Job, plan: Planner) -> Fewest:
    """Double the ranks until the job fits, and then narrow down on the fewest with which it does."""
    trials: dict[int, Trial] = {}

    def try_with(ranks: int) -> Trial:
        label = f"with {ranks} ranks" if ranks > 1 else "with 1 rank"
        trials[ranks] = plan(replace(job, nproc=ranks), label)
        return trials[ranks]

    too_few, enough = 0, _FIRST  # the answer is above the one, and at most the other
    last = try_with(enough)
    while last.status == "over_budget":
        has_stalled = too_few > 0 and last.memory.total > _WORTH_IT * trials[too_few].memory.total
        if enough == _MOST or has_stalled:
            return Fewest(None, last)
        too_few, enough = enough, 2 * enough
        last = try_with(enough)

    if last.status != "ok":
        if enough != _FIRST:
            return Fewest(None, last)
        # A script may insist on its own number, which is then a small one.
        enough = next((ranks for ranks in _SMALL if try_with(ranks).status == "ok"), 0)
        if not enough:
            return Fewest(None, last)

    while enough - too_few > 1:
        ranks = _next_to_try(trials, too_few, enough)
        if try_with(ranks).status == "ok":
            enough = ranks
        else:
            too_few = ranks
    return Fewest(enough, trials[enough], trials.get(too_few))


def _next_to_try(trials: dict[int, Trial], too_few: int, enough: int) -> int:
    guess = _estimate(trials) or (too_few + enough) // 2
    return min(max(guess, too_few + 1), enough - 1)


def _estimate(trials: dict[int, Trial]) -> int | None:
    """Solve `fixed + sharded / ranks = limit`, through the two plans nearest to the limit."""
    needs = {ranks: trial.memory.needed for ranks, trial in trials.items() if trial.status in ("ok", "over_budget")}
    if len(needs) < 2:
        return None
    limit = next(iter(trials.values())).memory.limit
    a, b = sorted(needs, key=lambda ranks: abs(needs[ranks] - limit))[:2]
    sharded = (needs[a] - needs[b]) / (1 / a - 1 / b)
    fixed = needs[a] - sharded / a
    if sharded <= 0 or fixed >= limit:
        return None
    return math.ceil(sharded / (limit - fixed))


def describe_fewest(fewest: Fewest) -> str:
    """Word the answer to `--nproc auto`."""
    ranks, trial, one_fewer = fewest
    if ranks is None and trial.status != "over_budget":
        return f"The search ended, as the plan with {trial.job.nproc} ranks has no verdict."
    if ranks is None:
        return (
            f"No number of ranks fits: with {trial.job.nproc}, each still needs {format_bytes(trial.memory.total)}. "
            "Ranks share only what the script shards, as FSDP does its weights. --fix looks for the rest."
        )
    if one_fewer is None:
        return "One rank is enough."
    if one_fewer.status == "over_budget":
        answer = f"The fewest ranks that fit are {ranks}, and {ranks - 1} do not."
    else:
        answer = f"{ranks} ranks fit. Fewer may too, as the plan with {ranks - 1} has no verdict."
    return f"{answer} Each has the script's own batch size."
