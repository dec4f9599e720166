"""`--largest`: the largest value of `{}` in the arguments that fits, and the accumulation that makes up for it."""

import math
import re
from dataclasses import replace

from oomkit.check.job import Job
from oomkit.check.trial import Planner, Trial
from oomkit.support.messages import InputError, quoted

PLACEHOLDER = "{}"
_PLANS_BY_SECANT = 5  # after these, every other plan halves the range: memory may rise in steps


def parse_range(text: str) -> range:
    """Parse `LOW..HIGH`, which includes both ends."""
    match = re.fullmatch(r"\s*(\d{1,18})\.\.(\d{1,18})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--largest is {quoted(text)}, but must be whole numbers from 1 up, low to high, as 1..512.")
    return range(int(match[1]), int(match[2]) + 1)


def at_value(job: Job, value: int) -> Job:
    return replace(job, arguments=[word.replace(PLACEHOLDER, str(value)) for word in job.arguments])


def find_largest(job: Job, values: range, plan: Planner) -> tuple[int | None, Trial]:
    """Return a value that fits while the next does not, with its plan.

    If there is none, return None with the plan that had no verdict, or else with that of the smallest value.
    """
    trials: dict[int, Trial] = {}
    fits, too_large = values.start - 1, values.stop  # the answer lies between them
    value = values[-1]
    while too_large - fits > 1:
        trial = plan(at_value(job, value), f"at {value}")
        trials[value] = trial
        if trial.status == "failed" or trial.is_cut_short:
            return None, trial
        if trial.within:
            fits = value
        else:
            too_large = value
        if len(trials) >= _PLANS_BY_SECANT and len(trials) % 2:
            value = (fits + too_large) // 2
        else:
            value = min(max(_estimate(trials), fits + 1), too_large - 1)
    if fits in trials:
        return fits, trials[fits]
    return None, trials[too_large]


def _estimate(trials: dict[int, Trial]) -> int:
    """Estimate the largest value by the secant through the two plans nearest to the limit."""
    needs = {value: trial.memory.needed for value, trial in trials.items()}
    limit = next(iter(trials.values())).memory.limit
    if len(needs) == 1:
        needs[0] = 0
    a, b = sorted(needs, key=lambda value: abs(needs[value] - limit))[:2]
    slope = (needs[a] - needs[b]) / (a - b)
    return math.floor(a + (limit - needs[a]) / slope) if slope > 0 else 0


def accumulation(largest: int, wanted: int) -> tuple[int, int]:
    """Split the batch that is `wanted` into a number of steps and a batch size of at most `largest`.

    The split is exact, unless that would more than double the steps.
    """
    fewest = math.ceil(wanted / largest)
    steps = next((steps for steps in range(fewest, 2 * fewest + 1) if wanted % steps == 0), fewest)
    return steps, math.ceil(wanted / steps)
