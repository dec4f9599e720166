"""Images of different widths as one batch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_WIDTH_STEP = 32  # of batches with mixed widths: each new shape costs the convolutions a new kernel


def stack(images: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
    """Return prepared images as one zero-padded, channels-last batch, and their widths."""
    height, _, channels = images[0].shape
    widths = [image.shape[1] for image in images]
    padded = widths[0] if len(set(widths)) == 1 else -(-max(widths) // _WIDTH_STEP) * _WIDTH_STEP
    pixels = np.zeros((len(images), height, padded, channels), dtype=np.float32)
    for target, image in zip(pixels, images, strict=True):
        target[:, : image.shape[1]] = image
    return torch.from_numpy(pixels).permute(0, 3, 1, 2), torch.tensor(widths)
