"""`plan=true`: the first steps and validation batches of a run, without their memory."""

import gc
import math

import torch

from oomkit.config.build import build, build_task, own_packages
from oomkit.config.tree import Config
from oomkit.data import DataModule
from oomkit.memory import MemoryCallback, Report, Trace
from oomkit.memory.batch_size import largest_fitting
from oomkit.memory.growth import ROUNDS_TO_SEE_GROWTH
from oomkit.memory.ledger import STEP, VALIDATION
from oomkit.memory.machine import free_memory
from oomkit.training.fit import make_trainer
from oomkit.units import format_bytes

_LARGEST_TRIED = 16_384  # a batch's ids and lengths are real even in a plan, so the search has to end somewhere
_KEPT = ("precision", "gradient_clip_val", "gradient_clip_algorithm", "accumulate_grad_batches")


def plan(config: Config, data: DataModule) -> Report:
    report = _plan_once(config, data, ROUNDS_TO_SEE_GROWTH)
    budget, given = report.budget_bytes or free_memory(), data.batch_size
    ceiling = min(len(data.splits["train"]), max(_LARGEST_TRIED, given))
    grows = any(finding.kind == "graph_growth" for finding in report.findings)

    def peak_at(batch_size: int) -> int:
        data.batch_size = batch_size
        return _plan_once(config, data, ROUNDS_TO_SEE_GROWTH if grows else 2).peak_tensor_bytes

    largest = largest_fitting(peak_at, budget, min(given, ceiling), report.peak_tensor_bytes, ceiling)
    data.batch_size, report.extra["max_batch_size"] = given, largest
    where = "the budget" if report.budget_bytes else f"this machine's free memory ({format_bytes(budget)})"
    if largest is not None:
        report.notes.append(
            f"Largest data.batch_size that fits {where}: {largest:,}{' or more' * (largest == ceiling)}."
        )
    elif not any(note.startswith("No batch size") for note in report.notes):
        report.notes.append(f"No batch size fits {where}: even data.batch_size=1 needs more.")
    return report


def _plan_once(config: Config, data: DataModule, rounds: int) -> Report:
    given = config["trainer"]
    steps, batches = len(data.train_dataloader()), len(data.val_dataloader()) if "val" in data.splits else 0
    steps, batches = _limited(steps, given["limit_train_batches"]), _limited(batches, given["limit_val_batches"])
    total = steps * given["max_epochs"]
    if given["max_steps"] > 0:
        total = min(total, given["max_steps"] * given["accumulate_grad_batches"])
    planned = min(max(rounds, 2 * given["accumulate_grad_batches"]), total)
    options = {name: given[name] for name in _KEPT} | {
        "accelerator": "cpu",
        "logger": False,
        "limit_train_batches": min(planned, steps),
        "max_epochs": -(-planned // steps),
        "limit_val_batches": min(rounds, batches),
    }
    gc.collect()  # a Trainer and its module refer to each other
    torch.manual_seed(config["seed"])
    with Trace(config["memory"]["budget"], plan=True, own_packages=own_packages(config)) as trace:
        trace.total_rounds, trace.skipped = {STEP: total, VALIDATION: batches}, planned < total
        callbacks = [*build(config["callbacks"], "callbacks").values(), MemoryCallback(within=trace)]
        make_trainer(options, callbacks).fit(build_task(config, data.assets), data)
    return trace.report


def _limited(batches: int, limit: float | None) -> int:
    """Lightning's `limit_*_batches`: a count, or a share."""
    return batches if limit is None else min(batches, limit if isinstance(limit, int) else math.ceil(batches * limit))
