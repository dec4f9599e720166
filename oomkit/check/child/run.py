"""Running a script under the tracer, in this process."""

import builtins
import io
import os
import random
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from oomkit.check.child.changes.apply import Changes
from oomkit.check.child.changes.change import NotExact
from oomkit.check.child.compiled import Compiled
from oomkit.check.child.entry import Program, find_program
from oomkit.check.child.interim import InterimReports
from oomkit.check.child.libraries import Context, install_adapters
from oomkit.check.child.loops.hooks import Hooks
from oomkit.check.child.loops.importer import Importer
from oomkit.check.child.loops.optimizers import Optimizers
from oomkit.check.child.loops.rewrite import HOOKS
from oomkit.check.child.loops.truncation import Loops
from oomkit.check.child.loops.unfollowed import StopPlan
from oomkit.check.child.monitor import TraceController
from oomkit.check.child.sandbox.held import HeldBack
from oomkit.check.child.sandbox.hub import keep_downloads
from oomkit.check.child.saving import HeldBackSaves
from oomkit.check.child.script import Script
from oomkit.check.child.verdict import Evidence
from oomkit.check.job import Job
from oomkit.check.outcome import Outcome
from oomkit.memory import internals
from oomkit.memory.cuda.machine import has_cuda
from oomkit.memory.records.sites import Site
from oomkit.support.patches import Patches, passes_through


def run(job: Job, held: HeldBack | None = None, interim: bool = False) -> Outcome:
    """Run the job's script, and judge it.

    Args:
        job: The script, and what to check it against.
        held: The sandbox's account of side effects. With one the run is a plan, and without one it is real.
        interim: Whether a plan writes reports for its parent as it goes.
    """
    plan = held is not None
    pretend = plan or not has_cuda()
    evidence = _assemble(job, held, pretend)
    try:
        with Patches() as patches:
            _install(patches, evidence, pretend)
            if held and interim:
                _report_as_it_goes(evidence, held.scratch)
            evidence.program.start()
    except (StopPlan, NotExact):
        pass
    except SystemExit as stop:
        return evidence.outcome(stop if stop.code else None, has_exited=True)
    except Exception as error:
        return evidence.outcome(error)
    return evidence.outcome(None)


def _assemble(job: Job, held: HeldBack | None, pretend: bool) -> Evidence:
    """Make the parts of a check. Nothing is patched yet."""
    plan = held is not None
    program = find_program(job, plan)
    monitor = TraceController(
        job.budget, job.gpu, plan=plan, pretend=pretend, own_packages=program.own_packages, lowest=job.lowest
    )
    loops = Loops(monitor, Optimizers(monitor), cut=plan, whole=[Site(*site) for site in job.whole])
    script = Script(monitor)
    changes = Changes(job, script, for_real=not plan)
    return Evidence(job, program, monitor, loops, Hooks(loops), script, changes, Compiled(monitor), held)


def _install(patches: Patches, parts: Evidence, pretend: bool) -> None:
    """Put every patch in place. Each wraps those before it, so the order matters."""
    job = parts.job
    held = parts.held
    plan = held is not None
    _prepare(patches, parts.program, parts.hooks, parts.loops, job.followed)
    if job.replaced:
        _notice_opening(patches, job.replaced, parts.opened)
    if held:
        HeldBackSaves(held).install(patches)
        keep_downloads(patches, held, torch.hub, *internals.HUB_DOWNLOADS)
        parts.monitor.observers.append(parts.loops.unfollowed.look)
    parts.monitor.start(patches, expects_device=not plan and parts.program.names_a_gpu)
    install_adapters(Context(patches, parts.loops, pretend, job.nproc, parts.notes, parts.advice))
    parts.compiled.install(patches, plan)
    parts.script.install(patches)
    parts.changes.install(patches)
    if plan:
        parts.loops.later_batches.probes.install(patches)  # around the changes, so that it sees whole batches


def _report_as_it_goes(evidence: Evidence, scratch: Path) -> None:
    monitor = evidence.monitor
    reports = InterimReports(scratch, evidence.so_far)
    monitor.observers.append(lambda: reports.update(monitor.peak_bytes, monitor.over_budget))
    reports.start()


def _notice_opening(patches: Patches, paths: Sequence[str], opened: list[str]) -> None:
    """Add each of these `paths` to `opened` when the script opens it, so that no report replaces one of its inputs."""
    real = builtins.open

    @passes_through
    def noticing(file: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, str | os.PathLike) and os.path.realpath(file) in paths:
            opened.append(os.path.realpath(file))
        return real(file, *args, **kwargs)

    for owner in (builtins, io):
        patches.set(owner, "open", noticing)


def _prepare(patches: Patches, program: Program, hooks: Hooks, loops: Loops, followed: Sequence[str]) -> None:
    """Set things up as `python script` would, with the hooks in place."""
    program.prepare(patches)
    for namespace in (builtins, program.main):  # a function's own globals go with it to another process
        setattr(namespace, HOOKS, hooks)
    importer = Importer(loops.monitor.locator.is_users, followed)
    patches.set(sys, "meta_path", [importer, *sys.meta_path])
    loops.optimizers.install(patches)
    internals.load_in_this_process(patches, loops.get_batch)  # workers would be out of the tracer's sight
    patches.set_variables(HF_DEACTIVATE_ASYNC_LOAD="1")  # threads would race for the peak
    patches.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", ".*(pin_memory|does not have many workers|worker processes in total)")
    if loops.cut:
        patches.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # a plan's operations are small, and on a busy machine threads spin for each other
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
