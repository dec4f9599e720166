"""Finding the file that holds the labels of a folder's images."""

import re
from pathlib import Path

from ocr_crnn.io.images import EXTENSIONS
from ocr_crnn.io.lists import TABLES, Entry, read_list
from oomkit.data.reader import ReadOptions
from oomkit.data.text import extension, open_bytes
from oomkit.data.writer import WRITERS, written_columns
from oomkit.support.messages import InputError, examples, log, reading_key
from oomkit.support.units import MiB

_USUAL_NAMES = ("labels.txt", "gt.txt")
_USUAL_FOLDERS = ("labels", "gt", "annotations")
_TEXT_ENDINGS = (".txt", ".json", ".xml", ".lst", ".list", ".csv", ".tsv", ".jsonl", ".yaml", "")
_PREDICTED = ["image", "text", "confidence"]


def find_label_file(folder: Path, entries: list[Entry], reading: ReadOptions) -> Path | None:
    """Find the label file in the folder, below it or beside it.

    A file that may hold labels and cannot be read as such is refused, or the file names would be learnt in their place.
    """
    inside = _other_files(folder, "**/*")
    found = [path for path in inside if path.parent == folder and _is_named_like_labels(path)]
    if not found:
        found = _search_by_content(folder, inside, entries, reading)
    if not found:
        return None
    if len(found) > 1:
        listed = examples(path.name for path in found)
        raise InputError(f"{folder} has several files that may hold labels: {listed}. {_name_it()}")
    log.info("%s: the labels are in %s.", folder, found[0])
    return found[0]


def _name_it() -> str:
    return f"To be sure of the labels, name a table of image and text in {reading_key('labels')}."


def _is_named_like_labels(path: Path) -> bool:
    return extension(path) in TABLES or path.name.lower() in _USUAL_NAMES


def _search_by_content(folder: Path, inside: list[Path], entries: list[Entry], reading: ReadOptions) -> list[Path]:
    """Return the files that name these images and give them labels. Those in the parent folder are the last resort."""
    parent = folder.resolve().parent
    near = [path for name in _USUAL_FOLDERS for path in _other_files(parent / name, "*")]
    _check_none_named_as_an_image(inside + near, entries)
    names = {entry.path.name.encode(errors="ignore") for entry in entries}
    stems = {entry.path.stem.encode(errors="ignore") for entry in entries}
    found: list[Path] = []
    for path in inside + near + _other_files(parent, "*"):
        if found and path.parent == parent and found[0].parent != parent:
            break
        words = _words(path)
        if words & names:
            if _has_labels(path, folder, reading):
                found.append(path)
        elif _has_stems_and_more(words, stems) and path in inside:
            raise InputError(f"{path} may hold the labels, by ids without an ending. {_name_it()}")
    return found


def _check_none_named_as_an_image(paths: list[Path], entries: list[Entry]) -> None:
    stems = {entry.path.stem for entry in entries}
    for path in paths:
        if path.stem.removeprefix("gt_") in stems:
            raise InputError(f"{path} may hold a label. Put it beside its image as NAME.gt.txt. {_name_it()}")


def _has_stems_and_more(words: set[bytes], stems: set[bytes]) -> bool:
    """Tell whether a file names many of the images without their endings, and has other words too."""
    named = len(words & stems)
    return named > min(len(stems) / 2, 1000) and len(words) > 1.5 * named


def _other_files(folder: Path, pattern: str) -> list[Path]:
    """List the files that could hold labels: those that are neither hidden, nor images, nor output of `predict`."""
    files = []
    for path in folder.glob(pattern):
        if path.name.startswith((".", "~$")) or path.name.lower().endswith(EXTENSIONS):
            continue
        if path.is_file() and not _is_prediction(path):
            files.append(path)
    return sorted(files)


def _is_prediction(path: Path) -> bool:
    """Tell whether `predict` wrote this file. It is then no label file, unless the user names it as one."""
    return extension(path) in WRITERS and written_columns(path) == _PREDICTED


def _words(path: Path) -> set[bytes]:
    """Return the words and the parts of paths in the start of a text file."""
    if extension(path) not in _TEXT_ENDINGS:
        return set()
    with open_bytes(path) as file:
        start = file.read(4 * MiB).replace(b"\0", b"")
    return set(re.split(rb"""[\s/\\"',;<>|]+""", start))


def _has_labels(path: Path, folder: Path, reading: ReadOptions) -> bool:
    """Tell whether a file has labels. A list of names alone has none, and nor has a list of another folder's images."""
    try:
        rows = read_list(path, folder, reading)
    except InputError as error:
        problem = f"{path} names these images, but is not read as their labels. {error} {_name_it()}"
        raise InputError(problem).passed_by(**error.trial) from None
    if extension(path) == ".json" and not any(row.text for row in rows):  # as COCO's, whose texts stand apart
        raise InputError(f"{path} names these images, but its records have no texts. {_name_it()}")
    return any(row.text and row.path.resolve().is_relative_to(folder.resolve()) for row in rows)
