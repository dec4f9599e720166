"""The datamodule that every case extends, and the life cycle of its data."""

import shutil
import tempfile
import weakref
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Generic

import numpy as np

from oomkit.data.batching import Samples
from oomkit.data.columns import Columns, Role
from oomkit.data.fingerprint import Content, Fingerprint
from oomkit.data.frames import SCRATCH_PREFIX, is_frame, saved
from oomkit.data.leaks import SampleKeys, among, copy_groups, distinct, shares_a_key, with_copies
from oomkit.data.loaders import SplitLoaders
from oomkit.data.reader import ReadOptions
from oomkit.data.split import TOO_FEW_TO_SPLIT, Parts, R, all_but, draw_groups
from oomkit.data.table import Table
from oomkit.support.messages import InputError, log
from oomkit.support.system import release_freed_memory

PathArgument = str | PathLike[str] | None
_MOST_HELD_OUT = 0.25  # the share of a small set that `min_val` may take


class DataModule(SplitLoaders, Generic[R]):
    """Holds the `data.*` settings, takes a case's rows from their files to their splits, and serves batches.

    `read` is that life cycle, and is the same for every case. A case supplies `load_rows`, `row_keys`, `make_assets`,
    `make_samples` and `fingerprinted`. The methods after those are optional.

    Args:
        train: a file, a folder or a frame. Without one, the case generates its data.
        val: the data to validate on. Without it, some of `train` is held out.
        test: the data that is scored once, at the end.
        columns: the names or 0-based positions of a table's columns, in the order of their roles.
        encoding: for text that is neither UTF-8 nor marked by a BOM.
        header: whether tables have one. By default that is worked out.
        batch_size: samples in a step, for each process.
        val_batch_size: the same for validation and a test. By default `batch_size`.
        val_fraction: the share that is held out. By default the case's own, and more of a small set.
        workers: processes that make batches.
        seed: of the split, the batches and the generated data.
        generated: the sizes of the generated data.
        usual_length: longer samples get smaller batches. By default it is worked out.
        skip_bad: whether to go on without the rows that cannot be read, after naming them.
        prevent_leaks: whether samples that were trained on, and their copies, stay out of the scores.
        layout: the name of a file's format, where that cannot be told from the file.
        time_format: a `strptime` pattern, for dates that can be read in two ways.
        sanity_checks: whether to refuse data that reads without an error, but is unlikely to be meant.

    Attributes:
        splits: the `Samples` of `train`, and of any of `val`, `test` and `refit` (train and validation together).
        assets: what the model must know of the data, such as ids or an alphabet. They are saved with the run.
        earlier: the earlier run's assets when fine-tuning, which `make_assets` extends.
    """

    assets_type: ClassVar[type] = dict  # or the case's own dataclass
    # Unless `val_fraction` is given, this share is held out, and of a small set this many samples.
    usual_val_fraction: ClassVar[float] = 0.1
    usual_min_val: ClassVar[int] = 30
    trains_on_earlier = False  # whether fine-tuning adds the earlier run's rows, as `with_earlier` does

    def __init__(
        self,
        train: PathArgument = None,
        val: PathArgument = None,
        test: PathArgument = None,
        *,
        columns: Columns | None = None,
        encoding: str | None = None,
        header: bool | None = None,
        batch_size: int = 256,
        val_batch_size: int | None = None,
        val_fraction: float | None = None,
        workers: int = 0,
        seed: int = 0,
        generated: Mapping[str, Any] | None = None,
        usual_length: int | None = None,
        skip_bad: bool = False,
        prevent_leaks: bool = True,
        layout: str | None = None,
        time_format: str | None = None,
        sanity_checks: bool = True,
    ) -> None:
        super().__init__(batch_size, val_batch_size, workers, seed, usual_length)
        if train is None and (val is not None or test is not None):
            raise InputError("data.val and data.test go with data.train. Set it too, or unset them for generated data.")
        self.train, self.val, self.test = map(self.path_of, (train, val, test))
        self.reading = ReadOptions(columns, encoding, header, "data.", skip_bad, layout, time_format, sanity_checks)
        self.val_fraction = val_fraction or self.usual_val_fraction
        self.min_val = 0 if val_fraction else self.usual_min_val
        self.generated = dict(generated or {})
        self.prevent_leaks = prevent_leaks
        self.assets: Any = {}
        self.earlier: Any = None
        self.earlier_keys = SampleKeys()
        self.sample_keys = SampleKeys()  # this run's and its ancestors'
        self.validates_as_earlier = False  # on any samples that the earlier run did, and may have fitted something to
        self.resumed_assets: Path | None = None  # the folder of those that a resumed run has stored
        self.rng = np.random.default_rng(seed)  # for what the life cycle draws
        self.counts: dict[str, int] = {}  # of what was read, training and validation together
        self.examples: list[str] = []  # a few samples as the model gets them, for the user to check
        self.found: set[Path] = set()  # files that were read though no setting names them, such as a folder's labels
        self.overlaps: dict[str, int] = {}  # of the given held-out samples that were left out, as training has them
        self._fingerprint = Fingerprint()

    def inherit(self, assets: Any, keys: SampleKeys) -> None:
        """Start from an earlier run's assets, and keep what it trained on out of validation. This precedes `setup`."""
        self.earlier = self.assets = assets
        self.earlier_keys = keys

    # The life cycle.

    def read(self) -> None:
        """Read the files, merge the earlier run, split, remove leaks, and take the fingerprint."""
        given_train, given_val = self.load_training()
        merged = self.with_earlier(given_train)
        keys = self.row_keys(merged)
        val = None if given_val is None else self._unseen_validation(given_val, given_train)
        if val is None:
            train, val = self._split(merged, keys, given_train)
        else:
            train = self._less_validation(merged, keys, val)
        parts = Parts(given_train, given_val, merged, train, val)

        self.sample_keys = self._keys_so_far(parts, keys)
        self.assets = self.make_assets(parts)
        self.describe(parts)
        if self.earlier is not None:
            self._compare_with_earlier(parts)
        test = self._unseen_test(self.test) if self.test else None
        for split, rows in (("train", train), ("val", val), ("test", test)):
            if rows is not None:
                self.splits[split] = self.make_samples(rows, split)
        self.complete_splits(parts)
        self.remember(*self.fingerprinted(parts))

    def held_out(self, path: Path) -> Samples:
        """Read a labelled file for `evaluate` as `read` reads a test, and fill `counts`."""
        rows = self._unseen_test(path)
        samples = self.make_samples(rows, "test")
        self.counts = self.count_test(rows, samples)
        return samples

    def _split(self, rows: R, keys: np.ndarray, given: R) -> tuple[R, R | None]:
        """Hold out a share of the new rows, and again those that the earlier run held out and never trained on."""
        if self.earlier is None or not self.prevent_leaks:
            held_out = self.hold_out(rows, keys, None)
        else:
            is_trained = with_copies(self.earlier_keys.were_trained_on(keys), keys)
            is_kept = with_copies(shares_a_key(keys, self.earlier_keys.held_out), keys) & ~is_trained
            if shares_a_key(self.row_keys(given), self.earlier_keys.held_out).mean() > 0.5:
                is_kept[:] = False  # they are what the user has given to train on
            held_out = np.union1d(np.flatnonzero(is_kept), self.hold_out(rows, keys, ~is_trained & ~is_kept))
        if not len(held_out):
            return rows, None
        return rows.take(all_but(held_out, len(keys))), rows.take(held_out)

    def _unseen_validation(self, rows: R, train: R) -> R | None:
        """Return the given validation rows that neither this run nor an ancestor trains on, or None if none is left."""
        keys = self.row_keys(rows)
        source = self.val or "The validation data"
        overlaps = shares_a_key(keys, distinct(self.row_keys(train))) | self.earlier_keys.were_trained_on(keys)
        if not self.prevent_leaks or not overlaps.all():
            return self._without(overlaps, rows, source, "val")
        if self.earlier is None:
            raise InputError(
                f"{source} has no sample that training lacks, so there is nothing to validate on. Give new ones in "
                "data.val, or unset it."
            )
        log.warning("%s has no sample that is new to the weights, so validation comes out of data.train.", source)
        return None

    def _less_validation(self, rows: R, keys: np.ndarray, val: R) -> R:
        """Take the validation rows out of training. They can have come in with the earlier run's rows."""
        if self.earlier is None or not self.prevent_leaks:
            return rows
        is_validated = shares_a_key(keys, distinct(self.row_keys(val)))
        return rows.take(np.flatnonzero(~is_validated))

    def _unseen_test(self, path: Path) -> R:
        rows = self.load_rows(path, "test")
        overlaps = shares_a_key(self.row_keys(rows), self.sample_keys.known)
        return self._without(overlaps, rows, path, "test")

    def _without(self, overlaps: np.ndarray, rows: R, source: object, split: str) -> R:
        """Leave out the held-out rows that the mask finds in training too, and count them."""
        count = int(overlaps.sum())
        if not self.prevent_leaks or not count:
            return rows
        self.overlaps[f"{split}_overlap"] = count
        text = "%s: %s of its %s samples are in the training data too, and are left out of the scores."
        log.warning(text, source, f"{count:,}", f"{len(overlaps):,}")
        return rows.take(np.flatnonzero(~overlaps))

    def _keys_so_far(self, parts: Parts[R], merged_keys: np.ndarray) -> SampleKeys:
        """Return the keys of all that this run and its ancestors have had, and of what none has trained on."""
        every = [self.earlier_keys.known, merged_keys.ravel()]
        if parts.given_val is not None:
            every.append(self.row_keys(parts.given_val).ravel())
        known = distinct(np.concatenate(every))
        held_out = self.earlier_keys.held_out
        if parts.val is not None:
            keys = self.row_keys(parts.val)
            held_out = np.union1d(held_out, keys[~self.earlier_keys.were_trained_on(keys)])
        is_trained = among(held_out, distinct(self.row_keys(parts.train)))
        are_complete = self.earlier is None or self.earlier_keys.are_complete
        return SampleKeys(known, held_out[~is_trained], are_complete)

    def _compare_with_earlier(self, parts: Parts[R]) -> None:
        """Say how much of `data.train` the earlier run knew. Few known ids may mean that they are spelled otherwise."""
        keys = self.row_keys(parts.given_train)
        known = {"samples": shares_a_key(keys, self.earlier_keys.known)} | self.known_ids(parts.given_train)
        self.counts |= {f"known_{name}": int(mask.sum()) for name, mask in known.items()}
        shares = (f"{mask.sum():,} of its {len(mask):,} {name}" for name, mask in known.items())
        log.info("Of the training data, the earlier run knew %s.", ", ".join(shares))
        if parts.val is not None:
            self.validates_as_earlier = shares_a_key(self.row_keys(parts.val), self.earlier_keys.held_out).any().item()

    def val_share(self, samples: int) -> float:
        """Return the share of so many samples to hold out. A small set gives `min_val` of them, up to a quarter."""
        return max(self.val_fraction, min(self.min_val / max(samples, 1), _MOST_HELD_OUT))

    def val_count(self, samples: int) -> int:
        return max(round(samples * self.val_share(samples)), 1)

    # What a case supplies.

    def load_rows(self, path: Path, split: str) -> R:
        """Read the file of `train`, `val` or `test`. For a test, `assets` are the model's."""
        raise InputError(f"{type(self).__name__} has neither a load_rows nor a held_out method to read {path} with.")

    def row_keys(self, rows: R) -> np.ndarray:
        """Return [rows, any] 64-bit keys, such as `digests`. Two rows that share one are the same sample."""
        raise NotImplementedError

    def make_assets(self, parts: Parts[R]) -> Any:
        """Return what the model must know of the data. The ids of `earlier` keep their numbers."""
        raise NotImplementedError

    def make_samples(self, rows: R, split: str) -> Samples:
        """Return the rows of a split as samples for the model of `assets`. The training split is made first."""
        raise NotImplementedError

    def fingerprinted(self, parts: Parts[R]) -> Iterable[Content]:
        """Return the arrays and texts that must be the same when the run is resumed."""
        raise NotImplementedError

    def load_training(self) -> tuple[R, R | None]:
        """Return the rows to train on, and any that were given to validate on."""
        if not self.train:
            return self.generate()
        train = self.load_rows(self.train, "train")
        val = self.load_rows(self.val, "val") if self.val else None
        return train, val

    def generate(self) -> tuple[R, R | None]:
        """Return what `load_training` does, for a run without files."""
        raise InputError("This case has no generated data. Set data.train.")

    def with_earlier(self, rows: R) -> R:
        """Add the earlier run's rows, in a case whose assets hold them."""
        return rows

    def hold_out(self, rows: R, keys: np.ndarray, is_new: np.ndarray | None) -> np.ndarray:
        """Return the sorted indices of the rows to validate on. Given `is_new`, only those rows may be chosen."""
        groups = copy_groups(keys) if self.prevent_leaks else np.arange(len(keys))
        copies = len(groups) - groups.max() - 1
        if copies:
            log.info("%s sample(s) are copies of others, and stay on their side of the split.", f"{copies:,}")
        if self.earlier is None and not groups.any():
            raise InputError(TOO_FEW_TO_SPLIT)
        candidates = np.arange(len(keys)) if is_new is None else np.flatnonzero(is_new)
        drawn = draw_groups(groups[candidates], self.val_count(len(candidates)), self.seed)
        return candidates[drawn]

    def complete_splits(self, parts: Parts[R]) -> None:
        """Add to `splits` what depends on several of them, such as a `refit`."""

    def describe(self, parts: Parts[R]) -> None:
        """Fill `counts` and `examples`."""

    def count_test(self, rows: R, samples: Any) -> dict[str, int]:
        """Return the counts that `evaluate` shows."""
        return {}

    def known_ids(self, rows: R) -> dict[str, np.ndarray]:
        """For each kind of id in these rows, such as `classes`, mark the distinct ones that `earlier` has."""
        return {}

    # For a case's own use, and for Lightning.

    def setup(self, stage: str | None = None) -> None:
        if not self.splits:
            self.read()
            self.counts |= self.overlaps
            self.splits = {name: samples for name, samples in self.splits.items() if name == "train" or len(samples)}
            release_freed_memory()

    def table(self, path: Path, roles: Sequence[Role]) -> Table:
        """Read one of the train, validation and test tables with the user's settings."""
        return self.reading.table(path, roles)

    def path_of(self, source: Any) -> Path | None:
        """Return the path of a file, or that of a temporary copy of a frame."""
        if is_frame(source):
            return saved(source, self.scratch_folder())
        return Path(source) if source else None

    def scratch_folder(self) -> Path:
        """Return a new temporary folder, which lasts as long as the datamodule."""
        folder = tempfile.mkdtemp(prefix=SCRATCH_PREFIX)
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)

    def remember(self, *contents: Content) -> None:
        """Add what was read to the fingerprint by which a resumed run notices changed data."""
        for content in contents:
            self._fingerprint.add(content)

    @property
    def is_generated(self) -> bool:
        """Tell whether `read` has made the data up. A case with a `read` of its own may find files by itself."""
        return not self.train and type(self).read is DataModule.read

    @property
    def fingerprint(self) -> str:
        return str(self._fingerprint)
