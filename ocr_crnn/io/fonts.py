"""The fonts that can draw a set of symbols, and which of the symbols each of them has."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from oomkit.support.messages import InputError

if TYPE_CHECKING:
    from matplotlib.ft2font import FT2Font

_ENDINGS = ".ttf", ".otf", ".ttc"
_MIN_SHARE = 0.5  # of the text, that an installed font must be able to draw
_UNNAMED = re.compile(r"(glyph|cid|gid|g|afii)?\d+|uni[0-9a-f]{8}")


class Font(NamedTuple):
    """A font's file, with the symbols that it has of those wanted."""

    path: str
    symbols: frozenset[str]
    weight: float  # a family of many styles is not drawn that much more often


def find_fonts(source: Path | None, counts: Counter[str]) -> list[Font]:
    """Return the fonts of a file or a folder, or else those that are installed or that matplotlib ships."""
    from matplotlib.ft2font import FT2Font

    inked = {symbol: count for symbol, count in counts.items() if not symbol.isspace()}
    needed = 0 if source else _MIN_SHARE * sum(inked.values())
    found: dict[str, tuple[str, frozenset[str], str]] = {}  # the path, the symbols and the family of each style
    for path in _font_files(source):
        with suppress(OSError, RuntimeError):  # damaged, or no outlines
            face = FT2Font(str(path))
            if not face.scalable:
                continue
            symbols = frozenset(_drawn_by(face, inked, trusted=bool(source)))
            if symbols and sum(inked[symbol] for symbol in symbols) >= needed:
                family = face.family_name.split(" ")[0]
                found.setdefault(f"{face.family_name} {face.style_name}", (str(path), symbols | {" "}, family))
    styles = Counter(family for _, _, family in found.values())
    return [Font(path, symbols, weight=styles[family] ** -0.7) for path, symbols, family in found.values()]


def _font_files(source: Path | None) -> list[Path]:
    from matplotlib import font_manager, get_data_path

    if source is None:
        shipped = Path(get_data_path(), "fonts", "ttf").rglob("*")
        paths = [*shipped, *map(Path, font_manager.findSystemFonts())]
    elif source.exists():
        paths = [source, *source.rglob("*")]
    else:
        raise InputError(f"data.fonts={source} does not exist.")
    return sorted(path for path in paths if path.suffix.lower() in _ENDINGS)


def _drawn_by(face: "FT2Font", symbols: Iterable[str], trusted: bool) -> Iterator[str]:
    """Yield the symbols that a font can draw.

    Fonts of ornaments and of mathematics put other shapes in the letters' places. So unless the font is `trusted`, a
    glyph that is named as another symbol does not count.
    """
    from fontTools.agl import toUnicode

    for symbol in symbols:
        if index := face.get_char_index(ord(symbol)):
            name = face.get_glyph_name(index)
            named = unicodedata.normalize("NFKC", toUnicode(name)) == unicodedata.normalize("NFKC", symbol)
            if trusted or named or _UNNAMED.fullmatch(name):
                yield symbol
