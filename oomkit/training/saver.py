"""Saving the whole state, at the points from which a run resumes exactly."""

import signal
import threading
from pathlib import Path
from time import monotonic
from types import FrameType
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from oomkit.runs import checkpoint
from oomkit.support.messages import log
from oomkit.support.signals import Interrupted


class StopRequest(Callback):
    """Notes Ctrl-C or SIGTERM, for `Saver` to act on. As a signal handler, it lets a second Ctrl-C through."""

    def __init__(self) -> None:
        self.signal = 0

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.signal == number == signal.SIGINT:
            raise Interrupted(number)
        self.signal = number
        log.warning("Stopping at the next point that can be resumed. Press Ctrl-C again to stop without saving.")

    def on_train_start(self, trainer: Trainer, task: LightningModule) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self)  # Lightning's own handler exits with 0 and saves nothing


class Saver(Callback):
    """Saves after each epoch, every `every` seconds within one, and wherever training is stopped short."""

    def __init__(self, path: Path, every: float | None, stop: StopRequest) -> None:
        self.path = path
        self.every = every
        self.stop = stop
        self._saved_at = monotonic()
        self._step = 0  # the optimizer's, when this batch began
        self._epoch_complete = False

    def on_train_batch_start(self, trainer: Trainer, task: LightningModule, batch: Any, batch_idx: int) -> None:
        self._step = trainer.global_step

    def on_train_batch_end(
        self, trainer: Trainer, task: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._epoch_complete = batch_idx + 1 == trainer.num_training_batches
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True
        if trainer.should_stop or trainer.current_epoch + 1 == trainer.max_epochs:
            trainer.check_val_every_n_epoch = 1  # the last weights get their validation too
        # A checkpoint holds no gradients, so it waits until those accumulated have been used.
        if self._epoch_complete or trainer.global_step == self._step:
            return
        overdue = self.every is not None and monotonic() - self._saved_at >= self.every
        wants_to_save = overdue or bool(self.stop.signal)
        any_process_wants_to = _largest(trainer, int(wants_to_save))
        if any_process_wants_to or trainer.should_stop:
            self._save(trainer)

    def on_train_epoch_end(self, trainer: Trainer, task: LightningModule) -> None:
        if self._epoch_complete:
            self._epoch_complete = False
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        with checkpoint.saving_shards(trainer.lightning_module, self.path, trainer.optimizers) as shards:
            trainer.save_checkpoint(self.path, weights_only=False, storage_options=shards)
        self._saved_at = monotonic()
        if number := _largest(trainer, self.stop.signal):
            raise Interrupted(number)


def _largest(trainer: Trainer, value: int) -> int:
    """Return the largest value of all processes, so that they act at the same step, whichever had the reason."""
    if trainer.world_size == 1:
        return value
    shared = torch.tensor(value, device=trainer.strategy.root_device)
    torch.distributed.all_reduce(shared, torch.distributed.ReduceOp.MAX)
    return int(shared)
