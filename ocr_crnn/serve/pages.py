"""Telling a line of text from a page. Scaled to a line's height, a page reads as a few confident symbols."""

import numpy as np
from PIL import Image

from oomkit.support.messages import InputError

_MAX_SIDE = 2000
_STRIPS = 16  # side by side: within a narrow strip, the lines of a skewed scan are still apart
_MIN_LINE_HEIGHT = 4  # pixels
_MIN_ASPECT, _MIN_STROKES = 2.0, 1.15  # of a band of text: its width over its height, and strokes in an inked column
_SIMILAR_HEIGHT = 0.6  # accents, and what a crop has left of the next line, are lower than this share of a line
_MIN_TEXT_SHARE = 1 / 16  # of the image's height


def one_line(image: Image.Image, name: object) -> Image.Image:
    """Return the image, unless it shows several lines of text, or one that is lost on its page."""
    grey = image.convert("L")
    grey.thumbnail((_MAX_SIDE, _MAX_SIDE))
    pixels = np.asarray(grey, dtype=np.float32)
    count = int(np.clip(pixels.shape[1] // 130, 1, _STRIPS))
    strips = list(filter(None, map(_line_heights, np.array_split(pixels, count, axis=1))))
    several = [sum(height >= _SIMILAR_HEIGHT * max(heights) for height in heights) > 1 for heights in strips]
    if strips and (2 * sum(several) > len(strips) or max(map(max, strips)) < _MIN_TEXT_SHARE * len(pixels)):
        raise InputError(f"{name} is not one line of text, but a page or a part of one. Crop it into its lines.")
    return image


def _line_heights(pixels: np.ndarray) -> list[int]:
    """Return the height of each band of rows that looks like text, as against a rule, a row of dots or a glyph."""
    contrast = np.abs(pixels - np.median(pixels))
    ink = contrast > max(contrast.max() / 2.5, 16)
    edges = (ink[:, 1:] != ink[:, :-1]).sum(axis=1)  # [rows]; a scan's dark border adds next to none
    amounts = ink.sum(axis=1) - ink.sum(axis=1).min()  # a stroke through the text leaves few edges, and is no gap
    inked = (edges > 0.1 * edges.max()) | (amounts > 0.5 * amounts.max())
    bands = np.flatnonzero(np.diff(inked, prepend=False, append=False)).reshape(-1, 2)  # top and bottom
    heights = []
    for top, bottom in bands:
        strokes = (np.diff(ink[top:bottom].astype(np.int8), axis=0, prepend=0) > 0).sum(axis=0)  # [columns]
        columns = np.flatnonzero(strokes)
        is_wide = bottom - top >= _MIN_LINE_HEIGHT and np.ptp(columns) >= _MIN_ASPECT * (bottom - top)
        if is_wide and strokes[columns].mean() >= _MIN_STROKES:
            heights.append(int(bottom - top))
    # A band that takes up much of the image is the line itself, however narrow.
    tallest = int((bands[:, 1] - bands[:, 0]).max(initial=0))
    return [tallest] if tallest > len(pixels) / 2 else heights
