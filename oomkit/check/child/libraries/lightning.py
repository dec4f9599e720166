"""Lightning and Fabric: one process on the pretended GPU. In a plan, loops are cut and checkpoints are stand-ins."""

from collections.abc import Iterator
from functools import wraps
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from oomkit.check.child.libraries import MAX_ACCUMULATED, Context, Followed
from oomkit.check.child.libraries.distributed import gradient_buckets
from oomkit.check.child.loops.truncation import Loops, length_of
from oomkit.memory import internals
from oomkit.support.patches import pass_on

_ENDLESS = object()
_EVERY_EPOCH = {"min_epochs": None, "min_steps": None, "check_val_every_n_epoch": 1, "val_check_interval": None}


def adapt_fabric(module: ModuleType, context: Context) -> None:
    build, set_up = module.Fabric.__init__, module.Fabric.setup

    @wraps(build)
    def built(fabric: Any, **options: Any) -> None:
        fabric.oomkit_replicated = _in_one_process(options, context)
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


def _in_one_process(options: dict[str, Any], context: Context) -> bool:
    """Change the options so, and say whether they asked for several."""
    devices, strategy = options.get("devices", "auto"), str(options.get("strategy", "auto"))
    count = len(devices) if isinstance(devices, list) else len(str(devices).strip(",").split(","))
    if str(devices).isdigit():
        count = int(devices)
    elif str(devices) in ("auto", "-1"):
        count = context.nproc or 1
    if any(word in strategy.lower() for word in ("fsdp", "deepspeed", "modelparallel")):
        context.notes.append("Lightning's sharding is not planned: this is the memory of a whole replica.")
    options |= {"devices": 1, "num_nodes": 1, "strategy": "auto"}
    options.pop("sync_batchnorm", None)
    return count > 1 or "ddp" in strategy.lower()


def adapt_trainer(module: ModuleType, context: Context) -> None:
    patches, loops, package = context.patches, context.loops, module.__name__.removesuffix(".trainer.trainer")
    build, callbacks = module.Trainer.__init__, import_module(f"{package}.callbacks")

    class Steering(_Steering, callbacks.Callback):  # type: ignore[name-defined]
        pass

    @wraps(build)
    def built(trainer: Any, **options: Any) -> None:
        replicated = context.pretend and _in_one_process(options, context)
        accumulated = options.get("accumulate_grad_batches", 1)
        if loops.cut:
            options |= _EVERY_EPOCH | {"accumulate_grad_batches": min(accumulated, MAX_ACCUMULATED), "max_time": None}
        pass_on(build, trainer, **options)
        trainer.callbacks.append(Steering(loops, accumulated, replicated))

    patches.set(module.Trainer, "__init__", built)
    if loops.cut:
        _follow_loaders(import_module(f"{package}.utilities.combined_loader").CombinedLoader, context)
        patches.set(module.Trainer, "save_checkpoint", _save)
        internals.keep_no_checkpoints(patches, module, callbacks)


def _follow_loaders(combined_class: Any, context: Context) -> None:
    start = combined_class.__iter__

    def started(combined: Any) -> Any:
        loaders, steering = combined.flattened, _Steering.training
        limits = combined.limits or [_ENDLESS] * len(loaders)
        follow = steering.follow if steering and steering.trainer.training else Followed
        lengths = [limit if type(limit) is int else None for limit in limits]
        internals.set_loaders(
            combined, [follow(one, context.loops, n) for one, n in zip(loaders, lengths, strict=True)]
        )
        try:
            return pass_on(start, combined)
        finally:
            internals.set_loaders(combined, loaders)

    context.patches.set(combined_class, "__iter__", started)


class _Steering:
    training: "_Steering | None" = None

    def __init__(self, loops: Loops, accumulated: int, replicated: bool) -> None:
        self._loops, self._accumulated, self._replicated = loops, accumulated, replicated

    def on_train_start(self, trainer: Any, model: Any) -> None:
        self._buckets = gradient_buckets(model, self._loops.monitor) if self._replicated else None
        epochs = trainer.max_epochs if (trainer.max_epochs or 0) > 0 else None
        if trainer.max_steps > 0:
            needed = -(-trainer.max_steps * self._accumulated // min(trainer.num_training_batches, 2**62))
            epochs = min(epochs or needed, needed)
        self._epochs = self._loops.iterations(self._loops.monitor.locator.here(), epochs)
        next(self._epochs)

    def setup(self, trainer: Any, model: Any, stage: str) -> None:
        self.trainer, _Steering.training = trainer, self

    def follow(self, loader: Any, loops: Loops, length: int | None) -> Followed:
        if self.trainer.max_steps > 0:
            total = self.trainer.max_steps * self._accumulated
            length = min(length or length_of(loader) or total, total)
        return _Epoch(loader, loops, length, self.trainer)

    def on_train_epoch_end(self, trainer: Any, model: Any) -> None:
        trainer.should_stop |= next(self._epochs, "cut") == "cut"

    def teardown(self, trainer: Any, model: Any, stage: str) -> None:
        self._epochs, self._buckets, self.trainer, _Steering.training = iter(()), None, None, None


class _Epoch(Followed):
    """It looks one batch ahead, so that Lightning validates after the last."""

    def __init__(self, loader: Any, loops: Loops, length: int | None, trainer: Any) -> None:
        super().__init__(loader, loops, length)
        self._trainer = trainer

    def __iter__(self) -> Iterator[Any]:
        batches = super().__iter__()
        ahead, number = [next(batches, _ENDLESS)], 1
        while ahead[0] is not _ENDLESS:
            ahead.append(next(batches, _ENDLESS))
            self._trainer.val_check_batch = number if ahead[1] is _ENDLESS else self._trainer.num_training_batches
            yield ahead.pop(0)
            number += 1


def _save(trainer: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
    Path(filepath).parent.mkdir(parents=True, exist_ok=True)
    torch.save(internals.weights_checkpoint(trainer), filepath)
