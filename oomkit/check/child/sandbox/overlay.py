"""Overlayfs over the user's folders, in a mount namespace that only this process and its children see."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from oomkit.check.child.sandbox.libc import libc

_CLONE_NEWNS = 0x20000
_CLONE_NEWUSER = 0x10000000
_MS_REC = 0x4000
_MS_SLAVE = 0x80000


def cover(folders: list[str], store: Path) -> dict[str, Path]:
    """Put an overlay over each folder that the kernel lets us cover, and return where its changes go."""
    folders = [folder for folder in folders if _can_cover(folder)]
    if not folders or not _works_in_a_fork(folders, store / "trial"):
        return {}
    return _cover(folders, store)


def _works_in_a_fork(folders: list[str], store: Path) -> bool:
    """Try it in a fork first. Some systems grant the namespace and refuse the rest, and there is no way back."""
    process = os.fork()
    if process == 0:
        try:
            os._exit(0 if _cover(folders, store) else 1)
        finally:
            os._exit(1)
    _, status = os.waitpid(process, 0)
    return status == 0


def changes(folder: str, upper: Path) -> Iterator[tuple[str, bool]]:
    """Yield each changed path, and whether it was deleted."""
    for path in upper.rglob("*"):
        mode = path.lstat().st_mode
        if not stat.S_ISDIR(mode):
            yield str(folder / path.relative_to(upper)), stat.S_ISCHR(mode)  # overlayfs marks a deletion with a device


def _can_cover(folder: str) -> bool:
    """Tell whether an overlay would work. It hides the mounts inside, and a user's cannot copy another's files."""
    owner = Path(folder).stat()
    is_ours = os.geteuid() == 0 or (owner.st_uid, owner.st_gid) == (os.geteuid(), os.getegid())
    return is_ours and not any(Path(folder) in mount.parents for mount in _mount_points())


def _mount_points() -> Iterator[Path]:
    for row in os.fsdecode(Path("/proc/self/mounts").read_bytes()).splitlines():
        escaped = row.split(" ")[1]  # with a space as \040
        yield Path(re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), escaped))


def _cover(folders: list[str], store: Path) -> dict[str, Path]:
    here = Path.cwd()
    covered = {}
    _enter_namespace()
    for number, folder in enumerate(folders):
        upper = store / f"upper{number}"
        work = store / f"work{number}"
        upper.mkdir(parents=True)
        upper.chmod(Path(folder).stat().st_mode)
        work.mkdir()
        options = f"lowerdir={_handle(folder)},upperdir={_handle(upper)},workdir={_handle(work)},userxattr"
        if not store.is_relative_to(folder):
            with suppress(OSError):  # a file system that cannot be a layer
                libc("mount", "overlay", folder, "overlay", 0, options)
                covered[folder] = upper
    os.chdir(here)  # into the overlay
    return covered


def _handle(folder: str | Path) -> str:
    """Return a name without commas or colons, which still leads to the folder once that is covered."""
    return f"/proc/self/fd/{os.open(folder, os.O_PATH)}"


def _enter_namespace() -> None:
    user = os.geteuid()
    group = os.getegid()
    if user == 0:  # in a user namespace, root could no longer read the files of others
        libc("unshare", _CLONE_NEWNS)
        libc("mount", None, "/", None, _MS_REC | _MS_SLAVE, None)  # or our mounts would spread to the whole system
        return
    libc("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        Path("/proc/self", name).write_text(text)
