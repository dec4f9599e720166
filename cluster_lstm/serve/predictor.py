"""What a trained classifier answers: the class of each sequence."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from cluster_lstm.io.arrays import from_arrays
from cluster_lstm.io.assets import Assets
from cluster_lstm.io.files import read_series
from cluster_lstm.io.series import Series
from cluster_lstm.model import ClusterLSTM
from oomkit import serving
from oomkit.data.reader import ReadOptions
from oomkit.support.messages import InputError

if TYPE_CHECKING:
    from oomkit.export import Portable


class Predictor(serving.Predictor):
    """Serves a classifier of sequences.

    Args:
        model: the trained network.
        assets: its classes, and the scale of its features.
    """

    assets_type = Assets
    model: ClusterLSTM
    assets: Assets
    reads_files = True

    @classmethod
    def untrained(cls, assets: Assets, model: Callable[..., Any], settings: Mapping[str, Any]) -> Self:
        return cls(assets.make_model(model), assets)

    def classify(self, series: Series) -> pa.Table:
        """Return each sequence's likeliest class, with its probability."""
        count = len(series.lengths)
        classes = np.empty(count, dtype=np.int64)
        probabilities = np.empty(count, dtype=np.float32)
        for rows in self.assets.prediction_batches(series):
            inputs, lengths = self.assets.scaled_batch(series, rows)
            best = self.model(inputs.to(self.device), lengths).softmax(dim=1).max(dim=1)
            classes[rows] = best.indices.cpu().numpy()
            probabilities[rows] = best.values.cpu().numpy()
        index = np.arange(count) if series.ids is None else series.ids
        return pa.table({"index": index, "label": self.assets.classes.take(classes), "probability": probabilities})

    def predictions(self, input: str | PathLike[str] | np.ndarray | None, reading: ReadOptions) -> Iterator[pa.Table]:
        """Classify the sequences of a file, or of an array with the axes that training had."""
        if input is None:
            raise InputError("predict needs input=, a file of sequences.")
        if isinstance(input, str | PathLike):
            series = read_series(Path(input), self._as_trained(reading), self.assets.known)
            self.assets.check_features(series, input)
        else:
            series = from_arrays({"x": _as_array(input)}, "the input", self.assets.missing, self.assets.layout)
            self.assets.check_features(series, "the input")
        yield self.classify(series)

    def _as_trained(self, reading: ReadOptions) -> ReadOptions:
        """Take the training file's layout, and the name of its ids. Positions would not hold without the label."""
        trained = reading.trained_columns
        has_named_ids = trained and isinstance(trained[0], str) and not self.assets.wide
        id_column = trained[:1] if trained and has_named_ids else None
        return reading._replace(
            layout=self.assets.layout, time_format=self.assets.time_format, trained_columns=id_column
        )

    def portable(self) -> Portable:
        from cluster_lstm.serve.export import portable

        return portable(self.model, self.assets)


def _as_array(sequences: Any) -> np.ndarray:
    try:
        return np.asarray(sequences)
    except ValueError:
        raise InputError("The sequences differ in length. Pad their ends with NaN, to make one array.") from None
