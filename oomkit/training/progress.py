"""One bar for the pass that is running. Finished epochs are left behind as plain lines, which suit logs too."""

from typing import Any

from pytorch_lightning import Callback, Trainer

from oomkit.console import progress_bar


class ProgressBar(Callback):
    def __init__(self) -> None:
        self._bar = progress_bar()
        self._task = self._bar.add_task("")

    def _show(self, description: str, done: int, total: float) -> None:
        if not self._bar.disable:
            self._bar.start()
            if done == 1:
                self._bar.reset(self._task)
            self._bar.update(self._task, description=description, completed=done, total=total)

    def on_train_batch_end(self, trainer: Trainer, task: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        loss = float(outputs["loss"]) * trainer.accumulate_grad_batches
        self._show(
            f"epoch {trainer.current_epoch + 1:3d}  loss {loss:.4f}", batch_idx + 1, trainer.num_training_batches
        )

    def on_validation_batch_end(
        self, trainer: Trainer, task: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._show("validating", batch_idx + 1, trainer.num_val_batches[0])

    def on_test_batch_end(
        self, trainer: Trainer, task: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._show("testing", batch_idx + 1, trainer.num_test_batches[0])

    def teardown(self, trainer: Trainer, task: Any, stage: str) -> None:
        self._bar.stop()

    def on_exception(self, trainer: Trainer, task: Any, exception: BaseException) -> None:
        self._bar.stop()
