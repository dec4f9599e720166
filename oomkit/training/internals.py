"""Every private name of Lightning and torch that training uses. A test fails when one of them goes away."""

from typing import Any

from pytorch_lightning import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer


def has_trainer(task: LightningModule) -> bool:
    return task._trainer is not None


def use_gloo(trainer: Trainer) -> None:
    trainer.strategy._process_group_backend = "gloo"  # type: ignore[attr-defined]


def starts_processes_by_multiprocessing(trainer: Trainer) -> bool:
    """Tell whether the strategy is one of `ddp_spawn`, `ddp_fork` and `ddp_notebook`."""
    return hasattr(trainer.strategy.launcher, "_start_method")


def hide_from_ddp(task: LightningModule, names: list[str]) -> None:
    """Keep DDP from waiting for the gradients of these weights, and from broadcasting them."""
    task._ddp_params_and_buffers_to_ignore = names  # type: ignore[assignment]


def unscales_in_its_step(optimizer: Optimizer) -> bool:
    """Tell whether an optimizer divides by the loss scale itself, as fused ones do."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def sparse_values(gradient: Tensor) -> Tensor:
    """Return the values of a sparse tensor, so that changing them changes it."""
    return gradient._values()


def batch_progress(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a checkpoint that counts an epoch's batches."""
    return checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
