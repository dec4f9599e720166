"""Files that list images, with or without their labels: tables, and the lists of the field's tools and data sets."""

import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from ocr_crnn.io.images import EXTENSIONS
from oomkit.data import Role
from oomkit.data.damage import leave_out
from oomkit.data.reader import ReadOptions
from oomkit.data.text import WORKBOOKS, extension, text_blocks, text_lines
from oomkit.support.messages import InputError, log, quoted

TABLES = (".csv", ".tsv", ".jsonl", ".parquet", *WORKBOOKS)
_IMAGE = Role("image", "file file_name filename path image_path img image_name name")
_TEXT = Role("text", "label labels transcription transcript gt ground_truth words caption", optional=True)
_NAME = rf"(.+?(?:{'|'.join(map(re.escape, EXTENSIONS))}))"
_PLAIN = re.compile(rf"{_NAME}(?:[ \t]+(.*))?", re.IGNORECASE)  # PaddleOCR's, and most others
_ICDAR = re.compile(rf'{_NAME}, +"(.*)"', re.IGNORECASE)
_QUOTED_BY_CSV = re.compile(r'"[^"]*(""[^"]*)+"')  # a spreadsheet wrote it, so the list is read as a table
_MJSYNTH = re.compile(r"\d+_([^_]+)_(\d+)")  # a file's name: a counter, the word, and its place in the lexicon


class Entry(NamedTuple):
    """An image's path, with its label if it has one."""

    name: str  # as the user wrote it
    path: Path
    text: str | None = None


def locate(name: str, *folders: Path) -> Path:
    """Return the file of this name, which may lack its ending, in the first folder that has it."""
    spellings = name, name.replace("\\", "/")
    endings = [""] if name.lower().endswith(EXTENSIONS) else ["", *EXTENSIONS]
    candidates = (folder / (spelling + ending) for ending in endings for folder in folders for spelling in spellings)
    return next(filter(os.path.isfile, candidates), folders[0] / name)


def read_list(path: Path, images: Path, reading: ReadOptions) -> list[Entry]:
    """Names are taken from the folder of `images`, and from the list's own."""
    rows = None if extension(path) in TABLES or reading.columns else _doctr(path, reading) or _lines(path, reading)
    folders = images, path.parent, path.parent / "images", Path()
    entries = [Entry(name, locate(name, *folders), text) for name, text in rows or _table(path, reading)]
    if reading.checks_plausibility:
        _check_one_label_each(entries, path)
    return entries


def _check_one_label_each(entries: list[Entry], source: Path) -> None:
    """Refuse a list that gives one image two labels, however it spells the image's path."""
    labels: dict[Path, str] = {}
    for name, path, text in entries:
        if text and (first := labels.setdefault(path.resolve(), text)) != text:
            raise InputError(
                f"{source} gives {name} two different labels, {quoted(first)} and {quoted(text)}. Remove one."
            )


def label_in_name(path: Path) -> str:
    return match[1] if (match := _MJSYNTH.fullmatch(path.stem)) else path.stem


def _doctr(path: Path, reading: ReadOptions) -> list[tuple[str, str | None]] | None:
    """Read one JSON object, from each image's name to its text."""
    if extension(path) != ".json":
        return None
    try:
        # An object comes as a tuple of its pairs, so that a name which it has twice is seen.
        content = "".join(text_blocks(path, reading.encoding))
        labels = json.loads(content, object_pairs_hook=tuple, parse_int=str, parse_float=str)
    except (json.JSONDecodeError, RecursionError):
        return None  # it may be JSON Lines
    if isinstance(labels, tuple) and _IMAGE.find([name for name, _ in labels]) is not None:
        return None
    if not isinstance(labels, tuple) or not all(isinstance(text, str) for _, text in labels):
        raise InputError(f'{path} is not of the form {{"image.png": "text"}}. Give a table of image and text.')
    return [(name, text.strip()) for name, text in labels]


def _lines(path: Path, reading: ReadOptions) -> list[tuple[str, str | None]] | None:
    """Read one path a line, perhaps followed by its label. None if the file is not of that form."""
    lines = {number: line for number, line in text_lines(path, reading.encoding) if not line.startswith("# ")}
    pattern = _ICDAR if all(map(_ICDAR.fullmatch, list(lines.values())[:3])) else _PLAIN
    matches = {number: [*map(pattern.fullmatch, _one_image_each(line))] for number, line in lines.items()}
    bad = [number for number, found in matches.items() if not all(found)]
    if not lines or bad[:1] == [*lines][:1]:
        return None
    if bad:
        problem = f"{path}, line {bad[0]}: {quoted(lines[bad[0]])} does not name an image as the lines above do."
        leave_out(problem, bad, len(lines), reading.skip_bad)
    rows: list[tuple[str, str | None]] = [
        (match[1], match[2]) for found in matches.values() for match in found if match
    ]
    if pattern is _ICDAR:
        return [(name, re.sub(r'\\(["\\])', r"\1", text or "").replace('""', '"')) for name, text in rows]
    if all((word := _MJSYNTH.fullmatch(Path(name).stem)) and word[2] == text for name, text in rows):
        log.info("%s: as in MJSynth, the numbers index a lexicon, and the words are in the file names.", path)
        return [(name, label_in_name(Path(name))) for name, _ in rows]
    if reading.prefix and any(text and ("\t" in text or text.startswith('[{"')) for _, text in rows):
        raise InputError(f"{path} has more than a text after a name. Set data.columns=[0,1], or crop the lines first.")
    if any(_QUOTED_BY_CSV.fullmatch(text or "") for _, text in rows):
        return None
    return rows


def _one_image_each(line: str) -> list[str]:
    """Write out PaddleOCR's line for several images of one text: a JSON list of their names, a tab, and the text."""
    names, tab, text = line.partition("\t")
    if not re.fullmatch(r'\[\s*".*"\s*\]', names):
        return [line]
    try:
        return [f"{name}{tab}{text}" for name in json.loads(names)]
    except (ValueError, RecursionError):
        return [line]


def _table(path: Path, reading: ReadOptions) -> list[tuple[str, str | None]]:
    table = reading.table(path, [_IMAGE, _TEXT], quiet=True)
    labelled = bool(reading.prefix) and not reading.columns  # `predict` needs no texts
    if labelled and "text" not in table and len(table.spare) == 1:
        table.assign("text", next(iter(table.spare)))
    elif labelled and table.spare and ("text" not in table or not table.headers):
        raise InputError(f"{path}: cannot tell which column is the text. Set data.columns=[image,text].")
    table.announce()
    if "confidence" in table.spare and reading.prefix:
        log.warning("%s looks like the output of predict. Its texts are used as labels, mistakes and all.", path)
    names, texts = table.convert(lambda table: (table.ids("image").to_pylist(), table.columns.get("text")))
    return list(zip(names, [None] * len(names) if texts is None else texts.to_pylist(), strict=True))
