"""What a trained model answers, and the picture of its results for the report."""

from __future__ import annotations

from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from cluster_lstm.data import Assets, Sequences, check_features, prediction_batches, scaled_batch
from cluster_lstm.io.arrays import from_arrays
from cluster_lstm.io.files import read_series
from cluster_lstm.model import ClusterLSTM
from cluster_lstm.serve.export import portable
from oomkit.data.columns import Columns
from oomkit.export import Portable
from oomkit.support.messages import InputError
from oomkit.training import Task

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_CLASSES_NAMED, _MAX_CLASSES_DRAWN = 25, 200


class Classifying(Task):
    """The half of `SequenceClassifier` that labels sequences."""

    model: ClusterLSTM
    assets: Assets
    classes: pa.Array
    reads_files = True

    def predictions(
        self,
        input: str | PathLike[str] | np.ndarray | None,
        columns: Columns | None = None,
        encoding: str | None = None,
        header: bool | None = None,
        skip_bad: bool = False,
    ) -> Iterator[pa.Table]:
        """Yield the class of each sequence in a file, or in an array with the axes that training had."""
        if input is None:
            raise InputError("predict needs input=, a file of sequences.")
        if isinstance(input, str | PathLike):
            reading = self.reading(columns, encoding, header, skip_bad)
            reading = reading._replace(layout=self.assets.layout, time_format=self.assets.time_format)
            reading = reading._replace(trained_columns=self._id_column(reading.trained_columns))
            series = read_series(Path(input), reading, self.assets.known)
        else:
            series = from_arrays({"x": np.asarray(input)}, "the input", self.assets.missing, self.assets.layout)
        check_features(series, self.assets, input if isinstance(input, str | PathLike) else "the input")
        count = len(series.lengths)
        classes, probabilities = np.empty(count, dtype=np.int64), np.empty(count, dtype=np.float32)
        for rows in prediction_batches(series, self.assets):
            inputs, lengths = scaled_batch(series, rows, self.assets)
            logits = self.model(inputs.to(self.device), lengths)
            probabilities[rows], classes[rows] = (best.cpu().numpy() for best in logits.softmax(dim=1).max(dim=1))
        index = np.arange(count) if series.ids is None else series.ids
        yield pa.table({"index": index, "label": self.classes.take(classes), "probability": probabilities})

    def _id_column(self, trained: Columns | None) -> Columns | None:
        """Return the name that a long table's ids had. Positions would not hold, as an input may lack the label."""
        return trained[:1] if trained and isinstance(trained[0], str) and not self.assets.wide else None

    def portable(self) -> Portable:
        return portable(self.model, self.assets)

    def plot(self, figure: Figure, data: Sequences) -> None:
        """The confusion matrix. Of very many classes, those with the most errors."""
        guess, truth = self.records["guess"], self.records["truth"]
        errors = np.bincount(truth[guess != truth], minlength=len(self.classes))  # with "(other)", if there is one
        rows = np.sort(np.argsort(-errors, kind="stable")[:_MAX_CLASSES_DRAWN])
        columns = rows[rows < len(self.classes)]
        names = [self.classes[row].as_py() if row < len(self.classes) else "(other)" for row in rows]
        drawn = np.isin(truth, rows) & np.isin(guess, columns)
        counts = np.zeros((len(rows), len(columns)), dtype=int)
        np.add.at(counts, (np.searchsorted(rows, truth[drawn]), np.searchsorted(columns, guess[drawn])), 1)
        figure.set_size_inches(6, 5)
        axes, shares = figure.subplots(), counts / np.bincount(truth, minlength=len(errors))[rows, None].clip(min=1)
        if len(rows) < len(errors):
            axes.set_title(f"The {len(rows)} of {len(self.classes):,} classes with the most errors")
        figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="share of the true class", shrink=0.7)
        axes.set(xlabel="predicted class", ylabel="true class")
        if len(names) <= _MAX_CLASSES_NAMED:
            axes.set_xticks(range(len(columns)), names[: len(columns)], rotation=45, ha="right")
            axes.set_yticks(range(len(names)), names)
            for row, column in np.argwhere(counts):
                colour = "white" if shares[row, column] > 0.5 else "black"
                axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, size=8)
