"""Telling a line of text from a page. Scaled to a line's height, a page reads as a few confident symbols."""

from itertools import pairwise

import numpy as np
from PIL import Image

from oomkit.support.messages import InputError

_MAX_SIDE = 2000
_STRIPS = 16  # side by side: within a narrow strip, the lines of a skewed scan are still apart
_MIN_LINE_HEIGHT = 4  # pixels
_MIN_ASPECT, _MIN_STROKES = 2.0, 1.15  # of a band of text: its width over its height, and strokes in an inked column
_SIMILAR_HEIGHT = 0.6  # accents, and what a crop has left of the next line, are lower than this share of a line
_MIN_TEXT_SHARE = 1 / 16  # of the image's height
_MAX_CUT = 0.35  # of the lower of the bands on its two sides
_MIN_GOING_ON = 0.5  # of the strokes that reach a cut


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
    bands = _bands(_without_cuts(inked, ink))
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


def _bands(inked: np.ndarray) -> np.ndarray:
    """Return the top and the bottom of each run of inked rows."""
    return np.flatnonzero(np.diff(inked, prepend=False, append=False)).reshape(-1, 2)


def _without_cuts(inked: np.ndarray, ink: np.ndarray) -> np.ndarray:
    """Close each thin gap beyond which most strokes go on: a scratch or a pale line through the text has left it."""
    closed = inked.copy()
    for (top, start), (end, bottom) in pairwise(_bands(inked)):
        is_thin = end - start <= _MAX_CUT * min(start - top, bottom - end)
        is_cut = ~ink[start:end].all(axis=0)  # [columns]; a table's rules cross every gap
        above = ink[start - 1] & is_cut
        below = ink[end] & is_cut
        goes_on = above & (below | np.roll(below, 1) | np.roll(below, -1))  # a stroke may slant
        if is_thin and goes_on.sum() > _MIN_GOING_ON * (above.sum() + below.sum()) / 2:
            closed[start:end] = True
    return closed
