"""The fonts that can draw a set of symbols, and which of the symbols each of them has."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from oomkit.support.messages import InputError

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
    from matplotlib import font_manager, ft2font, get_data_path

    if source and not source.exists():
        raise InputError(f"data.fonts={source} does not exist.")
    installed = [] if source else map(Path, font_manager.findSystemFonts())
    top = source or Path(get_data_path(), "fonts", "ttf")
    found: dict[str, tuple[str, frozenset[str], str]] = {}
    inked = {symbol: count for symbol, count in counts.items() if not symbol.isspace()}
    for path in sorted(path for path in (top, *top.rglob("*"), *installed) if path.suffix.lower() in _ENDINGS):
        with suppress(OSError, RuntimeError):  # damaged, or no outlines
            face = ft2font.FT2Font(str(path))
            own = frozenset(_drawn_by(face, inked, trusted=bool(source))) if face.scalable else frozenset()
            if own and (source or sum(inked[symbol] for symbol in own) >= _MIN_SHARE * sum(inked.values())):
                found.setdefault(f"{face.family_name} {face.style_name}", (str(path), own | {" "}, face.family_name))
    families = Counter(family.split(" ")[0] for *_, family in found.values())
    return [Font(path, own, families[family.split(" ")[0]] ** -0.7) for path, own, family in found.values()]


def _drawn_by(face: Any, symbols: Iterable[str], trusted: bool) -> Iterable[str]:
    """Fonts of ornaments and of mathematics put other shapes in the letters' places, as their glyphs' names tell."""
    from fontTools.agl import toUnicode

    for symbol in symbols:
        if index := face.get_char_index(ord(symbol)):
            name = face.get_glyph_name(index)
            named = unicodedata.normalize("NFKC", toUnicode(name)) == unicodedata.normalize("NFKC", symbol)
            if trusted or named or _UNNAMED.fullmatch(name):
                yield symbol
