"""The tuned network: residual convolutions (He et al., 2016) with layer normalisation ahead of the cell."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cluster_lstm.model import ClusterLSTM, real_steps, to_device


class ResidualClusterLSTM(ClusterLSTM):
    """Halves sequences ahead of each block, until the cell has few steps to take.

    Args:
        *sizes: the numbers of features and of classes.
        cell_steps: the most steps that are left of a typical sequence.
        **settings: those of `ClusterLSTM`.
    """

    def __init__(self, *sizes: Any, cell_steps: int = 32, **settings: Any) -> None:
        super().__init__(*sizes, **settings)
        self.cell_steps = cell_steps
        self.halvings = 0
        self.blocks = nn.ModuleList()

    def adapt_to(self, typical_steps: int) -> None:
        """Add a block for each halving, and at least one."""
        self.halvings = max(math.ceil(math.log2(typical_steps / self.cell_steps)), 0)
        count = max(self.halvings, 1) if self.front else 0
        self.blocks = nn.ModuleList(_Block(self.from_hidden.in_features) for _ in range(count))

    def _encode(self, inputs: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        if not self.front:
            return inputs, lengths
        states = F.gelu(self.front(inputs.mT)).mT  # [batch, time, hidden]
        for block in self.blocks:
            if self.halvings:
                states, lengths = _halve(states, lengths)
            states = block(states, to_device(lengths, states.device))
        return self.dropout(states), lengths


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.convolution = nn.Conv1d(width, width, 3, padding="same")
        for weight in self.convolution.parameters():  # a new block changes nothing, so fine-tuning can add one
            nn.init.zeros_(weight)

    def forward(self, states: Tensor, lengths: Tensor) -> Tensor:
        # Zero on the padding, so that a sequence's last step sees what it would see alone.
        normed = self.norm(states) * real_steps(lengths, states.size(1))[..., None]
        return states + F.gelu(self.convolution(normed.mT)).mT


def _halve(states: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Return the maximum of each two steps of [batch, time, hidden]. A mean would flatten spikes."""
    padding = ~real_steps(to_device(lengths, states.device), states.size(1))[..., None]
    # As an image of one channel, since max_pool1d would fix the length of an exported program.
    states = F.max_pool2d(states.masked_fill(padding, -torch.inf)[:, None], (2, 1), ceil_mode=True)[:, 0]
    return states.masked_fill(padding[:, ::2], 0), (lengths + 1) // 2
