"""The tuned recipe's way off CTC's early plateau: a flat start. `task.flat_start` selects it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ocr_crnn.data import Batch
from ocr_crnn.fix import BLANK
from ocr_crnn.model import real_columns, to_device
from ocr_crnn.scoring.metrics import why_still_misreading
from ocr_crnn.task import LineReader

_INK = 0.7  # of a line's mean edge strength: above the grain of its margins, and below its thin strokes


class FlatStartReader(LineReader):
    """A `LineReader` that first learns each label spread evenly over its line's ink, and brings CTC in gradually."""

    def line_losses(self, log_probs: Tensor, frames: Tensor, batch: Batch, eased: float) -> Tensor:
        losses = super().line_losses(log_probs, frames, batch, eased)
        if eased == 1:
            return losses
        inked = inked_frames(batch.images, batch.widths, frames, log_probs.size(1))
        spread = flat_start_loss(log_probs, frames, batch.targets, batch.lengths, inked)
        return eased * losses + (1 - eased) * spread

    def why_unfinished(self, scores: dict[str, float]) -> str | None:
        return why_still_misreading(scores.get("cer", 0), cure="another seed= or a higher task.easing")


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
