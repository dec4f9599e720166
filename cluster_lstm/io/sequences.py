"""A file's sequences as rows that can be split."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from cluster_lstm.io.series import Series
from oomkit.data import digests
from oomkit.data.ids import vocabulary
from oomkit.support.messages import quoted


@dataclass(frozen=True)
class SequenceRows:
    """Some of a file's sequences. Taking rows copies none of their values."""

    series: Series
    keys: np.ndarray  # [all of the file's sequences]
    rows: np.ndarray

    @classmethod
    def of(cls, series: Series) -> "SequenceRows":
        keys = digests(steps.tobytes() for steps in np.split(series.values, series.starts[1:]))
        return cls(series, keys, np.arange(len(keys)))

    def take(self, indices: np.ndarray) -> "SequenceRows":
        return SequenceRows(self.series, self.keys, self.rows[indices])

    @property
    def classes(self) -> pa.Array:
        """Return the distinct labels, sorted."""
        assert self.series.labels is not None
        return vocabulary(self.series.labels.take(self.rows).sort())

    def scaling(self) -> tuple[np.ndarray, np.ndarray, int]:
        """Return each feature's mean and deviation, and the median length. A constant feature keeps its scale."""
        series = self.series
        is_taken = np.isin(np.arange(len(series.lengths)), self.rows)
        values = series.values[np.repeat(is_taken, series.lengths)]
        mean = values.mean(axis=0, dtype=float)
        deviation = values.std(axis=0, dtype=float)
        scale = np.where(deviation > 0, deviation, 1)
        return mean.astype(np.float32), scale.astype(np.float32), int(np.median(series.lengths[self.rows]))

    def examples(self) -> list[str]:
        """Describe three sequences in words, so that the user can see a misreading."""
        series = self.series
        assert series.labels is not None
        described = []
        for row in self.rows[:: -(-len(self.rows) // 3)]:
            first = ", ".join(f"{value:.3g}" for value in series.padded(np.array([row]))[0, :5, 0])
            label = quoted(series.labels[row])
            described.append(f"class {label}: {series.lengths[row]} steps, whose first feature begins {first}")
        return described
