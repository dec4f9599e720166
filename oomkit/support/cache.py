"""Folders that are made once from a user's files, and that runs then link to."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from oomkit.support.messages import log


def cached_folder(kind: str, source: str, version: object, fill: Callable[[Path], None]) -> Path:
    """Return the cache's folder for this version of a source. `fill` makes it, and it appears whole or not at all."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "oomkit", kind)
    name = short_hash(source)
    folder = cache / f"{name}-{short_hash(version)}"
    if not folder.exists():
        log.info("Converting %s once, into %s.", source, folder)
        cache.mkdir(parents=True, exist_ok=True)
        for outdated in set(cache.glob(f"{name}-*")) - {folder}:  # runs keep their own links to these files
            shutil.rmtree(outdated, ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=cache, prefix="converting-") as scratch:
            partial = Path(scratch, "table")
            fill(partial)
            try:
                partial.rename(folder)
            except OSError:
                if not folder.exists():  # otherwise another process was quicker
                    raise
    return folder


def short_hash(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:16]
