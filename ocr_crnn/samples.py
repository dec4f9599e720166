"""Labelled lines as batches of similar width. Pixels are read, or rendered, a batch at a time."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch import Tensor

from ocr_crnn.io.direction import to_visual, without_marks
from ocr_crnn.io.images import distort, frames_needed, prepare
from ocr_crnn.io.render import Renderer
from oomkit.data import Samples

_WIDTH_STEP = 32  # of batches with mixed widths: each new shape costs the convolutions a new kernel
_RENDERED_BESIDE = 0.5  # the share of the lines that are rendered, once the real ones have come in
_FIRST_LENGTH = 20  # symbols, of the lines before that. Short ones are cheap, and leave CTC's plateau sooner.


@dataclass(frozen=True)
class Assets:
    """What a line reader knows of its data."""

    alphabet: list[str]
    height: int
    channels: int
    bidi: bool  # whether its labels are reordered as right-to-left text is shown


class Batch(NamedTuple):
    """Padded images with their labels."""

    images: Tensor  # [batch, channels, height, width]
    widths: Tensor
    targets: Tensor  # [batch, longest], from 1 up
    lengths: Tensor
    texts: list[str]
    indices: np.ndarray


def stack(images: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
    """Prepared images as one zero-padded, channels-last batch, and their widths."""
    widths, (height, _, channels) = [image.shape[1] for image in images], images[0].shape
    padded = widths[0] if len(set(widths)) == 1 else -(-max(widths) // _WIDTH_STEP) * _WIDTH_STEP
    pixels = np.zeros((len(images), height, padded, channels), dtype=np.float32)
    for target, image in zip(pixels, images, strict=True):
        target[:, : image.shape[1]] = image
    return torch.from_numpy(pixels).permute(0, 3, 1, 2), torch.tensor(widths)


@dataclass
class Lines(Samples):
    """Labelled images, which are read and distorted a batch at a time."""

    table: pa.Table  # name, source, text and prepared width of each line
    load: Callable[[str], Image.Image]  # from a source
    assets: Assets
    augment: float = 0.0
    fewest = 1

    def __post_init__(self) -> None:
        self.lengths = self.table["width"].to_numpy()
        self.classes = {symbol: number for number, symbol in enumerate(self.assets.alphabet, 1)}

    def __len__(self) -> int:
        return len(self.table)

    def line(self, index: int, rng: np.random.Generator) -> tuple[np.ndarray, str]:
        """Return a prepared image with its text."""
        source, text = (self.table[name][index].as_py() for name in ("source", "text"))
        return prepare(self.load(source), self.assets.height, self.assets.channels), text

    def collate(self, indices: np.ndarray, rng: np.random.Generator) -> Batch:
        images, labels = map(list, zip(*(self.line(index, rng) for index in indices.tolist()), strict=True))
        shown = [to_visual(text) if self.assets.bidi else text for text in labels]
        texts = [without_marks(text) if self.assets.bidi else text for text in labels]
        if self.augment:
            images = [
                distort(image, self.augment, frames_needed(text), rng)
                for image, text in zip(images, shown, strict=True)
            ]
        # Only held-out texts have symbols outside the alphabet. They are scored as text, where those count as errors.
        encoded = [[self.classes[symbol] for symbol in text if symbol in self.classes] for text in shown]
        # CTC takes frames × symbols. A held-out label longer than its image is wide cannot fit, cut or not.
        encoded = [text[: image.shape[1]] for text, image in zip(encoded, images, strict=True)]
        lengths = list(map(len, encoded))
        targets = torch.tensor([text + [0] * (max(*lengths, 1) - len(text)) for text in encoded])
        return Batch(*stack(images), targets, torch.tensor(lengths), texts, indices)


@dataclass
class FewLines(Lines):
    """Repeats a small set within an epoch, and puts rendered lines in the place of some, and at first of all."""

    repeats: int = 1
    renderer: Renderer | None = None
    rendered_first: int = 0  # lines, before any real one

    def __post_init__(self) -> None:
        super().__post_init__()
        self.lengths, self._is_early = np.tile(self.table["width"].to_numpy(), self.repeats), False

    def __len__(self) -> int:
        return len(self.table) * self.repeats

    def after(self, seen: int) -> "FewLines":
        own = copy(self)
        own._is_early = seen < self.rendered_first
        return own

    def line(self, index: int, rng: np.random.Generator) -> tuple[np.ndarray, str]:
        if not self.renderer or not (self._is_early or rng.random() < _RENDERED_BESIDE):
            return super().line(index % len(self.table), rng)
        row = self.table.slice(index % len(self.table), 1).to_pylist()[0]
        length = min(len(row["text"]), _FIRST_LENGTH) if self._is_early else len(row["text"])
        if not (rendered := self.renderer.line(length, " " in self.classes, rng)):
            return super().line(index % len(self.table), rng)
        # No wider than the line that it stands for, which its batch was chosen by, but with room for its text.
        (image, text), height = rendered, self.assets.height
        width = max(min(image.width * height // image.height, row["width"]), 4 * frames_needed(text) + 9)
        return prepare(image.resize((width, height), Image.Resampling.BILINEAR), height, self.assets.channels), text
