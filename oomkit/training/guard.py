"""What each training step is held to: it can be repeated, and its loss is finite."""

from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule, Trainer


class SeedEachStep(Callback):
    """Dropout then depends on the position alone, and a checkpoint needs no generator's state."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_batch_start(self, trainer: Trainer, task: LightningModule, batch: Any, batch_idx: int) -> None:
        position = [self.seed, trainer.current_epoch, batch_idx, trainer.global_rank]
        seed = int(np.random.SeedSequence(position).generate_state(1)[0])
        if task.device.type == "cpu":
            torch.default_generator.manual_seed(seed)  # far quicker than seeding every kind of device
        else:
            torch.manual_seed(seed)


class Diverged(Exception):
    """The loss is not finite."""


class StopOnDivergence(Callback):
    def on_train_batch_end(
        self, trainer: Trainer, task: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.strategy.reduce_boolean_decision(not outputs["loss"].isfinite(), all=False):
            raise Diverged(
                f"The loss is not finite at step {trainer.global_step}. Lower the learning rate, or set "
                "trainer.gradient_clip_val=1. Checkpoints from before this step are untouched."
            )
