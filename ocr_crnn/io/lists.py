"""Files that list images, with or without their labels: tables, and the lists of the field's tools and data sets."""

import json
import os
import re
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ocr_crnn.io.images import EXTENSIONS
from ocr_crnn.io.problems import refuse_or_skip
from oomkit.data import Role
from oomkit.data.damage import leave_out
from oomkit.data.ids import FORMULA_START
from oomkit.data.reader import ReadOptions
from oomkit.data.text import WORKBOOKS, extension, text_blocks, text_lines
from oomkit.support.messages import InputError, log, quoted

Rows = list[tuple[str, str | None]]  # each image's name, and any label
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
    spellings = name, name.replace("\\", "/"), re.sub(f"^'(?={FORMULA_START})", "", name)  # the last as our CSV has it
    endings = [""] if name.lower().endswith(EXTENSIONS) else ["", *EXTENSIONS]
    candidates = (folder / (spelling + ending) for ending in endings for folder in folders for spelling in spellings)
    return next(filter(os.path.isfile, candidates), folders[0] / name)


def read_list(path: Path, images: Path, reading: ReadOptions) -> list[Entry]:
    """Read a file that lists images. They are looked for in the folder of `images`, and then around the list."""
    folders = images, path.parent, path.parent / "images", Path()
    entries = [Entry(name, locate(name, *folders), text) for name, text in _read_rows(path, reading)]
    if reading.checks_plausibility:
        entries = _with_one_label_each(entries, path, reading.skip_bad)
    return entries


def _read_rows(path: Path, reading: ReadOptions) -> Rows:
    """Read the list as docTR's, or else as a path a line, or else as a table."""
    if extension(path) not in TABLES and not reading.columns:
        read = _read_doctr if extension(path) == ".json" else _read_lines
        if rows := read(path, reading):
            return rows
    return _read_table(path, reading)


def _with_one_label_each(entries: list[Entry], source: Path, skip_bad: bool) -> list[Entry]:
    """Refuse or leave out an image that is given two labels, however the list spells its path."""
    labels: dict[Path, str] = {}
    problems: dict[Path, str] = {}
    images = [entry.path.resolve() for entry in entries]
    for image, (name, _, text) in zip(images, entries, strict=True):
        if text and labels.setdefault(image, text) != text:
            problems[image] = f"{name} has two different labels, {quoted(labels[image])} and {quoted(text)}."
    kept = [entry for image, entry in zip(images, entries, strict=True) if image not in problems]
    refuse_or_skip(list(problems.values()), source, skip_bad, others=len(kept))
    return kept


def label_in_name(path: Path) -> str:
    """Return the label that a file's name is, or that it holds as MJSynth's do."""
    match = _MJSYNTH.fullmatch(path.stem)
    return match[1] if match else path.stem


def _read_doctr(path: Path, reading: ReadOptions) -> Rows | None:
    """Read one JSON object, from each image's name to its text. Return None for a file of another form."""
    try:
        # An object comes as a tuple of its pairs, so that a name which it has twice is seen.
        content = "".join(text_blocks(path, reading.encoding))
        labels = json.loads(content, object_pairs_hook=tuple, parse_int=str, parse_float=str)
    except (json.JSONDecodeError, RecursionError):
        return None  # it may be JSON Lines
    if isinstance(labels, tuple) and _IMAGE.find([name for name, _ in labels]) is not None:
        return None  # JSON Lines of one row
    if isinstance(labels, list) or (isinstance(labels, tuple) and any(isinstance(text, list) for _, text in labels)):
        return None  # a list of records, which is read as a table
    if not isinstance(labels, tuple) or not all(isinstance(text, str) for _, text in labels):
        raise InputError(f'{path} is not of the form {{"image.png": "text"}}. Give a table of image and text.')
    return [(name, text.strip()) for name, text in labels]


def _read_lines(path: Path, reading: ReadOptions) -> Rows | None:
    """Read one path a line, perhaps followed by its label. Return None for a file of another form."""
    lines = {number: line for number, line in text_lines(path, reading.encoding) if not line.startswith("# ")}
    is_icdar = all(map(_ICDAR.fullmatch, islice(lines.values(), 3)))
    rows = _match_lines(lines, _ICDAR if is_icdar else _PLAIN, path, reading.skip_bad)
    if not rows:
        return None
    if is_icdar:
        return [(name, _unescaped(text or "")) for name, text in rows]
    return _plain_labels(rows, path, reading)


def _plain_labels(rows: Rows, path: Path, reading: ReadOptions) -> Rows | None:
    """Take what follows each name for its label. Return None if that is quoted as in a table."""
    if all(_is_mjsynth(name, text) for name, text in rows):
        log.info("%s: as in MJSynth, the numbers index a lexicon, and the words are in the file names.", path)
        return [(name, label_in_name(Path(name))) for name, _ in rows]
    texts = [text for _, text in rows if text]
    if not reading.is_predicting and any(map(_is_more_than_a_text, texts)):
        raise InputError(f"{path} has more than a text after a name. Set data.columns=[0,1], or crop the lines first.")
    if any(map(_QUOTED_BY_CSV.fullmatch, texts)):
        return None
    return rows


def _match_lines(lines: dict[int, str], pattern: re.Pattern[str], path: Path, skip_bad: bool) -> Rows:
    """Return the names and texts in these numbered lines, or none if the first line does not fit the pattern."""
    rows: Rows = []
    bad = []
    for index, (number, line) in enumerate(lines.items()):
        matches = [pattern.fullmatch(one) for one in _one_image_each(line)]
        if not all(matches):
            if index == 0:
                return []
            bad.append(number)
        rows += [(match[1], match[2]) for match in matches if match]
    if bad:
        problem = f"{path}, line {bad[0]}: {quoted(lines[bad[0]])} does not name an image as the lines above do."
        leave_out(problem, bad, len(lines), skip_bad)
    return rows


def _unescaped(text: str) -> str:
    """Undo ICDAR's escapes: a backslash before a quote or a backslash, and a doubled quote."""
    return re.sub(r'\\(["\\])', r"\1", text).replace('""', '"')


def _is_mjsynth(name: str, text: str | None) -> bool:
    """Tell whether the text only repeats the number at the end of the file's name."""
    match = _MJSYNTH.fullmatch(Path(name).stem)
    return match is not None and match[2] == text


def _is_more_than_a_text(text: str) -> bool:
    """Tell whether a label has further columns, or is a detector's JSON list of boxes."""
    return "\t" in text or text.startswith('[{"')


def _one_image_each(line: str) -> list[str]:
    """Write out PaddleOCR's line for several images of one text: a JSON list of their names, a tab, and the text."""
    names, tab, text = line.partition("\t")
    if not re.fullmatch(r'\[\s*".*"\s*\]', names):
        return [line]
    try:
        return [f"{name}{tab}{text}" for name in json.loads(names)]
    except (ValueError, RecursionError):
        return [line]


def _read_table(path: Path, reading: ReadOptions) -> Rows:
    table = reading.table(path, [_IMAGE, _TEXT], quiet=True)
    if not reading.is_predicting and not reading.columns:  # `predict` needs no texts
        if "text" not in table and len(table.spare) == 1:
            table.assign("text", next(iter(table.spare)))
        elif table.spare and ("text" not in table or not table.has_header):
            raise InputError(f"{path}: cannot tell which column is the text. Set data.columns=[image,text].")
    table.announce()
    if "confidence" in table.spare and not reading.is_predicting:
        log.warning("%s looks like the output of predict. Its texts are used as labels, mistakes and all.", path)
    names, texts = table.convert(lambda table: (table.ids("image").to_pylist(), table.columns.get("text")))
    if texts is None:
        return [(name, None) for name in names]
    return list(zip(names, texts.to_pylist(), strict=True))
