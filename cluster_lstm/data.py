"""The batches that the network trains on, and the datamodule that makes them from files of labelled sequences."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from cluster_lstm.io.assets import Assets
from cluster_lstm.io.files import read_series
from cluster_lstm.io.generate import generate_series
from cluster_lstm.io.sequences import SequenceRows
from cluster_lstm.io.series import Known, Series
from oomkit.data import DataModule, Parts, Samples
from oomkit.data.columns import Columns
from oomkit.data.fingerprint import Content
from oomkit.data.ids import lookup, vocabulary
from oomkit.support.messages import InputError, examples, log

_GENERATED: dict[str, Any] = {"count": 1000, "steps": 20, "features": 4, "classes": 5, "ragged": True}
Batch = tuple[Tensor, Tensor, Tensor]  # inputs [batch, time, features], lengths and classes


@dataclass
class Labelled(Samples):
    """Sequences with their classes, served as scaled batches."""

    series: Series
    rows: np.ndarray  # those of this split, shuffled: a file sorted by class must not give batches of one class
    assets: Assets
    by_length = False  # a class may have its own length, and a batch's samples are each other's neighbours
    fewest = 1

    def __post_init__(self) -> None:
        self.lengths = self.series.lengths[self.rows]
        self.classes = lookup(self.series.labels, self.assets.classes).astype(np.int64)

    def __len__(self) -> int:
        return len(self.rows)

    def collate(self, indices: np.ndarray, rng: np.random.Generator) -> Batch:
        """Return the batch that `SequenceClassifier.training_step` gets."""
        rows = self.rows[indices]
        return *self.assets.scaled_batch(self.series, rows), torch.from_numpy(self.classes[rows])


class AsPredicted(Samples):
    """Each sample is one of `predict`'s batches, since the cell's answer can depend on a sequence's company."""

    are_batches = True

    def __init__(self, series: Series, rows: np.ndarray, assets: Assets) -> None:
        self.sequences = Labelled(series, np.arange(len(series.lengths)), assets)
        is_scored = np.isin(self.sequences.rows, rows)
        batches = (batch[is_scored[batch]] for batch in assets.prediction_batches(series))
        self.batches = [batch for batch in batches if len(batch)]
        self.lengths = np.array([len(batch) * series.lengths[batch].max() for batch in self.batches])

    def __len__(self) -> int:
        return len(self.batches)

    def collate(self, indices: np.ndarray, rng: np.random.Generator) -> Batch:
        return self.sequences.collate(np.concatenate([self.batches[index] for index in indices]), rng)


class Sequences(DataModule[SequenceRows]):
    """Reads labelled sequences of any length, or generates them, and scales their features.

    Args:
        *files: `train`, `val` and `test`, as for any `DataModule`.
        min_epoch: a smaller training set is repeated, up to this many sequences an epoch.
        missing: "interpolate" to fill the gaps within a sequence. By default they are refused.
        ignore: a table's columns that are neither features nor time steps.
        features_per_step: how many values of a wide row make one step, where they stand in turn as x, y, x, y.
        keep_earlier: what fine-tuning does with earlier classes that the data lacks. True refuses the data, False drops
            them, and None keeps them untrained.
        batch_size: sequences in a batch.
        **settings: those of any `DataModule`.
    """

    assets_type = Assets
    assets: Assets
    earlier: Assets | None

    def __init__(
        self,
        *files: Any,
        min_epoch: int = 1,
        missing: str | None = None,
        ignore: Columns | None = None,
        features_per_step: int | None = None,
        keep_earlier: bool | None = True,
        batch_size: int = 64,
        **settings: Any,
    ) -> None:
        super().__init__(*files, batch_size=batch_size, **settings)
        self.min_epoch = min_epoch
        self.missing = missing
        self.keep_earlier = keep_earlier
        self.reading = self.reading._replace(ignore=ignore, features_per_step=features_per_step)
        self.kept_classes = np.zeros(0, dtype=np.int64)  # the earlier run's numbers of those that `init_from` keeps
        self._known = Known()  # of the training file, once it has been read

    # Reading.

    def load_rows(self, path: Path, split: str) -> SequenceRows:
        if split == "test":
            known = self.assets.known
        elif split == "val":
            known = self._known
        else:
            known = Known(self.missing, self.earlier.features if self.earlier else None)
        # A resumed run has accepted its data before, and the fingerprint shows whether that has changed.
        reading = self.reading._replace(sanity_checks=False) if self.resumed_assets else self.reading
        series = read_series(path, reading, known)
        if series.labels is None:
            raise InputError(
                f"{path} has no labels. Add y to an .npz, or see data.columns and data.layout for a table."
            )
        if split == "train":
            self._known = Known(self.missing, series.features, series.wide, series.time, trained=True)
        return SequenceRows.of(series)

    def generate(self) -> tuple[SequenceRows, None]:
        return SequenceRows.of(generate_series(**_GENERATED | self.generated, seed=self.seed)), None

    def row_keys(self, rows: SequenceRows) -> np.ndarray:
        return rows.keys[rows.rows, None]

    # What the model knows, and its samples.

    def make_assets(self, parts: Parts[SequenceRows]) -> Assets:
        series = parts.train.series
        if self.earlier:  # the weights expect its scaling
            mean, scale, typical_steps = self.earlier.mean, self.earlier.scale, self.earlier.typical_steps
        else:
            mean, scale, typical_steps = parts.train.scaling()
        assets = Assets(
            mean=mean,
            scale=scale,
            typical_steps=typical_steps,
            classes=self._classes(parts.given_train.classes),
            features=series.features,
            wide=series.wide,
            missing=self.missing,
            seed=self.seed,
            batch_size=self.val_batch_size or self.batch_size,
            time=series.time,
            time_format=self.reading.time_format,
            layout=self.reading.layout if self.reading.layout in ("melted", "channels_first") else None,
        )
        assets.check_features(series, self.train)
        return assets

    def _classes(self, own: pa.Array) -> pa.Array:
        """Return the model's classes, the earlier run's first. Training unlearns a class that it lacks."""
        earlier = vocabulary(self.earlier and self.earlier.classes)
        lacking = lookup(earlier, own) < 0
        if lacking.any() and self.keep_earlier:
            raise InputError(
                f"data.train lacks classes of the earlier run, and the model would forget them: "
                f"{examples(earlier.filter(lacking), 20)}. Add sequences of those, or set data.keep_earlier=false to "
                "drop them from the model."
            )
        self.kept_classes = np.flatnonzero(~lacking | (self.keep_earlier is None))
        classes = vocabulary(earlier.take(self.kept_classes), own)
        if len(classes) < 2:
            raise InputError(f"{self.train}: every sequence has the label {examples(classes)}. Two classes are needed.")
        return classes

    def complete_splits(self, parts: Parts[SequenceRows]) -> None:
        if parts.val is not None and parts.val.series is parts.train.series:
            self.splits["refit"] = self.make_samples(parts.merged, "refit")

    def make_samples(self, rows: SequenceRows, split: str) -> Samples:
        if split in ("train", "refit"):
            repeats = -(-self.min_epoch // len(rows.rows))
            return Labelled(rows.series, np.tile(rows.rows, repeats), self.assets)
        source = f"The {split} data"
        self.assets.check_features(rows.series, source)
        unknown = self._unknown_classes(rows)
        if len(unknown):
            text = "%s has classes that training lacks, whose sequences count as errors: %s"
            log.warning(text, source, examples(unknown))
        if split == "test":
            return AsPredicted(rows.series, rows.rows, self.assets)
        return Labelled(rows.series, self.rng.permutation(rows.rows), self.assets)

    def _unknown_classes(self, rows: SequenceRows) -> pa.Array:
        return rows.classes.filter(lookup(rows.classes, self.assets.classes) < 0)

    # What a run stores and says of its data.

    def fingerprinted(self, parts: Parts[SequenceRows]) -> Iterator[Content]:
        for rows in parts.given:
            yield from (rows.series.values, rows.series.lengths, rows.series.labels)

    def describe(self, parts: Parts[SequenceRows]) -> None:
        lengths = np.concatenate([rows.series.lengths for rows in parts.given])
        features = len(self.assets.mean)
        classes = len(self.assets.classes)
        self.counts = {"sequences": len(lengths), "steps": int(lengths.max()), "features": features, "classes": classes}
        text = "%s sequences of %d to %d steps, %d features, %d classes."
        log.info(text, f"{len(lengths):,}", lengths.min(), lengths.max(), features, classes)
        self.examples = parts.given_train.examples()

    def count_test(self, rows: SequenceRows, samples: Samples) -> dict[str, int]:
        return {
            "sequences": len(rows.rows),
            "steps": int(rows.series.lengths[rows.rows].max(initial=0)),
            "features": rows.series.values.shape[1],
            "classes": len(rows.classes),
            "unknown_classes": len(self._unknown_classes(rows)),
        }

    def known_ids(self, rows: SequenceRows) -> dict[str, np.ndarray]:
        assert self.earlier
        return {"classes": lookup(rows.classes, self.earlier.classes) >= 0}
