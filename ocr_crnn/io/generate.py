"""Generated lines: texts of mixed lengths in Pillow's own font, each drawn and distorted when it is asked for."""

import string
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

_SYMBOLS = string.digits + string.ascii_uppercase + string.ascii_lowercase + "+=?!#%&@$*()"  # 74, as in the original
_HEIGHT = 50
_PITCH = 26  # pixels from one symbol to the next


def generate_texts(count: int, symbols: int, longest: int, seed: int) -> list[str]:
    """Return random texts of the first so many `symbols`, each at least half as long as the `longest`."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(max(longest // 2, 1), longest + 1, count)
    return ["".join(rng.choice(list(_SYMBOLS[:symbols]), length)) for length in lengths]


@cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


def draw_text(text: str, width: int | None, seed: int) -> Image.Image:
    """Draw a line. Without a `width`, the image is as wide as its text."""
    rng = np.random.default_rng(seed)
    paper = int(rng.integers(190, 256))
    image = Image.new("L", (width or natural_width(text), _HEIGHT), paper)
    pen = ImageDraw.Draw(image)
    for place, symbol in enumerate(text):
        x = (place + 0.85) * _PITCH + rng.uniform(-2, 2)
        y = _HEIGHT / 2 + rng.uniform(-4, 4)
        ink = int(rng.integers(90))
        font = _font(int(rng.integers(26, 33)))
        pen.text((x, y), symbol, ink, font, anchor="mm")
    scratch = [(0, rng.uniform(0, _HEIGHT)), (image.width, rng.uniform(0, _HEIGHT))]
    pen.line(scratch, int(rng.integers(90, 160)))
    image = image.rotate(rng.uniform(-2, 2), Image.Resampling.BILINEAR, fillcolor=paper)
    return image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 1)))


def natural_width(text: str) -> int:
    return len(text) * _PITCH + 18
