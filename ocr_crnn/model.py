"""The original's CRNN (Shi, Bai and Yao, 2017) for lines of any width, and its CTC loss. Plain torch.

It takes images [batch, channels, height, width], zero past each image's own width, and returns log-probabilities
[batch, frames, 1 + symbols] with each image's number of frames. Class 0 is the blank. Widths and frames may stay on the
host, and on a GPU they should: reading them back would make it wait.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ocr_crnn.fix import BLANK, ctc_loss


def to_device(lengths: Tensor, device: torch.device) -> Tensor:
    """Send a copy of lengths ahead, without waiting for it. They are best kept on the host, which decides by them."""
    return lengths.to(device, non_blocking=device.type != "mps")  # MPS could read it after it is freed


def real_columns(widths: Tensor, width: int, device: torch.device) -> Tensor:
    """Return [batch, width], false on the padding."""
    return torch.arange(width, device=device) < to_device(widths, device)[:, None]


def zero_padding(features: Tensor, widths: Tensor) -> Tensor:
    """Zero the padding, which a bias has filled. The next convolution would carry that into the last real columns."""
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


class ZeroMean(nn.Module):
    """Each unit's weights sum to 0, so that it answers to contrast and not to the positive mean of a ReLU's output."""

    def forward(self, weight: Tensor) -> Tensor:
        return weight - weight.mean(dim=tuple(range(1, weight.ndim)), keepdim=True)


class _MaxPool(torch.autograd.Function):
    """2 × 2 max-pooling that keeps where each maximum was. torch's keeps all its input too, only to read its shape."""

    @staticmethod
    def forward(ctx: Any, features: Tensor) -> Tensor:
        pooled, places = F.max_pool2d(features, 2, return_indices=True)
        ctx.save_for_backward(places.int())
        ctx.layout = features.shape, features.stride()
        return pooled

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> Tensor:
        like_input = outer.new_empty_strided(*ctx.layout)
        places = ctx.saved_tensors[0].long()
        return torch.ops.aten.max_pool2d_with_indices_backward(outer, like_input, 2, 2, 0, 1, False, places)


class CRNN(nn.Module):
    """The original's layers, with centred filters. A narrow image reads the same alone and beside a wide one.

    Args:
        symbols: the size of the alphabet.
        channels: of the images.
        height: of the images.
        recurrent: makes the recurrent layer. The original's runs across the images of a batch.
        pool: 2 × 2 max-pooling.
    """

    def __init__(
        self,
        symbols: int,
        channels: int = 3,
        height: int = 50,
        recurrent: Callable[..., nn.Module] = AlongText,
        pool: Callable[[Tensor], Tensor] = _MaxPool.apply,
    ) -> None:
        super().__init__()
        self.pool = pool
        self.convolutions = nn.ModuleList(
            [nn.Conv2d(channels, 128, (3, 6), padding=1), nn.Conv2d(128, 64, (3, 6), padding=1)]
        )
        self.convolutions.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.project = nn.Sequential(nn.Linear(64 * (height // 4), 64), nn.ReLU(), nn.Dropout(0.2))
        self.recurrent = recurrent(nn.GRU, 64, 32)
        self.classify = nn.Linear(64, 1 + symbols)
        self._initialise()

    def _initialise(self) -> None:
        """Let the image through from the start. With no normalisation, the network would stay on CTC's plateau."""
        for name, weight in self.named_parameters():
            if "bias" in name:
                nn.init.zeros_(weight)
            elif "weight_hh" not in name:
                nn.init.kaiming_normal_(weight, nonlinearity="linear" if name.startswith(("rec", "class")) else "relu")
            if "bias_ih" in name:
                nn.init.constant_(weight[32:64], -2)  # the GRU's update gate: at first it passes each column on
        for layer in (*self.convolutions, self.project[0]):
            parametrize.register_parametrization(layer, "weight", ZeroMean())

    def forward(self, images: Tensor, widths: Tensor) -> tuple[Tensor, Tensor]:
        # The first layer's output takes 5 MB an image. In pieces, it is pooled while still in the CPU's cache.
        pieces = 32 if images.device.type == "cpu" and not torch.compiler.is_exporting() else 1
        with parametrize.cached():
            parts = [self._convolve(*part) for part in zip(images.chunk(pieces), widths.chunk(pieces), strict=True)]
        features, widths = (torch.cat(tensors) for tensors in zip(*parts, strict=True))
        columns = features.permute(0, 3, 1, 2).flatten(2)  # [batch, frames, 64 * (height // 4)]
        columns = self.project(columns)  # [batch, frames, 64]
        logits = self.classify(self.recurrent(columns, widths))  # [batch, frames, 1 + symbols]
        return logits.float().log_softmax(dim=2), widths

    def _convolve(self, images: Tensor, widths: Tensor) -> tuple[Tensor, Tensor]:
        features = images.contiguous(memory_format=torch.channels_last)
        for convolution in self.convolutions:
            widths = (widths - 3) // 2
            # ReLU and max-pooling commute, and after the pooling there is a quarter as much to do.
            features = zero_padding(self.pool(convolution(features)).relu_(), widths)
        return features, widths


class CTCLoss(nn.Module):
    """The negative log-likelihood of each text, from the true lengths of both the frames and the targets.

    Early on, the cheapest guess is a blank everywhere, and training can stay there for dozens of epochs. A `penalty`
    on the blank makes the alignments use symbols from the start.
    """

    def forward(
        self, log_probs: Tensor, frames: Tensor, targets: Tensor, lengths: Tensor, penalty: float = 0.0
    ) -> Tensor:
        if not penalty:
            return ctc_loss(log_probs, frames, targets, lengths)
        # torch's gradient is right only for normalised scores. So normalise them, and take out what that added.
        scores = log_probs - penalty * (torch.arange(log_probs.size(2), device=log_probs.device) == BLANK)
        totals = scores.logsumexp(dim=2)  # [batch, frames]
        real = real_columns(frames, totals.size(1), totals.device)
        return ctc_loss(scores - totals[..., None], frames, targets, lengths) - (totals * real).sum(dim=1)


def presence_loss(log_probs: Tensor, frames: Tensor, targets: Tensor) -> Tensor:
    """Penalise a line for lacking a symbol of its label, wherever that stands.

    It needs no alignment, so it teaches the glyphs to a network that even a blank penalty leaves on the plateau.
    """
    padding = ~real_columns(frames, log_probs.size(1), log_probs.device)
    odds = log_probs[..., 1:] - log_probs[..., :1]  # [batch, frames, symbols], each against the blank
    odds = odds.masked_fill(padding[..., None], -torch.inf).logsumexp(dim=1)  # [batch, symbols]
    present = torch.zeros_like(log_probs[:, 0]).scatter_(1, targets, 1)[:, 1:]
    return F.binary_cross_entropy_with_logits(odds, present, reduction="none").sum(dim=1)
