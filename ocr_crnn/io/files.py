"""Finding the images of a folder or a list, and their labels."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ocr_crnn.io.images import EXTENSIONS
from ocr_crnn.io.label_files import find_label_file
from ocr_crnn.io.labels import check_labels, text_of
from ocr_crnn.io.lists import Entry, label_in_name, locate, read_list
from ocr_crnn.io.scans import cut_lines, find_page_files
from oomkit.data.reader import ReadOptions
from oomkit.data.refusals import Implausible, with_cures
from oomkit.data.text import text_lines
from oomkit.support.messages import InputError, log, reading_key

_MIN_NAMES = 10  # from which a habit that they all share is no chance
_SERIAL = re.compile(r"(img|image|im|word|line|crop|scan|page|sample|photo|frame|dsc|train|test)[\W_]*\d+", re.I)


def list_images(source: Path, reading: ReadOptions, scratch: Path) -> list[Entry]:
    """List the images to read. A page that ALTO or PAGE describes gives way to its lines, cut into `scratch`."""
    if page_files := find_page_files(source):
        return _lines_of_pages(source, page_files, scratch, reading, labelled=False)
    return _listed(source, reading)


def list_labelled(
    source: Path, labels: Path | None, reading: ReadOptions, scratch: Path, found: set[Path] | None = None
) -> list[Entry]:
    """List images with their texts, or with None for a missing one. A file of labels is added to `found`."""
    entries = with_cures(lambda reading: _labelled(source, labels, reading, scratch, found), reading)

    def read(reading: ReadOptions) -> list[Entry]:
        with_texts = [_with_text(entry, reading.layout) for entry in entries]
        if reading.checks_plausibility:
            check_labels([entry.text for entry in with_texts if entry.text], source)
        return with_texts

    return with_cures(read, reading)


def _with_text(entry: Entry, layout: str | None) -> Entry:
    return entry._replace(text=text_of(entry.text, layout)) if entry.text else entry


def _folder_of(source: Path) -> Path:
    return source if source.is_dir() else source.parent


def _lines_of_pages(
    source: Path, page_files: list[Path], scratch: Path, reading: ReadOptions, labelled: bool
) -> list[Entry]:
    """List the lines that are cut from the pages, and then the images that are no such page."""
    pages = cut_lines(page_files, _folder_of(source), labelled, scratch, reading.skip_bad)
    entries = [line for lines in pages.values() for line in lines]
    entries += [entry for entry in _walk(source) if entry.path.resolve() not in pages]
    if not entries:
        wanted = "lines with a text" if labelled else "lines"
        raise InputError(f"{source}: its ALTO or PAGE files have no {wanted}.")
    return entries


def _listed(source: Path, reading: ReadOptions) -> list[Entry]:
    """List an image, a folder with all below it, a list of paths, or a table. The last two may give labels too."""
    if source.is_dir():
        entries = list(_walk(source))
    elif source.suffix.lower() in EXTENSIONS:
        entries = [Entry(source.name, source)]
    else:
        entries = read_list(source, source.parent, reading)
    if not entries:
        raise InputError(f"{source} has no images. These types are read: {' '.join(EXTENSIONS)}")
    return entries


def _walk(folder: Path) -> Iterator[Entry]:
    """Yield the images in and below a folder, in order of their names, without hidden ones."""
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        for name in sorted(files):
            if not name.startswith(".") and name.lower().endswith(EXTENSIONS):
                path = Path(parent, name)
                yield Entry(path.relative_to(folder).as_posix(), path)


def _labelled(
    source: Path, labels: Path | None, reading: ReadOptions, scratch: Path, found: set[Path] | None
) -> list[Entry]:
    """Take the labels from a table, or else from `.gt.txt` files, or else from pages' XML, or else from the names."""
    if labels:
        return _with_label_file(_listed(source, reading), labels, source, reading, found)
    page_files = find_page_files(source)
    if page_files and not any(source.rglob("*.gt.txt")):
        return _lines_of_pages(source, page_files, scratch, reading, labelled=True)

    entries = _listed(source, reading)
    if any(entry.text is not None for entry in entries):  # the source is a list with labels
        return entries
    transcripts = [_find_transcript(entry.path) for entry in entries]
    if any(transcripts):
        return _with_labels(entries, [_read_transcript(path, reading) for path in transcripts])
    labels = find_label_file(source, entries, reading) if source.is_dir() else None
    if labels:
        return _with_label_file(entries, labels, source, reading, found)
    texts = _labels_in_names(entries, source, reading)
    log.info("%s: there are no .gt.txt files and no label file, so the file names are the labels.", source)
    return _with_labels(entries, texts)


def _with_labels(entries: list[Entry], texts: Sequence[str | None]) -> list[Entry]:
    return [entry._replace(text=text) for entry, text in zip(entries, texts, strict=True)]


def _with_label_file(
    entries: list[Entry], labels: Path, source: Path, reading: ReadOptions, found: set[Path] | None
) -> list[Entry]:
    """Give each image its label from the file, which is added to `found`."""
    if found is not None:
        found.add(labels.absolute())
    images = _folder_of(source)
    rows = read_list(labels, images, reading)
    texts = {locate(row.name, images, row.path.parent, labels.parent).resolve(): row.text for row in rows}
    if missing := [path.name for path in texts if not path.exists()]:
        log.warning("%s: %d rows name no image in %s, such as %s.", labels, len(missing), images, missing[0])
    return [entry._replace(text=texts.get(entry.path.resolve())) for entry in entries]


def _find_transcript(image: Path) -> Path | None:
    """Return the text file beside an image. `line.gt.txt` goes with `line.png`, and with `line.bin.png`."""
    stems_and_endings = [
        (image.stem, ".gt.txt"),
        (Path(image.stem).stem, ".gt.txt"),
        (image.name, ".gt.txt"),
        (image.stem, ".txt"),
    ]
    names = [stem + spelling for stem, ending in stems_and_endings for spelling in (ending, ending.upper())]
    return next(filter(os.path.isfile, (image.parent / name for name in names)), None)


def _read_transcript(path: Path | None, reading: ReadOptions) -> str | None:
    if path is None:
        return None
    return "\n".join(line for _, line in text_lines(path, reading.encoding))


def _labels_in_names(entries: list[Entry], source: Path, reading: ReadOptions) -> Sequence[str]:
    stems = [entry.path.stem for entry in entries]
    if reading.checks_plausibility and _are_serial_numbers(stems):
        raise Implausible(f"{source}: the file names are serial numbers. Give their texts in {reading_key('labels')}.")
    texts, _, counters = zip(*(stem.rpartition("_") for stem in stems), strict=True)
    if all(texts) and set(counters) == set(map(str, range(len(stems)))):
        return texts  # TRDG numbers its images after their texts
    return [label_in_name(entry.path) for entry in entries]


def _are_serial_numbers(stems: list[str]) -> bool:
    """Tell whether the names only count the images, as `img_1`, `0007` and `Screenshot 12` do."""
    if all(map(_SERIAL.fullmatch, stems)):
        return True
    if len(stems) < _MIN_NAMES:
        return False
    if all(map(str.isdecimal, stems)):
        numbers = set(map(int, stems))
        return max(numbers) - min(numbers) < 1.5 * len(numbers)
    word, *other_words = {re.sub(r"[\W\d_]", "", stem) for stem in stems}
    return not other_words and len(word) > 3
