"""Sequences for a run without files."""

import numpy as np

from cluster_lstm.io.arrays import from_arrays
from cluster_lstm.io.series import Series


def generate_series(count: int, steps: int, features: int, classes: int, ragged: bool, seed: int) -> Series:
    """Return noisy waves. Each class has its own frequency for each feature, and each sequence its own phases."""
    rng = np.random.default_rng(seed)
    y = rng.integers(classes, size=count)
    frequencies = rng.uniform(0.2, 1.2, (classes, 1, features))
    x = np.sin(frequencies[y] * np.arange(steps)[:, None] + rng.uniform(0, 2, (count, 1, features)))
    lengths = rng.integers(max(steps // 2, 1) if ragged else steps, steps + 1, count)
    return from_arrays({"x": x + rng.normal(size=x.shape), "y": y, "lengths": lengths}, "generated data")
