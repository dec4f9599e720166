"""Judging a run. "Fits" is said only of a script that was seen at work to its end."""

from dataclasses import dataclass, field, replace
from time import perf_counter

from oomkit.check.child import wording
from oomkit.check.child.changes.apply import Changes
from oomkit.check.child.compiled import NOTE, Compiled
from oomkit.check.child.entry import Program
from oomkit.check.child.failure import Circumstances, Failure, assign_blame
from oomkit.check.child.loops.hooks import Hooks
from oomkit.check.child.loops.truncation import Loops
from oomkit.check.child.monitor import TraceController
from oomkit.check.child.sandbox.held import HeldBack
from oomkit.check.child.script import Script
from oomkit.check.job import Job
from oomkit.check.outcome import Checked, Memory, Outcome, Status
from oomkit.memory.analysis.report import Report, where
from oomkit.memory.internals import untraced
from oomkit.support.messages import shown_path
from oomkit.support.resources import pages_by_kind
from oomkit.support.system import time_of_day

_LEFT_OUT = "Not counted: the CUDA context, the kernels' workspaces and fragmentation. A plan with --gpu counts them."


@dataclass
class Evidence:
    """The parts of a running check that have a say in its outcome."""

    job: Job
    program: Program
    monitor: TraceController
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
        with untraced(), self.monitor.uncounted():
            held_back: dict[str, list[str]] = {}
            if self.held and is_last:
                held_back = self.held.changes() | {"stopped": []}
            report = self._without_host_setup(self._report())
            outcome = self._outcome(report, [*self.program.not_seen, rest], None, held_back, in_full=is_last)
            return replace(outcome, unfinished=True)

    def outcome(self, error: BaseException | None, has_exited: bool = False) -> Outcome:
        """Return the outcome of a script that has ended. One that `has_exited` has called `sys.exit`."""
        report = self._report()
        if report.stopped_in and not report.planned:  # it was the budget that raised
            error = None
        held_back: dict[str, list[str]] = {}
        if self.held:
            held_back = self.held.changes() | {"stopped": self.held.stopped(error)}
        write_stopped = bool(held_back.get("stopped"))

        failure = None
        if error:
            failure = self._blame(error, write_stopped)
            report = self._without_host_setup(report)
        unreached = self._unreached(failure, write_stopped, has_exited)
        outcome = self._outcome(report, unreached, failure, held_back, in_full=True)
        if failure and failure.lacks_results:
            outcome = replace(outcome, to_run_whole=self.loops.last_affordable)
        return replace(outcome, to_follow=self.loops.unfollowed.modules)

    def _report(self) -> Report:
        return self.monitor.report(self.script.settings(), self.advice)

    def _without_host_setup(self, report: Report) -> Report:
        """Drop the verdict on a GPU script that stopped before using its GPU: its tensors say nothing of the card."""
        has_begun = self.monitor.used_device or self.monitor.passes
        if report.planned and self.program.names_a_gpu and not has_begun:
            return replace(report, stopped_in=None, findings=[])
        return report

    def _blame(self, error: BaseException, write_stopped: bool) -> Failure:
        circumstances = Circumstances(
            write_stopped=write_stopped,
            changes=self.changes.record_failure(error),
            needs_flag=self.held is not None and self.held.may_explain(error),
            steered=self.loops.has_cut or self.hooks.has_forced,
        )
        return assign_blame(error, self.monitor.locator, circumstances)

    def _unreached(self, failure: Failure | None, write_stopped: bool, has_exited: bool) -> list[str]:
        """List the parts of the script that the run did not see."""
        unreached = list(self.program.not_seen)
        if failure and not failure.not_seen and not write_stopped:  # the script's own fault, which is the verdict
            return unreached
        unreached += self.changes.not_seen()
        unreached += self.loops.doubts()
        endless = self.monitor.projections.endless_on_host
        if endless and self.job.ram is not None:
            unreached.append(f"the end of the loop at {where(*endless)}, in which the host's memory grows")
        if write_stopped:
            unreached.append("what depends on a write that oomkit's barrier stopped")

        if failure:
            if failure.not_seen:
                unreached.append(failure.not_seen)
        elif self.loops.unfollowed.modules:
            unreached.append(f"the end of a loop in {self.loops.unfollowed.modules[0]}, which a plan cannot cut")
        elif no_work := self._missing_work(has_exited):
            if not unreached:
                unreached.append(no_work)
        else:
            unreached += self._missing_steps()
        return unreached

    def _missing_work(self, has_exited: bool) -> str | None:
        """Say so if the script ended before it did anything that could be judged."""
        monitor = self.monitor
        if not monitor.has_worked and (self.loops.cut or has_exited):
            return "any work: the script ended before it made a tensor"
        if has_exited and not monitor.passes and not monitor.used_device:
            return "any work: the script left before it ran a model or used a GPU"
        return None

    def _missing_steps(self) -> list[str]:
        """Name the optimizers that never stepped, unless the plan ran all of the script's training."""
        if not self.loops.cut or self.changes.not_seen():
            return []
        if self.monitor.passes and not self.loops.has_cut:
            return []
        return self.loops.optimizers.not_seen()

    def _outcome(
        self,
        report: Report,
        unreached: list[str],
        failure: Failure | None,
        held_back: dict[str, list[str]],
        in_full: bool,
    ) -> Outcome:
        job = self.job
        monitor = self.monitor
        report = replace(report, pages=pages_by_kind(), notes=[*report.notes, *self._notes(report, held_back)])
        status = _status(report, job.ram, unreached, failure)
        verdict, host_warning = wording.verdict_with_host(report, job.ram, monitor.host.site)
        outcome = Outcome(
            status,
            _memory(report),
            survey=self.changes.survey(report, monitor.samples_meet),
            checked=_checked(job, report),
            verdict=verdict,
            host_warning=host_warning,
            account=report.account(),
            unreached=unreached,
            guesses=list(monitor.guesses),
            opened=self.opened,
            report=report.to_dict(),
            held_back={**held_back, "barrier": self.held.barrier} if self.held else None,
            seconds=round(perf_counter() - self.began, 2),
            finished=time_of_day(),
        )
        if failure:
            # An error for want of a cut loop's results is only noise once the limit has been passed.
            is_noise = failure.lacks_results and status == "over_budget"
            outcome = replace(outcome, message=failure.message, errors="" if is_noise else failure.errors)
        if in_full and job.snapshot:
            outcome = replace(outcome, snapshot=monitor.snapshot(report))
        return outcome

    def _notes(self, report: Report, held_back: dict[str, list[str]]) -> list[str]:
        notes = [f"Phases seen: {', '.join(report.by_phase) or 'none'}.", *self.notes, *self.program.notes]
        notes += self.changes.notes()
        notes += wording.describe_held_back(held_back)
        if self.compiled.has_run:
            notes.append(NOTE)
        notes += wording.describe_host(report, self.monitor)
        if not report.usage:
            notes.append(_LEFT_OUT)
        return notes


def _status(report: Report, ram: int | None, unreached: list[str], failure: Failure | None) -> Status:
    passes_ram = ram is not None and report.peak_host_bytes > ram
    if report.stopped_in or passes_ram:
        return "over_budget"
    if unreached:
        return "incomplete"
    return "failed" if failure else "ok"


def _checked(job: Job, report: Report) -> Checked:
    return Checked(
        script=f"-m {job.script}" if job.module else shown_path(job.script),
        arguments=list(job.arguments),
        changes=list(job.changes),
        gpu=job.gpu,
        ram=job.ram,
        nproc=job.nproc,
        planned=report.planned,
    )


def _memory(report: Report) -> Memory:
    memory = Memory(
        tensors=report.peak_tensor_bytes,
        total=report.peak_tensor_bytes,
        limit=report.budget_bytes or 0,
        host=report.peak_host_bytes,
        by_owner=report.by_owner,
    )
    usage = report.usage
    if not usage:
        return memory
    return replace(memory, total=usage.total, margin=usage.margin, context=usage.parts.get("context", 0))
