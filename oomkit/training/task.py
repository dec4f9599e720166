"""The LightningModule under every case."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, Self

import pyarrow as pa
import torch
from pytorch_lightning import Callback, LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from oomkit.data.batching import Loader, Samples
from oomkit.runs import migrate
from oomkit.serving import Predictor, predictor_type
from oomkit.serving.requests import check_names, options_of, prepare_for_forks
from oomkit.support.factored import factored_tables
from oomkit.support.messages import InputError, log, unprefixed_keys
from oomkit.support.sharding import Peers, sharded_tables
from oomkit.training import internals
from oomkit.training.arguments import pack_arguments, unpack_arguments
from oomkit.training.gradients import FactoredGradients, clip_gradients
from oomkit.training.guard import RecurrenceInFloat32
from oomkit.training.optim import Schedule, make_optimizer, make_scheduler
from oomkit.training.own_trainer import RecipeDefaults
from oomkit.training.processes import check_sharding, rescale_position
from oomkit.training.records import Records, as_records, gather_batches, join_batches
from oomkit.training.score_names import score_in_words
from oomkit.training.trainer import CommandTrainer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from oomkit.export import Portable

_ARGUMENTS = "task_arguments"  # their key in a checkpoint


class Task(LightningModule):
    """The base of a case's LightningModule. A subclass's first argument is its datamodule's `assets`.

    A case sets `model` and `monitor`, and implements `training_step`, `evaluate` and `score`. To predict, it implements
    `predictions`, or names its `serving` package.

    Args:
        optimizer: makes the optimizer from the weights, as `partial(torch.optim.Adam, lr=1e-3)` does.
        schedule: a `Schedule`, or a factory of one of torch's schedulers. Without one, the rate is constant.
    """

    assets_type: ClassVar[type] = dict  # or the case's own dataclass
    serving: ClassVar[str | None] = None  # a package with predictor.py and report.py, imported when first needed
    model: nn.Module
    monitor: str  # the score that picks the best epoch
    higher_is_better = True
    keeps_best_epoch = True  # otherwise the last
    starts_trained = False  # then the starting weights are scored as epoch 0, and none that are worse are kept
    fits_at_start = False  # whether that validation may fit, say, a threshold, as those after it do
    overtime_at: int | None = None  # the recipe's own `max_epochs`, from which an unfinished run goes on as long again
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
        self.optimizer_factory = optimizer
        self.schedule = schedule or Schedule()
        self.scores: dict[str, float] = {}  # of the latest validation or test pass
        self.records: Records = {}
        self.data_settings: dict[str, Any] = {}  # the `data.*` of the run that it was loaded from
        self._batches: list[Records] = []
        # With the parts that it shares. In a tuple, it is no submodule whose weights would be saved twice.
        self._predictor: tuple[list[nn.Module], Predictor] | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    # What a case supplies for training and scoring.

    def evaluate(self, batch: Any) -> Mapping[str, Any]:
        """Return what scoring needs of one batch: for each name, one entry a sample."""
        raise NotImplementedError

    def score(self, records: Records) -> dict[str, float]:
        """Return the scores of a whole pass, from all that `evaluate` returned."""
        raise NotImplementedError

    def count_scored(self, records: Records) -> int:
        """Return how many samples the scores of a pass rest on."""
        return len(next(iter(records.values()), ()))

    def initialise(self, data: Any) -> None:
        """Derive starting weights from the data. `init_from` then overwrites those that the earlier run has."""

    def to_inherit(self, weights: dict[str, Tensor], data: Any) -> dict[str, Tensor]:
        """Return the earlier run's weights as `init_from` is to copy them."""
        return weights

    def after_inheriting(self, data: Any) -> None:
        """Adjust the weights that `init_from` has brought. By default, warn if the earlier data will be forgotten."""
        if not data.trains_on_earlier and not data.counts.get("known_samples"):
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

    @property
    def scored_split(self) -> Any:
        """Return the `Samples` that the running validation or test scores."""
        loader: Any = self.trainer.test_dataloaders if self.trainer.testing else self.trainer.val_dataloaders
        samples: Samples = loader.samples
        return samples

    # Predicting and reporting. A case overrides these, or leaves them to its `serving` package.

    @property
    def predictor(self) -> Predictor:
        """Return the predictor that shares this task's model."""
        if not self.serving:
            raise InputError(f"{type(self).__name__} cannot predict, as it does not implement predictions().")
        parts = list(self.children())
        if self._predictor is None or self._predictor[0] != parts:
            self._predictor = parts, predictor_type(self.serving).of(self)
            self._predictor[1].data_settings = self.data_settings
        return self._predictor[1]

    def predictions(self, *args: Any, **options: Any) -> Iterator[pa.Table]:
        """Yield the output of `predict`, a block at a time. The first argument is the input."""
        return self.predictor.predict_blocks(*args, **options)

    def predict(self, input: Any = None, **options: Any) -> pa.Table:
        """Predict for a path, a frame or a list of rows. The options are those of the `predict` command."""
        with unprefixed_keys():
            return pa.concat_tables(self.predict_blocks(input, **options))

    @torch.no_grad()
    def predict_blocks(self, input: Any = None, **options: Any) -> Iterator[pa.Table]:
        """Yield what `predict` returns a block at a time, for outputs that are too large to hold."""
        known = options_of(type(self).predictions, 2)
        if known is not None:
            check_names(options, known)
        prepare_for_forks()
        if self.training or self.model.training:
            self.eval()
        yield from self.predictions(input, **options)

    def portable(self) -> Portable:
        """Return the model as `oomkit export` takes it."""
        if not self.serving:
            raise InputError(f"{type(self).__name__} cannot be exported, as it does not implement portable().")
        return self.predictor.portable()

    def headline(self, data: Any) -> str:
        """Return the latest scores beside a baseline's, as words that go on from "On the test data,"."""
        if headline := self._report_part("headline"):
            return headline(self, data)
        return f"{self.monitor} is {self.scores[self.monitor]:.4f}"

    def score_name(self, name: str) -> str:
        """Return what one of the scores is, in a few words."""
        return score_in_words(name, self._report_part("SCORES") or {}, self._report_part("RIVALS") or {})

    def plot(self, figure: Figure, data: Any) -> None:
        """Draw the trained model's results for the report."""
        if plot := self._report_part("plot"):
            plot(self, figure)

    def results_html(self, data: Any) -> str:
        """Return any part of the report that a drawing cannot be. It must escape all of the user's text."""
        if results_html := self._report_part("results_html"):
            return results_html(self, data)
        return ""

    def _report_part(self, name: str) -> Any:
        if not self.serving:
            return None
        return getattr(import_module(f"{self.serving}.report"), name, None)

    # Lightning's hooks: evaluation.

    def validation_step(self, batch: Any, batch_idx: int) -> Mapping[str, Any]:
        outputs = self.evaluate(batch)
        self._batches.append(as_records(outputs))
        return outputs

    def test_step(self, batch: Any, batch_idx: int) -> Mapping[str, Any]:
        return self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Any, batch_idx: int) -> Records:
        return as_records(self.evaluate(batch))

    def on_validation_epoch_end(self) -> None:
        self._finish_pass("val", self.trainer.val_dataloaders)
        scheduler = self.lr_schedulers()
        if isinstance(scheduler, ReduceLROnPlateau) and not self.trainer.sanity_checking:
            scheduler.step(self.scores[self.monitor])

    def on_test_epoch_end(self) -> None:
        self._finish_pass("test", self.trainer.test_dataloaders)

    def _finish_pass(self, split: str, loader: Any) -> None:
        batches = self._batches
        self._batches = []
        if self.trainer.world_size > 1:
            batches = gather_batches(batches, self.trainer.world_size)
            if isinstance(loader, Loader):
                del batches[loader.total_batches :]  # repeats that kept the processes in step
        self.records = join_batches(batches)
        self.scores = {name: float(value) for name, value in self.score(self.records).items()}
        self.log_dict({f"{split}_{name}": value for name, value in self.scores.items()})

    # Lightning's hooks: optimization.

    def setup(self, stage: str) -> None:
        """Give each process its rows of any sharded tables. To score in one process, they stay on the disk."""
        tables = sharded_tables(self)
        if tables and (stage == "fit" or self.trainer.world_size > 1):
            check_sharding(self.trainer)
            peers = self.planned_peers or Peers(self.trainer.global_rank, self.trainer.world_size)
            for table in tables.values():
                table.place(peers)

    def configure_callbacks(self) -> list[Callback]:
        callbacks: list[Callback] = []
        if not isinstance(self.trainer, CommandTrainer):
            callbacks.append(RecipeDefaults())
        if self.trainer.precision == "bf16-mixed":
            callbacks.append(RecurrenceInFloat32())
        if factored_tables(self):
            callbacks.append(FactoredGradients())
        return callbacks

    def configure_optimizers(self) -> Any:
        optimizer = make_optimizer(self.optimizer_factory, self)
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

    def on_before_backward(self, loss: Tensor) -> None:
        """Weigh a small batch of long samples down, so that each sample counts as much as one in a full batch."""
        loader = self.trainer.train_dataloader
        if isinstance(loader, Loader) and loader.weight < 1:
            weight = loader.weight
            loss.register_hook(lambda gradient: weight * gradient)

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        if gradient_clip_val is None and not isinstance(self.trainer, CommandTrainer):
            gradient_clip_val = self.gradient_clip_val
        if not gradient_clip_val:
            return
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        if scaler and internals.unscales_in_its_step(optimizer):  # so Lightning has left the gradients scaled
            scaler.unscale_(optimizer)
        clip_gradients(self, gradient_clip_val, by_value=gradient_clip_algorithm == "value")

    # Lightning's hooks: checkpoints.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["processes"] = self.trainer.world_size
        if not isinstance(self.trainer, CommandTrainer):  # a run's folder has them already
            checkpoint[_ARGUMENTS] = pack_arguments(self._arguments)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if internals.has_trainer(self):
            rescale_position(checkpoint, self.trainer)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, map_location: Any = "cpu", **arguments: Any) -> Self:  # type: ignore[override]
        """Rebuild a task that your own Trainer saved. Arguments that are code, such as `model`, must be given again."""
        checkpoint = torch.load(checkpoint_path, map_location, weights_only=True)
        if _ARGUMENTS not in checkpoint and "assets" not in arguments:
            raise InputError(f"{checkpoint_path} lacks the model's assets. Open a run's folder with oomkit.load.")
        strict = arguments.pop("strict", None) is not False
        kind, stored = migrate.task_arguments(cls, checkpoint.get(_ARGUMENTS, {}))
        task = kind(**unpack_arguments(stored, arguments, cls.assets_type))
        task.load_state_dict(checkpoint["state_dict"], strict=strict)
        if isinstance(map_location, str | torch.device):
            task.to(map_location)
        return task

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        self.has_weights = True
        self._predictor = None
        return super().load_state_dict(migrate.weights(state_dict), *args, **kwargs)
