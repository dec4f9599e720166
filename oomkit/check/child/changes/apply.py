"""In the script's process: applying a job's changes, and handing back what a search needs to know."""

import os
from textwrap import shorten

from oomkit.check.catalog import CHANGES
from oomkit.check.child.changes.change import Change
from oomkit.check.child.changes.checkpointing import Checkpointing
from oomkit.check.child.changes.chunked_loss import ChunkedLoss
from oomkit.check.child.changes.forward import Bf16, Offload
from oomkit.check.child.changes.micro_batches import MicroBatches
from oomkit.check.child.changes.no_grad import NoGrad
from oomkit.check.child.changes.optimizers import Adafactor, Adam8bit, SingleTensorStep
from oomkit.check.child.script import Script
from oomkit.check.job import Job
from oomkit.check.outcome import Survey
from oomkit.memory.analysis.report import Report, where
from oomkit.memory.records.sites import Site
from oomkit.support.patches import Patches

_ALLOCATOR, _EXPANDABLE = "PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True"
_ALTER_THE_GRAPH = "no_grad", "chunked_loss", "checkpointing", "micro_batches", "offload"


class ExpandableSegments(Change):
    """CUDA's allocator maps pages into one growing segment, so that free memory is not cut into pieces."""

    def install(self, patches: Patches) -> None:
        before = os.environ.get(_ALLOCATOR)
        if _EXPANDABLE in (before or ""):
            return
        setting = f"{before},{_EXPANDABLE}" if before else _EXPANDABLE
        self._edits[Site("", 0)] = f"start the script with `{_ALLOCATOR}={setting}` in its environment"
        if self.applied:
            os.environ[_ALLOCATOR] = setting


class Changes:
    """A job that neither applies a change nor asks for a survey runs untouched."""

    def __init__(self, job: Job, script: Script, for_real: bool) -> None:
        self._job, self._script = job, script
        self._failures: dict[str, str] = {}  # by the changes under which the script has raised
        self._no_grad = NoGrad(script, "no_grad" in job.changes, for_real, job.unused_graphs)
        kinds: dict[str, type[Change]] = {
            "expandable_segments": ExpandableSegments,
            "single_tensor_step": SingleTensorStep,
            "adafactor": Adafactor,
            "adam_8bit": Adam8bit,
            "chunked_loss": ChunkedLoss,
            "micro_batches": MicroBatches,
            "checkpointing": Checkpointing,
            "offload": Offload,
            "bf16": Bf16,
        }
        # Each wraps those before it. So a checkpoint's input is offloaded, and no_grad leaves nothing for either.
        changes = {name: kind(script, name in job.changes, for_real) for name, kind in kinds.items()}
        changes["no_grad"] = self._no_grad
        self._changes = {name: change for name, change in changes.items() if change.applied or job.survey}

    def install(self, patches: Patches) -> None:
        """Call it last, just before the program starts."""
        for change in self._changes.values():
            change.install(patches)

    def notes(self) -> list[str]:
        notes = []
        for name in self._job.changes:
            how, refusal = self._how(name), self._changes[name].refusal
            if self._changes[name].has_stopped:
                continue
            if how:
                notes.append(f"Applied from outside, {name}: {' '.join(how)} The price: {CHANGES[name].price}.")
            if refusal:
                notes.append(f"{name} was not applied{' everywhere' if how else ''}: {refusal}.")
            elif not how:
                notes.append(f"{name} found nothing to change in this script.")
        return notes

    def may_have_caused(self, error: BaseException) -> str | None:
        """Name the changes in use, if this is an error that torch raises at a graph or a layout that they alter."""
        in_use = ",".join(name for name in self._job.changes if name in _ALTER_THE_GRAPH and self._how(name))
        if not in_use or not isinstance(error, RuntimeError):
            return None
        self._failures[in_use] = f"the script then raises {type(error).__name__}: {shorten(str(error), 160)}"
        return in_use

    def not_seen(self) -> list[str]:
        return [
            f"the rest of the run, as {name} would not be exact: {change.refusal}. The run was stopped before that "
            f"could change a result. Run it without {name}"
            for name, change in self._changes.items()
            if change.has_stopped
        ]

    def _how(self, name: str) -> list[str]:
        if self._changes[name].has_stopped:
            return []
        edits = sorted(self._changes[name].edits().items())
        return [f"At {where(*site)}, {edit}." if site.file else f"{edit[0].upper()}{edit[1:]}." for site, edit in edits]

    def survey(self, report: Report, samples_meet: bool) -> Survey:
        moments = [(point.phase, point.by_owner) for point in report.timeline]
        if report.by_phase:  # with the growth that was projected, and so is in no timeline
            moments.append((max(report.by_phase, key=report.by_phase.__getitem__), report.by_owner))
        accumulation = self._script.setting("accumulation")
        return Survey(
            {name: how for name in self._changes if name not in self._failures and (how := self._how(name))},
            self._no_grad.unused(),
            {name: change.refusal for name, change in self._changes.items() if change.refusal} | self._failures,
            moments,
            any(finding.like_a_case for finding in report.findings[:1]),
            f"`{accumulation.text}` at {where(*accumulation.site)}" if accumulation else None,
            samples_meet,
        )
