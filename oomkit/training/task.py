"""The thin LightningModule under every case."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import cache
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import torch
from pytorch_lightning import Callback, LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from oomkit.data.batching import Loader
from oomkit.data.columns import Columns
from oomkit.data.frames import is_frame, saved
from oomkit.data.reader import ReadOptions
from oomkit.support.messages import InputError, log
from oomkit.support.sharding import Peers, sharded_tables
from oomkit.training.arguments import pack_arguments, unpack_arguments
from oomkit.training.guard import RecurrenceInFloat32
from oomkit.training.optim import Schedule, SplitOptimizer, clip_gradients, gradient_values, make_scheduler
from oomkit.training.own_trainer import AsTheCommandTrains
from oomkit.training.processes import check_sharding
from oomkit.training.trainer import CommandTrainer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from oomkit.export import Portable

Records = dict[str, np.ndarray]
_ARGUMENTS = "task_arguments"  # their key in a checkpoint


class Task(LightningModule):
    """The base of a case's LightningModule, whose first argument is its datamodule's `assets`.

    A case sets `model` and `monitor`, and implements `training_step`, `evaluate`, `score` and `predictions`.
    """

    assets_type: ClassVar[type] = dict  # or the case's own dataclass
    model: nn.Module
    monitor: str  # the score that picks the best epoch
    higher_is_better = True
    keeps_best_epoch = True  # otherwise the last
    starts_trained = False  # then the starting weights are scored as epoch 0, and none that are worse are kept
    fits_at_start = False  # whether that validation may fit, say, a threshold, as those after it do
    overtime_at: int | None = None  # the recipe's own `max_epochs`, from which an unfinished run goes on as long again
    reads_files = False  # whether `predictions` needs a frame as a file, as its input is not always a table
    gradient_clip_val: float | None = None  # the recipe's, for a user's Trainer that sets none
    has_weights = False  # whether they have been trained or loaded, so that `initialise` must leave them alone
    planned_peers: Peers | None = None  # the processes that a plan of sharded tables pretends to have
    _arguments: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        task = super().__new__(cls)
        names = list(inspect.signature(cls.__init__).parameters)[1:]
        vars(task)["_arguments"] = dict(zip(names, args, strict=False)) | kwargs  # for `load_from_checkpoint`
        return task

    def __init__(
        self, optimizer: Callable[..., Optimizer], schedule: Schedule | Callable[..., Any] | None = None
    ) -> None:
        super().__init__()
        self.make_optimizer, self.schedule = optimizer, schedule or Schedule()
        self.scores: dict[str, float] = {}  # of the latest validation or test pass
        self.records: Records = {}
        self.data_settings: dict[str, Any] = {}  # the `data.*` of the run that it was loaded from
        self._batches: list[Records] = []

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def evaluate(self, batch: Any) -> Mapping[str, Any]:
        """Return what scoring needs of one batch: for each name, one entry a sample."""
        raise NotImplementedError

    def score(self, records: Records) -> dict[str, float]:
        """Return the scores of a whole pass, from all that `evaluate` returned."""
        raise NotImplementedError

    def count_scored(self, records: Records) -> int:
        """Return how many samples the scores of a pass rest on."""
        return len(next(iter(records.values()), ()))

    def predictions(self, *args: Any, **options: Any) -> Iterator[pa.Table]:
        """Return the output of `predict`, a block at a time. The first argument is the input."""
        raise NotImplementedError

    def initialise(self, data: Any) -> None:
        """Derive starting weights from the data. `init_from` then overwrites those that the earlier run has."""

    def to_inherit(self, weights: dict[str, Tensor], data: Any) -> dict[str, Tensor]:
        """Return the earlier run's weights as `init_from` is to copy them."""
        return weights

    def after_inheriting(self, data: Any) -> None:
        """Adjust the weights that `init_from` has brought. A case that keeps its earlier data says nothing here."""
        if not data.counts.get("known_samples"):
            log.warning("This run trains on data.train alone. To keep what was learnt before, include that data in it.")

    def why_unfinished(self, scores: dict[str, float]) -> str | None:
        """Give the reason, if the last validation's scores show that training has ended too early."""
        return None

    def why_no_refit(self) -> str | None:
        """Give the reason, if the best weights must not be trained on: something may have been fitted to them."""
        return None

    @property
    def is_fitting(self) -> bool:
        """Tell whether a validation pass belongs to `fit`, which alone may change the model."""
        return self.trainer.state.fn == "fit" and (self.fits_at_start or not self.trainer.sanity_checking)

    def plot(self, figure: Figure, data: Any) -> None:
        """Draw the trained model's results for the report."""

    def results_html(self, data: Any) -> str:
        """Return any part of the report that a drawing cannot be. It must escape all of the user's text."""
        return ""

    def headline(self, data: Any) -> str:
        """Return the latest scores beside a baseline's, as words that go on from "On the test data,"."""
        return f"{self.monitor} is {self.scores[self.monitor]:.4f}"

    def portable(self) -> Portable:
        """Return the model as `oomkit export` takes it."""
        if "export" in inspect.signature(self.predictions).parameters:
            raise InputError("This model is its vectors, and leaves as no program. Use predict export=vectors.")
        raise InputError(f"{type(self).__name__} cannot be exported, as it does not implement portable().")

    def reading(
        self, columns: Columns | None, encoding: str | None, header: bool | None, skip_bad: bool
    ) -> ReadOptions:
        """Return how to read an input of `predict`. The training file's encoding and columns fill in."""
        encoding = encoding or self.data_settings.get("encoding")
        return ReadOptions(columns, encoding, header, "", skip_bad, trained_columns=self.data_settings.get("columns"))

    def predict(self, input: Any = None, **options: Any) -> pa.Table:
        """Predict for a file or a list of rows. The options are those of the `predict` command."""
        return pa.concat_tables(self.predict_blocks(input, **options))

    @torch.no_grad()
    def predict_blocks(self, input: Any = None, **options: Any) -> Iterator[pa.Table]:
        """Yield what `predict` returns a block at a time, for outputs that are too large to hold."""
        known = _options(type(self).predictions)
        if unknown := [name for name in options if name not in known]:
            raise InputError(f"This model's predict has no option {unknown[0]}. It takes: {', '.join(known)}.")
        if options.get("export") not in (None, "vectors"):
            raise InputError(f"export={options['export']} does not exist. The one choice is export=vectors.")
        if self.training or self.model.training:
            self.eval()
        with TemporaryDirectory(prefix="oomkit-") if self.reads_files and is_frame(input) else nullcontext() as folder:
            yield from self.predictions(saved(input, folder) if folder else input, **options)

    def setup(self, stage: str) -> None:
        """Give each process its rows of any sharded tables. To score in one process, they stay on the disk."""
        if (tables := sharded_tables(self)) and (stage == "fit" or self.trainer.world_size > 1):
            check_sharding(self.trainer)
            for table in tables.values():
                table.place(self.planned_peers or Peers(self.trainer.global_rank, self.trainer.world_size))

    def on_before_backward(self, loss: Tensor) -> None:
        if isinstance(loader := self.trainer.train_dataloader, Loader) and (weight := loader.weight) < 1:
            loss.register_hook(lambda gradient: weight * gradient)

    def validation_step(self, batch: Any, batch_idx: int) -> Mapping[str, Any]:
        outputs = self.evaluate(batch)
        # Plain arrays: a tensor kept past its batch would keep its graph, if it had one, and stay on the device.
        self._batches.append({name: _to_numpy(values) for name, values in outputs.items()})
        return outputs

    def test_step(self, batch: Any, batch_idx: int) -> Mapping[str, Any]:
        return self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Any, batch_idx: int) -> Records:
        return {name: _to_numpy(values) for name, values in self.evaluate(batch).items()}

    def on_validation_epoch_end(self) -> None:
        self._finish_pass("val", self.trainer.val_dataloaders)
        if isinstance(scheduler := self.lr_schedulers(), ReduceLROnPlateau) and not self.trainer.sanity_checking:
            scheduler.step(self.scores[self.monitor])

    def on_test_epoch_end(self) -> None:
        self._finish_pass("test", self.trainer.test_dataloaders)

    def _finish_pass(self, split: str, loader: Any) -> None:
        batches, self._batches = self._batches, []
        if self.trainer.world_size > 1:
            own, batches = batches, []
            while own:  # a batch at a time, since gathering makes several copies
                shares: list[Any] = [None] * self.trainer.world_size
                torch.distributed.all_gather_object(shares, own.pop(0))
                batches += shares
            if isinstance(loader, Loader):
                del batches[loader.total_batches :]  # repeats that kept the processes in step
        self.records = {name: _joined([batch.pop(name) for batch in batches]) for name in list(batches[0])}
        self.scores = {name: float(value) for name, value in self.score(self.records).items()}
        self.log_dict({f"{split}_{name}": value for name, value in self.scores.items()})

    def configure_callbacks(self) -> list[Callback]:
        own: list[Callback] = [] if isinstance(self.trainer, CommandTrainer) else [AsTheCommandTrains()]
        return [*own, RecurrenceInFloat32()] if self.trainer.precision == "bf16-mixed" else own

    def configure_optimizers(self) -> Any:
        splits = getattr(self.make_optimizer, "func", self.make_optimizer) is SplitOptimizer
        optimizer = self.make_optimizer(self if splits else [p for p in self.parameters() if p.requires_grad])
        steps = int(self.trainer.estimated_stepping_batches)
        scheduler = make_scheduler(self.schedule, optimizer, steps, self.higher_is_better)
        when: dict[str, Any] = {"interval": "step"}
        if isinstance(scheduler, ReduceLROnPlateau):  # not strict, since a refit has no validation
            when = {"interval": "epoch", "monitor": f"val_{self.monitor}", "strict": False}
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler} | when}

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        # Lightning would tell a plateau scheduler the score only after the epoch is saved, and a resumed run never.
        if not isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["processes"] = self.trainer.world_size
        if not isinstance(self.trainer, CommandTrainer):  # a run's folder has them already
            checkpoint[_ARGUMENTS] = pack_arguments(self._arguments)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, map_location: Any = "cpu", **arguments: Any) -> Self:  # type: ignore[override]
        """Rebuild a task that your own Trainer saved. Arguments that are code, such as `model`, must be given again."""
        checkpoint = torch.load(checkpoint_path, map_location, weights_only=True)
        if _ARGUMENTS not in checkpoint and "assets" not in arguments:
            raise InputError(f"{checkpoint_path} lacks the model's assets. Open a run's folder with oomkit.load.")
        strict = arguments.pop("strict", None) is not False
        task = cls(**unpack_arguments(checkpoint.get(_ARGUMENTS, {}), arguments, cls.assets_type))
        task.load_state_dict(checkpoint["state_dict"], strict=strict)
        return task.to(map_location) if isinstance(map_location, str | torch.device) else task

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self.has_weights = True
        return super().load_state_dict(*args, **kwargs)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Keep the schedule's and the data's place when another number of processes changes an epoch's steps."""
        if not self._trainer or (before := checkpoint["processes"]) == (now := self.trainer.world_size):
            return
        for scheduler in checkpoint["lr_schedulers"] if self.trainer.max_steps < 0 else ():
            scheduler["last_epoch"] = scheduler["last_epoch"] * before // now
        if not (batches := checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"])["is_last_batch"]:
            done = batches["current"]["ready"]  # "completed" is one behind, until Lightning restarts
            shift = max(done * before // now, 1) - done
            batches["current"] = {name: count + shift for name, count in batches["current"].items()}

    def gradients(self) -> list[Tensor]:
        """Return the tensors that clipping scales. torch's own clipping fails on sparse gradients."""
        return gradient_values(self.parameters())

    def gradient_norm(self, gradients: list[Tensor]) -> Tensor:
        """Return the norm of the whole model's gradient, of which these are this process's `gradients`."""
        return nn.utils.get_total_norm(gradients)

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        if gradient_clip_val is None and not isinstance(self.trainer, CommandTrainer):
            gradient_clip_val = self.gradient_clip_val
        if gradient_clip_val:
            # A fused optimizer divides by the loss scale in its own step, so Lightning has left the gradients scaled.
            scaler = getattr(self.trainer.precision_plugin, "scaler", None)
            if scaler and getattr(optimizer, "_step_supports_amp_scaling", False):
                scaler.unscale_(optimizer)
            clip_gradients(self.gradients(), gradient_clip_val, gradient_clip_algorithm == "value", self.gradient_norm)


@cache
def _options(predictions: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(predictions).parameters)[2:]


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    """Concatenate arrays, and free each as soon as it is copied."""
    whole = np.empty((sum(map(len, parts)), *parts[0].shape[1:]), np.result_type(*{part.dtype for part in parts}))
    end = len(whole)
    while parts:
        whole[end - len(parts[-1]) : end] = parts[-1]
        end -= len(parts.pop())
    return whole


def _to_numpy(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy().copy()
    return values if isinstance(values, np.ndarray) else np.array(values, dtype=object)
