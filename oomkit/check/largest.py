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
    match = re.fullmatch(r"\s*(\d{1,18})\.\.(\d{1,18})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--largest is {quoted(text)}, but must be whole numbers from 1 up, low to high, as 1..512.")
    return range(int(match[1]), int(match[2]) + 1)


def at_value(job: Job, value: int) -> Job:
    return replace(job, arguments=[word.replace(PLACEHOLDER, str(value)) for word in job.arguments])


def find_largest(job: Job, values: range, plan: Planner) -> tuple[int | None, Trial]:
    """Return a value that fits while the next does not, with its plan.

    Or None, with the plan that has no verdict, or the smallest.
    """
    trials: dict[int, Trial] = {}
    fits, too_large = values.start - 1, values.stop  # the answer lies between them
    value = values[-1]
    while too_large - fits > 1:
        trial = trials[value] = plan(at_value(job, value), f"at {value}")
        if trial.status == "failed" or trial.is_cut_short:
            return None, trial
        fits, too_large = (value, too_large) if trial.within else (fits, value)
        if len(trials) >= _PLANS_BY_SECANT and len(trials) % 2:
            value = (fits + too_large) // 2
        else:
            value = min(max(_estimate(trials), fits + 1), too_large - 1)
    return (fits, trials[fits]) if fits in trials else (None, trials[too_large])


def _estimate(trials: dict[int, Trial]) -> int:
    """Return the value at which the line through the two plans nearest to the limit meets it."""
    needs = {value: trial.total + trial.margin for value, trial in trials.items()}
    room = next(iter(trials.values())).room
    if len(needs) == 1:
        needs[0] = 0
    (a, need_a), (b, need_b) = sorted(needs.items(), key=lambda item: abs(item[1] - room))[:2]
    slope = (need_a - need_b) / (a - b)
    return math.floor(a + (room - need_a) / slope) if slope > 0 else 0


def accumulation(largest: int, wanted: int) -> tuple[int, int]:
    """Steps and a batch size up to `largest` that make `wanted`: exactly, unless that more than doubles the steps."""
    fewest = math.ceil(wanted / largest)
    steps = next((steps for steps in range(fewest, 2 * fewest + 1) if wanted % steps == 0), fewest)
    return steps, math.ceil(wanted / steps)
