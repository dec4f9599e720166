"""`plan=true`: the first and the costliest batches of a run, without their memory."""

import copy
import gc
import math
from bisect import bisect_left
from functools import cache
from typing import Any

import torch

from oomkit.config.build import build, build_task, task_package
from oomkit.config.tree import Config
from oomkit.data import DataModule
from oomkit.data.costliest import Pick, Picked, Reach, with_costliest
from oomkit.memory import MemoryCallback, Report, Trace
from oomkit.memory.analysis.advice import Advisor
from oomkit.memory.analysis.batch_size import largest_fitting
from oomkit.memory.cuda.machine import has_accelerator, own_card
from oomkit.memory.records.ledger import STEP, VALIDATION
from oomkit.memory.records.operators import dense_parts, tensors_in
from oomkit.memory.tracing.growth import ITERATIONS_TO_SEE_GROWTH
from oomkit.support.cards import Card
from oomkit.support.messages import InputError
from oomkit.support.sharding import PlannedPeers
from oomkit.support.system import free_memory
from oomkit.support.units import MiB, format_bytes
from oomkit.training.trainer import make_trainer

_LARGEST_TRIED = 16_384  # a batch's ids and lengths are real even in a plan, so the search has to end somewhere
_LARGE_BATCH = 64 * MiB
# Long samples get the same batches in every epoch, so the epochs past these differ only by chance.
_EPOCHS_SEARCHED, _SAMPLES_SEARCHED = 100, 2**21
_MICRO_BATCHES = "set or lower data.micro_batch_size, which keeps the whole batch's gradient and all its negatives"
_KEPT = ("precision", "gradient_clip_val", "gradient_clip_algorithm", "accumulate_grad_batches")


def plan(config: Config, data: DataModule) -> Report:
    report = _plan_once(config, data, ITERATIONS_TO_SEE_GROWTH)
    budget, given = report.budget_bytes or free_memory(), data.batch_size
    ceiling = _affordable(data, min(len(data.splits["train"]), max(_LARGEST_TRIED, given)))
    grows = any(finding.kind == "graph_growth" for finding in report.findings)

    def peak_at(batch_size: int) -> int:
        data.batch_size = batch_size
        return _plan_once(config, data, ITERATIONS_TO_SEE_GROWTH if grows else 2).needed_bytes

    largest = largest_fitting(peak_at, budget, min(given, ceiling), report.needed_bytes, ceiling)
    data.batch_size, report.extra["max_batch_size"] = given, largest
    where = "the budget" if report.budget_bytes else f"this machine's free memory ({format_bytes(budget)})"
    if report.usage:
        where = f"the {report.usage.card.name}"
    if largest is not None:
        report.notes.append(
            f"Largest data.batch_size that fits {where}: {largest:,}{' or more' * (largest == ceiling)}."
        )
    elif not any(note.startswith("No batch size") for note in report.notes):
        report.notes.append(f"No batch size fits {where}: even data.batch_size=1 needs more.")
    if report.needed_bytes > budget:
        advise_sharding(config, data, report, budget)
    elif (count := _shards(config)) > 1:
        report.notes.append(f"This is the memory of one of the {count} processes.")
    return report


def make_trace(config: Config, **options: Any) -> Trace:
    advisor = Advisor(own={"batch": _MICRO_BATCHES} if "micro_batch_size" in config["data"] else {})
    own_packages = "oomkit", task_package(config)  # whose lines a finding may name, even when they are installed
    return Trace(config["memory"]["budget"], own_packages=own_packages, advisor=advisor, **options)


def advise_sharding(config: Config, data: DataModule, report: Report, budget: int) -> None:
    """Say among how many processes the tables would fit, if the model can shard them."""
    if "sharded" not in config.get("model", {}):
        return

    @cache
    def peak_at(count: int) -> int:
        trainer = config["trainer"] | {"devices": count, "num_nodes": 1}
        return _plan_once(
            config | {"model": config["model"] | {"sharded": True}, "trainer": trainer}, data, 2
        ).needed_bytes

    try:
        count = 2
        while peak_at(count) > budget:
            if peak_at(2 * count) > max(0.95 * peak_at(count), budget):  # the tables are no longer what matters
                return
            count *= 2
    except InputError:  # this recipe cannot be sharded
        return
    count = bisect_left(range(count), True, lo=max(count // 2 + 1, 2), key=lambda count: peak_at(count) <= budget)
    report.extra["min_processes"] = count
    report.notes.append(
        f"With model.sharded=true it fits in {count} processes, each with that much memory of its own: one takes "
        f"{format_bytes(peak_at(count))}. Their number is trainer.devices times trainer.num_nodes."
    )


def _shards(config: Config) -> int:
    """Count the processes that share the tables. The cards that the run names need not be in this machine."""
    if not config.get("model", {}).get("sharded"):
        return 1
    devices = config["trainer"]["devices"]
    if str(devices) in ("auto", "-1"):
        devices = max(torch.cuda.device_count(), 1)
    elif isinstance(devices, str):
        devices = devices.strip(",").split(",") if "," in devices else int(devices)
    return (len(devices) if isinstance(devices, list) else devices) * config["trainer"]["num_nodes"]


def _affordable(data: DataModule, ceiling: int) -> int:
    """Return a lower end for the search where the batch itself grows as a square, as a heavy user's hits in it do."""
    data, before = copy.copy(data), math.inf
    while data.batch_size < ceiling:
        held = sum(tensor.nbytes for tensor in dense_parts(tensors_in(next(iter(data.train_dataloader())))))
        if held > max(3 * before, _LARGE_BATCH):
            return data.batch_size
        data.batch_size, before = 2 * data.batch_size, held
    return ceiling


def _plan_once(config: Config, data: DataModule, iterations: int) -> Report:
    given, data = config["trainer"], copy.copy(data)
    steps, batches = len(data.train_dataloader()), len(data.val_dataloader()) if "val" in data.splits else 0
    steps, batches = _limited(steps, given["limit_train_batches"]), _limited(batches, given["limit_val_batches"])
    total = steps * given["max_epochs"]
    if given["max_steps"] > 0:
        total = min(total, given["max_steps"] * given["accumulate_grad_batches"])
    planned = min(max(iterations, 2 * given["accumulate_grad_batches"]), total)
    on_device, gpu = _device(config)
    options = {name: given[name] for name in _KEPT} | {
        "accelerator": "cuda" if on_device else "cpu",
        "devices": 1,
        "logger": False,
        "limit_train_batches": min(planned, steps),
        "max_epochs": -(-planned // steps),
        "limit_val_batches": min(iterations, batches),
    }
    later = 0
    if picks := _training_picks(config, data, steps, total, planned):
        _serve(data, "train", picks)
        options, later = options | {"limit_train_batches": len(picks), "max_epochs": 1}, len(picks) - planned
    if batches and (picks := with_costliest([Reach(data.val_dataloader(), 0, batches)], iterations)):
        _serve(data, "val", picks)
        options["limit_val_batches"] = len(picks)
    if "test" in data.splits:
        tested = _limited(len(data.test_dataloader()), given.get("limit_test_batches"))
        if picks := with_costliest([Reach(data.test_dataloader(), 0, tested)], iterations):
            _serve(data, "test", picks)
        options["limit_test_batches"] = len(picks) or min(iterations, tested)

    gc.collect()  # a Trainer and its module refer to each other
    torch.manual_seed(config["seed"])
    trace = make_trace(config, plan=True, gpu=gpu, pretend=on_device)
    with trace:
        trace.iterations.totals = {STEP: total, VALIDATION: batches}
        callbacks = [*filter(None, build(config["callbacks"], "callbacks").values()), MemoryCallback(within=trace)]
        trainer, task = make_trainer(options, callbacks), build_task(config, data.assets)
        task.planned_peers = PlannedPeers(0, _shards(config))
        trainer.fit(task, data)
        if "test" in data.splits:
            task.zero_grad()
            trainer.strategy.optimizers, trainer.strategy.lr_scheduler_configs = [], []  # as a run frees them
            trainer.test(task, data, verbose=False)
        trace.iterations.skipped, trace.iterations.later_steps = planned < total or later > 0, later
    return trace.report


def _device(config: Config) -> tuple[bool, Card | str | None]:
    """Tell whether the run would take a device's path, and the card to hold it against.

    A budget alone counts tensors.
    """
    memory, accelerator = config["memory"], config["trainer"]["accelerator"]
    if memory["gpu"]:
        return True, memory["gpu"]
    on_device = has_accelerator() if accelerator == "auto" else accelerator != "cpu"
    return on_device, own_card() if on_device and memory["budget"] is None else None


def _training_picks(config: Config, data: DataModule, steps: int, total: int, planned: int) -> list[Pick]:
    """Return the first steps, and the costliest of all that the run would take, in any epoch, process or stage."""
    given, loader = config["trainer"], data.train_dataloader()
    several = given["devices"] != 1 or given["num_nodes"] > 1  # their steps reach further into an epoch
    epochs = min(-(-total // steps), max(_SAMPLES_SEARCHED // len(data.splits["train"]), planned), _EPOCHS_SEARCHED)
    reached = [
        Reach(loader, epoch, len(loader) if several else min(steps, total - epoch * steps)) for epoch in range(epochs)
    ]
    if config["refit"] and "refit" in data.splits and total == steps * given["max_epochs"]:
        (refit := copy.copy(data)).training_split = "refit"
        loader = refit.train_dataloader()
        reached.append(Reach(loader, 0, _limited(len(loader), None if several else given["limit_train_batches"])))
    # Until the optimizer's first step there is none of its state, so a batch before that proves nothing.
    return with_costliest(reached, planned, warm_up=given["accumulate_grad_batches"])


def _serve(data: DataModule, split: str, picks: list[Pick]) -> None:
    setattr(data, f"{split}_dataloader", lambda: Picked(picks))


def _limited(batches: int, limit: float | None) -> int:
    """Lightning's `limit_*_batches`: a count, or a share."""
    return batches if limit is None else min(batches, limit if isinstance(limit, int) else math.ceil(batches * limit))
