"""A callback that makes a Trainer of the user's own train a task just as `oomkit train` does."""

from typing import Any

from pytorch_lightning import Trainer

from oomkit.training.guard import SeedEachStep


class RecipeDefaults(SeedEachStep):
    """Derives the starting weights from the data, seeds each step, and logs the loss."""

    def __init__(self) -> None:
        super().__init__(seed=None)

    def setup(self, trainer: Trainer, task: Any, stage: str) -> None:
        data = getattr(trainer, "datamodule", None)
        self.seed = getattr(data, "seed", None)
        if stage != "fit":
            return
        if not task.has_weights and hasattr(data, "splits"):
            task.initialise(data)
        task.has_weights = True

    def on_train_batch_end(self, trainer: Trainer, task: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if "loss" in outputs:
            task.log("train_loss", outputs["loss"] * trainer.accumulate_grad_batches, prog_bar=True, batch_size=1)
