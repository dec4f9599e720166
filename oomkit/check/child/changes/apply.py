"""Applying a job's changes in the script's process, and handing back what a search needs to know."""

import pkgutil
from textwrap import shorten

from oomkit.check.catalog import CHANGES
from oomkit.check.child.changes.change import Change
from oomkit.check.child.changes.no_grad import NoGrad
from oomkit.check.child.script import Script
from oomkit.check.job import Job
from oomkit.check.outcome import Survey
from oomkit.memory.analysis.report import Report, where
from oomkit.memory.records.sites import Site
from oomkit.support.patches import Patches


class Changes:
    """The changes that a job applies, and for a survey all the others. With neither, the script runs untouched."""

    def __init__(self, job: Job, script: Script, for_real: bool) -> None:
        self._job = job
        self._script = script
        self._failures: dict[str, str] = {}  # by the changes under which the script has raised
        self._changes: dict[str, Change] = {}
        for name in sorted(CHANGES, key=lambda name: CHANGES[name].wrap_order):
            applied = name in job.changes
            if applied or job.survey:
                change_class = pkgutil.resolve_name(f"{__package__}.{CHANGES[name].implementation}")
                self._changes[name] = change_class(job, script, applied, for_real)

    def install(self, patches: Patches) -> None:
        """Patch the changes in, each around those before it. Call this last, just before the program starts."""
        for change in self._changes.values():
            change.install(patches)

    def notes(self) -> list[str]:
        """Say where each change of `--with` went in, or why it did not."""
        notes = []
        for name in self._job.changes:
            change = self._changes[name]
            if change.has_stopped:
                continue
            how = self._how(name)
            if how:
                notes.append(f"Applied from outside, {name}: {' '.join(how)} The price: {CHANGES[name].price}.")
            if how and change.refusal:
                notes.append(f"{name} was not applied everywhere: {change.refusal}.")
            elif change.refusal:
                notes.append(f"{name} was not applied: {change.refusal}.")
            elif not how:
                notes.append(f"{name} found nothing to change in this script.")
        return notes

    def record_failure(self, error: BaseException) -> str | None:
        """Hold an error against the changes that may have caused it, and return their names.

        Torch raises a `RuntimeError` at a graph or a layout that it does not expect.
        """
        suspects = ",".join(name for name in self._job.changes if CHANGES[name].alters_graph and self._how(name))
        if not suspects or not isinstance(error, RuntimeError):
            return None
        self._failures[suspects] = f"the script then raises {type(error).__name__}: {shorten(str(error), 160)}"
        return suspects

    def not_seen(self) -> list[str]:
        """Explain a run that a change has stopped."""
        return [
            f"the rest of the run, as {name} would not be exact: {change.refusal}. The run was stopped before that "
            f"could change a result. Run it without {name}"
            for name, change in self._changes.items()
            if change.has_stopped
        ]

    def survey(self, report: Report, samples_meet: bool) -> Survey:
        """Gather what a search for remedies needs to know of this run."""
        how = {name: self._how(name) for name in self._changes if name not in self._failures}
        refusals = {name: change.refusal for name, change in self._changes.items() if change.refusal}
        no_grad = self._changes.get("no_grad")
        accumulation = self._script.setting("accumulation")
        first = report.findings[0] if report.findings else None
        return Survey(
            how={name: edits for name, edits in how.items() if edits},
            unused_graphs=no_grad.unused() if isinstance(no_grad, NoGrad) else {},
            refusals=refusals | self._failures,
            moments=_moments(report),
            accumulation=f"`{accumulation.text}` at {where(*accumulation.site)}" if accumulation else None,
            samples_meet=samples_meet,
            cause=first.kind if first else None,
            like_a_case=first is not None and first.like_a_case,
            smaller_batch_helps=first is not None and first.smaller_batch_helps,
        )

    def _how(self, name: str) -> list[str]:
        """Return a sentence for each edit that would make this change in the script."""
        change = self._changes[name]
        if change.has_stopped:
            return []
        return [_sentence(site, edit) for site, edit in sorted(change.edits().items())]


def _sentence(site: Site, edit: str) -> str:
    if site.file:
        return f"At {where(*site)}, {edit}."
    return f"{edit[0].upper()}{edit[1:]}."


def _moments(report: Report) -> list[tuple[str, dict[str, int]]]:
    moments = [(point.phase, point.by_owner) for point in report.timeline]
    if report.by_phase:  # with the growth that was projected, and so is in no timeline
        highest_phase = max(report.by_phase, key=report.by_phase.__getitem__)
        moments.append((highest_phase, report.by_owner))
    return moments
