"""What lets both networks read a narrow image the same alone and beside a wide one."""

import torch
from torch import Tensor, nn


def to_device(lengths: Tensor, device: torch.device) -> Tensor:
    """Lengths are best kept on the host, which decides by them. This sends a copy ahead, and does not wait for it."""
    return lengths.to(device, non_blocking=device.type != "mps")  # MPS could read it after it is freed


def real_columns(widths: Tensor, width: int, device: torch.device) -> Tensor:
    """[batch, width], false on the padding."""
    return torch.arange(width, device=device) < to_device(widths, device)[:, None]


def zero_padding(features: Tensor, widths: Tensor) -> Tensor:
    """A bias makes the padding nonzero, and the next convolution would carry that into the image's last columns."""
    if not torch.compiler.is_exporting() and int(widths.min()) >= features.size(3):
        return features
    return features * real_columns(widths, features.size(3), features.device)[:, None, None]


class AlongText(nn.Module):
    """A bidirectional RNN over each image's own columns, in which neither direction reads padding first."""

    def __init__(self, cell: type[nn.GRU | nn.LSTM], inputs: int, hidden: int) -> None:
        super().__init__()
        self.rightward, self.leftward = (cell(inputs, hidden, batch_first=True) for _ in range(2))

    def forward(self, columns: Tensor, frames: Tensor) -> Tensor:
        frames = to_device(frames, columns.device)
        steps = torch.arange(columns.size(1), device=columns.device)
        mirror = ((frames[:, None] - 1 - steps) % columns.size(1))[..., None]  # each line reversed within its own width
        leftward, _ = self.leftward(columns.gather(1, mirror.expand_as(columns)))  # [batch, frames, hidden]
        rightward, _ = self.rightward(columns)
        leftward = leftward.gather(1, mirror.expand_as(leftward))
        return torch.cat([rightward, leftward], dim=2)  # [batch, frames, 2 * hidden]
