"""Labelled images as a table with a row for each: checked when they are read, or generated."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import pyarrow as pa
from PIL import Image

from ocr_crnn.io.generate import draw_text, generate_texts, natural_width
from ocr_crnn.io.images import frames_needed, frames_of, prepared_width, read_image
from ocr_crnn.io.lists import Entry
from oomkit.data import digests
from oomkit.support.console import track
from oomkit.support.messages import InputError, quoted

_STRETCHES: tuple[float, ...] = 1.5, 2.0, 3.0, 4.0
_MANY_NARROW = 0.1  # of the lines
_FEW_NARROW = 0.01
_ROOMY = 1.5  # frames for each one that a label needs
_VERSION = re.compile(r"(?<=.)\.[a-z]{3}$")  # as in a.bin.png and a.nrm.png


class Row(NamedTuple):
    name: str  # as the user knows it
    source: str  # what the image is loaded from
    text: str
    width: int  # once it is scaled
    checksum: int  # of its pixels, for the data's fingerprint
    digest: bytes  # of its pixels, by which copies are known


class Decoded(NamedTuple):
    """What is kept of an image that has been decoded once."""

    entry: Entry
    text: str
    size: tuple[int, int]
    checksum: int
    digest: bytes

    def frames(self, height: int, stretch: float) -> int:
        return frames_of(prepared_width(self.size, height, stretch))


def decoded_lines(entries: Iterable[Entry]) -> tuple[list[Decoded], list[str]]:
    """Decode every image once, so that no bad one turns up in training. Return the good ones, and the problems."""
    lines = []
    problems = []
    for entry in track(entries, "checking"):
        try:
            lines.append(_decoded(entry))
        except InputError as error:
            problems.append(str(error))
    return lines, problems


def _decoded(entry: Entry) -> Decoded:
    if not str(entry.path).isprintable():
        raise InputError(f"{quoted(entry.path.name)} has a name that is not valid text. Rename it.")
    image = read_image(entry.path)
    if not entry.text:
        raise InputError(f"{entry.path} has no label.")
    if "\n" in entry.text:
        raise InputError(f"{entry.path} has a label of several lines, but an image holds one.")
    pixels = image.tobytes()
    return Decoded(entry, entry.text, image.size, crc32(pixels), digests([pixels]).tobytes())


def stretch_needed(lines: list[Decoded], height: int, least: float) -> float:
    """Return how much wider to make all images, so that narrow symbols get the frames that CTC needs.

    That is for sets with many tight lines, as number plates are. One among roomy lines rather has a wrong label.
    """

    def room(stretch: float) -> np.ndarray:
        return np.array([line.frames(height, stretch) / frames_needed(line.text) for line in lines])

    too_narrow = np.sum(room(least) < 1)
    if not too_narrow:
        return least
    if np.median(room(least)) < _ROOMY:
        candidates = _STRETCHES
    elif too_narrow >= max(_MANY_NARROW * len(lines), 3):
        candidates = _STRETCHES[:2]
    else:
        return least
    roomy = [stretch for stretch in candidates if stretch > least and np.median(room(stretch)) >= _ROOMY]
    enough = [stretch for stretch in roomy if np.mean(room(stretch) < 1) < _FEW_NARROW]
    return (enough or roomy or [least])[0]


def split_off_narrow(lines: list[Decoded], height: int, stretch: float) -> tuple[list[Decoded], list[str]]:
    """Return the lines whose labels fit their frames, and a problem for each of the others."""
    fitting = []
    problems = []
    for line in lines:
        needed = frames_needed(line.text)
        frames = line.frames(height, stretch)
        if needed <= frames:
            fitting.append(line)
            continue
        problems.append(
            f"{line.entry.path} is too narrow for its label {quoted(line.text)}, which needs {needed} frames and gets "
            f"{frames}. Check the label, crop the margins above and below it, or raise data.height."
        )
    return fitting, problems


def rows_of(lines: list[Decoded], height: int, stretch: float) -> pa.Table:
    rows = [
        Row(entry.name, str(entry.path), text, prepared_width(size, height, stretch), checksum, digest)
        for entry, text, size, checksum, digest in lines
    ]
    return _table(rows)


def generated_rows(sizes: dict[str, Any], height: int, seed: int) -> tuple[pa.Table, pa.Table]:
    """Return lines for training and for validation, which `load_generated` draws when they are needed."""
    texts = generate_texts(sizes["train"] + sizes["val"], sizes["symbols"], sizes["longest"], seed)
    rows = []
    for number, text in enumerate(texts):
        source = f"{number} {text}"  # which is all that the drawing depends on
        width = round((sizes["width"] or natural_width(text)) * height / 50)
        rows.append(Row(f"generated {number}", source, text, width, 0, digests([source]).tobytes()))
    return _table(rows[: sizes["train"]]), _table(rows[sizes["train"] :])


def load_generated(width: int | None, source: str) -> Image.Image:
    seed, text = source.split(" ", 1)
    return draw_text(text, width, int(seed))


def load_file(source: str) -> Image.Image:
    return read_image(Path(source))


def line_keys(rows: pa.Table) -> np.ndarray:
    """Return [lines, 3] keys. Copies have the same pixels, or one text and one name but for its endings.

    `a.png` goes with `a.bin.png` in its own folder only. Two such marked versions go together wherever they are.
    """
    in_folder = []
    anywhere = []
    for source, text in zip(rows["source"].to_pylist(), rows["text"].to_pylist(), strict=True):
        path = Path(source)
        name = _VERSION.sub("", path.stem)
        in_folder.append(f"{path.parent / name}\n{text}")
        anywhere.append(in_folder[-1] if name == path.stem else f"{name}\n{text}")
    pixels = np.frombuffer(b"".join(rows["digest"].to_pylist()), "<u8")
    return np.stack([pixels, digests(in_folder), digests(anywhere)], axis=1)


def symbols_of(rows: pa.Table) -> set[str]:
    return set("".join(rows["text"].to_pylist()))


def _table(rows: list[Row]) -> pa.Table:
    return pa.table([list(column) for column in zip(*rows, strict=True)], names=Row._fields)
