"""The reader as `oomkit export` takes it."""

from typing import TYPE_CHECKING

import numpy as np

from ocr_crnn import standalone
from ocr_crnn.data import stack
from oomkit.export import Portable, Trial, refuse_flagged

if TYPE_CHECKING:
    from ocr_crnn.task import LineReader

_TRIAL_WIDTHS = [90, 61, 40], [24], [203], [33, 150, 24, 77, 149]


def portable(task: "LineReader") -> Portable:
    refuse_flagged(task.model)
    rng, trials = np.random.default_rng(0), []
    for widths in _TRIAL_WIDTHS:
        inputs = stack([rng.random((task.height, width, task.channels)) for width in widths])
        trials.append(Trial(inputs, task.model(*inputs)))
    settings = {"alphabet": task.alphabet, "height": task.height, "channels": task.channels, "bidi": task.bidi}
    return Portable(task.model, [(0, 3), (0,)], trials, standalone, {"settings.json": settings})
