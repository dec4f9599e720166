"""The line of the user's code that is running."""

import linecache
import re
import sys
import sysconfig
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from torch import nn

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_OOMKIT = Path(__file__).parents[2]
# The code of oomkit that runs around a traced program.
INSTRUMENTS = tuple(str(_OOMKIT / name) for name in ("memory", "check", "support/patches.py"))
_TRACER = (*INSTRUMENTS, "<frozen", "<string>", "<eval_with_key>")


class Site(NamedTuple):
    """A line of source code."""

    file: str
    line: int


class Locator:
    """Finds the user's line on the stack. It skips installed libraries, except for the user's `own_packages`."""

    def __init__(self, own_packages: tuple[str, ...] = ()) -> None:
        self._own_packages = own_packages
        self._users: dict[str, bool] = {}  # by file

    @property
    def files(self) -> list[str]:
        """Return the user's modules, among those that have run an operation."""
        return [file for file, is_users in self._users.items() if is_users]

    def is_users(self, file: str, module: str) -> bool:
        """Tell whether this code is the user's, and neither a library's nor the tracer's."""
        package = module.partition(".")[0]
        if file.startswith(_TRACER):
            return False
        if package in self._own_packages:
            return True
        if _is_installed(file) or package == "transformers_modules":
            return False
        if package == "__main__":
            return True
        # A library may write code into a temporary file, and run it under its own name.
        package_file = getattr(sys.modules.get(package), "__file__", None)
        return not _is_installed(package_file or "")

    def here(self) -> Site:
        """Return the innermost line of the user's code that is running, or an empty site if there is none."""
        frame: FrameType | None = sys._getframe(1)
        while frame:
            file = frame.f_code.co_filename
            if file not in self._users:
                self._users[file] = self.is_users(file, frame.f_globals.get("__name__") or "")
            if self._users[file]:
                return Site(file, frame.f_lineno)
            frame = frame.f_back
        return Site("", 0)


def _is_installed(file: str) -> bool:
    return file.startswith(_LIBRARIES) or "site-packages" in file or "dist-packages" in file


def layer_being_built() -> nn.Module | None:
    """Return the innermost module whose constructor is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code.co_name == "__init__":
            instance = frame.f_locals.get("self")
            if isinstance(instance, nn.Module):
                return instance
        frame = frame.f_back
    return None


def library_being_imported() -> bool:
    """Tell whether the running code is part of the import of an installed module."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__") != "__main__":
        if frame.f_code.co_name == "<module>" and _is_installed(frame.f_code.co_filename):
            return True
        frame = frame.f_back
    return False


def line_freezes_weight(site: Site) -> bool:
    """Tell from its source whether a line freezes the weight that it makes. A refused weight has no tensor to ask."""
    return re.search(r"requires_grad\W+False|freeze\W+True|register_buffer", linecache.getline(*site)) is not None
