"""A plain line for each finished epoch, which suits logs too."""

# mypy: disable-error-code="override"
# (These hooks take a `Task`, where Lightning's take any LightningModule.)

import math

from pytorch_lightning import Callback, Trainer

from oomkit.support.messages import log
from oomkit.training.best import BestWeights
from oomkit.training.task import Task


class EpochLines(Callback):
    """Prints each epoch's loss, time and score."""

    def __init__(self, best: BestWeights) -> None:
        self.best = best
        self.history = best.history
        self._warned = False

    def on_sanity_check_end(self, trainer: Trainer, task: Task) -> None:
        if row := self.history.new:
            log.info("before training  val_%s %.4f", task.monitor, row.scores[task.monitor])

    def on_train_epoch_end(self, trainer: Trainer, task: Task) -> None:
        row = self.history.new
        if not row:
            return
        stage = "epoch" if row.stage == "train" else "refit"
        key = f"val_{task.monitor}"
        line = f"{stage} {row.epoch:3d}  loss {row.train_loss:.4f}  {self.history.seconds:.1f} s"
        undefined = math.isnan(row.scores.get(task.monitor, 0))
        if row.scores:
            line += f"  {key} {row.scores[task.monitor]:.4f}"
            if row is self.best.row and task.keeps_best_epoch and not undefined:
                line += "  (best)"
        log.info("%s", line)
        if undefined and not self._warned:
            self._warned = True
            log.warning(
                "%s is undefined, as it is when the validation data has one class or one value, or the model gives "
                "one answer to all. Until an epoch has a score, the latest weights are kept.",
                key,
            )
