"""The original's CRNN (Shi, Bai and Yao, 2017) for lines of any width, its CTC loss and a decoder. Plain torch.

It takes images [batch, channels, height, width], zero past each image's own width, and returns log-probabilities
[batch, frames, 1 + symbols] with each image's number of frames. Class 0 is the blank. Widths and frames may stay on the
host, and on a GPU they should: reading them back would make it wait.
"""

from collections.abc import Callable
from itertools import groupby
from operator import itemgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ocr_crnn.fix import BLANK, ctc_loss
from ocr_crnn.layers import AlongText, real_columns, to_device, zero_padding

_INK = 0.7  # of a line's mean edge strength: above the grain of its margins, and below its thin strokes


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
        like_input, places = outer.new_empty_strided(*ctx.layout), ctx.saved_tensors[0].long()
        return torch.ops.aten.max_pool2d_with_indices_backward(outer, like_input, 2, 2, 0, 1, False, places)


class CRNN(nn.Module):
    """The original's layers."""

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
        # With no normalisation, the network stays on CTC's plateau unless the image gets through from the start.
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


def inked_frames(images: Tensor, widths: Tensor, frames: Tensor, steps: int) -> Tensor:
    """Return [batch, steps], true for the frames that show ink.

    Ink is told by its edges from left to right, which neither a shaded background nor a ruled line has.
    """
    grey = F.avg_pool2d(images.mean(dim=1), 2)  # [batch, height / 2, width / 2], with half the noise
    edges = grey.diff(dim=2).abs().amax(dim=1)  # [batch, columns]
    edges = edges * real_columns(widths // 2 - 1, edges.size(1), images.device)  # the padding's border is no ink
    edges = F.max_pool1d(edges, 3, stride=1, padding=1)  # a frame sees the columns beside its middle too
    stride = to_device(widths / frames / 2, images.device)  # [batch], the columns of a frame
    middles = (torch.arange(steps, device=images.device) + 0.5) * stride[:, None]  # [batch, steps]
    edges = edges.gather(1, middles.long().clamp(max=edges.size(1) - 1))
    real = real_columns(frames, steps, images.device)
    mean = (edges * real).sum(dim=1) / real.sum(dim=1)  # [batch]
    return real & (edges > _INK * mean[:, None])


def flat_start_loss(log_probs: Tensor, frames: Tensor, targets: Tensor, lengths: Tensor, inked: Tensor) -> Tensor:
    """Return each line's cross-entropy against its label spread evenly over the `inked` frames, with blanks elsewhere.

    CTC accepts a symbol at any frame, and reinforces the frames that it already prefers. A network that knows no glyph
    yet guesses best at the ends of the image. If those are margins, it goes on guessing there and never sees the
    glyphs. An even spread is rough, but puts each symbol near its glyph. Speech recognition calls it a flat start.
    """
    counts = inked.sum(dim=1, keepdim=True).clamp(min=1)  # [batch, 1]
    shares = (inked.cumsum(dim=1) - 0.5) / counts  # [batch, frames], how much of the ink comes before a frame's middle
    places = (shares * to_device(lengths, shares.device)[:, None]).long()  # [batch, frames], in the label
    path = targets.gather(1, places.clamp(min=0)).where(inked, BLANK)  # [batch, frames]
    losses = -log_probs.gather(2, path[..., None])[..., 0]  # [batch, frames]
    return (losses * real_columns(frames, losses.size(1), losses.device)).sum(dim=1)


def greedy_decode(log_probs: Tensor, frames: Tensor) -> tuple[list[list[int]], Tensor]:
    """Return each frame's best class, with repeats merged and then blanks dropped; and the probability of that text."""
    best = log_probs.argmax(dim=2).tolist()
    texts = [
        [now for before, now in zip([BLANK, *path], path[:count], strict=False) if now not in (before, BLANK)]
        for path, count in zip(best, frames.tolist(), strict=True)
    ]
    targets = nn.utils.rnn.pad_sequence([frames.new_tensor([*text, BLANK]) for text in texts], batch_first=True)
    lengths = frames.new_tensor([len(text) for text in texts])
    probabilities = ctc_loss(log_probs, frames, targets, lengths).neg().exp()  # [batch]
    return texts, probabilities.clamp(max=1)


def symbol_confidences(log_probs: Tensor, frames: Tensor, forced: Tensor | None = None) -> list[list[float]]:
    """Return for each symbol of `greedy_decode` its highest probability over the frames that it takes.

    A blank in a `forced` frame [batch, frames] stands for a symbol that was dropped. Its doubt goes to a neighbour.
    """
    (scores, best), lines = log_probs.max(dim=2), []
    dropped = scores.exp().where(forced & (best == BLANK), 1) if forced is not None else torch.ones_like(scores)
    for *columns, count in zip(best.tolist(), scores.exp().tolist(), dropped.tolist(), frames.tolist(), strict=True):
        line, doubt = list[float](), 1.0
        for number, run in groupby(list(zip(*columns, strict=True))[:count], itemgetter(0)):
            _, chances, doubts = zip(*run, strict=True)
            line += [max(chances)] * (number != BLANK)
            doubt = min(doubt, *doubts)
            if line:
                line[-1], doubt = min(line[-1], doubt), 1.0
        lines.append(line)
    return lines
