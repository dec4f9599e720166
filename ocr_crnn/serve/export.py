"""The reader as `oomkit export` takes it."""

import numpy as np
from torch import nn

from ocr_crnn.samples import stack
from ocr_crnn.serve import standalone
from oomkit.export import Portable, Trial, refuse_flagged

_TRIAL_WIDTHS = [90, 61, 40], [24], [203], [33, 150, 24, 77, 149]


def portable(model: nn.Module, alphabet: list[str], height: int, channels: int, bidi: bool) -> Portable:
    refuse_flagged(model)
    rng, trials = np.random.default_rng(0), []
    for widths in _TRIAL_WIDTHS:
        inputs = stack([rng.random((height, width, channels)) for width in widths])
        trials.append(Trial(inputs, model(*inputs)))
    settings = {"alphabet": alphabet, "height": height, "channels": channels, "bidi": bidi}
    return Portable(model, [(0, 3), (0,)], trials, standalone, {"settings.json": settings})
