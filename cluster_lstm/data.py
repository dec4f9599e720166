"""From files of labelled sequences, or the generator, to scaled batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from cluster_lstm.io.arrays import from_arrays
from cluster_lstm.io.files import read_series
from cluster_lstm.io.series import Known, Series
from oomkit.data import DataModule, Parts, Samples, digests
from oomkit.data.batching import long_first
from oomkit.data.columns import Columns
from oomkit.data.fingerprint import Content
from oomkit.data.ids import lookup, vocabulary
from oomkit.support.messages import InputError, examples, log, quoted

_GENERATED: dict[str, Any] = {"count": 1000, "steps": 20, "features": 4, "classes": 5, "ragged": True}


@dataclass(frozen=True)
class Assets:
    """What a classifier of sequences knows of its data."""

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


def generate_series(count: int, steps: int, features: int, classes: int, ragged: bool, seed: int) -> Series:
    """Noisy waves. Each class has its own frequency for each feature, and each sequence its own phases."""
    rng = np.random.default_rng(seed)
    y, frequencies = rng.integers(classes, size=count), rng.uniform(0.2, 1.2, (classes, 1, features))
    x = np.sin(frequencies[y] * np.arange(steps)[:, None] + rng.uniform(0, 2, (count, 1, features)))
    lengths = rng.integers(max(steps // 2, 1) if ragged else steps, steps + 1, count)
    return from_arrays({"x": x + rng.normal(size=x.shape), "y": y, "lengths": lengths}, "generated data")


def scaled_batch(series: Series, rows: np.ndarray, assets: Assets) -> tuple[Tensor, Tensor]:
    inputs = np.nan_to_num((series.padded(rows) - assets.mean) / assets.scale)  # zero past the end
    return torch.from_numpy(inputs), torch.from_numpy(series.lengths[rows])


def prediction_batches(series: Series, assets: Assets) -> list[np.ndarray]:
    """Return batches in a seeded order, so that in a file sorted by class the neighbours tell nothing."""
    order = np.random.default_rng(assets.seed).permutation(len(series.lengths))
    batches = long_first(order, assets.batch_size, series.lengths)
    groups = [batches[number] for number in range(len(batches.cuts))]
    if len(rest := batches.order[sum(batches.cuts.values()) :]):
        groups += np.array_split(rest, len(batches) - len(groups))  # equal, so that no sample is left alone
    return groups


def check_features(series: Series, assets: Assets, where: object) -> None:
    if (found := series.values.shape[1]) != len(assets.mean):
        raise InputError(f"{where} has {found} features a step, but the training data has {len(assets.mean)}.")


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

    def collate(self, indices: np.ndarray, rng: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
        rows = self.rows[indices]
        return *scaled_batch(self.series, rows, self.assets), torch.from_numpy(self.classes[rows])


class AsPredicted(Samples):
    """Each sample is one of `predict`'s batches, since the cell's answer can depend on a sequence's company."""

    are_batches = True

    def __init__(self, series: Series, rows: np.ndarray, assets: Assets) -> None:
        self.sequences = Labelled(series, np.arange(len(series.lengths)), assets)
        is_scored = np.isin(self.sequences.rows, rows)
        batches = (batch[is_scored[batch]] for batch in prediction_batches(series, assets))
        self.batches = [batch for batch in batches if len(batch)]
        self.lengths = np.array([len(batch) * series.lengths[batch].max() for batch in self.batches])

    def __len__(self) -> int:
        return len(self.batches)

    def collate(self, indices: np.ndarray, rng: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
        return self.sequences.collate(np.concatenate([self.batches[index] for index in indices]), rng)


class Sequences(DataModule[SequenceRows]):
    """Reads labelled sequences of any length, or generates them, and scales their features."""

    assets_type = Assets
    assets: Assets
    earlier: Assets | None

    def __init__(
        self,
        *args: Any,
        min_epoch: int = 1,
        missing: str | None = None,
        ignore: Columns | None = None,
        keep_earlier: bool | None = True,
        batch_size: int = 64,
        **settings: Any,
    ) -> None:
        super().__init__(*args, batch_size=batch_size, **settings)
        self.min_epoch, self.missing = min_epoch, missing
        self.keep_earlier, self.reading = keep_earlier, self.reading._replace(ignore=ignore)
        self.kept_classes = np.zeros(0, dtype=np.int64)  # the earlier run's numbers of those that `init_from` keeps
        self._known = Known()  # of the training file, once it has been read

    def load_rows(self, path: Path, split: str) -> SequenceRows:
        if split == "test":
            known = self.assets.known
        elif split == "val":
            known = self._known
        else:
            known = Known(self.missing, self.earlier.features if self.earlier else None)
        series = read_series(path, self.reading, known)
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

    def make_assets(self, parts: Parts[SequenceRows]) -> Assets:
        series = parts.train.series
        if self.earlier:  # the weights expect its scaling
            mean, scale, typical_steps = self.earlier.mean, self.earlier.scale, self.earlier.typical_steps
        else:
            mean, scale, typical_steps = _scaling(parts.train)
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
        check_features(series, assets, self.train)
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
        check_features(rows.series, self.assets, source)
        if len(unknown := self._unknown_classes(rows)):
            text = "%s has classes that training lacks, whose sequences count as errors: %s"
            log.warning(text, source, examples(unknown))
        if split == "test":
            return AsPredicted(rows.series, rows.rows, self.assets)
        return Labelled(rows.series, self.rng.permutation(rows.rows), self.assets)

    def _unknown_classes(self, rows: SequenceRows) -> pa.Array:
        return rows.classes.filter(lookup(rows.classes, self.assets.classes) < 0)

    def fingerprinted(self, parts: Parts[SequenceRows]) -> Iterator[Content]:
        for series in _files(parts):
            yield from (series.values, series.lengths, series.labels)

    def describe(self, parts: Parts[SequenceRows]) -> None:
        lengths = np.concatenate([series.lengths for series in _files(parts)])
        features, classes = len(self.assets.mean), len(self.assets.classes)
        self.counts = {"sequences": len(lengths), "steps": int(lengths.max()), "features": features, "classes": classes}
        text = "%s sequences of %d to %d steps, %d features, %d classes."
        log.info(text, f"{len(lengths):,}", lengths.min(), lengths.max(), features, classes)
        given = parts.given_train
        self.examples = [_described(given.series, row) for row in given.rows[:: -(-len(given.rows) // 3)]]

    def count_test(self, rows: SequenceRows, samples: Any) -> dict[str, int]:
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


def _files(parts: Parts[SequenceRows]) -> list[Series]:
    return [rows.series for rows in (parts.given_train, parts.given_val) if rows]


def _described(series: Series, row: int) -> str:
    first = ", ".join(f"{value:.3g}" for value in series.padded(np.array([row]))[0, :5, 0])
    label = quoted(series.labels[row] if series.labels else "")
    return f"class {label}: {series.lengths[row]} steps, whose first feature begins {first}"


def _scaling(train: SequenceRows) -> tuple[np.ndarray, np.ndarray, int]:
    """Return each feature's mean and deviation, and the median length. A constant feature keeps its scale."""
    series = train.series
    is_training = np.isin(np.arange(len(series.lengths)), train.rows)
    values = series.values[np.repeat(is_training, series.lengths)]
    mean, deviation = values.mean(axis=0, dtype=float), values.std(axis=0, dtype=float)
    scale = np.where(deviation > 0, deviation, 1)
    return mean.astype(np.float32), scale.astype(np.float32), int(np.median(series.lengths[train.rows]))
