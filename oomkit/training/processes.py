"""What a run of several processes needs of its Trainer, and how it tells that one of them has gone."""

import secrets
from pathlib import Path

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy

from oomkit.support.messages import InputError
from oomkit.training.trainer import CommandTrainer


def check_backend(trainer: Trainer, task: LightningModule) -> None:
    """NCCL cannot all-reduce sparse gradients, so a model that has them uses gloo."""
    tables = [module for module in task.modules() if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag)]
    if trainer.world_size > 1 and any(table.sparse for table in tables):
        if getattr(trainer.strategy, "process_group_backend", None) == "nccl":
            raise InputError("NCCL cannot carry this model's sparse gradients. Leave the backend unset, or use gloo.")
        trainer.strategy._process_group_backend = "gloo"  # type: ignore[attr-defined]


def check_sharding(trainer: Trainer) -> None:
    """Refuse a Trainer that would take the first process's rows for the whole table."""
    strategy = trainer.strategy
    if not isinstance(strategy, SingleDeviceStrategy | DDPStrategy) or hasattr(strategy.launcher, "_start_method"):
        raise InputError("model.sharded=true needs Lightning's plain DDP. Set trainer.strategy=ddp, or leave it unset.")
    if trainer.world_size > 1 and (trainer.checkpoint_callbacks or not isinstance(trainer, CommandTrainer)):
        raise InputError(
            "Lightning's own checkpoints would keep only the first process's rows of a sharded table. "
            "Train it with `oomkit train`, which saves them all, and without a ModelCheckpoint."
        )


class SharedFolder(Callback):
    """Makes sure that all machines see the same run's folder, since each process saves its own rows there."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def setup(self, trainer: Trainer, task: LightningModule, stage: str) -> None:
        sign = self.folder / f".{secrets.token_hex(8)}.partial"
        if trainer.is_global_zero:
            sign.touch()
        try:
            seen = (self.folder / trainer.strategy.broadcast(sign.name)).exists()
            shared = trainer.strategy.reduce_boolean_decision(seen)
        finally:
            sign.unlink(missing_ok=True)
        if not shared:
            raise InputError(f"model.sharded=true needs an out= that all machines share, and {self.folder} is not one.")


def has_lost_a_process(error: BaseException) -> bool:
    """Tell whether a collective has failed. gloo raises a plain RuntimeError."""
    in_gloo = isinstance(error, RuntimeError) and "gloo" in str(error) and "transport" in str(error)
    return in_gloo or isinstance(error, torch.distributed.DistError)
