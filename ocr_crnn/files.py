"""Finding the images of a folder or a list, and their labels."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ocr_crnn.images import EXTENSIONS
from oomkit.data import Role, read_table
from oomkit.data.table import Reading
from oomkit.data.text import extension, text_lines
from oomkit.messages import InputError, log, quoted

_IMAGE = Role("image", "file file_name filename path image_path img image_name name")
_TEXT = Role("text", "label labels transcription transcript gt ground_truth words caption")
_TABLES = (".csv", ".tsv", ".jsonl", ".parquet")
_LABEL_LISTS, _SPREADSHEETS = ("labels.txt", "gt.txt"), (".xlsx", ".xls", ".ods")
_LISTED = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, EXTENSIONS))}))(?:[ \t]+(.*))?", re.IGNORECASE)


class Entry(NamedTuple):
    name: str  # as the user wrote it
    path: Path
    text: str | None = None


def list_images(source: Path, reading: Reading) -> list[Entry]:
    """An image, a folder with all below it, a list of paths, or a table. The last two may give labels too."""
    if source.is_dir():
        entries = [Entry(path.relative_to(source).as_posix(), path) for path in _walk(source)]
    elif source.suffix.lower() in EXTENSIONS:
        entries = [Entry(source.name, source)]
    else:
        entries = _read_list(source, reading) or _read_table(source, source.parent, reading)
    if not entries:
        raise InputError(f"{source} has no images. These types are read: {' '.join(EXTENSIONS)}")
    return entries


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield from (
            Path(parent, name) for name in sorted(files) if name[0] != "." and name.lower().endswith(EXTENSIONS)
        )


def _locate(name: str, *folders: Path) -> Path:
    candidates = [folder / spelling for folder in folders for spelling in (name, name.replace("\\", "/"))]
    return next(filter(os.path.isfile, candidates), candidates[0])


def _read_list(path: Path, reading: Reading) -> list[Entry] | None:
    """One path a line, perhaps followed by its label. None if the file is not of that form."""
    if extension(path) in _TABLES or reading.columns:
        return None
    matches = [_LISTED.fullmatch(line) for _, line in text_lines(path, reading.encoding) if not line.startswith("# ")]
    if not all(matches):
        return None
    return [Entry(match[1], _locate(match[1], path.parent, Path()), match[2]) for match in matches if match]


def _read_table(path: Path, images: Path, reading: Reading) -> list[Entry]:
    table = read_table(path, [_IMAGE, Role(_TEXT.name, _TEXT.aliases, optional=True)], *reading)
    if "text" not in table and len(table.spare) == 1 and not reading.columns and reading.prefix:
        ((name, table.columns["text"]),) = table.spare.items()
        log.info("%s: the other column, %s, is taken for the text.", path, quoted(name))
    elif "text" not in table and table.spare and reading.prefix:
        raise InputError(f"{path}: cannot tell which column is the text. Set data.columns=[image,text].")
    if "confidence" in table.spare and reading.prefix:
        log.warning("%s looks like the output of predict. Its texts are used as labels, mistakes and all.", path)
    texts = table.columns["text"].to_pylist() if "text" in table else [None] * len(table)
    folders = images, path.parent, path.parent / "images", Path()
    return [
        Entry(name, _locate(name, *folders), text)
        for name, text in zip(table.ids("image").to_pylist(), texts, strict=True)
    ]


def list_labelled(source: Path, labels: Path | None, reading: Reading) -> list[Entry]:
    """Labels come from a table, or else from `.gt.txt` files, or else from the file names. None marks a missing one."""
    entries = list_images(source, reading)
    transcripts = [] if labels else [_transcript(entry) for entry in entries]
    if source.is_dir() and not labels and not any(transcripts):
        labels = _label_table(source)
    if labels:
        entries = _join(entries, labels, source if source.is_dir() else source.parent, reading)
    elif all(entry.text is None for entry in entries):
        if any(transcripts):
            texts = [_read_transcript(path, reading) for path in transcripts]
        else:
            log.info("%s: there are no .gt.txt files and no table, so the file names are the labels.", source)
            texts = [entry.path.stem for entry in entries]
        entries = [entry._replace(text=text) for entry, text in zip(entries, texts, strict=True)]
    return [entry._replace(text=entry.text and _normalised(entry.text)) for entry in entries]


def _label_table(folder: Path) -> Path | None:
    files = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "~$")))
    tables = [path for path in files if extension(path) in _TABLES or path.name.lower() in _LABEL_LISTS]
    if not tables and (sheets := [path for path in files if extension(path) in _SPREADSHEETS]):
        raise InputError(f"{sheets[0]} may hold the labels, but cannot be read. Save it as CSV, or move it away.")
    if len(tables) > 1:
        raise InputError(f"{folder} has several tables. Name the one with the labels in data.labels.")
    return tables[0] if tables else None


def _normalised(label: str) -> str:
    """What looks the same in an image is the same symbol."""
    return unicodedata.normalize("NFC", label).replace("\xa0", " ")


def _join(entries: list[Entry], labels: Path, images: Path, reading: Reading) -> list[Entry]:
    texts: dict[Path, str | None] = {}
    for row in _read_list(labels, reading) or _read_table(labels, images, reading):
        if texts.setdefault(_locate(row.name, images, row.path.parent, labels.parent).resolve(), row.text) != row.text:
            raise InputError(f"{labels} gives {row.name} two different labels. Remove one.")
    if missing := [path.name for path in texts if not path.exists()]:
        log.warning("%s: %d rows name no image in %s, such as %s.", labels, len(missing), images, missing[0])
    return [entry._replace(text=texts.get(entry.path.resolve())) for entry in entries]


def _transcript(entry: Entry) -> Path | None:
    """`line.gt.txt` goes with `line.png`, and with `line.bin.png`."""
    stems = entry.path.stem, Path(entry.path.stem).stem, entry.path.name
    endings = [*((stem, ".gt.txt") for stem in stems), (stems[0], ".txt")]
    names = [stem + spelling for stem, ending in endings for spelling in (ending, ending.upper())]
    return next(filter(os.path.isfile, (entry.path.parent / name for name in names)), None)


def _read_transcript(path: Path | None, reading: Reading) -> str | None:
    return "\n".join(line for _, line in text_lines(path, reading.encoding)) if path else None
