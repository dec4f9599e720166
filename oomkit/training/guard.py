"""Callbacks that guard each step: it can be repeated, its gradients do not underflow, and its loss is finite."""

import math
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from oomkit.support.precision import recurrence_in_float32
from oomkit.training.loss_sync import drain, time_to_read


class SeedEachStep(Callback):
    """Seeds torch at each step, so that dropout depends on the position alone, and no generator's state is saved."""

    def __init__(self, seed: int | None) -> None:
        self.seed = seed

    def on_train_batch_start(self, trainer: Trainer, task: LightningModule, batch: Any, batch_idx: int) -> None:
        if self.seed is None:  # the batches are the user's own, and so is the seeding
            return
        position = [self.seed, trainer.current_epoch, batch_idx, trainer.global_rank]
        seed = int(np.random.SeedSequence(position).generate_state(1)[0])
        if task.device.type == "cpu":
            torch.default_generator.manual_seed(seed)  # far quicker than seeding every kind of device
        else:
            torch.manual_seed(seed)


class RecurrenceInFloat32(Callback):
    """Keeps cuDNN from running recurrent layers in float16 under `bf16-mixed`."""

    def __init__(self) -> None:
        self._hooks = ExitStack()

    def setup(self, trainer: Trainer, task: LightningModule, stage: str) -> None:
        self._hooks.enter_context(recurrence_in_float32())

    def teardown(self, trainer: Trainer, task: LightningModule, stage: str) -> None:
        self._hooks.close()

    def on_exception(self, trainer: Trainer, task: LightningModule, exception: BaseException) -> None:
        self._hooks.close()


class Diverged(Exception):
    """The loss is not finite."""


class StopOnDivergence(Callback):
    """Raises `Diverged` when a loss is not finite.

    On a GPU it may notice some steps late, but always before the weights are validated or saved.
    """

    def __init__(self) -> None:
        self._steps: list[int] = []
        self._unread: list[Tensor] = []  # their losses

    def on_train_batch_end(
        self, trainer: Trainer, task: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._steps.append(trainer.global_step)
        self._unread.append(outputs["loss"])
        if time_to_read(trainer, batch_idx):
            self._check(trainer)

    def on_validation_start(self, trainer: Trainer, task: LightningModule) -> None:
        self._check(trainer)

    def on_train_epoch_end(self, trainer: Trainer, task: LightningModule) -> None:
        self._check(trainer)

    def on_save_checkpoint(self, trainer: Trainer, task: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._check(trainer)

    def _check(self, trainer: Trainer) -> None:
        steps = self._steps
        if not steps:
            return
        self._steps = []
        losses = drain(self._unread)
        diverged = [step for step, loss in zip(steps, losses, strict=True) if not math.isfinite(loss)]
        if trainer.strategy.reduce_boolean_decision(bool(diverged), all=False):
            step = diverged[0] if diverged else steps[-1]  # it may have been another process's loss
            raise Diverged(
                f"The loss is not finite at step {step}. Lower the learning rate, or set "
                "trainer.gradient_clip_val=1. Checkpoints from before this step are untouched."
            )
