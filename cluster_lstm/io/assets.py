"""What a classifier of sequences knows of its data, and how it is given sequences: scaled, and in which company."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from cluster_lstm.io.series import Known, Series
from cluster_lstm.model import ClusterLSTM
from oomkit.data.batching import long_first
from oomkit.support.messages import InputError


@dataclass(frozen=True)
class Assets:
    """The features' scale, the classes, and the form of the training file."""

    mean: np.ndarray  # [features]
    scale: np.ndarray  # [features]
    typical_steps: int
    classes: pa.Array
    features: list[str] | None  # the columns of a table with a row a step
    wide: dict[str, Any] | None  # the shape of a table with a row a sequence
    missing: str | None
    seed: int
    batch_size: int
    time: str | None = None  # the header of that table's times
    time_format: str | None = None
    layout: str | None = None  # one that `predict` could not tell from a file

    @property
    def known(self) -> Known:
        return Known(self.missing, self.features, self.wide, self.time, trained=True)

    def make_model(self, factory: Callable[..., ClusterLSTM]) -> ClusterLSTM:
        model = factory(len(self.mean), len(self.classes))
        model.adapt_to(self.typical_steps)
        return model

    def check_features(self, series: Series, where: object) -> None:
        found = series.values.shape[1]
        if found != len(self.mean):
            raise InputError(f"{where} has {found} features a step, but the training data has {len(self.mean)}.")

    def scaled_batch(self, series: Series, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return some sequences as [batch, time, features], zero past each one's end, and their lengths."""
        inputs = np.nan_to_num((series.padded(rows) - self.mean) / self.scale)
        return torch.from_numpy(inputs), torch.from_numpy(series.lengths[rows])

    def prediction_batches(self, series: Series) -> list[np.ndarray]:
        """Return batches in a seeded order, so that in a file sorted by class the neighbours tell nothing."""
        order = np.random.default_rng(self.seed).permutation(len(series.lengths))
        batches = long_first(order, self.batch_size, series.lengths)
        groups = [batches[number] for number in range(len(batches.cuts))]
        rest = batches.order[sum(batches.cuts.values()) :]
        if len(rest):
            groups += np.array_split(rest, len(batches) - len(groups))  # equal, so that no sample is left alone
        return groups
