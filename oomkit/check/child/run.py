"""Running a script under the tracer, in this process."""

import builtins
import io
import os
import random
import sys
import warnings
from collections.abc import Sequence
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
from oomkit.check.child.loops.optimizers import Optimizers
from oomkit.check.child.loops.rewrite import HOOKS, Importer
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
    """Plan the script if its writes are `held` back, with `interim` reports for a parent. Otherwise run it for real."""
    plan = held is not None
    program, pretend = find_program(job, plan), plan or not has_cuda()
    monitor = TraceController(
        job.budget, job.gpu, plan=plan, pretend=pretend, own_packages=program.own_packages, lowest=job.lowest
    )
    loops = Loops(monitor, Optimizers(monitor), cut=plan, whole=[Site(*site) for site in job.whole])
    hooks, script, compiled = Hooks(loops), Script(monitor), Compiled(monitor)
    changes = Changes(job, script, for_real=not plan)
    evidence = Evidence(job, program, loops, hooks, script, changes, compiled, held)
    try:
        with Patches() as patches:
            _prepare(patches, program, hooks, loops, job.followed)
            _notice_opening(patches, job.replaced, evidence.opened)
            if held:
                HeldBackSaves(held).install(patches)
                keep_downloads(patches, held, torch.hub, *internals.HUB_DOWNLOADS)
                monitor.observers.append(loops.unfollowed.look)
            monitor.start(patches, expects_device=not plan and program.names_a_gpu)
            install_adapters(Context(patches, loops, pretend, job.nproc, evidence.notes, evidence.advice))
            compiled.install(patches, plan)
            script.install(patches)
            changes.install(patches)
            if held:
                loops.rest.probes.install(patches)  # around the changes, so that it sees whole batches
            if held and interim:
                reports = InterimReports(held.scratch, evidence.so_far)
                monitor.observers.append(lambda: reports.update(monitor.peak_bytes, monitor.over_budget))
                reports.start()
            program.start()
    except (StopPlan, NotExact):
        pass
    except SystemExit as stop:
        return evidence.outcome(stop if stop.code else None, has_left=True)
    except Exception as error:
        return evidence.outcome(error)
    return evidence.outcome(None)


def _notice_opening(patches: Patches, paths: Sequence[str], opened: list[str]) -> None:
    real = builtins.open

    @passes_through
    def noticing(file: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, str | os.PathLike) and os.path.realpath(file) in paths:
            opened.append(os.path.realpath(file))
        return real(file, *args, **kwargs)

    for owner in (builtins, io) if paths else ():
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
