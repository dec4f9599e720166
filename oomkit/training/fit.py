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
from oomkit.training.best import BestWeights, Patience, StartWeights, merit
from oomkit.training.checkpoint_io import AtomicCheckpointIO
from oomkit.training.guard import SeedEachStep, StopOnDivergence
from oomkit.training.history import History, Row
from oomkit.training.processes import SharedFolder, check_backend, leave_group_at_exit
from oomkit.training.progress import EpochLines
from oomkit.training.saver import Saver, StopRequest
from oomkit.training.task import Task
from oomkit.training.trainer import free_training_state, make_trainer

_REFIT_TOLERANCE = 0.1  # of the best validation score


@dataclass
class Fit:
    """Runs the stages, going on from whatever checkpoints the folder holds.

    Args:
        options: the Trainer's arguments.
        refit: the share of the kept epochs to train for on train and validation together.
        patience: stop after this many validations without a better score.
        save_every: seconds between saves within an epoch.
    """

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
    advice: str | None = None  # if it has ended too early

    def __post_init__(self) -> None:
        self.history = History(self.folder)
        self.best = BestWeights(self.history)
        self._patience = Patience(self.best, self.patience)

    def run(self) -> None:
        if "val" not in self.data.splits:
            self.options["limit_val_batches"] = 0
        trainer = self._train_with_validation()
        self._load(trainer, self.folder.best)
        if trainer.is_global_zero:
            checkpoint.remove(self.folder.start)
        has_scores = bool(self.best.row and self.best.row.scores)
        if trainer.strategy.broadcast(has_scores):
            self._recall_validation(trainer)
        if self._is_to_refit(trainer):
            self._refit(trainer)
        if "test" in self.data.splits:
            make_trainer(self.options, self.callbacks).test(self.task, self.data, verbose=False)
            self.test_scores = self.task.scores
            self.scored_samples["test_samples"] = self.task.count_scored(self.task.records)
        if trainer.world_size > 1:
            leave_group_at_exit()

    def epochs_with_overtime(self) -> int | None:
        """Return twice the epochs for a run that has ended too early, unless its length was the user's own choice."""
        if not self.history.training_rows:
            return None
        last = self.history.training_rows[-1]
        reason = self.task.why_unfinished(last.scores)
        if not reason:
            return None
        has_recipes_length = last.epoch == self.options["max_epochs"] == self.task.overtime_at
        if not has_recipes_length or self.options["max_steps"] > 0:
            self.advice = f"The run has ended, though {reason}. Go on with resume= and a higher trainer.max_* limit."
            return None
        epochs = 2 * last.epoch
        log.info("Going on to epoch %d, as %s.", epochs, reason)
        return epochs

    def _train_with_validation(self) -> Trainer:
        is_new = not self.folder.last.exists()
        keepers = []
        fixed = {}
        if is_new and self.data.earlier is not None:
            keepers.append(StartWeights(self.folder.start))
        if is_new and self.task.starts_trained:
            fixed["num_sanity_val_steps"] = -1  # all batches, to score the starting weights
        return self._train(self.folder.last, keepers, **fixed)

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
        has_refit = trainer.strategy.broadcast(self.folder.has_refit())
        reason = None if has_refit else self.task.why_no_refit()
        if reason:
            log.info("There is no refit: %s.", reason)
            return False
        if trainer.global_step == trainer.max_steps:
            return False
        if trainer.should_stop and not self._patience.exhausted:  # `max_time`, or a callback of the user's
            return False
        return self._kept_epoch > 0

    @property
    def _kept_epoch(self) -> int:
        kept = self.best.row or self.history.rows[-1]
        return kept.epoch

    def _train(self, last: Path, keepers: Sequence[Callback] = (), **fixed: Any) -> Trainer:
        """Call `trainer.fit`, which saves to the checkpoint `last` and goes on from it."""
        stop = StopRequest()
        # In the order in which they act: a step is checked before it is recorded, and recorded before it is saved.
        checks: list[Callback] = [stop, SeedEachStep(self.data.seed), StopOnDivergence()]
        if sharded_tables(self.task):
            checks.append(SharedFolder(self.folder.path))
        records = [self.history, self.best, EpochLines(self.best), self._patience]
        callbacks = [*self.callbacks, *checks, *keepers, *records, Saver(last, self.save_every, stop)]
        plugins = [AtomicCheckpointIO(self.task)]
        trainer = make_trainer(self.options, callbacks, plugins=plugins, **fixed)
        check_backend(trainer, self.task)
        self.device = trainer.strategy.root_device.type
        with on_signals(stop):
            trainer.fit(self.task.train(), self.data, ckpt_path=last if last.exists() else None)
        free_training_state(trainer, self.task)
        return trainer

    def _refit(self, trainer: Trainer) -> None:
        if trainer.strategy.broadcast(self.folder.has_refit()):
            stored = checkpoint.load(self.folder.refit)["rows"] if trainer.is_global_zero else []
            self.history.rows = list(map(Row.from_dict, stored))
            self._load(trainer, self.folder.refit)
            return
        epochs = math.ceil(self.refit * self._kept_epoch)
        log.info("Refitting the best weights on train and validation together, for %d epoch(s).", epochs)
        self.data.training_split = "refit"
        self.history.stage = "refit"
        self._train(self.folder.refit_last, max_epochs=epochs, max_steps=-1, max_time=None, limit_val_batches=0)
        if self._has_got_worse():
            log.warning("The refit made the validation score worse, though it trained on that data. It is dropped.")
            self._load(trainer, self.folder.best)
        # Lightning has moved it to the CPU, whose tensors NCCL does not take.
        self.task.to(trainer.strategy.root_device)
        checkpoint.save_weights(self.task, {"rows": self.history.to_dicts()}, self.folder.refit, trainer.is_global_zero)
        if trainer.is_global_zero:
            checkpoint.remove(self.folder.refit_last)

    def _has_got_worse(self) -> bool:
        """Check the refitted model. It has seen the validation data, so a clearly lower score there is a failure.

        So is any score below that of the weights that the run began with.
        """
        task = self.task
        held_out_records = task.records
        held_out_scores = task.scores
        if task.monitor not in held_out_scores:
            return False
        make_trainer(self.options, self.callbacks).validate(task, self.data, verbose=False)
        before = merit(task, held_out_scores)
        after = merit(task, task.scores)
        # The report shows what was really held out.
        task.records = held_out_records
        task.scores = held_out_scores
        if before - after > _REFIT_TOLERANCE * abs(before):
            return True
        start = self.history.start
        return start is not None and after < merit(task, start.scores)

    def _load(self, trainer: Trainer, path: Path) -> None:
        """Load weights in the first process and send them on, since other machines may not see the folder."""
        if sharded_tables(self.task):  # then they all do, and each reads its own rows
            checkpoint.load_weights(self.task, path)
            return
        if trainer.is_global_zero:
            checkpoint.load_weights(self.task, path)
        if trainer.world_size > 1:
            for tensor in self.task.to(trainer.strategy.root_device).state_dict().values():
                torch.distributed.broadcast(tensor, 0)
