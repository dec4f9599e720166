"""Lines drawn from fonts and text, with the wear of print and of scanning (after Jaderberg and others, 2014)."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont, features

from ocr_crnn.io.direction import to_visual
from ocr_crnn.io.fonts import Font

_SIZE = 36  # pixels to the em
_MADE_UP = 0.35  # the share of the words that are random symbols, so that the OCR model reads and does not recall
_SHORTEST_BANNED = 8  # a shorter held-out text may occur within another, as a word does
_TRIES = 20


class Renderer:
    """Draws lines of words from `texts`, and of random symbols. None of the `held_out` texts is ever among them.

    Args:
        fonts: the fonts to draw with.
        texts: where the words and the frequencies of symbols come from.
        held_out: the texts of validation and test.
        bidi: whether a text may run from right to left.
    """

    def __init__(self, fonts: Sequence[Font], texts: Iterable[str], held_out: Iterable[str], bidi: bool) -> None:
        self.fonts = fonts
        self.held_out = set(held_out)
        self.bidi = bidi
        self.banned = [text for text in self.held_out if len(text) >= _SHORTEST_BANNED]
        self.words = [word for text in texts if text not in self.held_out for word in text.split()]
        counts = Counter("".join(self.words))
        self.symbols = sorted(symbol for symbol in counts if any(symbol in font.symbols for font in fonts))
        self._odds = _normalised([counts[symbol] ** 0.3 for symbol in self.symbols])  # rare symbols need it most
        self._font_odds = _normalised([font.weight for font in fonts])

    def line(self, length: int, spaced: bool, rng: np.random.Generator) -> tuple[Image.Image, str] | None:
        """Return an image of about `length` symbols with its text, or None if every text tried is held out."""
        for _ in range(_TRIES):
            font = self.fonts[rng.choice(len(self.fonts), p=self._font_odds)]
            text = self._text(length, spaced, font, rng)
            if text and not self._is_held_out(text):
                return wear(self._draw(text, font, rng), rng), text
        return None

    def _is_held_out(self, text: str) -> bool:
        return text in self.held_out or any(banned in text for banned in self.banned)

    def _text(self, length: int, spaced: bool, font: Font, rng: np.random.Generator) -> str:
        """Return up to `length` symbols that the font has. A text without spaces is all random symbols."""
        text = ""
        for _ in range(length):
            word = self.words[rng.integers(len(self.words))]
            if rng.random() < _MADE_UP or not spaced:
                word = "".join(rng.choice(self.symbols, len(word), p=self._odds))
            text += "".join(symbol for symbol in word if symbol in font.symbols)
            if spaced:
                text += " "
            if len(text) >= length:
                break
        return " ".join(text[:length].split())

    def _draw(self, text: str, font: Font, rng: np.random.Generator) -> Image.Image:
        """Return white text on black, cropped to its ink. Only Raqm joins letters, and it also orders them itself."""
        shaped = self.bidi and features.check_feature("raqm")
        face = _face(font.path, bool(shaped))
        shown = to_visual(text) if self.bidi and not shaped else text
        spaces = rng.choice([1, 1, 1, 2])
        shown = shown.replace(" ", " " * spaces)
        image = Image.new("L", (int(face.getlength(shown)) + 2 * _SIZE, 3 * _SIZE))
        ImageDraw.Draw(image).text((_SIZE, _SIZE), shown, 255, face)
        return image.crop(image.getbbox())


@lru_cache(256)
def _face(path: str, shaped: bool) -> ImageFont.FreeTypeFont:
    engine = ImageFont.Layout.RAQM if shaped else ImageFont.Layout.BASIC
    return ImageFont.truetype(path, _SIZE, layout_engine=engine)


def wear(ink: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Return the line narrower or wider, within margins, with ink that has spread or faded, and often in two tones."""
    width = max(round(ink.width * rng.uniform(0.75, 1.1)), 1)
    ink = ink.resize((width, ink.height), Image.Resampling.BILINEAR)
    left, right, top, bottom = (1 + rng.exponential([3, 3, 2, 2])).astype(int)
    spare = max(_SIZE * 2 // 3 - ink.height, 0)  # a dash alone is no thick bar
    page = ink.crop((-left, -top - spare // 2, ink.width + right, ink.height + bottom + spare // 2))
    sharp = np.asarray(page, np.float32) / 255
    blur = ImageFilter.GaussianBlur(rng.uniform(0.3, 1.2))
    spread = np.asarray(page.filter(blur), np.float32) / 255
    coarse_noise = rng.standard_normal((page.height // 3 + 1, page.width // 3 + 1), np.float32)
    grain = np.asarray(Image.fromarray(coarse_noise).resize(page.size, Image.Resampling.BILINEAR))
    pixels = (sharp + 2 * spread) / 3 + rng.uniform(0, 0.09) * grain
    if rng.random() < 0.7:
        pixels = (pixels > rng.uniform(0.22, 0.5)).astype(np.float32)
    return Image.fromarray((255 * (1 - pixels.clip(0, 1))).astype(np.uint8))


def _normalised(weights: list[float]) -> np.ndarray:
    return np.array(weights) / sum(weights)
