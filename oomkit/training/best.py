"""What follows from the validation scores: which weights to keep, and when to stop early."""

import math
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, Trainer

from oomkit.runs import checkpoint
from oomkit.support.messages import log
from oomkit.training.history import History, Row
from oomkit.training.records import Records
from oomkit.training.task import Task


class BestWeights(Callback):
    """Saves the weights of the best epoch. Until an epoch has a score, and in cases that ask for it, of the latest.

    Weights that validate worse than those at the start are never saved.
    """

    def __init__(self, history: History) -> None:
        self.history, self.folder = history, history.folder
        # From the file and not from last.ckpt, so that it always describes the weights on disk.
        self.row = Row.from_dict(checkpoint.load(self.folder.best)["row"]) if self.folder.best.exists() else None
        self.records: Records = {}  # of the validation that gave that row, if this process saw it

    def on_train_epoch_end(self, trainer: Trainer, task: Any) -> None:
        row = self.history.new
        if not row or row.stage != "train":
            return
        if trainer.is_global_zero:  # the run has been extended, so a refit of its earlier weights is out of date
            checkpoint.remove(self.folder.refit_last)
            checkpoint.remove(self.folder.refit)
        if trainer.enable_validation and task.monitor not in row.scores:
            return  # an epoch between two validations
        if self._is_to_keep(row, task):
            self.row, self.records = row, task.records
            checkpoint.save_weights(task, {"row": row.to_dict()}, self.folder.best, trainer.is_global_zero)

    def _is_to_keep(self, row: Row, task: Task) -> bool:
        def merit(row: Row | None) -> float:
            score = row.scores.get(task.monitor, math.nan) if row else math.nan
            return score if task.higher_is_better else -score

        if row is self.history.start:
            return True
        if task.keeps_best_epoch:
            return math.isnan(merit(self.row)) or merit(row) > merit(self.row)
        start = merit(self.history.start)
        return math.isnan(start) or merit(row) >= start

    def on_sanity_check_end(self, trainer: Trainer, task: Any) -> None:
        self.on_train_epoch_end(trainer, task)


class StartWeights(Callback):
    """Keeps the weights from `init_from` so that a run which is stopped before its first save needs no parent."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def on_fit_start(self, trainer: Trainer, task: Any) -> None:
        if trainer.strategy.broadcast(not self.path.exists()):
            checkpoint.save_weights(task, {}, self.path, trainer.is_global_zero)


class Patience(Callback):
    """Stops training after this many validations without a better score."""

    def __init__(self, best: BestWeights, validations: int | None) -> None:
        self.best, self.validations = best, validations

    @property
    def exhausted(self) -> bool:
        history, best = self.best.history, self.best.row
        if self.validations is None or best is None or history.stage != "train":
            return False
        later = [row for row in history.rows if row.step > best.step and row.scores.keys() >= best.scores.keys()]
        return len(later) >= self.validations

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        trainer.should_stop = self.exhausted

    def on_train_epoch_end(self, trainer: Trainer, task: Any) -> None:
        if self.best.history.new and self.exhausted:
            log.info("No better val_%s in %d validations: stopping.", task.monitor, self.validations)
            trainer.should_stop = True
