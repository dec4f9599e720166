"""One plan of a job, in a process of its own, and the few figures that a search reads from it."""

import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from oomkit.check import process
from oomkit.check.child.entry import find_program
from oomkit.check.job import Job
from oomkit.check.outcome import Outcome, Survey
from oomkit.support.units import format_bytes

_MAX_STARTS = 6


@dataclass(frozen=True)
class Trial:
    """A job with the outcome of its plan."""

    job: Job
    outcome: Outcome

    @property
    def status(self) -> str:
        return self.outcome.status

    @property
    def memory(self) -> dict[str, Any]:
        return self.outcome.report["memory"]

    @property
    def findings(self) -> list[dict[str, Any]]:
        return self.outcome.report["findings"]

    @property
    def survey(self) -> Survey:
        return self.outcome.survey

    @property
    def within(self) -> bool:
        """Tell whether all that the plan saw fits. An incomplete plan has not seen everything."""
        is_in_doubt = "least_bytes" in self.memory or self.outcome.unfinished
        return self.status in ("ok", "incomplete") and not is_in_doubt

    @property
    def is_cut_short(self) -> bool:
        """Tell whether the plan was ended before it had passed a limit, so that it has no verdict."""
        return self.outcome.unfinished and self.status == "incomplete"

    @property
    def host(self) -> int:
        return self.memory.get("peak_host_bytes", 0)

    @property
    def tensors(self) -> int:
        return self.memory["peak_tensor_bytes"]

    @property
    def total(self) -> int:
        """Return all that the card holds, or without a card the tensors."""
        return self.memory.get("device_bytes", self.tensors)

    @property
    def margin(self) -> int:
        return self.memory.get("margin_bytes", 0)

    @property
    def room(self) -> int:
        return self.memory["budget_bytes"]

    def in_brief(self) -> str:
        if self.status == "failed":
            return str(self.outcome.message).splitlines()[0]
        if "least_bytes" in self.memory:
            return f"{format_bytes(self.memory['least_bytes'])} to {format_bytes(self.total)}, may not fit"
        if self.is_cut_short:
            return f"{format_bytes(self.total)} as it was ended, may not fit"
        if self.job.ram is not None and self.host > self.job.ram:
            return f"{format_bytes(self.total)}, and {format_bytes(self.host)} on the host, does not fit"
        verdicts = {"ok": "fits", "incomplete": "fits as far as it was seen"}
        too_much = "too tight" if self.total <= self.room else "does not fit"
        return f"{format_bytes(self.total)}, {verdicts.get(self.status, too_much)}"


Planner = Callable[[Job, str], Trial]


def plan(job: Job, label: str | None = None) -> Trial:
    """Plan a job. One with a `label` is part of a search, and gets a line of progress."""
    if label:
        print(f"Planning {label}: ", end="", file=sys.stderr, flush=True)
    deadline = time.monotonic() + job.max_seconds
    trial = _with_loops_cut(replace(job, show_output=job.show_output and not label), deadline)
    if trial.status == "over_budget" and trial.outcome.guesses:
        lowest = replace(trial.job, lowest=True, survey=False, html=False, snapshot=False, show_output=False)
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
        job, outcome = trial.job, trial.outcome
        if outcome.to_follow and not set(outcome.to_follow) <= set(job.followed):
            job = replace(job, followed=[*job.followed, *outcome.to_follow])
        elif outcome.to_run_whole and outcome.status == "incomplete":
            job = replace(job, whole=[*job.whole, outcome.to_run_whole])
        else:
            break
        again = _once(job, deadline)
        if again.outcome.unfinished and again.tensors < trial.tensors:
            break
        trial = again
    return trial


def _between(highest: Trial, lowest: Trial) -> Trial:
    """Return the verdict on a job that does not fit if all that its plan had to guess goes the worst way."""
    if lowest.status == "over_budget":
        return highest
    most, least = format_bytes(highest.total), format_bytes(lowest.total)
    unseen = ", or ".join(highest.outcome.guesses)
    verdict = f"Incomplete: it needs from {least} to {most}, by {unseen}. At the most, it does not fit."
    outcome = highest.outcome.reworded(highest.outcome.text.partition("\n")[0], verdict)
    report = outcome.report | {"status": "incomplete", "memory": highest.memory | {"least_bytes": lowest.total}}
    return Trial(
        highest.job, replace(outcome, status="incomplete", report=report, not_seen=[*outcome.not_seen, unseen])
    )


def _folders_at_stake(job: Job) -> list[Path]:
    program = find_program(job)
    named = filter(os.path.isdir, (word.rpartition("=")[2] for word in program.arguments))
    return [Path.cwd(), program.folder, *map(Path, named)]


def with_unused_graphs(job: Job) -> Job:
    """Return the job, ready for its `no_grad`. That takes a plan without it."""
    if "no_grad" not in job.changes:
        return job
    watching = replace(job, changes=[], survey=True, html=False, snapshot=False)
    return replace(job, unused_graphs=plan(watching, "once without no_grad, to find its places").survey.unused_graphs)
