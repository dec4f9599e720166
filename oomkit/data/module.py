"""The datamodule that every case extends."""

import ctypes
import hashlib
import shutil
import sys
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from pytorch_lightning import LightningDataModule

from oomkit.data.batching import Loader, Samples
from oomkit.data.columns import Columns, Role
from oomkit.data.frames import is_frame, saved
from oomkit.data.leaks import copy_groups
from oomkit.data.reader import ReadOptions
from oomkit.data.table import Table
from oomkit.support.messages import InputError, log

PathArgument = str | PathLike[str] | None


class DataModule(LightningDataModule):
    """Holds the `data.*` settings and serves batches. A case implements `read`.

    `read` fills `splits` with `train`, and where it has them `val`, `test` and `refit` (train and validation together).
    It fills `assets` with what the model must know of the data, such as ids or an alphabet; these are saved with the
    run. When fine-tuning, `earlier` holds the earlier run's assets, and `read` extends them.
    """

    assets_type: ClassVar[type] = dict  # or the case's own dataclass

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
        val_fraction: float = 0.1,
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
        super().__init__()
        if train is None and (val is not None or test is not None):
            raise InputError("data.val and data.test go with data.train. Set it too, or unset them for generated data.")
        self.train, self.val, self.test = map(self.path_of, (train, val, test))
        self.reading = ReadOptions(columns, encoding, header, "data.", skip_bad, layout, time_format, sanity_checks)
        self.batch_size, self.val_batch_size, self.val_fraction = batch_size, val_batch_size, val_fraction
        self.workers, self.seed, self.generated = workers, seed, dict(generated or {})
        self.usual_length, self.prevent_leaks = usual_length, prevent_leaks
        self.splits: dict[str, Samples] = {}
        self.assets: Any = {}
        self.earlier: Any = None
        self.resumed_assets: Path | None = None  # the folder of those that a resumed run has stored
        self.counts: dict[str, int] = {}  # of what was read, training and validation together
        self.examples: list[str] = []  # a few samples as the model gets them, for the user to check
        self.found: set[Path] = set()  # files that were read though no setting names them, such as a folder's labels
        self.overlaps: dict[str, int] = {}  # of the given held-out samples that were left out, as training has them
        self.training_split = "train"
        self._digest = hashlib.sha256()

    def inherit(self, assets: Any) -> None:
        """Start from an earlier run's assets. This comes before `setup`."""
        self.earlier = self.assets = assets

    def read(self) -> None:
        raise NotImplementedError

    def held_out(self, path: Path) -> Samples:
        """Read a labelled file for `evaluate`, as samples for the model of `assets`, and fill `counts`."""
        raise InputError(f"{type(self).__name__} has no held_out method, which evaluate needs.")

    def setup(self, stage: str | None = None) -> None:
        if not self.splits:
            self.read()
            self.counts |= self.overlaps
            if "test" in self.splits and not len(self.splits["test"]):
                del self.splits["test"]
            _release_scratch_memory()

    def table(self, path: Path, roles: Sequence[Role]) -> Table:
        """Read one of the train, validation and test tables with the user's settings."""
        return self.reading.table(path, roles)

    def path_of(self, source: Any) -> Path | None:
        """Return the path of a file, or that of a temporary copy of a frame."""
        if not is_frame(source):
            return Path(source) if source else None
        folder = tempfile.mkdtemp(prefix="oomkit-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return saved(source, folder)

    def groups(self, keys: np.ndarray) -> np.ndarray:
        """Number the training samples for `split_groups`, so that the copies of one stay on one side."""
        groups = copy_groups(keys) if self.prevent_leaks else np.arange(len(keys))
        if copies := len(groups) - groups.max() - 1:
            log.info("%s samples are copies of others, and stay on their side of the split.", f"{copies:,}")
        return groups

    def unseen(self, overlaps: np.ndarray, source: object, split: str) -> np.ndarray:
        """Return the rows of given held-out data to score, and count those that the mask finds in training too."""
        if not (self.prevent_leaks and (count := int(overlaps.sum()))):
            return np.arange(len(overlaps))
        if split == "val" and overlaps.all():
            raise InputError(
                f"{source} has no sample that data.train lacks, so there is nothing to validate on. Unset data.val, "
                "or set data.prevent_leaks=false."
            )
        self.overlaps[f"{split}_overlap"] = count
        text = "%s: %s of its %s samples are in the training data too, and are left out of the scores."
        log.warning(text, source, f"{count:,}", f"{len(overlaps):,}")
        return np.flatnonzero(~overlaps)

    def remember(self, *contents: np.ndarray | pa.Array | Sequence[str]) -> None:
        """Add what was read to the fingerprint by which a resumed run notices changed data."""
        for content in contents:
            if isinstance(content, np.ndarray):
                self._digest.update(np.ascontiguousarray(content).data)
                continue
            for start in range(0, len(content), 65_536):
                texts = content[start : start + 65_536]
                self._digest.update("\0".join(texts.to_pylist() if isinstance(texts, pa.Array) else texts).encode())

    @property
    def fingerprint(self) -> str:
        return self._digest.hexdigest()

    def train_dataloader(self) -> Loader:
        loader = self._loader(self.training_split, self.batch_size)
        loader.position = self._position
        return loader

    def val_dataloader(self) -> Any:
        return self._held_out_loader("val")

    def test_dataloader(self) -> Any:
        return self._held_out_loader("test")

    def predict_dataloader(self) -> Any:
        return self._held_out_loader("test" if "test" in self.splits else "val")

    def _held_out_loader(self, split: str) -> Loader | list[Loader]:
        """Return no loaders for a split that the data lacks, which Lightning then skips."""
        return self._loader(split, self.val_batch_size or self.batch_size) if split in self.splits else []

    def _loader(self, split: str, batch_size: int) -> Loader:
        rank, world_size = (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        return Loader(
            self.splits[split], batch_size, self.seed, None, rank, world_size, self.workers, self.usual_length
        )

    def _position(self) -> tuple[int, int]:
        if self.trainer is None:
            return 0, 0
        return self.trainer.current_epoch, self.trainer.fit_loop.epoch_loop.batch_progress.current.completed


def _release_scratch_memory() -> None:
    """Reading frees far more than it keeps. The allocators hold on to that, and it would count toward the peak RSS."""
    pa.default_memory_pool().release_unused()
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
