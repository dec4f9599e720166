"""Lines cut from scanned pages that ALTO or PAGE XML describes, as kraken, eScriptorium and Transkribus export them."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
from PIL import Image, ImageDraw, ImageStat

from ocr_crnn.io.images import EXTENSIONS, read_image
from ocr_crnn.io.lists import Entry
from ocr_crnn.io.problems import refuse_or_skip
from oomkit.data.formats import head_of, root_element
from oomkit.data.markup import elements
from oomkit.support.console import track
from oomkit.support.messages import InputError, log, quoted

_SIGNATURE = re.compile(root_element("(alto|PcGts)"))
_MAX_COVER = 10  # times that a page's lines may cover it, all together


class _Line(NamedTuple):
    name: str
    outline: np.ndarray  # [points, 2], in the page's own units; no points if it has none
    text: str


class _Page(NamedTuple):
    image: Path
    width: float  # in those units, or 0 if they are the image's pixels
    lines: list[_Line]


def find_page_files(source: Path) -> list[Path]:
    """List the ALTO and PAGE files of a folder, or the source itself if it is one."""
    paths = sorted(source.rglob("[!.]*.[xX][mM][lL]")) if source.is_dir() else [source]
    return [path for path in paths if path.is_file() and _SIGNATURE.search(head_of(path))]


def cut_lines(
    paths: list[Path], folder: Path, labelled: bool, scratch: Path, skip_bad: bool
) -> dict[Path, list[Entry]]:
    """Cut each page's lines into files within `scratch`, and return them by the page's image."""
    pages: dict[Path, list[Entry]] = {}
    scratch = Path(tempfile.mkdtemp(dir=scratch))
    untranscribed = 0
    problems = []
    for path in track(paths, "cutting lines"):
        page = _read_page(path)
        if page.image.resolve() in pages:  # described in both formats
            continue
        lines = [line for line in page.lines if line.text or not labelled]
        untranscribed += len(page.lines) - len(lines)
        entries: list[Entry] = []
        pages[page.image.resolve()] = entries
        for line, cut in _cut_page(page, lines, path):
            if cut is None:
                problems.append(f"{path}, line {quoted(line.name)} has no outline with an area on the page.")
                continue
            file_name = f"{len(pages)}-{len(entries)}-{path.stem[:50]}-{line.name[:50]}.png"
            file = scratch / re.sub(r"[^\w.-]", "_", file_name)
            cut.save(file, compress_level=1)
            entries.append(Entry(f"{path.relative_to(folder).as_posix()}#{line.name}", file, line.text or None))
    count = sum(map(len, pages.values()))
    refuse_or_skip(problems, folder, skip_bad, others=count)
    without = f", leaving out {untranscribed:,} without a text" if untranscribed else ""
    log.info("%s: cut %s lines from %d page(s)%s.", folder, f"{count:,}", len(pages), without)
    return pages


def _cut_page(page: _Page, lines: list[_Line], path: Path) -> Iterator[tuple[_Line, Image.Image | None]]:
    """Yield each of these lines with its image, if it has one."""
    image = read_image(page.image)
    scale = image.width / page.width if page.width else 1
    covered = 0
    for line in lines:
        cut = _cut(image, line.outline * scale)
        if cut is not None:
            covered += cut.width * cut.height
        if covered > _MAX_COVER * image.width * image.height:
            raise InputError(f"{path}: its lines cover the page over {_MAX_COVER} times. Export it again.")
        yield line, cut


def _read_page(path: Path) -> _Page:
    """Read an ALTO or PAGE file. ALTO's attributes are in capitals."""
    image_name = ""
    widths = []
    lines: list[_Line] = []
    try:
        for _, element in elements(path):
            if element.tag == "fileName":
                image_name = (element.text or "").strip()
            elif element.tag == "Page":
                image_name = element.get("imageFilename", image_name)
                widths.append(float(element.get("imageWidth") or element.get("WIDTH") or 0))
            elif element.tag == "TextLine":
                name = element.get("id") or element.get("ID") or str(len(lines))
                lines.append(_Line(name, _outline(element), "".join(_text(element)).strip()))
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{path} has a number that cannot be read ({error}). Export it again.") from None
    if len(widths) != 1:
        raise InputError(f"{path} describes {len(widths)} pages. Export an ALTO or PAGE file for each.")
    return _Page(_find_image(path, image_name), widths[0], lines)


def _find_image(path: Path, stated: str) -> Path:
    """Return the page's image, by the name that its file states or else by that file's own name."""
    name = re.split(r"[/\\]", stated)[-1]
    endings = [*EXTENSIONS, *map(str.upper, EXTENSIONS)]
    folders = path.parent, path.parent / "..", path.parent / ".." / "images", path.parent / "images"
    for candidate in (name, *(path.stem + ending for ending in endings)):
        for folder in folders:
            if (folder / candidate).is_file():
                return folder / candidate
    raise InputError(
        f"{path} describes the page {quoted(name or path.stem)}. Put that image beside this ALTO or PAGE file."
    )


def _outline(line: Element) -> np.ndarray:
    """Return [points, 2], with no points for an outline that is missing or cannot be read."""
    try:
        return np.array(re.findall(r"-?\d+(?:\.\d+)?", _points(line)), dtype=float).reshape(-1, 2)
    except (ValueError, KeyError):
        return np.zeros((0, 2))


def _points(line: Element) -> str:
    """Return PAGE's coordinates, or else ALTO's polygon, or else the corners of ALTO's box."""
    coords = line.find("Coords")
    polygon = line.find("Shape/Polygon")
    if coords is not None:  # PAGE, which before 2013 had an element for each point
        return coords.get("points") or " ".join(f"{point.get('x')},{point.get('y')}" for point in coords)
    if polygon is not None:
        return polygon.attrib["POINTS"]
    left, top, width, height = (float(line.attrib[key]) for key in ("HPOS", "VPOS", "WIDTH", "HEIGHT"))
    return f"{left} {top} {left + width} {top} {left + width} {top + height} {left} {top + height}"


def _text(line: Element) -> Iterator[str]:
    """Yield the parts of a line's text. Of several readings in PAGE, the lowest index is the main one."""
    if readings := sorted(line.findall("TextEquiv"), key=lambda reading: int(reading.get("index", 0))):
        yield readings[0].findtext("Unicode", "")
        return
    for part in line:
        if part.tag == "Word":
            yield " " + "".join(_text(part))
        elif part.tag == "String":
            yield " " + part.get("CONTENT", "")
        elif part.tag == "HYP":  # a hyphen at the line's end
            yield part.get("CONTENT", "")


def _cut(page: Image.Image, outline: np.ndarray) -> Image.Image | None:
    """Return the line's box, with the paper's colour outside its outline, where other lines reach in."""
    outline = outline.round().clip(0, page.size)
    if len(outline) < 3 or not np.ptp(outline, axis=0).all():
        return None
    corner = outline.min(axis=0)
    box = page.crop((*corner.tolist(), *outline.max(axis=0).tolist()))
    mask = Image.new("1", box.size)
    ImageDraw.Draw(mask).polygon((outline - corner).ravel().tolist(), fill=1, outline=1)
    paper = Image.new(box.mode, box.size, tuple(ImageStat.Stat(box).median))
    return Image.composite(box, paper, mask)
