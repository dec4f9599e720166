"""What lets both networks read a narrow image the same alone and beside a wide one."""

import torch
from torch import Tensor, nn


def zero_padding(features: Tensor, widths: Tensor) -> Tensor:
    """A bias makes the padding nonzero, and the next convolution would carry that into the image's last columns."""
    if not torch.compiler.is_exporting() and int(widths.min()) >= features.size(3):
        return features
    real = torch.arange(features.size(3), device=features.device) < widths[:, None]  # [batch, width]
    return features * real[:, None, None]


class AlongText(nn.Module):
    """A bidirectional RNN over each image's own columns, in which neither direction reads padding first."""

    def __init__(self, cell: type[nn.GRU | nn.LSTM], inputs: int, hidden: int) -> None:
        super().__init__()
        self.rightward, self.leftward = (cell(inputs, hidden, batch_first=True) for _ in range(2))

    def forward(self, columns: Tensor, frames: Tensor) -> Tensor:
        steps = torch.arange(columns.size(1), device=columns.device)
        mirror = ((frames[:, None] - 1 - steps) % columns.size(1))[..., None]  # each line reversed within its own width
        leftward, _ = self.leftward(columns.gather(1, mirror.expand_as(columns)))  # [batch, frames, hidden]
        rightward, _ = self.rightward(columns)
        leftward = leftward.gather(1, mirror.expand_as(leftward))
        return torch.cat([rightward, leftward], dim=2)  # [batch, frames, 2 * hidden]
