"""Lightning's Trainer as the commands set it up."""

import logging
from collections.abc import Sequence
from typing import Any

from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import ProgressBar as LightningsBar
from pytorch_lightning.callbacks import Timer

from oomkit.support.console import shows_bars
from oomkit.support.messages import InputError
from oomkit.training.bar import ProgressBar

_DEFAULTS: dict[str, Any] = {
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "use_distributed_sampler": False,
    "num_sanity_val_steps": 0,
    "inference_mode": False,  # no_grad does as well, and a bug flag can lift it
}


class CommandTrainer(Trainer):
    """The Trainer of a command, whose config says all. In any other, a task brings its recipe's defaults itself."""


def quiet_lightning() -> None:
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    # This one says which process has died, before it kills the others.
    logging.getLogger("lightning_fabric.strategies.launchers.subprocess_script").setLevel(logging.INFO)


def make_trainer(options: dict[str, Any], callbacks: Sequence[Callback], **fixed: Any) -> Trainer:
    """Build Lightning's Trainer, without the parts that oomkit brings itself. `fixed` overrules `options`."""
    has_bar = any(isinstance(callback, LightningsBar) for callback in callbacks)
    callbacks = [*(options.get("callbacks") or []), *callbacks]
    if not has_bar and options.get("enable_progress_bar") and shows_bars():
        callbacks.append(ProgressBar())
        has_bar = True
    arguments = _DEFAULTS | options | fixed
    arguments.update(callbacks=callbacks, enable_progress_bar=has_bar)
    max_time = arguments.pop("max_time", None)
    try:
        if max_time:  # ahead of the callback that saves the state when training stops
            callbacks.insert(0, Timer(max_time))
        return CommandTrainer(**arguments)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise InputError(f"The trainer.* settings do not work: {error}") from None


def free_training_state(trainer: Trainer, task: LightningModule) -> None:
    """Free the gradients and the optimizer's state, which Lightning keeps after `fit`."""
    task.zero_grad()
    trainer.strategy.optimizers = []
    trainer.strategy.lr_scheduler_configs = []
