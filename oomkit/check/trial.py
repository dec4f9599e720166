"""Planning a job until it has a verdict. Each plan runs in a process of its own."""

import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from oomkit.check import process
from oomkit.check.child.entry import find_program
from oomkit.check.job import Job
from oomkit.check.outcome import Memory, Outcome, Status, Survey
from oomkit.support.units import format_bytes

_MAX_STARTS = 6


@dataclass(frozen=True)
class Trial:
    """A job with the outcome of its plan."""

    job: Job
    outcome: Outcome

    @property
    def status(self) -> Status:
        return self.outcome.status

    @property
    def memory(self) -> Memory:
        return self.outcome.memory

    @property
    def survey(self) -> Survey:
        return self.outcome.survey

    @property
    def within(self) -> bool:
        """Tell whether all that the plan saw fits. An incomplete plan has not seen everything."""
        is_in_doubt = self.outcome.rests_on_guesses or self.outcome.unfinished
        return self.status in ("ok", "incomplete") and not is_in_doubt

    @property
    def is_cut_short(self) -> bool:
        """Tell whether the plan was ended before it had passed a limit, so that it has no verdict."""
        return self.outcome.unfinished and self.status == "incomplete"

    def in_brief(self) -> str:
        """Return the figure and the verdict in a few words."""
        memory = self.memory
        total = format_bytes(memory.total)
        if self.status == "failed":
            return str(self.outcome.message).splitlines()[0]
        if memory.least is not None:
            return f"{format_bytes(memory.least)} to {total}, may not fit"
        if self.outcome.rests_on_guesses:
            return f"up to {total}, may not fit"
        if self.is_cut_short:
            return f"{total} as it was ended, may not fit"
        if self.job.ram is not None and memory.host > self.job.ram:
            return f"{total}, and {format_bytes(memory.host)} on the host, does not fit"
        if self.status == "ok":
            return f"{total}, fits"
        if self.status == "incomplete":
            return f"{total}, fits as far as it was seen"
        return f"{total}, too tight" if memory.total <= memory.limit else f"{total}, does not fit"


Planner = Callable[[Job, str], Trial]


def plan(job: Job, label: str | None = None) -> Trial:
    """Plan a job. One with a `label` is part of a search, and shows a line of progress in place of its output."""
    if label:
        print(f"Planning {label}: ", end="", file=sys.stderr, flush=True)
        job = replace(job, show_output=False)
    deadline = time.monotonic() + job.max_seconds
    trial = _with_loops_cut(job, deadline)
    if trial.status == "over_budget" and trial.outcome.guesses:
        lowest = replace(trial.job.without_extras(), lowest=True, show_output=False)
        trial = _between(trial, _once(lowest, deadline))
    if label:
        print(trial.in_brief(), file=sys.stderr)
    return trial


def _once(job: Job, deadline: float) -> Trial:
    return Trial(job, process.run_confined(job, _folders_at_stake(job), deadline - time.monotonic()))


def _with_loops_cut(job: Job, deadline: float) -> Trial:
    """Plan the job, and again while a plan finds a library's loop to cut, or a loop that must not be cut."""
    trial = _once(job, deadline)
    for _ in range(_MAX_STARTS - 1):
        retry = _job_to_retry(trial)
        if retry is None:
            break
        again = _once(retry, deadline)
        if again.outcome.unfinished and again.memory.tensors < trial.memory.tensors:
            break
        trial = again
    return trial


def _job_to_retry(trial: Trial) -> Job | None:
    job = trial.job
    outcome = trial.outcome
    if not set(outcome.to_follow) <= set(job.followed):
        return replace(job, followed=[*job.followed, *outcome.to_follow])
    if outcome.to_run_whole and outcome.status == "incomplete":
        return replace(job, whole=[*job.whole, outcome.to_run_whole])
    return None


def _between(highest: Trial, lowest: Trial) -> Trial:
    """Combine a plan that does not fit at its worst guesses with the plan at its best guesses."""
    if lowest.status == "over_budget":
        return highest
    least = None if lowest.outcome.unfinished else lowest.memory.total  # an unfinished plan may not have met its peak
    memory = replace(highest.memory, least=least)
    return Trial(highest.job, replace(highest.outcome, status="incomplete", memory=memory, rests_on_guesses=True))


def _folders_at_stake(job: Job) -> list[Path]:
    """Return the folders in which the script is likely to write."""
    program = find_program(job)
    named = [Path(name) for name in job.argument_values() if os.path.isdir(name)]  # noqa: PTH112
    return [Path.cwd(), program.folder, *named]


def with_unused_graphs(job: Job) -> Job:
    """Find the calls that the job's `no_grad` applies to, by a plan without that change."""
    if "no_grad" not in job.changes:
        return job
    unchanged = replace(job.without_extras(), changes=[], survey=True)
    trial = plan(unchanged, "once without no_grad, to find its places")
    return replace(job, unused_graphs=trial.survey.unused_graphs)
