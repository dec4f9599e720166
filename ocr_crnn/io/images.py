"""From an image file of any size and mode to the array that the network sees."""

import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from oomkit.support.messages import InputError

MAX_PIXELS = 40_000_000
MAX_ASPECT = 250  # width over height: a line of some 500 characters
EXTENSIONS = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".pbm", ".pgm", ".ppm", ".jfif")
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "PPM")  # not those that Pillow hands to another program
_MIN_WIDTH = 24
_MIN_CONTRAST = 16  # of 255, so that the noise of a blank image does not become ink


def frames_of(width: int) -> int:
    """Return the frames that either network is sure to give an image of this prepared width."""
    return (width - 9) // 4


def frames_needed(text: str) -> int:
    """Return the fewest frames that can spell a text. CTC needs a blank between two equal symbols."""
    return len(text) + sum(first == second for first, second in pairwise(text))


def prepared_width(size: tuple[int, int], height: int, stretch: float) -> int:
    """Return the width that `prepare` gives an image of this width and height."""
    return max(round(stretch * size[0] * height / size[1]), _MIN_WIDTH)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """Open an image file. A failure to open or to decode it becomes an `InputError`."""
    try:
        # Given a name, Pillow maps an uncompressed TIFF's pixels, and takes a rotated one's width for its height.
        with (
            warnings.catch_warnings(action="ignore"),
            path.open("rb") as file,
            Image.open(file, "r", _FORMATS) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise InputError(f"{path} has over {MAX_PIXELS:,} pixels. Crop it to one line of text.") from None
    except FileNotFoundError:
        raise InputError(f"{path} does not exist.") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error) as error:
        raise InputError(f"{path} is damaged or no image ({type(error).__name__}). Replace or remove it.") from None


def read_image(path: Path) -> Image.Image:
    """Read an image file of any mode, as upright and opaque 8-bit grey or RGB."""
    with _opened(path) as stored:
        image = _plain(stored)
    return _within_limits(image, path)


def from_memory(picture: Image.Image | np.ndarray, name: str) -> Image.Image:
    """Return a PIL image or an array as `read_image` returns a file.

    An array is [height, width] or [height, width, channels], in any range: `prepare` sets the contrast.
    """
    try:
        if not isinstance(picture, Image.Image):
            pixels = np.asarray(picture)
            if pixels.shape[2:] == (1,):
                pixels = pixels[..., 0]
            if pixels.dtype != np.uint8:
                pixels = _to_bytes(pixels)
            picture = Image.fromarray(pixels)
        return _within_limits(_plain(picture), f"Image {name}")
    except (TypeError, OSError, ValueError, IndexError) as error:
        raise InputError(f"Image {name} is no image of [height, width] or [height, width, channels]: {error}") from None


def _plain(stored: Image.Image) -> Image.Image:
    """Make an image upright, opaque, and 8-bit grey or RGB."""
    image = ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):  # convert() would clip these at 255
        image = Image.fromarray(_to_bytes(np.asarray(image)))
    elif image.has_transparency_data:
        image = _flatten(image.convert("RGBA"))
    return image.convert("L" if image.mode in ("1", "L") else "RGB")


def _to_bytes(pixels: np.ndarray) -> np.ndarray:
    """Stretch values of any range over 0 to 255."""
    values = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    spread = np.ptp(values)
    scale = 255 / spread if spread else 0
    return ((values - values.min()) * scale).round().astype(np.uint8)


def _within_limits(image: Image.Image, name: object) -> Image.Image:
    if not 0 < image.width <= MAX_ASPECT * image.height:
        raise InputError(f"{name} is over {MAX_ASPECT} times as wide as high. Cut it into shorter lines.")
    return image


def _flatten(image: Image.Image) -> Image.Image:
    """Lay the image on white, unless what shows is light text on nothing."""
    alpha = np.asarray(image.getchannel("A"))
    paper = "white"
    if 0 < alpha.mean() < 128:  # mostly transparent
        brightness = np.average(np.asarray(image.convert("L")), weights=alpha)
        if brightness > 128:
            paper = "black"
    return Image.alpha_composite(Image.new("RGBA", image.size, paper), image)


def prepare(image: Image.Image, height: int, channels: int, stretch: float = 1.0) -> np.ndarray:
    """Return [height, width, channels] float32, with the background near 0 and the ink near 1, in any colours."""
    width = max(round(stretch * image.width * height / image.height), 1)
    image = image.convert("L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)
    pixels = np.asarray(image, dtype=np.float32).reshape(height, -1, channels)
    grey = pixels.mean(axis=2)
    background = np.median(grey)
    darkest, lightest = grey.min(), grey.max()
    ink = darkest if background - darkest >= lightest - background else lightest
    pixels = pixels - background
    if ink != background:
        pixels /= np.sign(ink - background) * max(abs(ink - background), _MIN_CONTRAST)
    return np.pad(pixels, [(0, 0), (0, max(_MIN_WIDTH - width, 0)), (0, 0)])


def distort(pixels: np.ndarray, strength: float, min_frames: int, rng: np.random.Generator) -> np.ndarray:
    """Return a prepared image, stretched, slanted, bent and inked at random."""
    height, width, _ = pixels.shape
    stretch, slant, zoom, weight = strength * rng.uniform(-1, 1, 4) * [0.15, 0.15, 0.1, 0.5]
    new_width = max(round(width * (1 + stretch)), 4 * min_frames + 9, _MIN_WIDTH)

    # A strip for every two heights of width, each with its own four corners.
    edges = np.linspace(0, new_width, new_width // (2 * height) + 2).round().astype(int)
    jitter = strength * height * rng.normal(size=(3, len(edges))) * [[0.04], [0.02], [0.02]]
    x_jitter, top_jitter, bottom_jitter = jitter
    x = edges * width / new_width + x_jitter
    # The ends move outward only, so no glyph is lost.
    x[0] = -abs(x_jitter[0])
    x[-1] = width + abs(x_jitter[-1])
    middle = height * (0.5 + strength * rng.uniform(-0.05, 0.05))
    half_height = height * (1 + zoom) / 2
    top = middle - half_height + top_jitter
    bottom = middle + half_height + bottom_jitter
    lean = slant * height / 2
    mesh = []
    for left, right in pairwise(range(len(edges))):
        strip = edges[left], 0, edges[right], height
        left_corners = x[left] + lean, top[left], x[left] - lean, bottom[left]
        right_corners = x[right] - lean, bottom[right], x[right] + lean, top[right]
        mesh.append((strip, left_corners + right_corners))

    planes = [
        Image.fromarray(plane).transform((new_width, height), Image.Transform.MESH, mesh, Image.Resampling.BILINEAR)
        for plane in pixels.transpose(2, 0, 1)
    ]
    pixels = np.stack([np.asarray(plane) for plane in planes], axis=2)
    pixels = np.sign(pixels) * np.abs(pixels) ** np.float32(np.exp(weight))  # bolder or thinner strokes
    noise_level = np.float32(0.05 * strength * rng.random())
    return pixels + noise_level * rng.standard_normal(pixels.shape, dtype=np.float32)
