"""One plan of a job, in a process of its own, and the few figures that a search reads from it."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from markupsafe import escape

from oomkit.check import process
from oomkit.check.child.entry import find_program
from oomkit.check.job import Job
from oomkit.check.outcome import Outcome, Survey
from oomkit.support.units import format_bytes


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
        return self.status in ("ok", "incomplete") and "least_bytes" not in self.memory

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
        verdicts = {"ok": "fits", "incomplete": "fits as far as it was seen"}
        too_much = "too tight" if self.total <= self.room else "does not fit"
        return f"{format_bytes(self.total)}, {verdicts.get(self.status, too_much)}"


Planner = Callable[[Job, str], Trial]


def plan(job: Job, label: str | None = None) -> Trial:
    """Plan a job. With a `label`, one line of progress takes the place of what the script prints."""
    if label:
        print(f"Planning {label}: ", end="", file=sys.stderr, flush=True)
    folders = _folders_at_stake(job)
    trial = Trial(job, process.run_confined(job, folders, quiet=bool(label)))
    if trial.status == "over_budget" and trial.outcome.rests_on_a_guess:
        lowest = replace(job, lowest=True, survey=False, html=False)
        trial = _between(trial, Trial(lowest, process.run_confined(lowest, folders, quiet=True)))
    if label:
        print(trial.in_brief(), file=sys.stderr)
    return trial


def _between(highest: Trial, lowest: Trial) -> Trial:
    """Return the verdict on a job that does not fit if all that its plan had to guess goes the worst way."""
    if lowest.status == "over_budget":
        return highest
    most, least = format_bytes(highest.total), format_bytes(lowest.total)
    unseen = "how much of a mask is set, or what torch.compile fuses"
    verdict = f"Incomplete: it needs from {least} to {most}, by {unseen}. At the most, it does not fit."
    outcome, old = highest.outcome, highest.outcome.text.strip().partition("\n")[0]
    report = outcome.report | {"status": "incomplete", "memory": highest.memory | {"least_bytes": lowest.total}}
    page = outcome.html.replace(escape(old), verdict, 1)
    text, not_seen = outcome.text.replace(old, verdict, 1), [*outcome.not_seen, unseen]
    outcome = replace(outcome, status="incomplete", report=report, text=text, html=page, not_seen=not_seen)
    return Trial(highest.job, outcome)


def _folders_at_stake(job: Job) -> list[Path]:
    program = find_program(job)
    named = filter(os.path.isdir, (word.rpartition("=")[2] for word in program.arguments))
    return [Path.cwd(), program.folder, *map(Path, named)]


def with_unused_graphs(job: Job) -> Job:
    """Return the job, ready for its `no_grad`. That takes a plan without it."""
    if "no_grad" not in job.changes:
        return job
    watching = replace(job, changes=[], survey=True, html=False)
    return replace(job, unused_graphs=plan(watching, "once without no_grad, to find its places").survey.unused_graphs)
