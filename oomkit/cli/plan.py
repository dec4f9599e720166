"""`plan=true`: the first and the costliest batches of a run, without their memory."""

import copy
import gc
import math
from bisect import bisect_left
from functools import cache
from typing import Any, NamedTuple

import torch

from oomkit.config.build import build_callbacks, build_task, task_package
from oomkit.config.tree import Config
from oomkit.data import DataModule
from oomkit.data.costliest import Pick, Picked, Reach, with_costliest
from oomkit.memory import MemoryCallback, Report, Trace
from oomkit.memory.analysis.advice import Advisor
from oomkit.memory.analysis.batch_size import largest_fitting
from oomkit.memory.analysis.report import NO_BATCH_FITS
from oomkit.memory.cuda.machine import has_accelerator, own_card
from oomkit.memory.records.ledger import STEP, VALIDATION
from oomkit.memory.records.operators import dense_parts, tensors_in
from oomkit.memory.tracing.growth import ITERATIONS_TO_SEE_GROWTH
from oomkit.support.cards import Card
from oomkit.support.messages import InputError
from oomkit.support.sharding import PlannedPeers
from oomkit.support.system import free_memory
from oomkit.support.units import MiB, format_bytes
from oomkit.training.trainer import free_training_state, make_trainer

_LARGEST_TRIED = 16_384  # a batch's ids and lengths are real even in a plan, so the search has to end somewhere
_LARGE_BATCH = 64 * MiB
# Long samples get the same batches in every epoch, so the epochs past these differ only by chance.
_EPOCHS_SEARCHED = 100
_SAMPLES_SEARCHED = 2**21
_MICRO_BATCHES = "set or lower data.micro_batch_size, which keeps the whole batch's gradient and all its negatives"
_KEPT = ("precision", "gradient_clip_val", "gradient_clip_algorithm", "accumulate_grad_batches")


def plan(config: Config, data: DataModule) -> Report:
    """Predict the run's memory, and search for the largest batch size that fits."""
    report = _plan_once(config, data, ITERATIONS_TO_SEE_GROWTH)
    budget = report.budget_bytes or free_memory()
    _advise_batch_size(config, data, report, budget)
    if report.needed_bytes > budget:
        advise_sharding(config, data, report, budget)
    elif _shards(config) > 1:
        report.notes.append(f"This is the memory of one of the {_shards(config)} processes.")
    return report


def _advise_batch_size(config: Config, data: DataModule, report: Report, budget: int) -> None:
    given = data.batch_size
    ceiling = min(len(data.splits["train"]), max(_LARGEST_TRIED, given))
    ceiling = _capped_for_collation(data, ceiling)
    grows = any(finding.kind == "graph_growth" for finding in report.findings)
    iterations = ITERATIONS_TO_SEE_GROWTH if grows else 2

    def peak_at(batch_size: int) -> int:
        data.batch_size = batch_size
        return _plan_once(config, data, iterations).needed_bytes

    largest = largest_fitting(peak_at, budget, min(given, ceiling), report.needed_bytes, ceiling)
    data.batch_size = given
    report.extra["max_batch_size"] = largest

    limit = _limit_in_words(report, budget)
    if largest is not None:
        or_more = " or more" if largest == ceiling else ""
        report.notes.append(f"Largest data.batch_size that fits {limit}: {largest:,}{or_more}.")
    elif not any(note.startswith(NO_BATCH_FITS) for note in report.notes):
        report.notes.append(f"{NO_BATCH_FITS} {limit}: even data.batch_size=1 needs more.")


def _limit_in_words(report: Report, budget: int) -> str:
    if report.usage:
        return f"the {report.usage.card.name}"
    if report.budget_bytes:
        return "the budget"
    return f"this machine's free memory ({format_bytes(budget)})"


def make_trace(config: Config, **options: Any) -> Trace:
    """Return a trace with the config's budget, whose advice names the case's own settings."""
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
        model = config["model"] | {"sharded": True}
        return _plan_once(config | {"model": model, "trainer": trainer}, data, 2).needed_bytes

    try:
        count = 2
        while peak_at(count) > budget:
            if peak_at(2 * count) > max(0.95 * peak_at(count), budget):  # the tables are no longer what matters
                return
            count *= 2
    except InputError:  # this recipe cannot be sharded
        return
    fewest_untried = max(count // 2 + 1, 2)
    count = bisect_left(range(count), True, lo=fewest_untried, key=lambda count: peak_at(count) <= budget)
    report.extra["min_processes"] = count
    report.notes.append(
        f"With model.sharded=true it fits in {count} processes, each with that much memory of its own: one takes "
        f"{format_bytes(peak_at(count))}. Their number is trainer.devices times trainer.num_nodes."
    )


def _shards(config: Config) -> int:
    """Count the processes that share the tables. The cards that the run names need not be in this machine."""
    if not config.get("model", {}).get("sharded"):
        return 1
    return _device_count(config["trainer"]["devices"]) * config["trainer"]["num_nodes"]


def _device_count(devices: int | str | list[int]) -> int:
    """Count the devices of any form that Lightning takes: `auto`, 2, "2", "0,1" or [0, 1]."""
    if str(devices) in ("auto", "-1"):
        return max(torch.cuda.device_count(), 1)
    if isinstance(devices, list):
        return len(devices)
    if isinstance(devices, str) and "," in devices:
        return len(devices.strip(",").split(","))
    return int(devices)


def _capped_for_collation(data: DataModule, ceiling: int) -> int:
    """Cap the batch search when collation is quadratic, as it is for a heavy user's hits within a batch."""
    data = copy.copy(data)
    previous_bytes = math.inf
    while data.batch_size < ceiling:
        batch_bytes = _first_batch_bytes(data)
        if batch_bytes > max(3 * previous_bytes, _LARGE_BATCH):  # for twice as many samples
            return data.batch_size
        previous_bytes = batch_bytes
        data.batch_size *= 2
    return ceiling


def _first_batch_bytes(data: DataModule) -> int:
    batch = next(iter(data.train_dataloader()))
    return sum(tensor.nbytes for tensor in dense_parts(tensors_in(batch)))


class _Length(NamedTuple):
    """How many batches the real run would take, and how many of them the plan does."""

    epoch: int  # training batches in an epoch
    total: int  # and in the whole run
    planned: int
    validation: int  # batches in a validation


def _length_of(given: Config, data: DataModule, iterations: int) -> _Length:
    """Apply the limits of the `given` Trainer settings. A plan takes at least two steps of the optimizer."""
    epoch = _limited(len(data.train_dataloader()), given["limit_train_batches"])
    validation = 0
    if "val" in data.splits:
        validation = _limited(len(data.val_dataloader()), given["limit_val_batches"])
    total = epoch * given["max_epochs"]
    if given["max_steps"] > 0:
        total = min(total, given["max_steps"] * given["accumulate_grad_batches"])
    planned = min(max(iterations, 2 * given["accumulate_grad_batches"]), total)
    return _Length(epoch, total, planned, validation)


def _plan_once(config: Config, data: DataModule, iterations: int) -> Report:
    """Dry-run the first `iterations` of each loop, and any costlier batch that the run would reach."""
    given = config["trainer"]
    data = copy.copy(data)  # its loaders are replaced below
    length = _length_of(given, data, iterations)
    on_device, gpu = _device(config)
    options = {name: given[name] for name in _KEPT} | {
        "accelerator": "cuda" if on_device else "cpu",
        "devices": 1,
        "logger": False,
        "limit_train_batches": min(length.planned, length.epoch),
        "max_epochs": math.ceil(length.planned / length.epoch),
        "limit_val_batches": 0,
    }
    later_steps = 0
    if picks := _training_picks(config, data, length):
        _serve(data, "train", picks)
        options |= {"limit_train_batches": len(picks), "max_epochs": 1}
        later_steps = len(picks) - length.planned
    if length.validation:
        options["limit_val_batches"] = _serve_held_out(data, "val", length.validation, iterations)
    if "test" in data.splits:
        tested = _limited(len(data.test_dataloader()), given.get("limit_test_batches"))
        options["limit_test_batches"] = _serve_held_out(data, "test", tested, iterations)

    gc.collect()  # a Trainer and its module refer to each other
    torch.manual_seed(config["seed"])
    trace = make_trace(config, plan=True, gpu=gpu, pretend=on_device)
    with trace:
        trace.iterations.totals = {STEP: length.total, VALIDATION: length.validation}
        trainer = make_trainer(options, [*build_callbacks(config), MemoryCallback(within=trace)])
        task = build_task(config, data.assets)
        task.planned_peers = PlannedPeers(0, _shards(config))
        trainer.fit(task, data)
        if "test" in data.splits:
            free_training_state(trainer, task)  # as a run does
            trainer.test(task, data, verbose=False)
        trace.iterations.skipped = length.planned < length.total or later_steps > 0
        trace.iterations.later_steps = later_steps
    return trace.report


def _device(config: Config) -> tuple[bool, Card | str | None]:
    """Tell whether the run would take a device's path, and the card to hold it against.

    A budget alone counts tensors.
    """
    memory = config["memory"]
    if memory["gpu"]:
        return True, memory["gpu"]
    accelerator = config["trainer"]["accelerator"]
    on_device = has_accelerator() if accelerator == "auto" else accelerator != "cpu"
    if on_device and memory["budget"] is None:
        return True, own_card()
    return on_device, None


def _training_picks(config: Config, data: DataModule, length: _Length) -> list[Pick]:
    """Return the first steps, and the costliest of all that the run would take, in any epoch, process or stage."""
    given = config["trainer"]
    several = given["devices"] != 1 or given["num_nodes"] > 1  # their steps reach further into an epoch
    loader = data.train_dataloader()
    affordable_epochs = max(_SAMPLES_SEARCHED // len(data.splits["train"]), length.planned)
    epochs = min(math.ceil(length.total / length.epoch), affordable_epochs, _EPOCHS_SEARCHED)
    reached = []
    for epoch in range(epochs):
        left = length.total - epoch * length.epoch
        batches = len(loader) if several else min(length.epoch, left)
        reached.append(Reach(loader, epoch, batches))

    runs_all_epochs = length.total == length.epoch * given["max_epochs"]
    if config["refit"] and "refit" in data.splits and runs_all_epochs:
        refit = copy.copy(data)
        refit.training_split = "refit"
        loader = refit.train_dataloader()
        limit = None if several else given["limit_train_batches"]
        reached.append(Reach(loader, 0, _limited(len(loader), limit)))
    # Until the optimizer's first step there is none of its state, so a batch before that proves nothing.
    return with_costliest(reached, length.planned, warm_up=given["accumulate_grad_batches"])


def _serve_held_out(data: DataModule, split: str, batches: int, iterations: int) -> int:
    """Serve a held-out split's first batches and the costliest of its `batches`, and return how many those are."""
    loader = getattr(data, f"{split}_dataloader")()
    picks = with_costliest([Reach(loader, 0, batches)], iterations)
    if not picks:
        return min(iterations, batches)
    _serve(data, split, picks)
    return len(picks)


def _serve(data: DataModule, split: str, picks: list[Pick]) -> None:
    setattr(data, f"{split}_dataloader", lambda: Picked(picks))


def _limited(batches: int, limit: float | None) -> int:
    """Apply one of Lightning's `limit_*_batches`: a count, or a share."""
    if limit is None:
        return batches
    if isinstance(limit, int):
        return min(batches, limit)
    return min(batches, math.ceil(batches * limit))
