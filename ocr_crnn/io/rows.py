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
from oomkit.support.messages import InputError, log, quoted, reading_key

_MAX_NAMED = 20
_VERSION = re.compile(r"(?<=.)\.[a-z]{3}$")  # as in a.bin.png and a.nrm.png


class Row(NamedTuple):
    name: str  # as the user knows it
    source: str  # what the image is loaded from
    text: str
    width: int  # once it is scaled
    checksum: int  # of its pixels, for the data's fingerprint
    digest: bytes  # of its pixels, by which copies are known


def checked_rows(entries: Iterable[Entry], source: Path, height: int, must_fit: bool, skip_bad: bool) -> pa.Table:
    """Decode every image once, so that no bad one turns up in the middle of training."""
    rows = []
    problems = []
    for entry in track(entries, "checking"):
        try:
            rows.append(_checked(entry, height, must_fit))
        except InputError as error:
            problems.append(str(error))
    if not problems:
        return _table(rows)
    named = "".join(f"\n  {problem}" for problem in problems[:_MAX_NAMED])
    if len(problems) > _MAX_NAMED:
        named += f"\n  ... and {len(problems) - _MAX_NAMED} more"
    if not skip_bad or not rows:
        cure = f"Mend or remove them, or set {reading_key('skip_bad')}=true to go on without them."
        raise InputError(f"{source}: {len(problems)} image(s) cannot be used.{named}\n{cure}")
    log.warning("%s: skipping %d image(s).%s", source, len(problems), named)
    return _table(rows)


def _checked(entry: Entry, height: int, must_fit: bool) -> Row:
    if not str(entry.path).isprintable():
        raise InputError(f"{quoted(entry.path.name)} has a name that is not valid text. Rename it.")
    image = read_image(entry.path)
    width = prepared_width(image, height)
    if not entry.text:
        raise InputError(f"{entry.path} has no label.")
    if "\n" in entry.text:
        raise InputError(f"{entry.path} has a label of several lines, but an image holds one.")
    needed = frames_needed(entry.text)
    if must_fit and needed > frames_of(width):
        raise InputError(
            f"{entry.path} is too narrow for its label {quoted(entry.text)}, which needs {needed} frames "
            f"and gets {frames_of(width)}. Check the label, crop the image closer, or raise data.height."
        )
    pixels = image.tobytes()
    return Row(entry.name, str(entry.path), entry.text, width, crc32(pixels), digests([pixels]).tobytes())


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
