"""Stopping cleanly: on a signal or a loss that is not finite, and in a state that resumes exactly."""

import signal
import threading
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from oomkit.messages import log
from oomkit.signals import Interrupted


class Diverged(Exception):
    """The loss is not finite."""


class Guard(Callback):
    """Saves the whole state after each epoch, and wherever training is stopped short."""

    def __init__(self, path: Path, seed: int) -> None:
        self.path, self.seed = path, seed
        self._signal = 0  # received by this process
        self._stopping = 0  # received by any process
        self._step = 0  # the optimizer's, when this batch began
        self._epoch_complete = False

    def request_stop(self, number: int, frame: FrameType | None) -> None:
        if self._signal == number == signal.SIGINT:
            raise Interrupted(number)
        self._signal = number
        log.warning("Stopping at the next point that can be resumed. Press Ctrl-C again to stop without saving.")

    def on_train_start(self, trainer: Trainer, task: LightningModule) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self.request_stop)  # Lightning's own handler exits with 0 and saves nothing

    def on_train_batch_start(self, trainer: Trainer, task: LightningModule, batch: Any, batch_idx: int) -> None:
        # Dropout then depends on the position alone, and no generator's state has to be stored.
        position = [self.seed, trainer.current_epoch, batch_idx, trainer.global_rank]
        seed = int(np.random.SeedSequence(position).generate_state(1)[0])
        (torch.default_generator.manual_seed if task.device.type == "cpu" else torch.manual_seed)(seed)
        self._step = trainer.global_step

    def on_train_batch_end(
        self, trainer: Trainer, task: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._agree(trainer, finite=bool(outputs["loss"].isfinite()))
        self._epoch_complete = batch_idx + 1 == trainer.num_training_batches
        trainer.should_stop |= trainer.global_step == trainer.max_steps
        if trainer.should_stop or trainer.current_epoch + 1 == trainer.max_epochs:
            trainer.check_val_every_n_epoch = 1  # the last weights get their validation too
        # A checkpoint holds no gradients, so it waits until those accumulated have been used.
        if not self._epoch_complete and trainer.global_step > self._step and (self._stopping or trainer.should_stop):
            self._save(trainer)

    def on_train_epoch_end(self, trainer: Trainer, task: LightningModule) -> None:
        if self._epoch_complete:
            self._epoch_complete = False
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        trainer.save_checkpoint(self.path, weights_only=False)
        self._agree(trainer)
        if self._stopping:
            raise Interrupted(self._stopping)

    def _agree(self, trainer: Trainer, finite: bool = True) -> None:
        """All processes stop at the same step, whichever of them had the reason."""
        self._stopping, broken = self._signal, int(not finite)
        if trainer.world_size > 1:
            reasons = torch.tensor([self._stopping, broken], device=trainer.strategy.root_device)
            torch.distributed.all_reduce(reasons, torch.distributed.ReduceOp.MAX)
            self._stopping, broken = reasons.tolist()
        if broken:
            raise Diverged(
                f"The loss is not finite at step {trainer.global_step}. Lower the learning rate, or set "
                "trainer.gradient_clip_val=1. Checkpoints from before this epoch are untouched."
            )
