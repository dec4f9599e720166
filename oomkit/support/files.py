"""Writing a file so that a crash or a full disk leaves the previous one whole."""

import json
import os
import secrets
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

# Windows will not replace or delete a file that any process has open or mapped.
LOCKS_FILES_IN_USE = sys.platform == "win32"
_RETRIES = 100
_PAUSE = 0.1  # seconds: enough in all for a virus scanner, or a predict that is loading the weights


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path`, flush to the disk, and only then take its name. A file that it replaces keeps its mode.

    No link is followed: the temporary file is new and has a name of its own, and a link at `path` is itself replaced.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.partial")
    mode = None
    if path.is_file() and not path.is_symlink():
        mode = stat.S_IMODE(path.stat().st_mode)

    def open_with_mode(name: str, flags: int) -> int:
        return os.open(name, flags, mode or 0o666)

    try:
        with naming(path), open(partial, "xb", opener=open_with_mode) as file:
            if mode is not None:
                partial.chmod(mode)  # the umask may have narrowed it
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    """Delete what `atomic_write` left in a folder when its process was killed."""
    for path in folder.glob(".*.partial"):
        path.unlink()


def _replace(source: Path, target: Path) -> Path:
    """Rename a file over another, and on Windows wait for any process that has that one open."""
    if LOCKS_FILES_IN_USE:
        for _ in range(_RETRIES):
            with suppress(PermissionError):
                return source.replace(target)
            time.sleep(_PAUSE)
    return source.replace(target)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Add the file's name to the error of a failed write, such as a full disk's."""
    try:
        yield
    except OSError as error:
        if error.filename:
            raise
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def strict_json(content: Any, **options: Any) -> str:
    """Return JSON that any parser takes: NaN and the infinities become null."""
    finite = json.loads(json.dumps(content), parse_constant=lambda _: None)
    return json.dumps(finite, **options)
