"""The record of a run's epochs, and what follows from it: the best weights and early stopping."""

import math
from time import perf_counter
from typing import Any

from pytorch_lightning import Callback, Trainer

from oomkit.folder import RunFolder
from oomkit.messages import log
from oomkit.training import checkpoint
from oomkit.training.task import Task


class History(Callback):
    """One row an epoch: the mean loss, the time it took, and the validation scores."""

    def __init__(self, folder: RunFolder, patience: int | None) -> None:
        self.folder, self.patience = folder, patience
        self.rows: list[dict[str, Any]] = []
        self.stage = "train"
        self.epochs_run = 0  # by this process, as against those of the run that it resumed
        # From the file and not from the checkpoint, so that it always describes the weights on disk.
        self.best: dict[str, Any] | None = checkpoint.load(folder.best)["row"] if folder.best.exists() else None
        self._start_epoch()

    def _start_epoch(self) -> None:
        self._losses: list[float] = []
        self._seconds = self._waiting = 0.0
        self._scores: dict[str, float] = {}

    @property
    def out_of_patience(self) -> bool:
        if self.patience is None or self.best is None or self.stage != "train":
            return False
        later = [row for row in self.rows if row["step"] > self.best["step"] and row.keys() >= self.best.keys()]
        return len(later) >= self.patience

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        trainer.should_stop = self.out_of_patience
        self._clock = perf_counter()

    def on_train_epoch_start(self, trainer: Trainer, task: Any) -> None:
        self._clock = perf_counter()

    def on_train_batch_start(self, trainer: Trainer, task: Any, batch: Any, batch_idx: int) -> None:
        self._waiting += perf_counter() - self._clock

    def on_train_batch_end(self, trainer: Trainer, task: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._losses.append(float(outputs["loss"]) * trainer.accumulate_grad_batches)
        if trainer.loggers:
            task.log("train_loss", self._losses[-1], batch_size=1)
        self._seconds += perf_counter() - self._clock
        self._clock = perf_counter()

    def on_validation_end(self, trainer: Trainer, task: Any) -> None:
        self._scores = {f"val_{name}": value for name, value in task.scores.items()}

    def on_train_epoch_end(self, trainer: Trainer, task: Any) -> None:
        if not self._losses:
            return
        row = {
            "stage": self.stage,
            "epoch": trainer.current_epoch + 1,
            "step": trainer.global_step,
            "train_loss": sum(self._losses) / len(self._losses),
            # Scaled up to the whole epoch where only part of it ran.
            "epoch_seconds": self._seconds * len(trainer.train_dataloader or ()) / len(self._losses),
            "data_share": self._waiting / self._seconds,
        } | self._scores
        self.rows.append(row)
        self.epochs_run += 1
        improved = self._is_best(row, task) if self._scores else self.stage == "train" and not trainer.enable_validation
        if improved:
            self.best = row
        if trainer.is_global_zero:
            if improved:
                checkpoint.save({"state_dict": task.state_dict(), "row": row}, self.folder.best)
            self.folder.write_metrics(self.rows)
        key = f"val_{task.monitor}"
        score = f"  {key} {row[key]:.4f}" + "  (best)" * (improved and task.keeps_best_epoch) if self._scores else ""
        stage = "epoch" if self.stage == "train" else "refit"
        log.info("%s %3d  loss %.4f  %.1f s%s", stage, row["epoch"], row["train_loss"], self._seconds, score)
        self._start_epoch()
        if self.out_of_patience:
            log.info("No better %s in %d validations: stopping.", key, self.patience)
            trainer.should_stop = True

    def _is_best(self, row: dict[str, Any], task: Task) -> bool:
        if self.best is None or not task.keeps_best_epoch:
            return True
        new, old = (entry.get(f"val_{task.monitor}", math.nan) for entry in (row, self.best))
        return math.isnan(old) or (new > old if task.higher_is_better else new < old)

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows = list(state_dict["rows"])
