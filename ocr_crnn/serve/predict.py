"""What a trained model answers, and the picture of its results for the report."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch import Tensor

from ocr_crnn.data import TextLines
from ocr_crnn.io.direction import places_in, spell
from ocr_crnn.io.files import list_images
from ocr_crnn.io.images import from_memory, prepare, read_image
from ocr_crnn.model import greedy_decode, symbol_confidences
from ocr_crnn.samples import stack
from ocr_crnn.serve.export import portable
from ocr_crnn.serve.pages import one_line
from ocr_crnn.serve.worst import worst_lines
from oomkit.data.batching import in_order
from oomkit.data.columns import Columns
from oomkit.export import Portable
from oomkit.support.console import track
from oomkit.support.messages import InputError, examples, log
from oomkit.support.units import MiB
from oomkit.training import Task

Picture: TypeAlias = str | PathLike[str] | Image.Image | np.ndarray
_IMAGES_PER_BLOCK, _PREDICT_BATCH = 256, 8
_BYTES_PER_BLOCK = 128 * MiB


class Reading(NamedTuple):
    """What the network makes of one image."""

    text: str
    confidence: float  # the probability of the whole text
    confidences: list[float]  # of each of its characters


class ReadingLines(Task):
    """The half of `LineReader` that turns images into texts."""

    alphabet: list[str]
    height: int
    channels: int
    bidi: bool
    reads_files = True

    def read(self, log_probs: Tensor, frames: Tensor, allowed: Tensor | None = None) -> list[Reading]:
        forced = None if allowed is None else ~allowed[log_probs.argmax(dim=2)]
        # Not normalised again, so that a symbol which was forced on the network is doubtful.
        log_probs = log_probs.detach() if allowed is None else log_probs.masked_fill(~allowed, -1e4)
        (texts, probabilities), readings = greedy_decode(log_probs, frames), []
        for classes, whole, each in zip(
            texts, probabilities.tolist(), symbol_confidences(log_probs, frames, forced), strict=True
        ):
            text = spell(classes, self.alphabet, self.bidi)
            symbols = [self.alphabet[number - 1] for number in classes]
            printed = [chance for symbol, chance in zip(symbols, each, strict=True) for _ in symbol]
            readings.append(Reading(text, whole, [printed[place] for place in places_in("".join(symbols), text)]))
        return readings

    def _allowed(self, symbols: str) -> Tensor:
        """Return the mask of the classes that may be decoded. The blank always may."""
        wanted = set(normalize("NFC", symbols))
        if not wanted & set(self.alphabet):
            raise InputError(f"allow= has none of the model's symbols: {examples(self.alphabet, 200)}.")
        if unknown := sorted(wanted - set(self.alphabet)):
            log.warning("These symbols of allow= were not in training, and cannot be read: %s", examples(unknown))
        return torch.tensor([True, *(symbol in wanted for symbol in self.alphabet)], device=self.device)

    def predictions(
        self,
        input: Picture | Sequence[Picture] | None,
        columns: Columns | None = None,
        encoding: str | None = None,
        header: bool | None = None,
        skip_bad: bool = False,
        allow: str | None = None,
        characters: bool = False,
    ) -> Iterator[pa.Table]:
        """Yield the text of an image, or of each in a folder or a list. One in memory is named by its position.

        Texts hold only the symbols in `allow`. `characters` adds the confidence of each of a text's characters.
        """
        allowed = (
            None
            if allow is None
            else self._allowed("".join(allow) if isinstance(allow, list | tuple | set) else str(allow))
        )
        pictures: list[tuple[str, Picture]] = []
        if isinstance(input, str | PathLike):
            entries = list_images(Path(input), self.reading(columns, encoding, header, skip_bad))
            pictures = [(entry.name, entry.path) for entry in entries]
        elif input is not None:
            given: Any = [input] if isinstance(input, Image.Image) or _is_one_image(input) else input
            pictures = [(str(one if isinstance(one, str | PathLike) else n), one) for n, one in enumerate(given)]
        if not pictures:
            raise InputError("predict needs input=: an image, a folder of images, or a list of them.")
        for names, images in self._blocks(pictures, skip_bad):
            readings: dict[int, Reading] = {}
            for rows in in_order(len(names), _PREDICT_BATCH, np.array([image.shape[1] for image in images])):
                pixels, widths = stack([images[row] for row in rows])
                log_probs, frames = self.model(pixels.to(self.device), widths)
                readings |= zip(rows, self.read(log_probs, frames, allowed), strict=True)
            texts, whole, each = zip(*(readings[row] for row in range(len(names))), strict=True)
            names = [name.encode(errors="backslashreplace").decode() for name in names]
            table = pa.table({"image": names, "text": texts, "confidence": whole})
            yield table.append_column("confidences", pa.array(each, pa.list_(pa.float32()))) if characters else table

    def _blocks(
        self, pictures: list[tuple[str, Picture]], skip_bad: bool
    ) -> Iterator[tuple[list[str], list[np.ndarray]]]:
        """Names and prepared images, as many at a time as their size allows."""
        names, images, held, skipped = [], [], 0, 0
        for name, picture in track(pictures, "reading"):
            try:
                image = read_image(Path(picture)) if isinstance(picture, str | PathLike) else from_memory(picture, name)
                one_line(image, picture if isinstance(picture, str | PathLike) else f"Image {name}")
            except InputError as error:
                if not skip_bad:
                    raise InputError(f"{error} To go on without it, set skip_bad=true.") from None
                log.warning("Skipping: %s", error)
                skipped += 1
                continue
            names.append(name)
            images.append(prepare(image, self.height, self.channels))
            held += images[-1].nbytes
            if len(images) == _IMAGES_PER_BLOCK or held > _BYTES_PER_BLOCK:
                yield names, images
                names, images, held = [], [], 0
        if skipped == len(pictures):
            raise InputError("None of the images can be read.")
        if skipped:
            log.warning("Skipped %d of %d images.", skipped, len(pictures))
        if names:
            yield names, images

    def portable(self) -> Portable:
        return portable(self.model, self.alphabet, self.height, self.channels, self.bidi)

    def results_html(self, data: TextLines) -> str:
        lines: Any = data.splits.get("test") or data.splits.get("val")
        return worst_lines(lines, self.records) if self.records else ""


def _is_one_image(given: object) -> bool:
    """Tell one image's array, [height, width] or [height, width, channels], from a stack of them or of paths."""
    return isinstance(given, np.ndarray) and (given.ndim == 2 or (given.ndim == 3 and given.shape[2] <= 4))
