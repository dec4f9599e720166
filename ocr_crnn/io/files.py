"""Finding the images of a folder or a list, and their labels."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ocr_crnn.io.images import EXTENSIONS
from ocr_crnn.io.labels import check_labels, text_of
from ocr_crnn.io.lists import TABLES, Entry, label_in_name, locate, read_list
from ocr_crnn.io.scans import cut_lines, descriptions
from oomkit.data.reader import ReadOptions
from oomkit.data.refusals import Implausible, with_cures
from oomkit.data.text import extension, open_bytes, text_lines
from oomkit.data.writer import WRITERS, written_columns
from oomkit.support.messages import InputError, examples, log
from oomkit.support.units import MiB

_LABEL_LISTS = ("labels.txt", "gt.txt")
_PREDICTED = ["image", "text", "confidence"]
_SERIAL = re.compile(r"(img|image|im|word|line|crop|scan|page|sample|photo|frame|dsc|train|test)[\W_]*\d+", re.I)


def list_images(source: Path, reading: ReadOptions) -> list[Entry]:
    """List the images to read. A page that ALTO or PAGE describes gives way to its lines."""
    return _with_lines(source, descriptions(source), reading, labelled=False)


def _with_lines(source: Path, described: list[Path], reading: ReadOptions, labelled: bool) -> list[Entry]:
    if not described:
        return _listed(source, reading)
    pages = cut_lines(described, source if source.is_dir() else source.parent, labelled)
    others = [Entry(path.relative_to(source).as_posix(), path) for path in _walk(source) if path.resolve() not in pages]
    if not (entries := [line for lines in pages.values() for line in lines] + others):
        raise InputError(f"{source}: its ALTO or PAGE files have no lines" + " with a text" * labelled + ".")
    return entries


def _listed(source: Path, reading: ReadOptions) -> list[Entry]:
    """List an image, a folder with all below it, a list of paths, or a table. The last two may give labels too."""
    if source.is_dir():
        entries = [Entry(path.relative_to(source).as_posix(), path) for path in _walk(source)]
    elif source.suffix.lower() in EXTENSIONS:
        entries = [Entry(source.name, source)]
    else:
        entries = read_list(source, source.parent, reading)
    if not entries:
        raise InputError(f"{source} has no images. These types are read: {' '.join(EXTENSIONS)}")
    return entries


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield from (
            Path(parent, name) for name in sorted(files) if name[0] != "." and name.lower().endswith(EXTENSIONS)
        )


def list_labelled(
    source: Path, labels: Path | None, reading: ReadOptions, found: set[Path] | None = None
) -> list[Entry]:
    """List images with their texts, or with None for a missing one. A file of labels is added to `found`."""
    entries = _labelled(source, labels, reading, found)

    def read(reading: ReadOptions) -> list[Entry]:
        texts = [entry._replace(text=entry.text and text_of(entry.text, reading.layout)) for entry in entries]
        if reading.checks_plausibility:
            check_labels([entry.text for entry in texts if entry.text], source)
        return texts

    return with_cures(read, reading)


def _labelled(source: Path, labels: Path | None, reading: ReadOptions, found: set[Path] | None) -> list[Entry]:
    """Take the labels from a table, or else from `.gt.txt` files, or else from pages' XML, or else from the names."""
    described = [] if labels else descriptions(source)
    if described and not any(source.rglob("*.gt.txt")):
        return _with_lines(source, described, reading, labelled=True)
    entries = _listed(source, reading)
    transcripts = [] if labels else [_transcript(entry) for entry in entries]
    if source.is_dir() and not labels and not any(transcripts):
        labels = _label_file(source, entries, reading)
    if labels:
        if found is not None:
            found.add(labels.absolute())
        entries = _join(entries, labels, source if source.is_dir() else source.parent, reading)
    elif all(entry.text is None for entry in entries):
        if any(transcripts):
            texts = [_read_transcript(path, reading) for path in transcripts]
        else:
            texts = _in_names(entries, source, reading)
            log.info("%s: there are no .gt.txt files and no label file, so the file names are the labels.", source)
        entries = [entry._replace(text=text) for entry, text in zip(entries, texts, strict=True)]
    return entries


def _in_names(entries: list[Entry], source: Path, reading: ReadOptions) -> list[str | None]:
    stems = [entry.path.stem for entry in entries]
    numbers = {int(stem) for stem in stems if stem.isdecimal()}
    counted = len(stems) > 9 and all(map(str.isdecimal, stems)) and max(numbers) - min(numbers) < 1.5 * len(numbers)
    words = {re.sub(r"[\W\d_]", "", stem) for stem in stems}
    one_word = len(stems) > 9 and len(words) == 1 and len(words.pop()) > 3  # `Screenshot 12`
    if reading.checks_plausibility and (counted or one_word or all(map(_SERIAL.fullmatch, stems))):
        raise Implausible(f"{source}: the file names are serial numbers. Give their texts in data.labels.")
    texts, _, counters = zip(*(stem.rpartition("_") for stem in stems), strict=True)
    if all(texts) and {*counters} == {*map(str, range(len(stems)))}:
        return list(texts)  # TRDG numbers its images after their texts
    return [label_in_name(entry.path) for entry in entries]


def _label_file(folder: Path, entries: list[Entry], reading: ReadOptions) -> Path | None:
    """Return the file in the folder, below it or beside it, that speaks of its images. None must be passed over."""
    stems = {entry.path.stem for entry in entries}
    parent = folder.resolve().parent
    inside, beside = _other_files(folder, "**/*"), _other_files(parent, "*")
    found = [p for p in inside if p.parent == folder and (extension(p) in TABLES or p.name.lower() in _LABEL_LISTS)]
    near = [path for name in ("labels", "gt", "annotations") for path in _other_files(parent / name, "*")]
    if not found and (own := [path for path in inside + near if path.stem.removeprefix("gt_") in stems]):
        raise InputError(f"{own[0]} may hold a label. Put it beside its image as NAME.gt.txt, or see data.labels.")
    names = {entry.path.name.encode(errors="ignore") for entry in entries}
    ids = {stem.encode(errors="ignore") for stem in stems}
    for path in [] if found else inside + near + beside:
        if found and path.parent == parent and found[0].parent != parent:
            break
        words = set(_words(path))
        if words & names:
            found += [path] * _has_labels(path, folder, reading)
        elif len(words & ids) > min(len(ids) / 2, 1000) and len(words) > 1.5 * len(words & ids) and path in inside:
            raise InputError(f"{path} may hold the labels, by ids without an ending. Give a table in data.labels.")
    if len(found) > 1:
        listed = examples(path.name for path in found)
        raise InputError(
            f"{folder} has several files that may hold labels: {listed}. Name one as data.train, or in data.labels."
        )
    if found:
        log.info("%s: the labels are in %s.", folder, found[0])
    return found[0] if found else None


def _other_files(folder: Path, pattern: str) -> list[Path]:
    files = (path for path in folder.glob(pattern) if not path.name.startswith((".", "~$")))
    return sorted(path for path in files if not path.name.lower().endswith(EXTENSIONS) and _may_label(path))


def _may_label(path: Path) -> bool:
    """The output of `predict` is no file of labels, unless the user names it as one."""
    return path.is_file() and (extension(path) not in WRITERS or written_columns(path) != _PREDICTED)


def _words(path: Path) -> list[bytes]:
    if extension(path) not in (".txt", ".json", ".xml", ".lst", ".list", ".csv", ".tsv", ".jsonl", ".yaml", ""):
        return []
    with open_bytes(path) as file:
        return re.split(rb"""[\s/\\"',;<>|]+""", file.read(4 * MiB).replace(b"\0", b""))


def _has_labels(path: Path, folder: Path, reading: ReadOptions) -> bool:
    """Tell whether a file has labels. A list of names alone has none, and nor has a list of another folder's images."""
    try:
        rows = read_list(path, folder, reading)
    except InputError as error:
        raise InputError(
            f"{path} names these images, but is not read as their labels. {error} See data.labels."
        ) from None
    return any(row.text and row.path.resolve().is_relative_to(folder.resolve()) for row in rows)


def _join(entries: list[Entry], labels: Path, images: Path, reading: ReadOptions) -> list[Entry]:
    rows = read_list(labels, images, reading)
    texts = {locate(row.name, images, row.path.parent, labels.parent).resolve(): row.text for row in rows}
    if missing := [path.name for path in texts if not path.exists()]:
        log.warning("%s: %d rows name no image in %s, such as %s.", labels, len(missing), images, missing[0])
    return [entry._replace(text=texts.get(entry.path.resolve())) for entry in entries]


def _transcript(entry: Entry) -> Path | None:
    """`line.gt.txt` goes with `line.png`, and with `line.bin.png`."""
    stems = entry.path.stem, Path(entry.path.stem).stem, entry.path.name
    endings = [*((stem, ".gt.txt") for stem in stems), (stems[0], ".txt")]
    names = [stem + spelling for stem, ending in endings for spelling in (ending, ending.upper())]
    return next(filter(os.path.isfile, (entry.path.parent / name for name in names)), None)


def _read_transcript(path: Path | None, reading: ReadOptions) -> str | None:
    return "\n".join(line for _, line in text_lines(path, reading.encoding)) if path else None
