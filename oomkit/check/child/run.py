"""Running a script under the tracer, in this process."""

import builtins
import io
import os
import random
import re
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np
import torch

from oomkit.check.child.changes.apply import Changes
from oomkit.check.child.changes.cut_graphs import CutGraphNeeded
from oomkit.check.child.compiled import NOTE, Compiled
from oomkit.check.child.entry import Program, find_program
from oomkit.check.child.failure import assign_blame
from oomkit.check.child.libraries import WITH_PLAIN_LOOPS, Context, install_adapters
from oomkit.check.child.loops.hooks import Hooks
from oomkit.check.child.loops.optimizers import Optimizers
from oomkit.check.child.loops.rewrite import HOOKS, Importer
from oomkit.check.child.loops.truncation import Loops, StopPlan
from oomkit.check.child.monitor import TraceController
from oomkit.check.child.sandbox.held import HeldBack
from oomkit.check.child.sandbox.journal import FLAG_ADVICE
from oomkit.check.child.saving import HeldBackSaves
from oomkit.check.child.script import Script
from oomkit.check.job import Job
from oomkit.check.outcome import Outcome
from oomkit.memory import internals
from oomkit.memory.analysis.report import Report
from oomkit.memory.cuda.machine import has_cuda
from oomkit.support.patches import Patches, passes_through
from oomkit.support.resources import pages_by_kind
from oomkit.support.units import format_bytes

_NAMES_A_GPU = rb"""(?m)^[^#\n]*(\.cuda\(|["']cuda|accelerator\W+(gpu|auto)|\b(Trainer|Accelerator|Fabric)\()"""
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


def run(job: Job, held: HeldBack | None = None) -> Outcome:
    """Plan the script if its writes are `held` back. Otherwise run it for real."""
    measure = held is None
    program = find_program(job, plan=not measure)
    began, pretend = perf_counter(), not (measure and has_cuda())
    monitor = TraceController(
        job.budget, job.gpu, plan=not measure, pretend=pretend, own_packages=program.own_packages, lowest=job.lowest
    )
    loops = Loops(monitor, Optimizers(monitor), cut=not measure)
    hooks, source, notes = Hooks(loops), Script(monitor.locator), list[str]()
    compiled, advice = Compiled(monitor), dict[str, str]()
    changes = Changes(job, source, for_real=measure)
    error: BaseException | None = None
    opened: list[str] = []
    try:
        with Patches() as patches:
            _prepare(patches, program, hooks, loops)
            _notice_opening(patches, job.replaced, opened)
            if held:
                HeldBackSaves(held).install(patches)
            monitor.start(patches, expects_device=measure and bool(re.search(_NAMES_A_GPU, program.source())))
            install_adapters(Context(patches, loops, pretend, job.nproc, notes, advice))
            compiled.install(patches, plan=not measure)
            source.install(patches)
            changes.install(patches)
            program.start()
    except StopPlan:
        pass
    except CutGraphNeeded as needed:
        loops.not_seen[str(needed)] = None
    except SystemExit as stop:
        error = stop if stop.code else None
    except Exception as raised:
        error = raised

    report = monitor.report(source.settings(), advice)
    if report.stopped_in and not report.planned:  # it was the budget that raised
        error = None
    held_back = held.changes() | {"stopped": held.stopped(error)} if held else {}
    steered, write_stopped = bool(loops.kinds_cut or hooks.forced), bool(held_back.get("stopped"))
    failure = (
        assign_blame(error, monitor.locator, steered, write_stopped, bool(held and held.may_explain(error)))
        if error
        else None
    )
    loops.check_joined_results()
    not_seen = [*program.not_seen, *loops.not_seen]
    if write_stopped:
        not_seen.append("what depends on a write that oomkit's barrier stopped")
    if failure and failure.not_seen:
        not_seen.append(failure.not_seen)
    elif failure:
        not_seen = not_seen if write_stopped else list(program.not_seen)
    elif loops.kinds_cut:
        not_seen += loops.optimizers.not_seen()

    report.pages = pages_by_kind()
    report.notes += [f"Phases seen: {', '.join(report.by_phase) or 'none'}.", *notes, *program.notes]
    report.notes += [*changes.notes(), *_describe(held_back)]
    report.notes += [NOTE] * compiled.has_run
    if not monitor.used_device:
        report.notes.append(_WHOLE)
    if not report.usage:
        report.notes.append(_LEFT_OUT)
    if report.stopped_in:  # memory would have stopped it first
        status = report.status
        report.notes += [f"Not seen, so it may need more: {'; '.join(not_seen)}."] if not_seen else []
    elif not_seen:
        report, status = _IncompleteReport(**vars(report), not_seen=not_seen), "incomplete"
    else:
        status = "failed" if failure else "ok"
    outcome = Outcome(
        status,
        report.to_dict(),
        changes.survey(report),
        failure.message if failure else None,
        not_seen,
        held_back | {"barrier": held.barrier} if held else None,
        seconds=round(perf_counter() - began, 2),
        text="" if status == "failed" else f"\n{report}\n",
        errors=failure.errors if failure else "",
        opened=opened,
        rests_on_a_guess=monitor.rests_on_a_guess,
    )
    return replace(outcome, html=_page(program.name, report, outcome.to_json())) if job.html else outcome


def _describe(held_back: dict[str, list[str]]) -> list[str]:
    notes = []
    for kind, label in _HELD_BACK.items():
        if items := [item.removeprefix(f"{Path.cwd()}{os.sep}") for item in held_back.get(kind, [])]:
            more = f" and {len(items) - _MAX_LISTED:,} more" if len(items) > _MAX_LISTED else ""
            notes.append(f"{label}: {', '.join(items[:_MAX_LISTED])}{more}.")
    return notes + [FLAG_ADVICE] * bool(held_back.get("network") or held_back.get("processes"))


def _page(title: str, report: Report, result: dict[str, Any]) -> str:
    from oomkit.report import write_page

    with TemporaryDirectory() as folder:
        write_page(page := Path(folder, "report.html"), title, report, result)
        return page.read_text("utf-8")


def _notice_opening(patches: Patches, paths: Sequence[str], opened: list[str]) -> None:
    real = builtins.open

    @passes_through
    def noticing(file: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, str | os.PathLike) and os.path.realpath(file) in paths:
            opened.append(os.path.realpath(file))
        return real(file, *args, **kwargs)

    for owner in (builtins, io) if paths else ():
        patches.set(owner, "open", noticing)


def _prepare(patches: Patches, program: Program, hooks: Hooks, loops: Loops) -> None:
    """Set things up as `python script` would, with the hooks in place."""
    program.prepare(patches)
    for namespace in (builtins, program.main):  # a function's own globals go with it to another process
        setattr(namespace, HOOKS, hooks)
    is_users = loops.monitor.locator.is_users
    importer = Importer(lambda file, module: module.startswith(WITH_PLAIN_LOOPS) or is_users(file, module))
    patches.set(sys, "meta_path", [importer, *sys.meta_path])
    loops.optimizers.install(patches)
    internals.load_in_this_process(patches, loops.get_batch)  # workers would be out of the tracer's sight
    patches.set_variables(HF_DEACTIVATE_ASYNC_LOAD="1")  # threads would race for the peak
    patches.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", ".*(pin_memory|does not have many workers|worker processes in total)")
    if loops.cut:
        patches.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # a plan's operations are small, and on a busy machine threads spin for each other
        loops.rest.probes.install(patches)
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
