"""Lightning's progress bar, with a loss that does not make each step wait for the device."""

from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import RichProgressBar

from oomkit.support.console import CONSOLE_OPTIONS
from oomkit.training.loss_sync import time_to_read


class ProgressBar(RichProgressBar):
    """Shows the pass that is running, with the loss as it was last read."""

    def __init__(self) -> None:
        super().__init__(refresh_rate=4, console_kwargs=CONSOLE_OPTIONS)
        self._shown: dict[str, Any] = {}

    def on_train_batch_end(
        self, trainer: Trainer, task: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if time_to_read(trainer, batch_idx):
            self._shown = {"loss": float(outputs["loss"]) * trainer.accumulate_grad_batches}
        super().on_train_batch_end(trainer, task, outputs, batch, batch_idx)

    def get_metrics(self, trainer: Trainer, task: LightningModule) -> dict[str, Any]:
        return self._shown
