"""From all that is known of a run to its outcome. "Fits" is said only of a script that was seen at work to its end."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from oomkit.check.child.changes.apply import Changes
from oomkit.check.child.compiled import NOTE, Compiled
from oomkit.check.child.entry import Program
from oomkit.check.child.failure import Failure, assign_blame
from oomkit.check.child.loops.hooks import Hooks
from oomkit.check.child.loops.truncation import Loops
from oomkit.check.child.sandbox.held import HeldBack
from oomkit.check.child.sandbox.journal import FLAG_ADVICE
from oomkit.check.child.script import Script
from oomkit.check.job import Job
from oomkit.check.outcome import UNFINISHED, Outcome
from oomkit.memory.analysis.report import Report, where
from oomkit.memory.internals import untraced
from oomkit.support import system
from oomkit.support.resources import pages_by_kind
from oomkit.support.units import format_bytes

_LEFT_OUT = "Not counted: the CUDA context, the kernels' workspaces and fragmentation. A plan with --gpu counts them."
_WHOLE = "The script names no GPU, so all of its tensors count."
_HELD_BACK = {
    "written": "Writes held back",
    "deleted": "Deletions held back",
    "weights": "Not downloaded, and read as zeros",
    "uploads": "Calls to the Hub held back",
    "network": "Traffic held back",
    "processes": "Programs not started",
    "stopped": "Stopped by the write barrier",
}
_MAX_LISTED = 8


@dataclass
class _CheckReport(Report):
    """A report that also knows what was not seen, and what the host can hold."""

    not_seen: list[str] = field(default_factory=list)
    ram: int | None = None
    host_line: str | None = None  # that has made most of the host's tensors

    @property
    def passes_ram(self) -> bool:
        return self.ram is not None and self.peak_host_bytes > self.ram

    @property
    def status(self) -> str:
        if self.stopped_in or self.passes_ram:
            return "over_budget"
        return "incomplete" if self.not_seen else "ok"

    @property
    def verdict(self) -> str:
        peak, host = format_bytes(self.peak_tensor_bytes), format_bytes(self.peak_host_bytes)
        on_host = f"{host} of tensors on the host" + (f", most of them from {self.host_line}" if self.host_line else "")
        if self.passes_ram and not self.stopped_in:
            return f"Does not fit: it keeps {on_host}, and --ram is {format_bytes(self.ram or 0)}."
        verdict = super().verdict
        if self.status == "incomplete":
            verdict = f"Incomplete: what was seen needs {peak} of tensors. Not seen: {'; '.join(self.not_seen)}."
        if self.passes_ram:
            return f"{verdict}\nIt also keeps {on_host}, and --ram is {format_bytes(self.ram or 0)}."
        if self.ram is None and self.host_line and self.peak_host_bytes > (ram := system.total_memory()):
            return f"{verdict}\nWarning: it keeps {on_host}. This machine has {format_bytes(ram)} of RAM."
        return verdict

    def to_dict(self) -> dict[str, Any]:
        values = super().to_dict()
        for name in "not_seen", "ram", "host_line":
            del values["memory"][name]
        return values


@dataclass
class Evidence:
    """The parts of a running check that have a say in its outcome."""

    job: Job
    program: Program
    loops: Loops
    hooks: Hooks
    script: Script
    changes: Changes
    compiled: Compiled
    held: HeldBack | None  # None in a real run
    notes: list[str] = field(default_factory=list)  # from the libraries' adapters
    advice: dict[str, str] = field(default_factory=dict)
    opened: list[str] = field(default_factory=list)
    began: float = field(default_factory=perf_counter)

    def so_far(self, is_last: bool) -> Outcome:
        """Return the outcome of a script that is still running. Only one that `is_last` has the slow parts."""
        site = self.script.here()
        rest = f"what follows {where(*site)}" if site.file else "the rest of the script"
        with untraced(), self.loops.monitor.uncounted():
            held_back: dict[str, Any] = self.held.changes() | {"stopped": []} if self.held and is_last else {}
            not_seen = [*self.program.not_seen, f"{rest}, {UNFINISHED}"]
            return replace(self._outcome(self._report(), not_seen, None, held_back, is_last), unfinished=True)

    def outcome(self, error: BaseException | None, has_left: bool = False) -> Outcome:
        """Return the outcome of a script that has ended. One that `has_left` has called `sys.exit`."""
        report, held, loops = self._report(), self.held, self.loops
        if report.stopped_in and not report.planned:  # it was the budget that raised
            error = None
        held_back = held.changes() | {"stopped": held.stopped(error)} if held else {}
        write_stopped, failure = bool(held_back.get("stopped")), None
        if error:
            steered, needs_flag = loops.has_cut or bool(self.hooks.forced), bool(held and held.may_explain(error))
            changes = self.changes.may_have_caused(error)
            failure = assign_blame(error, loops.monitor.locator, steered, write_stopped, needs_flag, changes)
        outcome = self._outcome(report, self._not_seen(failure, write_stopped, has_left), failure, held_back, True)
        to_run_whole = loops.last_affordable if failure and failure.lacks_results else None
        return replace(outcome, to_follow=loops.unfollowed.modules, to_run_whole=to_run_whole)

    def _not_seen(self, failure: Failure | None, write_stopped: bool, has_left: bool) -> list[str]:
        loops, monitor = self.loops, self.loops.monitor
        if failure and not failure.not_seen and not write_stopped:
            return list(self.program.not_seen)
        not_seen = [*self.program.not_seen, *self.changes.not_seen(), *loops.doubts()]
        if self.job.ram is not None and (endless := monitor.projections.endless_on_host):
            not_seen.append(f"the end of the loop at {where(*endless)}, in which the host's memory grows")
        if write_stopped:
            not_seen.append("what depends on a write that oomkit's barrier stopped")
        if failure:
            return [*not_seen, failure.not_seen] if failure.not_seen else not_seen
        if loops.unfollowed.modules:
            return [*not_seen, f"the end of a loop in {loops.unfollowed.modules[0]}, which a plan cannot cut"]
        if not monitor.has_worked and (loops.cut or has_left):
            return not_seen or ["any work: the script ended before it made a tensor"]
        if has_left and not monitor.passes and not monitor.used_device:
            return not_seen or ["any work: the script left before it ran a model or used a GPU"]
        if loops.cut and not self.changes.not_seen() and (loops.has_cut or not monitor.passes):
            not_seen += loops.optimizers.not_seen()
        return not_seen

    @property
    def _is_still_on_the_host(self) -> bool:
        """Tell whether a script for a GPU has yet to use it, so that what it has made says nothing of the card."""
        return self.program.names_a_gpu and not self.loops.monitor.used_device and not self.loops.monitor.passes

    def _report(self) -> Report:
        return self.loops.monitor.report(self.script.settings(), self.advice)

    def _outcome(
        self, seen: Report, not_seen: list[str], failure: Failure | None, held_back: dict[str, Any], in_full: bool
    ) -> Outcome:
        job, monitor = self.job, self.loops.monitor
        if (failure or UNFINISHED in "".join(not_seen)) and seen.planned and self._is_still_on_the_host:
            seen = replace(seen, stopped_in=None, findings=[])
        host_line = where(*monitor.host.site) if monitor.host.site and monitor.host.site.file else None
        report = _CheckReport(**vars(seen), not_seen=not_seen, ram=job.ram, host_line=host_line)
        report.pages = pages_by_kind()
        report.notes += self._notes(report, held_back)
        status = "failed" if failure and report.status == "ok" else report.status
        outcome = Outcome(
            status,
            report.to_dict(),
            self.changes.survey(report, monitor.samples_meet),
            failure.message if failure else None,
            not_seen,
            held_back | {"barrier": self.held.barrier} if self.held else None,
            seconds=round(perf_counter() - self.began, 2),
            text="" if status == "failed" else f"{report}\n",
            errors=failure.errors if failure and not (failure.lacks_results and status == "over_budget") else "",
            opened=self.opened,
            guesses=list(monitor.guesses),
            snapshot=monitor.snapshot(report) if job.snapshot and in_full else None,
        )
        if job.html and in_full:
            return replace(outcome, html=_page(self.program.name, report, outcome.to_json()))
        return outcome

    def _notes(self, report: _CheckReport, held_back: dict[str, list[str]]) -> list[str]:
        notes = [f"Phases seen: {', '.join(report.by_phase) or 'none'}.", *self.notes, *self.program.notes]
        notes += [*self.changes.notes(), *_describe(held_back)]
        if self.compiled.has_run:
            notes.append(NOTE)
        if not self.loops.monitor.used_device:
            notes.append(_WHOLE)
        elif endless := self.loops.monitor.projections.endless_on_host:
            notes.append(
                f"On the host: more with each iteration of the loop at {where(*endless)}, whose end is not known."
            )
        elif report.peak_host_bytes:
            notes.append(f"On the host: at most {format_bytes(report.peak_host_bytes)} of tensors.")
        if not report.usage:
            notes.append(_LEFT_OUT)
        if report.not_seen and report.status == "over_budget":
            notes.append(f"Not seen, so it may need more: {'; '.join(report.not_seen)}.")
        return notes


def _describe(held_back: dict[str, list[str]]) -> list[str]:
    notes = []
    for kind, label in _HELD_BACK.items():
        if items := [item.removeprefix(f"{Path.cwd()}{os.sep}") for item in held_back.get(kind, [])]:
            more = f" and {len(items) - _MAX_LISTED:,} more" if len(items) > _MAX_LISTED else ""
            notes.append(f"{label}: {', '.join(items[:_MAX_LISTED])}{more}.")
    if held_back.get("network") or held_back.get("processes"):
        notes.append(FLAG_ADVICE)
    return notes


def _page(title: str, report: Report, result: dict[str, Any]) -> str:
    from oomkit.report import write_page

    with TemporaryDirectory() as folder:
        write_page(page := Path(folder, "report.html"), title, report, result)
        return page.read_text("utf-8")
