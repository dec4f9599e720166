"""The one rule for where a command may write.

An output is never inside a run's folder, is never an input of the command or of its run, and has the ending of what is
written.
"""

import os
import stat
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from oomkit.runs.folder import RunFolder
from oomkit.support.messages import InputError


def checked_output(
    setting: str,
    path: Path,
    endings: Collection[str],
    inputs: Iterable[str | Path | None],
    is_earlier_output: Callable[[Path], bool] = lambda _: False,
) -> Path:
    """Return the file to write, with links followed. `setting` is the option as the user typed it.

    Any file in a folder of inputs may be one of them, unless it is known for an earlier output of the same kind.
    """
    target = Path(os.path.realpath(path))
    exists = target.exists()
    if exists:
        _check_is_no_input(setting, target, inputs, is_earlier_output)
    check_place(setting, target)
    if exists and not target.is_file():
        raise InputError(f"{setting} is a folder or a device. Name a file.")
    if not {path.suffix.lower(), target.suffix.lower()} <= set(endings):
        raise InputError(f"{setting} must end in {' or '.join(endings)}.")
    if exists and not _is_writable(target):
        raise InputError(f"{setting} is write-protected. Choose another name, or make it writable.")
    return target


def _check_is_no_input(
    setting: str, target: Path, inputs: Iterable[str | Path | None], is_earlier_output: Callable[[Path], bool]
) -> None:
    for name in inputs:
        if not name or not Path(name).exists():
            continue
        source = Path(name)
        if target.samefile(source):
            raise InputError(f"{setting} is an input of this command or of its run. Choose another name.")
        is_inside = source.is_dir() and any(map(source.samefile, target.parents))
        if is_inside and not is_earlier_output(target):
            raise InputError(f"{setting} is one of the files of the input {source}. Choose a name outside it.")


def _is_writable(file: Path) -> bool:
    has_permission = bool(file.stat().st_mode & stat.S_IWUSR)  # `os.access` lets root write anything
    return has_permission and os.access(file, os.W_OK)


def check_place(setting: str, path: Path) -> None:
    """Refuse a file or folder that would lie inside a run's folder, or beneath a file."""
    for parent in Path(os.path.realpath(path)).parents:
        if parent.is_file():
            raise InputError(f"{setting} cannot be written, as the file {parent} is in the way. Choose another.")
        if RunFolder(parent).holds_a_run():
            raise InputError(f"{setting} is within the run's folder {parent}. Choose a place outside it.")
