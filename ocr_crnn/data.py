"""The batches that the network trains on, and the datamodule that makes them from labelled images.

Pixels are read a batch at a time. Each image keeps its own width and each label its own length, which CTC is told.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch import Tensor

from ocr_crnn.io.assets import Assets
from ocr_crnn.io.direction import to_visual, without_marks
from ocr_crnn.io.files import list_labelled
from ocr_crnn.io.images import distort, frames_needed, prepare
from ocr_crnn.io.padding import stack
from ocr_crnn.io.problems import refuse_or_skip
from ocr_crnn.io.rows import (
    Decoded,
    decoded_lines,
    generated_rows,
    line_keys,
    load_file,
    load_generated,
    rows_of,
    split_off_narrow,
    stretch_needed,
    symbols_of,
)
from oomkit.data import DataModule, Parts, Samples
from oomkit.data.fingerprint import Content
from oomkit.data.module import PathArgument
from oomkit.data.reader import ReadOptions
from oomkit.data.refusals import with_all_refusals
from oomkit.runs.assets import load_assets
from oomkit.support.messages import examples, log, quoted

_GENERATED: dict[str, Any] = {"train": 500, "val": 100, "symbols": 10, "longest": 6, "width": None}


class Batch(NamedTuple):
    """Padded images with their labels."""

    images: Tensor  # [batch, channels, height, width]
    widths: Tensor  # [batch]
    targets: Tensor  # [batch, longest], classes from 1 up
    lengths: Tensor  # [batch]
    texts: list[str]
    indices: np.ndarray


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

    def collate(self, indices: np.ndarray, rng: np.random.Generator) -> Batch:
        """Return the batch that `LineReader.training_step` gets."""
        lines = [self.line(index, rng) for index in indices.tolist()]
        images = []
        labels = []
        for image, text in lines:
            shown = to_visual(text) if self.assets.bidi else text  # CTC needs the order of the pixels
            if self.augment:
                image = distort(image, self.augment, frames_needed(shown), rng)
            images.append(image)
            # Only held-out texts have symbols outside the alphabet. They are scored as text, where those are errors.
            label = [self.classes[symbol] for symbol in shown if symbol in self.classes]
            # CTC takes frames × symbols. A held-out label longer than its image is wide cannot fit, cut or not.
            labels.append(label[: image.shape[1]])

        lengths = [len(label) for label in labels]
        longest = max(*lengths, 1)
        targets = torch.tensor([label + [0] * (longest - len(label)) for label in labels])
        texts = [without_marks(text) if self.assets.bidi else text for _, text in lines]
        return Batch(*stack(images), targets, torch.tensor(lengths), texts, indices)

    def line(self, index: int, rng: np.random.Generator) -> tuple[np.ndarray, str]:
        """Return a prepared image with its text."""
        image = self.load(self.table["source"][index].as_py())
        return prepare(image, self.assets.height, self.assets.channels, self.assets.stretch), self.table["text"][
            index
        ].as_py()


class TextLines(DataModule[pa.Table]):
    """Reads images of single lines with their texts, or draws them.

    Args:
        *files: `train`, `val` and `test`, each a folder, a list or a table of images.
        labels: a table of image and text, for a folder or a list.
        height: images are scaled to this, and keep their proportions.
        channels: 1 for grey, or 3.
        augment: the strength of the random distortions in training.
        bidi: whether labels are in logical order. False if right-to-left ones are already in that of the pixels.
        batch_size: lines in a step.
        **settings: those of any `DataModule`.
    """

    assets_type = Assets
    usual_val_fraction = 0.05
    usual_min_val = 10
    assets: Assets
    earlier: Assets | None

    def __init__(
        self,
        *files: Any,
        labels: PathArgument = None,
        height: int = 32,
        channels: int = 3,
        augment: float = 0.0,
        bidi: bool = True,
        batch_size: int = 8,
        **settings: Any,
    ) -> None:
        super().__init__(*files, batch_size=batch_size, **settings)
        self.labels = self.path_of(labels)
        self.height = height
        self.channels = channels
        self.augment = augment
        self.bidi = bidi
        self.stretch = 1.0  # which the training images decide
        self.load_image: Callable[[str], Image.Image] = load_file

    # Reading.

    def load_rows(self, path: Path, split: str) -> pa.Table:
        return with_all_refusals(partial(self._read_lines, path, split), self.reading)

    def _read_lines(self, path: Path, split: str, reading: ReadOptions) -> pa.Table:
        lines, problems = decoded_lines(list_labelled(path, self.labels, reading, self.scratch_folder(), self.found))
        if split == "test":
            self.stretch = self.assets.stretch
        if split == "train":
            self.stretch = self._choose_stretch(lines)
            lines, too_narrow = split_off_narrow(lines, self.height, self.stretch)
            problems += too_narrow
        refuse_or_skip(problems, path, reading.skip_bad, others=len(lines), is_last=True)
        return rows_of(lines, self.height, self.stretch)

    def _choose_stretch(self, lines: list[Decoded]) -> float:
        if self.resumed_assets:
            return load_assets(self.resumed_assets, Assets).stretch
        stretch = stretch_needed(lines, self.height, least=self.earlier.stretch if self.earlier else 1.0)
        if stretch > 1:
            log.info("The symbols are narrow, so every image is made %g times as wide, in predicting too.", stretch)
        return stretch

    def generate(self) -> tuple[pa.Table, pa.Table]:
        sizes = _GENERATED | self.generated
        self.load_image = partial(load_generated, sizes["width"])
        return generated_rows(sizes, self.height, self.seed)

    def row_keys(self, rows: pa.Table) -> np.ndarray:
        return line_keys(rows)

    # What the model knows, and its samples.

    def make_assets(self, parts: Parts[pa.Table]) -> Assets:
        earlier = self.earlier.alphabet if self.earlier else []
        new = self.symbols_to_learn(parts.given_train) - set(earlier)
        return Assets(earlier + sorted(new), self.height, self.channels, self.bidi, self.stretch)

    def symbols_to_learn(self, train: pa.Table) -> set[str]:
        return symbols_of(train)

    def make_samples(self, rows: pa.Table, split: str) -> Lines:
        if unknown := self._unknown_symbols(rows):
            log.warning("Symbols that only the %s set has, which count as errors: %s", split, examples(unknown, 200))
        return Lines(rows, self.load_image, self.assets, self.augment if split == "train" else 0)

    def _unknown_symbols(self, rows: pa.Table) -> list[str]:
        return sorted(symbols_of(rows) - set(self.assets.alphabet))

    # What a run stores and says of its data.

    def fingerprinted(self, parts: Parts[pa.Table]) -> Iterator[Content]:
        for rows in (parts.train, parts.val):
            if rows is not None:
                yield from (rows["text"].combine_chunks(), rows["checksum"].to_numpy())

    def describe(self, parts: Parts[pa.Table]) -> None:
        given = parts.given_train
        alphabet = self.assets.alphabet
        log.info("%s lines. The alphabet has %d symbols: %s", f"{len(given):,}", len(alphabet), "".join(alphabet[:200]))
        self.counts = {"images": sum(map(len, parts.given)), "symbols": len(alphabet)}
        self.examples = [
            f"{quoted(row['name'])}, at {row['width']} × {self.height}: {quoted(row['text'])}"
            for row in given[:: -(-len(given) // 3)].to_pylist()
        ]

    def count_test(self, rows: pa.Table, samples: Lines) -> dict[str, int]:
        unknown = self._unknown_symbols(rows)
        return {"images": len(rows), "symbols": len(symbols_of(rows)), "unknown_symbols": len(unknown)}

    def known_ids(self, rows: pa.Table) -> dict[str, np.ndarray]:
        assert self.earlier
        return {"symbols": np.array([symbol in self.earlier.alphabet for symbol in symbols_of(rows)])}
