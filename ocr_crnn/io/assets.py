"""What an OCR model knows of its data, and stores with its run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Assets:
    """The symbols, and the form of the images."""

    alphabet: list[str]
    height: int
    channels: int
    bidi: bool  # whether labels are reordered as right-to-left text is shown
    stretch: float = 1.0  # how many times wider every image is made, where the symbols are too narrow for CTC
