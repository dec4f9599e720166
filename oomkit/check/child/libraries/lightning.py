"""Lightning and Fabric: one process on the pretended GPU. In a plan, loops are cut and checkpoints are stand-ins."""

import math
from collections.abc import Iterator
from functools import wraps
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from oomkit.check.child.libraries import MAX_ACCUMULATED, Context, Followed
from oomkit.check.child.libraries.distributed import gradient_buckets
from oomkit.check.child.loops.truncation import Loops, length_of
from oomkit.memory import internals
from oomkit.support.patches import pass_on

_END = object()  # of a loader, or of the epochs
_EVERY_EPOCH = {"min_epochs": None, "min_steps": None, "check_val_every_n_epoch": 1, "val_check_interval": None}


def adapt_fabric(module: ModuleType, context: Context) -> None:
    """Run Fabric in one process, which holds DDP's buckets if several were requested."""
    build = module.Fabric.__init__
    set_up = module.Fabric.setup

    @wraps(build)
    def built(fabric: Any, **options: Any) -> None:
        fabric.oomkit_replicated = _force_one_process(options, context)
        pass_on(build, fabric, **options)

    @wraps(set_up)
    def set_up_replica(fabric: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        result = pass_on(set_up, fabric, model, *args, **kwargs)
        if fabric.oomkit_replicated:
            model.oomkit_buckets = gradient_buckets(model, context.loops.monitor)
        return result

    if context.pretend:
        context.patches.set(module.Fabric, "__init__", built)
        context.patches.set(module.Fabric, "setup", set_up_replica)


def _force_one_process(options: dict[str, Any], context: Context) -> bool:
    """Force one process; return whether more were requested."""
    devices = _count_devices(options.get("devices", "auto"), context.nproc)
    strategy = str(options.get("strategy", "auto")).lower()
    if any(word in strategy for word in ("fsdp", "deepspeed", "modelparallel")):
        context.notes.append("Lightning's sharding is not planned: this is the memory of a whole replica.")
    options |= {"devices": 1, "num_nodes": 1, "strategy": "auto"}
    options.pop("sync_batchnorm", None)
    return devices > 1 or "ddp" in strategy


def _count_devices(devices: list[int] | str | int, nproc: int | None) -> int:
    """Read Lightning's `devices`: a list of cards, as such or with commas, their number, or all of them."""
    if isinstance(devices, list):
        return len(devices)
    text = str(devices)
    if text.isdigit():
        return int(text)
    if text in ("auto", "-1"):
        return nproc or 1
    return len(text.strip(",").split(","))


def adapt_trainer(module: ModuleType, context: Context) -> None:
    """Run a Trainer in one process. In a plan, also cut its loops and have it validate after each epoch."""
    patches = context.patches
    loops = context.loops
    package = module.__name__.removesuffix(".trainer.trainer")
    build = module.Trainer.__init__
    callbacks = import_module(f"{package}.callbacks")

    class EpochFollower(_EpochFollower, callbacks.Callback):  # type: ignore[name-defined]
        pass

    @wraps(build)
    def built(trainer: Any, **options: Any) -> None:
        replicated = False
        if context.pretend:
            replicated = _force_one_process(options, context)
        accumulated = options.get("accumulate_grad_batches", 1)
        if loops.cut:
            options |= _EVERY_EPOCH | {"accumulate_grad_batches": min(accumulated, MAX_ACCUMULATED), "max_time": None}
        pass_on(build, trainer, **options)
        trainer.callbacks.append(EpochFollower(loops, accumulated, replicated))

    patches.set(module.Trainer, "__init__", built)
    if loops.cut:
        _follow_loaders(import_module(f"{package}.utilities.combined_loader").CombinedLoader, context)
        patches.set(module.Trainer, "save_checkpoint", _save)
        internals.keep_no_checkpoints(patches, module, callbacks)


def _follow_loaders(combined_class: Any, context: Context) -> None:
    """Wrap each loader while Lightning takes an iterator over it, so that its loop can be cut."""
    start = combined_class.__iter__

    def follow(loader: Any, limit: object) -> Followed:
        length = limit if type(limit) is int else None
        follower = _EpochFollower.active
        if follower and follower.trainer.training:
            return follower.follow(loader, length)
        return Followed(loader, context.loops, length)

    def started(combined: Any) -> Any:
        loaders = combined.flattened
        limits = combined.limits or [None] * len(loaders)
        internals.set_loaders(combined, [follow(loader, limit) for loader, limit in zip(loaders, limits, strict=True)])
        try:
            return pass_on(start, combined)
        finally:
            internals.set_loaders(combined, loaders)

    context.patches.set(combined_class, "__iter__", started)


class _EpochFollower:
    """The body of a callback that follows a Trainer's epochs as a loop, and stops training where that is cut."""

    active: "_EpochFollower | None" = None  # that of the Trainer which is running

    def __init__(self, loops: Loops, accumulated: int, replicated: bool) -> None:
        self._loops = loops
        self._accumulated = accumulated  # the batches of a step, as the script asked
        self._replicated = replicated

    def setup(self, trainer: Any, model: nn.Module, stage: str) -> None:
        self.trainer = trainer
        _EpochFollower.active = self

    def on_train_start(self, trainer: Any, model: nn.Module) -> None:
        self._buckets = gradient_buckets(model, self._loops.monitor) if self._replicated else None
        self._epochs = self._loops.iterations(self._loops.monitor.locator.here(), self._count_epochs(trainer))
        next(self._epochs)

    def _count_epochs(self, trainer: Any) -> int | None:
        """Return the epochs of a full run, or None if it has no limit."""
        limits = []
        if trainer.max_epochs and trainer.max_epochs > 0:
            limits.append(trainer.max_epochs)
        if trainer.max_steps > 0:
            batches_an_epoch = min(trainer.num_training_batches, 2**62)  # it may be infinite
            limits.append(math.ceil(trainer.max_steps * self._accumulated / batches_an_epoch))
        return min(limits, default=None)

    def follow(self, loader: Any, length: int | None) -> Followed:
        """Wrap a training loader, whose length `max_steps` may shorten."""
        if self.trainer.max_steps > 0:
            total = self.trainer.max_steps * self._accumulated
            length = min(length or length_of(loader) or total, total)
        return _Epoch(loader, self._loops, length, self.trainer)

    def on_train_epoch_end(self, trainer: Any, model: nn.Module) -> None:
        if next(self._epochs, _END) is _END:
            trainer.should_stop = True

    def teardown(self, trainer: Any, model: nn.Module, stage: str) -> None:
        self._epochs = iter(())  # which closes the loop
        self._buckets = None
        self.trainer = None
        _EpochFollower.active = None


class _Epoch(Followed):
    """A training loader that looks one batch ahead, so that Lightning validates after the last."""

    def __init__(self, loader: Any, loops: Loops, length: int | None, trainer: Any) -> None:
        super().__init__(loader, loops, length)
        self._trainer = trainer

    def __iter__(self) -> Iterator[Any]:
        batches = super().__iter__()
        ahead = [next(batches, _END)]  # a queue, as a variable would keep a batch alive after its step
        number = 1
        while ahead[0] is not _END:
            ahead.append(next(batches, _END))
            is_last = ahead[1] is _END
            self._trainer.val_check_batch = number if is_last else self._trainer.num_training_batches
            yield ahead.pop(0)
            number += 1


def _save(trainer: Any, filepath: str | Path, *args: Any, **kwargs: Any) -> None:
    Path(filepath).parent.mkdir(parents=True, exist_ok=True)
    torch.save(internals.weights_checkpoint(trainer), filepath)
