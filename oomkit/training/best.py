"""What follows from the validation scores: which weights to keep, and when to stop early."""

# mypy: disable-error-code="override"
# (These hooks take a `Task`, where Lightning's take any LightningModule.)

import math
from pathlib import Path

from pytorch_lightning import Callback, Trainer

from oomkit.runs import checkpoint
from oomkit.support.messages import log
from oomkit.training.history import History, Row
from oomkit.training.records import Records
from oomkit.training.task import Task


def merit(task: Task, scores: dict[str, float]) -> float:
    """Return the monitored score with the sign that makes higher better, or NaN if there is none."""
    score = scores.get(task.monitor, math.nan)
    return score if task.higher_is_better else -score


class BestWeights(Callback):
    """Saves the weights of the best epoch. Until an epoch has a score, and in cases that ask for it, of the latest.

    Weights that validate worse than those at the start are never saved.
    """

    def __init__(self, history: History) -> None:
        self.history = history
        self.folder = history.folder
        # From the file and not from last.ckpt, so that it always describes the weights on disk.
        self.row: Row | None = None
        if self.folder.best.exists():
            self.row = Row.from_dict(checkpoint.load(self.folder.best)["row"])
        self.records: Records = {}  # of the validation that gave that row, if this process saw it

    def on_train_epoch_end(self, trainer: Trainer, task: Task) -> None:
        row = self.history.new
        if not row or row.stage != "train":
            return
        if trainer.is_global_zero:  # the run has been extended, so a refit of its earlier weights is out of date
            checkpoint.remove(self.folder.refit_last)
            checkpoint.remove(self.folder.refit)
        if trainer.enable_validation and task.monitor not in row.scores:
            return  # an epoch between two validations
        if self._is_to_keep(row, task):
            self.row = row
            self.records = task.records
            checkpoint.save_weights(task, {"row": row.to_dict()}, self.folder.best, trainer.is_global_zero)

    def _is_to_keep(self, row: Row, task: Task) -> bool:
        if row is self.history.start:
            return True
        rival = self.row if task.keeps_best_epoch else self.history.start
        to_beat = merit(task, rival.scores) if rival else math.nan
        if math.isnan(to_beat):
            return True
        if task.keeps_best_epoch:
            return merit(task, row.scores) > to_beat
        return merit(task, row.scores) >= to_beat

    def on_sanity_check_end(self, trainer: Trainer, task: Task) -> None:
        self.on_train_epoch_end(trainer, task)


class StartWeights(Callback):
    """Keeps the weights from `init_from` so that a run which is stopped before its first save needs no parent."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def on_fit_start(self, trainer: Trainer, task: Task) -> None:
        if trainer.strategy.broadcast(not self.path.exists()):
            checkpoint.save_weights(task, {}, self.path, trainer.is_global_zero)


class Patience(Callback):
    """Stops training after this many validations without a better score."""

    def __init__(self, best: BestWeights, validations: int | None) -> None:
        self.best = best
        self.validations = validations

    @property
    def exhausted(self) -> bool:
        history = self.best.history
        best = self.best.row
        if self.validations is None or best is None or history.stage != "train":
            return False
        later = [row for row in history.rows if row.step > best.step]
        validated = [row for row in later if row.scores.keys() >= best.scores.keys()]
        return len(validated) >= self.validations

    def on_train_start(self, trainer: Trainer, task: Task) -> None:
        trainer.should_stop = self.exhausted

    def on_train_epoch_end(self, trainer: Trainer, task: Task) -> None:
        if self.best.history.new and self.exhausted:
            log.info("No better val_%s in %d validations: stopping.", task.monitor, self.validations)
            trainer.should_stop = True


def warn_if_patience_is_idle(task: Task, patience: int | None) -> None:
    """Warn if `Patience` can never stop this run, because each epoch's weights replace those before.

    From trained weights it can: epochs that validate worse than the start are not kept, and those count.
    """
    if patience is not None and not task.keeps_best_epoch and not task.starts_trained:
        log.warning(
            "patience=%d has no effect: this case keeps its last epoch. Set trainer.max_epochs instead.", patience
        )
