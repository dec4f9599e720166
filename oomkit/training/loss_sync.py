"""When a step's loss is read. On a GPU a read waits for all the work that is queued, and the card then stands idle."""

import torch
from pytorch_lightning import Trainer
from torch import Tensor

# Enough to spread the cost of a wait thin, and few to lose after a divergence. Lightning logs as often by default.
STEPS_BETWEEN_READS = 50


def time_to_read(trainer: Trainer, batch_idx: int) -> bool:
    """Tell whether to read the loss now: always on the CPU, where it is free, and otherwise now and then."""
    if trainer.strategy.root_device.type == "cpu":
        return True
    return batch_idx % STEPS_BETWEEN_READS == 0 or batch_idx + 1 == trainer.num_training_batches


def drain(losses: list[Tensor]) -> list[float]:
    """Empty the list, and return its values after one wait for all of them."""
    values = torch.stack(losses).flatten().tolist() if losses else []
    losses.clear()
    return values
