"""The stages of a run: train with validation, refit on all the data if asked, and test."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer

from oomkit.data import DataModule
from oomkit.runs import checkpoint
from oomkit.runs.folder import RunFolder
from oomkit.support.messages import log
from oomkit.support.sharding import sharded_tables
from oomkit.support.signals import on_signals
from oomkit.training.best import BestWeights, Patience, StartWeights
from oomkit.training.checkpoint_io import AtomicCheckpointIO
from oomkit.training.guard import SeedEachStep, StopOnDivergence
from oomkit.training.history import History, Row
from oomkit.training.processes import SharedFolder, check_backend
from oomkit.training.progress import EpochLines
from oomkit.training.saver import Saver, StopRequest
from oomkit.training.task import Task
from oomkit.training.trainer import make_trainer

_REFIT_TOLERANCE = 0.1  # of the best validation score


@dataclass
class Fit:
    """Runs the stages, going on from whatever checkpoints the folder holds."""

    task: Task
    data: DataModule
    folder: RunFolder
    options: dict[str, Any]
    callbacks: Sequence[Callback] = ()
    refit: float = 0.0
    patience: int | None = None
    save_every: float | None = None
    test_scores: dict[str, float] = field(default_factory=dict)
    scored_samples: dict[str, int] = field(default_factory=dict)  # how many the validation and the test rest on
    device: str | None = None

    def __post_init__(self) -> None:
        self.history = History(self.folder)
        self.best = BestWeights(self.history)
        self._patience = Patience(self.best, self.patience)

    def run(self) -> None:
        if "val" not in self.data.splits:
            self.options["limit_val_batches"] = 0
        is_new = not self.folder.last.exists()
        keepers = [StartWeights(self.folder.start)] if is_new and self.data.earlier is not None else []
        first = {"num_sanity_val_steps": -1} if is_new and self.task.starts_trained else {}  # -1: all batches
        trainer = self._train(self.folder.last, keepers, **first)
        self._load(trainer, self.folder.best)
        if trainer.is_global_zero:
            checkpoint.remove(self.folder.start)
        if trainer.strategy.broadcast(bool(self.best.row and self.best.row.scores)):
            self._recall_validation(trainer)
        if self._is_to_refit(trainer):
            self._refit(trainer)
        if "test" in self.data.splits:
            make_trainer(self.options, self.callbacks).test(self.task, self.data, verbose=False)
            self.test_scores = self.task.scores
            self.scored_samples["test_samples"] = self.task.count_scored(self.task.records)

    def _recall_validation(self, trainer: Trainer) -> None:
        """Give the task the scores that the kept weights got in training, and that validation's records.

        Validating again would not give those scores: what has been fitted to the validation data now knows it.
        """
        if trainer.strategy.broadcast(not self.best.records):  # a resumed run has no records for its pictures
            make_trainer(self.options, self.callbacks).validate(self.task, self.data, verbose=False)
        else:
            self.task.records = self.best.records
        self.task.scores = trainer.strategy.broadcast(self.best.row.scores if self.best.row else {})
        self.scored_samples["val_samples"] = self.task.count_scored(self.task.records)

    def _is_to_refit(self, trainer: Trainer) -> bool:
        if not self.refit:
            return False
        if "refit" not in self.data.splits:
            log.info("There is no refit: this case has none, or nothing was held out.")
            return False
        if not trainer.strategy.broadcast(self.folder.has_refit()) and (reason := self.task.why_no_refit()):
            log.info("There is no refit: %s.", reason)
            return False
        cut_short = trainer.global_step == trainer.max_steps or (trainer.should_stop and not self._patience.exhausted)
        return not cut_short and self._kept_epoch > 0

    @property
    def _kept_epoch(self) -> int:
        return (self.best.row or self.history.rows[-1]).epoch

    def _train(self, last: Path, keepers: Sequence[Callback] = (), **fixed: Any) -> Trainer:
        stop = StopRequest()
        # In the order in which they act: a step is checked before it is recorded, and recorded before it is saved.
        checks: list[Callback] = [stop, SeedEachStep(self.data.seed), StopOnDivergence()]
        records = [self.history, self.best, EpochLines(self.best), self._patience]
        checks += [SharedFolder(self.folder.path)] if sharded_tables(self.task) else []
        callbacks = [*self.callbacks, *checks, *keepers, *records, Saver(last, self.save_every, stop)]
        plugins = [AtomicCheckpointIO(self.task)]
        trainer = make_trainer(self.options, callbacks, plugins=plugins, **fixed)
        check_backend(trainer, self.task)
        self.device = trainer.strategy.root_device.type
        with on_signals(stop):
            trainer.fit(self.task.train(), self.data, ckpt_path=last if last.exists() else None)
        self.task.zero_grad()
        trainer.strategy.optimizers, trainer.strategy.lr_scheduler_configs = [], []  # frees the optimizer's state
        return trainer

    def _refit(self, trainer: Trainer) -> None:
        if trainer.strategy.broadcast(self.folder.has_refit()):
            stored = checkpoint.load(self.folder.refit)["rows"] if trainer.is_global_zero else []
            self.history.rows = list(map(Row.from_dict, stored))
            return self._load(trainer, self.folder.refit)
        epochs = math.ceil(self.refit * self._kept_epoch)
        log.info("Refitting the best weights on train and validation together, for %d epoch(s).", epochs)
        self.data.training_split = self.history.stage = "refit"
        self._train(self.folder.refit_last, max_epochs=epochs, max_steps=-1, max_time=None, limit_val_batches=0)
        if self._has_got_worse():
            log.warning("The refit made the validation score worse, though it trained on that data. It is dropped.")
            self._load(trainer, self.folder.best)
        checkpoint.save_weights(self.task, {"rows": self.history.to_dicts()}, self.folder.refit, trainer.is_global_zero)
        if trainer.is_global_zero:
            checkpoint.remove(self.folder.refit_last)

    def _has_got_worse(self) -> bool:
        """Check the refitted model. It has seen the validation data, so a clearly lower score there is a failure.

        So is any score below that of the weights that the run began with.
        """
        task, records, scores = self.task, self.task.records, self.task.scores
        if task.monitor not in scores:
            return False
        make_trainer(self.options, self.callbacks).validate(task, self.data, verbose=False)
        sign = 1 if task.higher_is_better else -1
        before, after = sign * scores[task.monitor], sign * task.scores[task.monitor]
        task.records, task.scores = records, scores  # the report shows what was really held out
        start = sign * self.history.start.scores[task.monitor] if self.history.start else -math.inf
        return before - after > _REFIT_TOLERANCE * abs(before) or after < start

    def _load(self, trainer: Trainer, path: Path) -> None:
        """Load weights in the first process and send them on, since other machines may not see the folder."""
        if sharded_tables(self.task):  # then they all do, and each reads its own rows
            return checkpoint.load_weights(self.task, path)
        if trainer.is_global_zero:
            checkpoint.load_weights(self.task, path)
        if trainer.world_size > 1:
            for tensor in self.task.to(trainer.strategy.root_device).state_dict().values():
                torch.distributed.broadcast(tensor, 0)
