"""Files that a model goes on reading after it has been loaded, and that someone may write over meanwhile."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from oomkit.support.messages import InputError

_SAMPLES, _SAMPLE_BYTES = 256, 4096  # of a file's content, by which a copy of it is told from another file


class UnchangedFile:
    """A file that must hold what it held when this was made. An equal copy may take its place.

    Rows from another run's table would fit a model's weights in shape, and give answers that are neither model's.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp = self._current_stamp()
        self._checksum = self._current_checksum()

    @contextmanager
    def reading(self) -> Iterator[Path]:
        """Yield the path, and refuse what was read from it if the file had changed, or did so meanwhile."""
        self._check()
        try:
            yield self.path
        finally:
            self._check()

    def read_rows(self, rows: list[int], row_bytes: int, start: int = 0) -> np.ndarray:
        """Return [rows, row_bytes] bytes of a table that begins at `start`.

        Plain reads, though the file could be mapped: a mapped row brings its neighbours into the process's RSS, and a
        few thousand random rows bring the whole table.
        """
        values = np.empty((len(rows), row_bytes), dtype=np.uint8)
        with self.reading() as path, path.open("rb", buffering=0) as file:
            for row, target in zip(rows, values, strict=True):
                file.seek(start + row_bytes * row)
                if file.readinto(target.data) < row_bytes:
                    raise ValueError("it is cut short")
        return values

    def _check(self) -> None:
        stamp = self._current_stamp()
        if stamp == self._stamp:
            return
        if stamp is None or self._current_checksum() != self._checksum:
            raise InputError(f"{self.path} has changed since the model was loaded. Load the model again.")
        self._stamp = stamp

    def _current_stamp(self) -> tuple[int, int, int, int] | None:
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _current_checksum(self) -> tuple[int, int]:
        """Return the size, and a checksum of evenly spaced samples. Of a small file, those are all of it."""
        size = self.path.stat().st_size
        checksum = 0
        with self.path.open("rb", buffering=0) as file:
            for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(start)
                checksum = zlib.crc32(file.read(_SAMPLE_BYTES), checksum)
        return size, checksum
