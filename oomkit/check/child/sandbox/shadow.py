"""A copy-on-write view of the file system, in portable Python. Its state is on disk, so that forks share it.

What is written to /a/b lies in `written`/a/b. A deleted path has a marker in `deleted`. The methods take resolved
paths, and expect `os` to be the real one.
"""

import errno
import hashlib
import os
import shutil
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_MAX_LINKS = 40


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def _inside(path: str, *folders: str) -> bool:
    return (path + os.sep).startswith(tuple(os.path.join(folder, "") for folder in folders))


def _is_lock(path: str) -> bool:
    """Tell the lock files that each look into a cache opens. The report leaves them out."""
    return path.endswith(".lock")


class Shadow:
    """A view of the file system in which writes go to a scratch folder."""

    def __init__(self, scratch: Path, covered: list[str], caches: list[str]) -> None:
        self.written, self.deleted = str(scratch / "written"), str(scratch / "deleted")
        self.direct, self.caches = [str(scratch), *covered, "/proc", "/dev/fd"], caches
        self._gained: set[str] = set()  # what this process has added to the caches, and may change again
        self._thread = threading.local()

    @contextmanager
    def downloading(self) -> Iterator[None]:
        """Let the calling thread add files to the real caches."""
        before = getattr(self._thread, "downloading", False)
        self._thread.downloading = True
        try:
            yield
        finally:
            self._thread.downloading = before

    @property
    def is_empty(self) -> bool:
        return not (os.path.exists(self.written) or os.path.exists(self.deleted))

    def resolve(self, path: str, follow: bool = True, links: int = 0) -> str:
        """Resolve a path as `realpath` would in this view. Unless `follow`, a link at the end stays."""
        parent, name = os.path.split(path if os.path.isabs(path) else os.path.join(os.getcwd(), path))
        if not name:
            return parent if parent == os.path.dirname(parent) else self.resolve(parent, True, links)
        if links > _MAX_LINKS:
            raise _error(errno.ELOOP)
        parent = self.resolve(parent, True, links)
        path = self._original(os.path.normpath(os.path.join(parent, name)))
        if follow and not _inside(path, "/proc") and os.path.islink(found := self.find(path)):
            return self.resolve(os.path.join(parent, os.readlink(found)), True, links + 1)
        return path

    def find(self, path: str) -> str:
        """Return where to read a path."""
        copy = self._copy(path)
        if self._was_deleted(path):
            return copy
        return copy if os.path.lexists(copy) and not (os.path.isdir(copy) and os.path.isdir(path)) else path

    def names(self, path: str) -> list[str]:
        copy = self._copy(path)
        names = {*os.listdir(self.find(path)), *(os.listdir(copy) if os.path.isdir(copy) else ())}
        return [name for name in sorted(names) if os.path.lexists(self.find(os.path.join(path, name)))]

    def for_writing(self, path: str, keep: bool = True) -> str:
        """Return where to write a path. With `keep`, that place starts with the present content."""
        found, copy = self.find(path), self._copy(path)
        is_file = os.path.isfile(found)
        if self._is_direct(path):
            self._gain(path)
            return found
        if os.path.exists(found) and not is_file:  # a folder, a device or a pipe
            return found
        self._make_parent(path)
        if is_file and found != copy:
            if keep:
                shutil.copy2(found, copy)
            else:
                Path(copy).touch()
        return copy

    def for_creating(self, path: str) -> str:
        if os.path.lexists(self.find(path)):
            raise _error(errno.EEXIST)
        return self.for_writing(path)

    def remove(self, path: str, folder: bool) -> None:
        if self._is_direct(path) and not os.path.lexists(self._copy(path)):
            return os.rmdir(path) if folder else os.unlink(path)
        if self._is_folder(path) != folder:
            raise _error(errno.ENOTDIR if folder else errno.EISDIR)
        if folder and self.names(path):
            raise _error(errno.ENOTEMPTY)
        if os.path.lexists(copy := self._copy(path)):
            (os.rmdir if folder else os.unlink)(copy)
        if os.path.lexists(path):
            os.makedirs(self.deleted, exist_ok=True)
            Path(self._marker(path)).write_bytes(os.fsencode(path))

    def move(self, source: str, target: str) -> None:
        folder, found = self._is_folder(source), self.find(source)
        if source == target:
            return
        if _inside(target, source):
            raise _error(errno.EINVAL)
        if self._is_direct(source) and self._is_direct(target) and not os.path.lexists(self._copy(source)):
            try:
                self._gain(target)
                return os.replace(source, target)
            except OSError as error:
                if error.errno != errno.EXDEV:  # which an overlay also says of a folder that was there before it
                    raise
        if os.path.lexists(self.find(target)):
            self.remove(target, folder)
        place = self.for_writing(target)
        if folder:
            os.mkdir(place)
            for name in self.names(source):
                self.move(os.path.join(source, name), os.path.join(target, name))
        elif found != source:
            shutil.move(found, place)
        else:
            shutil.copy2(found, place, follow_symlinks=False)
        if os.path.lexists(self.find(source)):
            self.remove(source, folder)

    def changes(self) -> Iterator[tuple[str, bool]]:
        """Yield each changed path, and whether it was deleted."""
        for marker in Path(self.deleted).glob("*"):
            path = os.fsdecode(marker.read_bytes())
            if not os.path.lexists(self.find(path)) and not _is_lock(path):
                yield path, True
        for copy in Path(self.written).rglob("*"):
            if (copy.is_symlink() or not copy.is_dir()) and not _is_lock(path := self._original(str(copy))):
                yield path, False

    def new_names(self) -> set[str]:
        """Return the names of the files and folders that exist only in this view."""
        return {copy.name for copy in Path(self.written).rglob("*") if not os.path.lexists(self._original(str(copy)))}

    def _is_direct(self, path: str) -> bool:
        """Tell whether a write may go to the path itself. In a cache only a download may, and only to a new file."""
        if not _inside(path, *self.caches):
            return _inside(path, *self.direct)
        if not getattr(self._thread, "downloading", False):
            return False
        is_new = not os.path.lexists(path) or not self._gained.isdisjoint(map(str, (path, *Path(path).parents)))
        return is_new and self.find(path) == path

    def _gain(self, path: str) -> None:
        if _inside(path, *self.caches):
            os.makedirs(os.path.dirname(path), exist_ok=True)  # it may exist only in this view
            self._gained.add(path)

    def _is_folder(self, path: str) -> bool:
        return stat.S_ISDIR(os.lstat(self.find(path)).st_mode)

    def _make_parent(self, path: str) -> None:
        if not self._is_folder(parent := os.path.dirname(path)):
            raise _error(errno.ENOTDIR)
        os.makedirs(self._copy(parent), exist_ok=True)

    def _was_deleted(self, path: str) -> bool:
        if not os.path.exists(self.deleted):
            return False
        parent = os.path.dirname(path)
        return os.path.exists(self._marker(path)) or (parent != path and self._was_deleted(parent))

    def _marker(self, path: str) -> str:
        return os.path.join(self.deleted, hashlib.sha256(os.fsencode(os.path.normcase(path))).hexdigest())

    def _copy(self, path: str) -> str:
        drive, rest = os.path.splitdrive(path)
        return os.path.join(self.written, drive.encode().hex(), rest.lstrip(os.sep))

    def _original(self, path: str) -> str:
        """A script can get hold of a copy's path, as when it enters a folder that it has made."""
        if not _inside(path, self.written):
            return path
        rest = path.removeprefix(self.written)
        if os.name == "nt" and rest:
            drive, _, rest = rest[1:].partition(os.sep)
            return bytes.fromhex(drive).decode() + os.sep + rest
        return rest or path
