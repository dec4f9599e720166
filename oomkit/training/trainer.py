"""Lightning's Trainer as the commands set it up."""

import logging
from collections.abc import Sequence
from typing import Any

from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import ProgressBar as LightningsBar
from pytorch_lightning.callbacks import Timer

from oomkit.support.console import shows_bars
from oomkit.support.messages import InputError
from oomkit.training.bar import ProgressBar


class CommandTrainer(Trainer):
    """The Trainer of a command, whose config says all. In any other, a task brings its recipe's defaults itself."""


def quiet_lightning() -> None:
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    # This one says which process has died, before it kills the others.
    logging.getLogger("lightning_fabric.strategies.launchers.subprocess_script").setLevel(logging.INFO)


def make_trainer(options: dict[str, Any], callbacks: Sequence[Callback], **fixed: Any) -> Trainer:
    """Lightning's Trainer, without the parts that oomkit brings itself."""
    ours: dict[str, Any] = {
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "use_distributed_sampler": False,
        "num_sanity_val_steps": 0,
        "inference_mode": False,  # no_grad does as well, and a bug flag can lift it
    }
    has_bar = any(isinstance(callback, LightningsBar) for callback in callbacks)
    bar = [ProgressBar()] if options.get("enable_progress_bar") and shows_bars() and not has_bar else []
    callbacks = [*(options.get("callbacks") or []), *callbacks, *bar]
    ours.update(options | fixed, callbacks=callbacks, enable_progress_bar=has_bar or bool(bar))
    try:
        if limit := ours.pop("max_time", None):  # ahead of the callback that saves the state when training stops
            callbacks.insert(0, Timer(limit))
        return CommandTrainer(**ours)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise InputError(f"The trainer.* settings do not work: {error}") from None
