"""The record of a run's epochs."""

# mypy: disable-error-code="override"
# (These hooks take a `Task`, where Lightning's take any LightningModule.)

import math
from dataclasses import asdict, dataclass, field
from time import perf_counter
from typing import Any

from pytorch_lightning import Callback, Trainer
from torch import Tensor

from oomkit.runs.folder import RunFolder
from oomkit.training.loss_sync import drain, time_to_read
from oomkit.training.task import Task


@dataclass(frozen=True)
class Row:
    """The record of one epoch."""

    stage: str  # "train" or "refit"
    epoch: int
    step: int
    train_loss: float
    epoch_seconds: float  # scaled up to the whole epoch where only part of it ran
    data_share: float  # of that time, spent on making batches
    scores: dict[str, float] = field(default_factory=dict)  # of validation, if there was one

    def to_dict(self) -> dict[str, Any]:
        """Return the flat form that metrics.jsonl and the checkpoints hold."""
        values = {name: value for name, value in asdict(self).items() if name != "scores"}
        return values | {f"val_{name}": score for name, score in self.scores.items()}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Row":
        scores = {name.removeprefix("val_"): score for name, score in values.items() if name.startswith("val_")}
        others = {name: value for name, value in values.items() if not name.startswith("val_")}
        return cls(**others, scores=scores)


class History(Callback):
    """One row an epoch: the mean loss, the time it took, and the validation scores. Other callbacks act on `new`."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.rows: list[Row] = []
        self.stage = "train"
        self.new: Row | None = None  # of the epoch that is ending, unless a resumed run had no batch left in it
        self.seconds = 0.0  # that this process spent on it
        self.steps_run = 0  # by this process, as against those of the run that it resumed
        self._start_epoch()

    @property
    def start(self) -> Row | None:
        """Return the row of the trained weights that the run began with, which counts as epoch 0."""
        if self.rows and self.rows[0].epoch == 0:
            return self.rows[0]
        return None

    @property
    def training_rows(self) -> list[Row]:
        """Return the rows without those of a refit."""
        return [row for row in self.rows if row.stage == "train"]

    def _start_epoch(self) -> None:
        self._losses: list[float] = []
        self._unread: list[Tensor] = []
        self._seconds = 0.0
        self._waiting = 0.0  # the part of those spent on making batches
        self._scores: dict[str, float] = {}

    def on_train_epoch_start(self, trainer: Trainer, task: Task) -> None:
        self._clock = perf_counter()

    def on_train_start(self, trainer: Trainer, task: Task) -> None:
        self._clock = perf_counter()  # an epoch that is resumed has no start of its own

    def on_train_batch_start(self, trainer: Trainer, task: Task, batch: Any, batch_idx: int) -> None:
        self._waiting += perf_counter() - self._clock

    def on_train_batch_end(self, trainer: Trainer, task: Task, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._unread.append(outputs["loss"])
        if trainer.loggers:
            task.log("train_loss", outputs["loss"] * trainer.accumulate_grad_batches, batch_size=1)
        if time_to_read(trainer, batch_idx):
            self._losses += drain(self._unread)
        self.steps_run += 1
        self._seconds += perf_counter() - self._clock
        self._clock = perf_counter()

    def on_validation_end(self, trainer: Trainer, task: Task) -> None:
        self._scores = dict(task.scores)

    def on_sanity_check_end(self, trainer: Trainer, task: Task) -> None:
        if task.starts_trained and self.stage == "train":
            self._add(Row(self.stage, 0, 0, math.nan, math.nan, math.nan, self._scores), trainer)
        self._scores = {}

    def on_train_epoch_end(self, trainer: Trainer, task: Task) -> None:
        self.new = None
        self.seconds = self._seconds
        self._losses += drain(self._unread)
        if not self._losses:
            return
        batches_run = len(self._losses)
        batches_in_all = len(trainer.train_dataloader or ())
        row = Row(
            stage=self.stage,
            epoch=trainer.current_epoch + 1,
            step=trainer.global_step,
            train_loss=trainer.accumulate_grad_batches * sum(self._losses) / batches_run,
            epoch_seconds=self._seconds * batches_in_all / batches_run,
            data_share=self._waiting / self._seconds,
            scores=self._scores,
        )
        self._add(row, trainer)

    def _add(self, row: Row, trainer: Trainer) -> None:
        self.new = row
        self.rows.append(row)
        if trainer.is_global_zero:
            self.folder.write_metrics(self.to_dicts())
        self._start_epoch()

    def to_dicts(self) -> list[dict[str, Any]]:
        return [row.to_dict() for row in self.rows]

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.to_dicts()}

    def on_load_checkpoint(self, trainer: Trainer, task: Task, checkpoint: dict[str, Any]) -> None:
        self.rows = list(map(Row.from_dict, checkpoint["callbacks"][self.state_key]["rows"]))
        # A run that a limit ends within an epoch saves first, and validates after. That row is in the file alone.
        later = map(Row.from_dict, self.folder.rows()[len(self.rows) :])
        self.rows += [row for row in later if (row.stage, row.step) == (self.stage, checkpoint["global_step"])]
