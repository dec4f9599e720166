"""`oomkit check`: run a script under the tracer, and report."""

import json
import os
import pickle
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from oomkit.check.child.entry import find_program
from oomkit.check.job import Job
from oomkit.check.largest import PLACEHOLDER, at_value, find_largest, parse_range
from oomkit.check.outcome import Outcome
from oomkit.check.process import PlanInterrupted, warn_of_missing_barriers
from oomkit.check.ranks import describe_fewest, find_fewest
from oomkit.check.search import find_remedies
from oomkit.check.summary import describe_largest, summarise
from oomkit.check.trial import plan, with_unused_graphs
from oomkit.runs.outputs import checked_output
from oomkit.support.files import atomic_write, write_text
from oomkit.support.messages import InputError

_EXIT = {"ok": 0, "failed": 2, "over_budget": 3, "incomplete": 5}
_ENDINGS = {"json": [".json"], "html": [".html", ".htm"], "snapshot": [".pickle", ".pkl"]}


@dataclass(frozen=True)
class Options:
    """What to do with a job, and where to write the result."""

    measure: bool
    fix: bool
    largest: str | None
    fewest_ranks: bool
    json: Path | None
    html: Path | None
    snapshot: Path | None


def check(job: Job, options: Options) -> int:
    program = find_program(job)  # a wrong name is refused before anything starts
    named = [word.rpartition("=")[2] for word in job.arguments]
    inputs = [program.path, *(Path(name) for name in named if os.path.isfile(name))]  # noqa: PTH113
    to_json, to_html, to_snapshot = outputs = [
        (path := getattr(options, name)) and checked_output(f"--{name} {path}", path, endings, inputs)
        for name, endings in _ENDINGS.items()
    ]
    job = replace(job, replaced=[str(path) for path in outputs if path and path.exists()])
    if not options.measure:
        warn_of_missing_barriers(job)
    try:
        outcome, more = _search_or_plan(job, options)
        status = _EXIT[outcome.status]
    except PlanInterrupted as interrupt:
        outcome, more, status = _shown(interrupt.outcome), {}, 128 + interrupt.signal_number
    if outcome.opened:
        raise InputError(f"{outcome.opened[0]} is an input of the script, and is not replaced. Choose another name.")
    if to_json:
        write_text(to_json, json.dumps(outcome.to_json() | more, indent=2) + "\n")
    if to_html and outcome.html:
        write_text(to_html, outcome.html)
    if to_snapshot and outcome.snapshot:
        with atomic_write(to_snapshot) as file:
            pickle.dump(outcome.snapshot, file)
    return status


def _search_or_plan(job: Job, options: Options) -> tuple[Outcome, dict[str, Any]]:
    """Return the outcome to report, and what the search adds to its JSON."""
    if options.largest is not None:
        return _largest(job, parse_range(options.largest))
    if options.fewest_ranks:
        return _fewest_ranks(job)
    if options.fix:
        return _fix(with_unused_graphs(job))
    return _once(with_unused_graphs(job), options.measure), {}


def _once(job: Job, measure: bool) -> Outcome:
    if measure:
        from oomkit.check.child.run import run

        return _shown(run(job))
    return _shown(plan(job).outcome)


def _fix(job: Job) -> tuple[Outcome, dict[str, Any]]:
    first = plan(replace(job, survey=True))
    outcome = _shown(first.outcome)
    if first.status == "failed":
        return outcome, {"remedies": []}
    print(flush=True)
    has_nothing_to_fix = first.within or first.is_cut_short
    try:
        trials, refused = ([], {}) if has_nothing_to_fix else find_remedies(first, plan)
    except PlanInterrupted as interrupt:  # the report is of the script as it was given, and has been shown
        raise PlanInterrupted(interrupt.signal_number, replace(outcome, text="\n", errors="")) from None
    summary = summarise(first, trials, refused)
    print(summary, flush=True)
    if job.html:
        from oomkit.check.page import add_remedies

        outcome = replace(outcome, html=add_remedies(outcome.html, summary))
    return outcome, {"remedies": [remedy.to_dict() for remedy in summary.remedies]}


def _largest(job: Job, values: range) -> tuple[Outcome, dict[str, Any]]:
    if not any(PLACEHOLDER in word for word in job.arguments):
        raise InputError("--largest needs a {} among the script's arguments, as in train.py --batch-size {}.")
    unused_graphs = with_unused_graphs(at_value(job, values[-1])).unused_graphs
    largest, trial = find_largest(replace(job, unused_graphs=unused_graphs, survey=True), values, plan)
    outcome = _shown(trial.outcome)
    print(f"\n{describe_largest(largest, values, trial)}")
    return outcome, {"largest": largest}


def _fewest_ranks(job: Job) -> tuple[Outcome, dict[str, Any]]:
    unused_graphs = with_unused_graphs(replace(job, nproc=2)).unused_graphs
    fewest, trial = find_fewest(replace(job, unused_graphs=unused_graphs), plan)
    outcome = _shown(trial.outcome)
    print(f"\n{describe_fewest(fewest, trial)}")
    return outcome, {"nproc": fewest}


def _shown(outcome: Outcome) -> Outcome:
    print(outcome.errors, end="", file=sys.stderr, flush=True)
    print(outcome.text, end="", flush=True)
    return outcome
