"""Clipping for dense, sparse, factored and sharded gradients together. torch's own fails on all but the first."""

from collections.abc import Iterable

from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.utils import get_total_norm
from torch.optim import Optimizer

from oomkit.support.factored import factored_tables
from oomkit.support.messages import InputError
from oomkit.support.sharding import sharded_tables
from oomkit.training import internals


def gradient_values(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Return the gradients as dense tensors that can be changed in place. Of a sparse one, its distinct rows."""
    values = []
    for parameter in parameters:
        if parameter.grad is None:
            continue
        if parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()  # a repeated row must be summed before it is squared
            values.append(internals.sparse_values(parameter.grad))
        else:
            values.append(parameter.grad)
    return values


def clip_gradients(module: nn.Module, limit: float, by_value: bool = False) -> None:
    """Clip a module's whole gradient by its norm, or each of its values."""
    ordinary = gradient_values(module.parameters())
    factored = [rows for table in factored_tables(module).values() for rows in table.gradient_rows()]
    if by_value:
        for gradient in ordinary + factored:
            gradient.clamp_(-limit, limit)
        return
    norm = _whole_norm(module, ordinary, factored)
    scale = (limit / (norm + 1e-6)).clamp(max=1.0)
    for gradient in ordinary + factored:
        gradient.mul_(scale)


def _whole_norm(module: nn.Module, ordinary: list[Tensor], factored: list[Tensor]) -> Tensor:
    """Return the norm over all processes. Each has the same ordinary gradients, but its own rows of sharded tables."""
    shards = list(sharded_tables(module).values())
    if not shards:
        return get_total_norm(ordinary + factored)
    own_norm = get_total_norm(factored)
    return get_total_norm([*ordinary, shards[0].hold().gather(own_norm[None])])


class FactoredGradients(Callback):
    """Does for factored tables what DDP does for other weights, and refuses settings that would not train them."""

    def setup(self, trainer: Trainer, task: LightningModule, stage: str) -> None:
        if trainer.precision == "16-mixed":
            raise InputError("Loss scaling cannot reach the row-wise update. Use trainer.precision=bf16-mixed.")
        internals.hide_from_ddp(task, list(factored_tables(task)))

    def on_train_start(self, trainer: Trainer, task: LightningModule) -> None:
        parts = [part for optimizer in trainer.optimizers for part in getattr(optimizer, "parts", [optimizer])]
        if not any(getattr(part, "takes_factors", False) for part in parts):
            raise InputError(
                "This model's tables keep their gradient as factors, which this optimizer would pass over. "
                "Leave optimizer.sparse._target_ as recipe=tuned sets it."
            )

    def on_before_optimizer_step(self, trainer: Trainer, task: LightningModule, optimizer: Optimizer) -> None:
        if trainer.world_size > 1:
            for table in factored_tables(task).values():
                table.average_over_processes()
