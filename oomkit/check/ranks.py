"""`--nproc auto`: the fewest ranks with which a sharded script fits."""

import math
from dataclasses import replace

from oomkit.check.job import Job
from oomkit.check.trial import Planner, Trial
from oomkit.support.units import format_bytes

_FIRST, _MOST = 8, 1024
_WORTH_IT = 0.98  # of the memory. If twice the ranks leave more than this, what is left is not sharded.


def find_fewest(job: Job, plan: Planner) -> tuple[int | None, Trial]:
    """Return a number of ranks that fits while one fewer does not, with its plan. Or None, with the last plan."""
    trials: dict[int, Trial] = {}

    def fits(ranks: int) -> bool:
        trials[ranks] = plan(replace(job, nproc=ranks), f"with {ranks} ranks" if ranks > 1 else "with 1 rank")
        return trials[ranks].status == "ok"

    too_few, enough = 0, _FIRST
    while not fits(enough):
        last = trials[enough]
        if last.status != "over_budget":  # a script may insist on its own number, which is then a small one
            enough = next((ranks for ranks in (4, 2, 1) if enough == _FIRST and fits(ranks)), 0)
            if not enough:
                return None, last
            break
        if enough == _MOST or (too_few and last.total > _WORTH_IT * trials[too_few].total):
            return None, last
        too_few, enough = enough, 2 * enough
    while enough - too_few > 1:
        ranks = min(max(_estimate(trials) or (too_few + enough) // 2, too_few + 1), enough - 1)
        too_few, enough = (too_few, ranks) if fits(ranks) else (ranks, enough)
    return enough, trials[enough]


def _estimate(trials: dict[int, Trial]) -> int | None:
    """Solve `fixed + sharded / ranks = room`, through the two plans nearest to the limit."""
    needs = {ranks: one.total + one.margin for ranks, one in trials.items() if one.status in ("ok", "over_budget")}
    room = next(iter(trials.values())).room
    if len(needs) < 2:
        return None
    (a, need_a), (b, need_b) = sorted(needs.items(), key=lambda item: abs(item[1] - room))[:2]
    sharded = (need_a - need_b) / (1 / a - 1 / b)
    fixed = need_a - sharded / a
    return math.ceil(sharded / (room - fixed)) if sharded > 0 and fixed < room else None


def describe_fewest(fewest: int | None, trial: Trial) -> str:
    if fewest == 1:
        return "One rank is enough."
    if fewest:
        return f"The fewest ranks that fit are {fewest}, and {fewest - 1} do not. Each has the script's own batch size."
    if trial.status != "over_budget":
        return f"The search ended, as the plan with {trial.job.nproc} ranks has no verdict."
    return (
        f"No number of ranks fits: with {trial.job.nproc}, each still needs {format_bytes(trial.total)}. "
        "Ranks share only what the script shards, as FSDP does its weights. --fix looks for the rest."
    )
