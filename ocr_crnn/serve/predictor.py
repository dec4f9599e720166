"""What a trained OCR model answers: the text of each image."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Self, TypeAlias
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch import Tensor

from ocr_crnn.io.assets import Assets
from ocr_crnn.io.files import list_images
from ocr_crnn.io.images import from_memory, prepare, read_image
from ocr_crnn.io.padding import stack
from ocr_crnn.scoring.decode import Transcript, transcribe
from ocr_crnn.serve.pages import one_line
from oomkit import serving
from oomkit.data.batching import in_order
from oomkit.data.reader import ReadOptions
from oomkit.support.console import track
from oomkit.support.messages import InputError, examples, log
from oomkit.support.units import MiB

if TYPE_CHECKING:
    from oomkit.export import Portable

Picture: TypeAlias = str | PathLike[str] | Image.Image | np.ndarray
_BATCH_SIZE = 8
_IMAGES_PER_BLOCK, _BYTES_PER_BLOCK = 256, 128 * MiB


class Predictor(serving.Predictor):
    """Serves an OCR model.

    Args:
        model: the trained network.
        assets: its alphabet, and the form of its images.
    """

    assets_type = Assets
    assets: Assets
    reads_files = True

    @classmethod
    def untrained(cls, assets: Assets, model: Callable[..., Any], settings: Mapping[str, Any]) -> Self:
        return cls(model(len(assets.alphabet), assets.channels, assets.height), assets)

    # The question.

    def read(self, images: list[np.ndarray], allowed: Tensor | None = None) -> list[Transcript]:
        """Return the text of each prepared image. They go through the network in batches of similar width."""
        lines: dict[int, Transcript] = {}
        for rows in in_order(len(images), _BATCH_SIZE, np.array([image.shape[1] for image in images])):
            pixels, widths = stack([images[row] for row in rows])
            log_probs, frames = self.model(pixels.to(self.device), widths)
            lines |= zip(rows, transcribe(log_probs, frames, self.assets, allowed), strict=True)
        return [lines[row] for row in range(len(images))]

    # From a request to that.

    def predictions(
        self,
        input: Picture | Sequence[Picture] | None,
        reading: ReadOptions,
        allow: str | Iterable[str] | None = None,
        characters: bool = False,
    ) -> Iterator[pa.Table]:
        """Yield the text of an image, or of each in a folder or a list. One in memory is named by its position.

        Texts hold only the symbols in `allow`. `characters` adds the confidence of each of a text's characters.
        """
        allowed = None if allow is None else self._allowed(allow)
        with TemporaryDirectory(prefix="oomkit-lines-") as scratch:  # for lines that are cut from pages
            pictures = _named_pictures(input, reading, Path(scratch))
            for names, images in self._blocks(pictures, reading.skip_bad):
                texts, whole, each = zip(*self.read(images, allowed), strict=True)
                names = [name.encode(errors="backslashreplace").decode() for name in names]
                columns = {"image": names, "text": texts, "confidence": whole}
                if characters:
                    columns["confidences"] = pa.array(each, pa.list_(pa.float32()))
                yield pa.table(columns)

    def _allowed(self, symbols: str | Iterable[str]) -> Tensor:
        """Return the mask of the classes that may be decoded. The blank always may."""
        alphabet = self.assets.alphabet
        wanted = set(normalize("NFC", "".join(map(str, symbols)) if isinstance(symbols, Iterable) else str(symbols)))
        if not wanted & set(alphabet):
            raise InputError(f"allow= has none of the model's symbols: {examples(alphabet, 200)}.")
        if unknown := sorted(wanted - set(alphabet)):
            log.warning("These symbols of allow= were not in training, and cannot be read: %s", examples(unknown))
        return torch.tensor([True, *(symbol in wanted for symbol in alphabet)], device=self.device)

    def _blocks(
        self, pictures: list[tuple[str, Picture]], skip_bad: bool
    ) -> Iterator[tuple[list[str], list[np.ndarray]]]:
        """Yield names and prepared images, as many at a time as their size allows."""
        names: list[str] = []
        images: list[np.ndarray] = []
        for name, image in _opened(pictures, skip_bad):
            names.append(name)
            images.append(prepare(image, self.assets.height, self.assets.channels, self.assets.stretch))
            if len(images) == _IMAGES_PER_BLOCK or sum(one.nbytes for one in images) > _BYTES_PER_BLOCK:
                yield names, images
                names, images = [], []
        if names:
            yield names, images

    def portable(self) -> Portable:
        from ocr_crnn.serve.export import portable

        return portable(self.model, self.assets)


def _named_pictures(given: Any, reading: ReadOptions, scratch: Path) -> list[tuple[str, Picture]]:
    pictures: list[tuple[str, Picture]] = []
    if isinstance(given, str | PathLike):
        pictures = [(entry.name, entry.path) for entry in list_images(Path(given), reading, scratch)]
    elif _is_one_image(given):
        pictures = [("0", given)]
    elif given is not None:
        pictures = [(str(one if isinstance(one, str | PathLike) else place), one) for place, one in enumerate(given)]
    if not pictures:
        raise InputError("predict needs input=: an image, a folder of images, or a list of them.")
    return pictures


def _is_one_image(given: object) -> bool:
    """Tell one image, or its array of [height, width] or [height, width, channels], from several."""
    if isinstance(given, np.ndarray):
        return given.ndim == 2 or (given.ndim == 3 and given.shape[2] <= 4)
    return isinstance(given, Image.Image)


def _opened(pictures: list[tuple[str, Picture]], skip_bad: bool) -> Iterator[tuple[str, Image.Image]]:
    """Yield each picture that shows one line. With `skip_bad`, the others are named and left out."""
    skipped = 0
    for name, picture in track(pictures, "reading"):
        try:
            if isinstance(picture, str | PathLike):
                image = one_line(read_image(Path(picture)), picture)
            else:
                image = one_line(from_memory(picture, name), f"Image {name}")
        except InputError as error:
            if not skip_bad:
                raise InputError(f"{error} To go on without it, set skip_bad=true.") from None
            log.warning("Skipping: %s", error)
            skipped += 1
        else:
            yield name, image
    if skipped == len(pictures):
        raise InputError("None of the images can be read.")
    if skipped:
        log.warning("Skipped %d of %d images.", skipped, len(pictures))
