"""Read lines of text in images, and print a line of JSON for each.

Needs torch, NumPy and Pillow, and python-bidi for right-to-left text. From Python: `Reader()(images)`.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from ocr_crnn.io.direction import spell
from ocr_crnn.io.images import from_memory, prepare, read_image
from ocr_crnn.io.padding import stack
from ocr_crnn.scoring.decode import greedy_decode
from ocr_crnn.serve.pages import one_line
from oomkit.support.messages import InputError
from oomkit.support.streams import accept_any_text


class Reader:
    """Reads lines with the exported program."""

    def __init__(self, folder: str | Path = Path(__file__).parent) -> None:
        self.settings = json.loads(Path(folder, "settings.json").read_bytes())
        with Path(folder, "model.pt2").open("rb") as file:  # on Windows torch cannot open a non-Latin path
            self.program = torch.export.load(file).module()

    def __call__(self, images: Sequence[str | Path | Image.Image | np.ndarray]) -> list[dict[str, Any]]:
        """Return the text and the confidence of each file, PIL image or array. They make one batch."""
        opened = [
            read_image(Path(image)) if isinstance(image, str | Path) else from_memory(image, str(number))
            for number, image in enumerate(images)
        ]
        opened = [one_line(image, f"Image {number}") for number, image in enumerate(opened)]
        form = [self.settings[name] for name in ("height", "channels", "stretch")]
        pixels, widths = stack([prepare(image, *form) for image in opened])
        decoded, confidences = greedy_decode(*self.program(pixels, widths))
        texts = [spell(classes, self.settings["alphabet"], self.settings["bidi"]) for classes in decoded]
        return [{"text": text, "confidence": p} for text, p in zip(texts, confidences.tolist(), strict=True)]


if __name__ == "__main__":
    accept_any_text()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", metavar="IMAGE")
    paths = parser.parse_args().images
    reader = Reader()
    try:
        for path in paths:
            print(json.dumps({"image": path} | reader([path])[0], ensure_ascii=False))
    except InputError as error:
        parser.error(str(error))
