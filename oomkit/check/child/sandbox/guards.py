"""What native code and child processes may not do in a plan, though Landlock would let them.

What they would send cannot be seen, so only the sockets that network.py watches may connect. Only a download may write
to a cache. /dev/shm, where semaphores live, keeps what it had, and loses what a plan has left there.
"""

import errno
import os
import re
import shutil
import socket
import struct
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import addressof, c_int, create_string_buffer
from pathlib import Path

from oomkit.check.child.sandbox.journal import Journal
from oomkit.check.child.sandbox.libc import libc
from oomkit.check.child.sandbox.seccomp import Call

CONNECTING = "connecting"
DOWNLOADING = "downloading"
SHARED_MEMORY = "/dev/shm"
_DNS_PORT = 53
_NAME_SERVICES = re.compile(r"/(nscd|sss|uuidd|systemd/(resolve|userdb))/")  # the C library's lookups of names and ids
# Which arguments of a call are paths, if not just the first. A relative one follows the folder that it counts from.
_RELATIVE = {"openat": [1], "mkdirat": [1], "unlinkat": [1], "renameat": [1, 3], "renameat2": [1, 3]}
_PATHS = _RELATIVE | {"rename": [0, 1]}
_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW = 0x100
_STATX_BTIME = 0x800
_BTIME_OFFSET = 80  # in a struct statx
_MAX_PATH = 4096
_MAX_ADDRESS = 128  # the bytes of a struct sockaddr_storage


@contextmanager
def vouched_for(scratch: Path, activity: str) -> Iterator[None]:
    """Let the calling thread of a plan connect, or download."""
    mark = _mark(scratch, activity, threading.get_native_id())
    is_nested = mark.exists()
    mark.touch()
    try:
        yield
    finally:
        if not is_nested:
            mark.unlink(missing_ok=True)


class Guards:
    """Decides on each waiting call, in the parent process."""

    def __init__(self, scratch: Path, caches: list[str], hold_network: bool) -> None:
        self._scratch = scratch
        self._caches = caches
        self._hold_network = hold_network
        self._began = time.time()
        self._shared: set[Path] = set()  # what the plan has written in shared memory

    def __call__(self, call: Call) -> int:
        """Return the error number with which the call is to fail, or 0 to let it through."""
        if call.name == "connect":
            return self._decide_connection(call)
        if call.name.startswith("mkdir") and any(map(os.path.lexists, _paths(call))):
            return 0  # it fails by itself, and as its caller expects
        for path in map(Path, _paths(call)):
            if not self._may_change(path, call.thread):
                return errno.EACCES
            if self._is_in_shared_memory(path) and not os.path.lexists(path):
                self._shared.add(path)
        return 0

    def _decide_connection(self, call: Call) -> int:
        if not self._hold_network or _mark(self._scratch, CONNECTING, call.thread).exists():
            return 0
        peer = _outside_peer(call, self._scratch)
        if not peer:
            return 0
        Journal(self._scratch).add("network", f"a connection to {peer}, by native code or a child process")
        return errno.ENETDOWN

    def clear_shared_memory(self) -> None:
        """Remove the files and folders that the plan has left there."""
        for path in self._shared:
            with suppress(OSError):  # the plan has removed it itself
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink()

    def _may_change(self, path: Path, thread: int) -> bool:
        if self._is_in_shared_memory(path):
            with suppress(OSError):  # it does not exist, or no longer does
                return _made_at(str(path)) >= self._began
        elif self._is_in_a_cache(path):
            return _mark(self._scratch, DOWNLOADING, thread).exists()
        return True

    def _is_in_a_cache(self, path: Path) -> bool:
        return not path.is_relative_to(self._scratch) and any(map(path.is_relative_to, self._caches))

    def _is_in_shared_memory(self, path: Path) -> bool:
        """Tell whether a path is in /dev/shm. The scratch folder and the caches have their own rules, even there."""
        if not path.is_relative_to(SHARED_MEMORY):
            return False
        return not path.is_relative_to(self._scratch) and not self._is_in_a_cache(path)


def _outside_peer(call: Call, scratch: Path) -> str | None:
    """Name the address that a thread wants to connect to, unless it is a name service or the plan's own."""
    length = min(c_int(call.arguments[2]).value, _MAX_ADDRESS)
    try:
        address = call.read(1, length).ljust(_MAX_ADDRESS, b"\0")
    except (OSError, OverflowError):
        return "an unknown address"
    family = int.from_bytes(address[:2], sys.byteorder)
    if family == socket.AF_UNIX:
        path = os.fsdecode(address[2:].partition(b"\0")[0])  # empty for an abstract name, as between processes
        is_own = not path or path.startswith(str(scratch))
        return None if is_own or _NAME_SERVICES.search(path) else path
    port = int.from_bytes(address[2:4], "big")
    if family not in (socket.AF_INET, socket.AF_INET6) or port == _DNS_PORT:
        return None
    host = address[4:8] if family == socket.AF_INET else address[8:24]
    return f"{socket.inet_ntop(family, host)}:{port}"


def _paths(call: Call) -> Iterator[str]:
    """Yield the files that a call would change. Only a call that writes follows a link at the end."""
    for argument in _PATHS.get(call.name, [0]):
        with suppress(OSError, OverflowError):  # the call itself will fail
            name = os.fsdecode(call.read(argument, _MAX_PATH).partition(b"\0")[0])
            folder = c_int(call.arguments[argument - 1]).value if call.name in _RELATIVE else _AT_FDCWD
            start = "cwd" if folder == _AT_FDCWD else f"fd/{folder}"
            path = os.path.join(f"/proc/{call.thread}/{start}", name)
            if call.name.startswith(("open", "creat", "truncate")):
                yield os.path.realpath(path)
            else:
                parent, last = os.path.split(path.rstrip("/"))
                yield os.path.normpath(os.path.join(os.path.realpath(parent), last))


def _made_at(path: str) -> float:
    """Return a file's time of birth, or of its last change on a file system that keeps none."""
    found = create_string_buffer(256)
    libc("statx", _AT_FDCWD, path, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, addressof(found))
    if not struct.unpack_from("=I", found)[0] & _STATX_BTIME:
        return os.lstat(path).st_ctime
    seconds, nanoseconds = struct.unpack_from("=qI", found, _BTIME_OFFSET)
    return seconds + nanoseconds / 1e9


def _mark(scratch: Path, activity: str, thread: int) -> Path:
    """Return the file by which a plan's thread tells the parent process that it may do this."""
    return scratch / f"{activity}-{thread}"
