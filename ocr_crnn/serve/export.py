"""The OCR model as `oomkit export` takes it."""

from dataclasses import asdict

import numpy as np
from torch import nn

from ocr_crnn.io.assets import Assets
from ocr_crnn.io.padding import stack
from ocr_crnn.serve import standalone
from oomkit.export import Portable, Trial, refuse_flagged

_TRIAL_WIDTHS = [90, 61, 40], [24], [203], [33, 150, 24, 77, 149]


def portable(model: nn.Module, assets: Assets) -> Portable:
    refuse_flagged(model)
    rng = np.random.default_rng(0)
    trials = []
    for widths in _TRIAL_WIDTHS:
        inputs = stack([rng.random((assets.height, width, assets.channels)) for width in widths])
        trials.append(Trial(inputs, model(*inputs)))
    return Portable(model, [(0, 3), (0,)], trials, standalone, {"settings.json": asdict(assets)})
