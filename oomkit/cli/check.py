"""`oomkit check`: run a script under the tracer, and report."""

import json
import os
import pickle
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from oomkit.check.child.entry import find_program
from oomkit.check.job import Job
from oomkit.check.largest import PLACEHOLDER, at_value, find_largest, parse_range
from oomkit.check.outcome import Outcome
from oomkit.check.process import PlanInterrupted, warn_of_missing_barriers
from oomkit.check.ranks import describe_fewest, find_fewest
from oomkit.check.search import find_remedies
from oomkit.check.summary import Summary, describe_largest, summarise
from oomkit.check.trial import Trial, plan, with_unused_graphs
from oomkit.runs.outputs import checked_output
from oomkit.support.account import wrapped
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
    outputs: dict[str, Path]  # by option: "json", "html" or "snapshot"


@dataclass(frozen=True)
class _Answer:
    """The outcome to report, with what a search adds to it."""

    outcome: Outcome
    json: dict[str, object] = field(default_factory=dict)
    words: str | None = None  # what a search for a value has found
    remedies: Summary | None = None
    signal_number: int | None = None  # if it was interrupted


def check(job: Job, options: Options) -> int:
    """Run the command, and return its exit status."""
    outputs = _checked_outputs(job, options)
    job = replace(job, replaced=[str(path) for path in outputs.values() if path.exists()])
    if not options.measure:
        warn_of_missing_barriers(job)
    try:
        answer = _search_or_plan(job, options)
    except PlanInterrupted as interrupt:
        _show(interrupt.outcome)
        answer = _Answer(interrupt.outcome, signal_number=interrupt.signal_number)
    _write(answer, outputs)
    if answer.signal_number:
        return 128 + answer.signal_number
    return _EXIT[answer.outcome.status]


def _checked_outputs(job: Job, options: Options) -> dict[str, Path]:
    """Return the files to write. A wrong name, also the script's, is refused before anything starts."""
    inputs = [find_program(job).path]
    inputs += [Path(name) for name in job.argument_values() if os.path.isfile(name)]  # noqa: PTH113
    return {
        option: checked_output(f"--{option} {path}", path, _ENDINGS[option], inputs)
        for option, path in options.outputs.items()
    }


def _write(answer: _Answer, outputs: dict[str, Path]) -> None:
    outcome = answer.outcome
    if outcome.opened:
        raise InputError(f"{outcome.opened[0]} is an input of the script, and is not replaced. Choose another name.")
    if "json" in outputs:
        write_text(
            outputs["json"], json.dumps(outcome.to_json() | {"answer": answer.words} | answer.json, indent=2) + "\n"
        )
    if "html" in outputs:
        from oomkit.check.page import render_page

        write_text(outputs["html"], render_page(outcome, answer.words, answer.remedies))
    if "snapshot" in outputs and outcome.snapshot:
        with atomic_write(outputs["snapshot"]) as file:
            pickle.dump(outcome.snapshot, file)


def _search_or_plan(job: Job, options: Options) -> _Answer:
    if options.largest is not None:
        return _largest(job, parse_range(options.largest))
    if options.fewest_ranks:
        return _fewest_ranks(job)
    if options.fix:
        return _fix(with_unused_graphs(job))
    return _once(with_unused_graphs(job), options.measure)


def _once(job: Job, measure: bool) -> _Answer:
    if measure:
        from oomkit.check.child.run import run

        outcome = run(job)
    else:
        outcome = plan(job).outcome
    _show(outcome)
    return _Answer(outcome)


def _fix(job: Job) -> _Answer:
    first = plan(replace(job, survey=True))
    _show(first.outcome)
    if first.status == "failed":
        return _Answer(first.outcome, {"remedies": []})
    print(flush=True)

    trials: list[Trial] = []
    refused: dict[str, str] = {}
    if not first.within and not first.is_cut_short:
        try:
            trials, refused = find_remedies(first, plan)
        except PlanInterrupted as interrupt:  # the report is of the script as it was given, and has been shown
            print(flush=True)
            return _Answer(first.outcome, signal_number=interrupt.signal_number)
    summary = summarise(first, trials, refused)
    print(summary, flush=True)
    remedies = [remedy.to_dict() for remedy in summary.remedies]
    return _Answer(first.outcome, {"remedies": remedies}, remedies=summary)


def _largest(job: Job, values: range) -> _Answer:
    if not any(PLACEHOLDER in word for word in job.arguments):
        raise InputError("--largest needs a {} among the script's arguments, as in train.py --batch-size {}.")
    unused_graphs = with_unused_graphs(at_value(job, values[-1])).unused_graphs
    largest, trial = find_largest(replace(job, unused_graphs=unused_graphs, survey=True), values, plan)
    return _found(trial, {"largest": largest}, describe_largest(largest, values, trial))


def _fewest_ranks(job: Job) -> _Answer:
    unused_graphs = with_unused_graphs(replace(job, nproc=2)).unused_graphs
    fewest = find_fewest(replace(job, unused_graphs=unused_graphs), plan)
    return _found(fewest.trial, {"nproc": fewest.ranks}, describe_fewest(fewest))


def _found(trial: Trial, keys: dict[str, object], words: str) -> _Answer:
    """Show the plan that ended a search, and the search's answer."""
    _show(trial.outcome)
    print(f"\n{wrapped(words)}")
    return _Answer(trial.outcome, keys, words)


def _show(outcome: Outcome) -> None:
    print(outcome.errors, end="", file=sys.stderr, flush=True)
    print(outcome.text, end="", flush=True)
