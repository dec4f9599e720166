"""Running a script under the tracer, in this process."""

import builtins
import os
import re
import sys
import traceback
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any, TypedDict

import torch
from torch.utils.data import dataloader

from oomkit.check import lightning
from oomkit.check.device import PretendedGPU
from oomkit.check.entry import Program, find_program
from oomkit.check.job import Job
from oomkit.check.loops import Enough, Loops
from oomkit.check.patching import Patches, after_import
from oomkit.check.remedies.apply import Changes
from oomkit.check.rewrite import HOOKS, Importer
from oomkit.check.sandbox.held import HeldBack
from oomkit.check.saving import HeldBackSaves
from oomkit.config.catalog import pages_by_kind
from oomkit.folder import FORMAT
from oomkit.memory import Trace
from oomkit.memory.report import Report
from oomkit.units import format_bytes

_NAMES_A_GPU = rb"""(?m)^[^#\n]*(\.cuda\(|["']cuda|accelerator\W+(gpu|auto))"""
_LEFT_OUT = (
    "Not counted: the CUDA context, the workspaces of cuDNN and cuBLAS, and fragmentation. Leave a margin for them."
)
_WHOLE = "The script names no GPU, so all of its tensors count."
_PRETENDED = (
    "The GPU is pretended. Multi-tensor optimizers, fused attention and dropout follow CUDA's choices; "
    "recurrent layers and autocast follow the CPU's."
)
_BARRIER = "This is probably no fault of the script's: a plan may not change your files, and oomkit stopped a write."
_HELD_BACK = {
    "written": "Writes held back",
    "deleted": "Deletions held back",
    "uploads": "Calls to the Hub held back",
    "stopped": "Stopped by the write barrier",
}
_MOST_LISTED = 8


class Outcome(TypedDict):
    json: dict[str, Any]
    text: str
    errors: str
    html: str
    survey: dict[str, Any]  # what a search for remedies needs to know


@dataclass
class _IncompleteReport(Report):
    """What was seen fits, but a part that may need more was not reached."""

    not_seen: list[str] = field(default_factory=list)

    @property
    def status(self) -> str:
        return "incomplete"

    @property
    def verdict(self) -> str:
        peak = format_bytes(self.peak_tensor_bytes)
        return f"Incomplete: what was seen needs {peak} of tensors. Not seen: {'; '.join(self.not_seen)}."


def run(
    script: str,
    arguments: Sequence[str],
    budget: int | None,
    html: bool = False,
    held: HeldBack | None = None,
    **options: Any,
) -> Outcome:
    """Plan the script if its writes are `held` back. Otherwise run it for real. `options` are a `Job`'s."""
    job, measure = Job(script, arguments, budget, html, **options), held is None
    program = find_program(job, plan=not measure)
    changes = Changes(job, program)
    began, trace = perf_counter(), Trace(budget, plan=not measure, own_packages=program.own_packages)
    loops, pretend = Loops(trace, cut=not measure), not (measure and torch.cuda.is_available())
    failure: BaseException | None = None
    notes = []
    try:
        with Patches() as patches:
            _prepare(patches, program, loops, pretend)
            if held:
                HeldBackSaves(held).install(patches)
            trace.tracer.expects_device = measure and bool(re.search(_NAMES_A_GPU, program.source()))
            patches.enter_context(trace)
            if pretend:
                PretendedGPU(trace.tracer).install(patches)
            changes.install(patches)
            program.start()
    except (Enough, torch.OutOfMemoryError) as error:
        failure = None if isinstance(error, Enough) or trace.tracer.overflow else error
    except SystemExit as error:
        failure = error if error.code else None
    except Exception as error:
        if loops.explains(error):
            notes.append(f"The script ended early, probably because its loops were cut short: {error!r}")
        else:
            failure = error

    loops.project()
    report = trace.report
    report.pages = pages_by_kind()
    report.notes += [f"Phases seen: {', '.join(report.by_phase) or 'none'}.", *notes]
    report.notes += [*program.notes, *changes.notes()]
    held_back = held.changes() | {"stopped": held.stopped(failure)} if held else {}
    report.notes += _describe(held_back)
    if not trace.tracer.has_device:
        report.notes.append(_WHOLE)
    elif pretend:
        report.notes.append(_PRETENDED)
    report.notes.append(_LEFT_OUT)

    message, errors, not_seen = None, "", list(program.not_seen)
    if held_back.get("stopped"):
        not_seen.append("what depends on a write that oomkit's barrier stopped")
        if failure:
            message = f"The script ended after oomkit's write barrier stopped a write: {failure}"
            errors = f"{_traceback(failure)}{_BARRIER}\n"
    elif failure:
        message = f"The script failed: {type(failure).__name__}: {failure}"
        errors = f"{_traceback(failure)}The script failed for a reason of its own, which is shown above.\n"
    if report.stopped_in:  # memory would have stopped it first
        status = report.status
    elif not_seen:
        report, status = _IncompleteReport(**vars(report), not_seen=not_seen), "incomplete"
    else:
        status = "failed" if failure else "ok"
    result: dict[str, Any] = {"status": status, "message": message, "not_seen": not_seen}
    result["seconds"] = round(perf_counter() - began, 2)
    result["held_back"] = held_back | {"barrier": held.barrier} if held else None
    return Outcome(
        json={"format": FORMAT} | report.to_dict() | result,
        text="" if status == "failed" else f"\n{report}\n",
        errors=errors,
        html=_page(program.name, report, result) if html else "",
        survey=changes.survey(report),
    )


def _describe(held_back: dict[str, list[str]]) -> list[str]:
    notes = []
    for kind, label in _HELD_BACK.items():
        if items := [item.removeprefix(f"{Path.cwd()}{os.sep}") for item in held_back.get(kind, [])]:
            more = f" and {len(items) - _MOST_LISTED:,} more" if len(items) > _MOST_LISTED else ""
            notes.append(f"{label}: {', '.join(items[:_MOST_LISTED])}{more}.")
    return notes


def _page(title: str, report: Report, result: dict[str, Any]) -> str:
    from oomkit.page import write_page

    with TemporaryDirectory() as folder:
        write_page(page := Path(folder, "report.html"), title, report, result)
        return page.read_text("utf-8")


def _prepare(patches: Patches, program: Program, loops: Loops, pretend: bool) -> None:
    """Set things up as `python script` would, with the hooks in place."""
    program.prepare(patches)
    for namespace in (builtins, program.main):  # a function's own globals go with it to another process
        setattr(namespace, HOOKS, loops)

    patch_trainer = partial(lightning.patch_trainer, patches=patches, loops=loops, pretend=pretend)
    patches.set(sys, "meta_path", [Importer(loops.trace.tracer.locator.is_users), *sys.meta_path])
    after_import(patches, dict.fromkeys(lightning.MODULES, patch_trainer))

    fetch = dataloader._SingleProcessDataLoaderIter._next_data

    def in_this_process(loader: Any) -> Any:  # workers would make their batches out of the tracer's sight
        vars(loader).update(num_workers=0, timeout=0, persistent_workers=False, pin_memory=False)
        return dataloader._SingleProcessDataLoaderIter(loader)

    def next_batch(batches: Any) -> Any:
        loops.on_batch()
        loops.trace.detector.fetching()
        return fetch(batches)

    patches.set(dataloader.DataLoader, "_get_iterator", in_this_process)
    patches.set(dataloader._SingleProcessDataLoaderIter, "_next_data", next_batch)
    patches.set(torch, "compile", lambda model=None, **_: (lambda later: later) if model is None else model)
    patches.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", ".*(pin_memory|does not have many workers|worker processes in total)")


def _traceback(error: BaseException) -> str:
    """From the script's first frame on, and without the tracer's."""
    summary = traceback.TracebackException.from_exception(error)
    own = str(Path(__file__).parent.parent)
    summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith(own)]
    return "".join(summary.format())
