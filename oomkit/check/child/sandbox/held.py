"""The account of a plan's side effects: what was held back, and what the barrier stopped."""

import errno
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from oomkit.check.child.sandbox import overlay
from oomkit.check.child.sandbox.guards import DOWNLOADING, vouched_for
from oomkit.check.child.sandbox.journal import Journal
from oomkit.check.child.sandbox.redirect import unredirected
from oomkit.check.child.sandbox.shadow import Shadow
from oomkit.support.patches import Patches

# Landlock tells nobody but the writer, so a refusal is known only by its words. The last two are an overlay's.
_REFUSAL = re.compile(
    r"Permission denied|PermissionDenied|readonly database|unable to open database file|cannot be opened"
    r"|Invalid cross-device link|Value too large for defined data type"
)
_HELD = "oomkit held back"  # as a `HeldBackError` begins
_MISSING = re.compile(r"No such file|Directory nonexistent|cannot find the (file|path)")
_NO_LOCAL_PATH = re.compile(r"$|:memory:|file:|\w\w+://")  # empty, sqlite's own, or a URL
_complaints: set[str] = set()  # of these kinds, which the script has handled itself


def caught() -> None:
    """Note an error that the script has caught. Each of its `except` blocks starts with this call."""
    _complaints.update(_complaints_of(sys.exception()))


def _complaints_in(output: str | bytes | None) -> list[str]:
    lines = os.fsdecode(output or "").splitlines()
    return [line.strip() for line in lines if _REFUSAL.search(line) or _MISSING.search(line) or _HELD in line]


def _complaints_of(error: BaseException | None) -> list[str]:
    """Return the lines that speak of a refusal or a missing file, in this error or else in the one that led to it."""
    if error is None:
        return []
    # What the redirect raises is what a real run would get too, unless an overlay is at fault.
    if hasattr(error, "redirected") and getattr(error, "errno", None) != errno.EOVERFLOW:
        return []
    return _complaints_in(str(error)) or _complaints_of(error.__context__)


class HeldBack:
    """The writes, traffic and programs that a plan has kept from happening."""

    def __init__(self, shadow: Shadow, overlays: dict[str, Path], scratch: Path, barrier: bool) -> None:
        self.shadow = shadow
        self.barrier = barrier
        self.scratch = scratch
        self.journal = Journal(scratch)
        self.uploads: list[str] = []
        self.weights: dict[str, str] = {}  # the names of the Hub's files that were not downloaded, by their paths
        self._overlays = overlays
        self._output = scratch / "output"

    def install(self, patches: Patches) -> None:
        """Read the complaints of a child process that fails, also where the script captures its output."""
        communicate = subprocess.Popen.communicate

        def communicated(*args: Any, **kwargs: Any) -> Any:
            output, errors = communicate(*args, **kwargs)
            if args[0].returncode:
                _complaints.update(_complaints_in(errors or output))
            return output, errors

        patches.set(subprocess.Popen, "communicate", communicated)

    def place(self, path: Any, mode: str) -> Any:
        """Return the path to give to native code that opens `path` in this mode.

        What is no local path stays as it is.
        """
        if not isinstance(path, str | os.PathLike) or _NO_LOCAL_PATH.match(os.fsdecode(path)):
            return path
        with unredirected():
            resolved = self.shadow.resolve(os.path.expanduser(os.fsdecode(path)))
            if mode == "r":
                place = self.shadow.find(resolved)
            else:
                place = self.shadow.for_writing(resolved, keep=mode != "w")
                Path(place).touch()  # so that `open` finds it there
            is_unchanged = place == resolved and Path(path).is_absolute()
            return path if is_unchanged else place

    @contextmanager
    def downloading(self) -> Iterator[None]:
        """Let the calling thread's writes into the download caches outlive the plan."""
        with self.shadow.downloading(), vouched_for(self.scratch, DOWNLOADING):
            yield

    def changes(self) -> dict[str, list[str]]:
        """Return what was held back, by kind, as the JSON's `held_back` lists it."""
        with unredirected():
            changes = list(self.shadow.changes())
            for folder, upper in self._overlays.items():
                changes += overlay.changes(folder, upper)
        return {
            "written": sorted(path for path, deleted in changes if not deleted and path not in self.weights),
            "weights": list(self.weights.values()),
            "deleted": sorted(path for path, deleted in changes if deleted),
            "uploads": list(dict.fromkeys(self.uploads)),
            "network": self.journal.entries("network"),
            "processes": self.journal.entries("processes"),
        }

    def may_explain(self, failure: BaseException | None) -> bool:
        """Tell whether the script may have failed for want of what `--allow-side-effects` lets through.

        Libraries try programs such as `uname` and do without them, so only a refusal that reached the script counts.
        """
        met = any(_HELD in line for line in (*_complaints_of(failure), *_complaints))
        return met or bool(self.journal.entries("network"))

    def stopped(self, failure: BaseException | None) -> list[str]:
        """Return the messages of what was refused, whether that ended the script or not.

        Native code that misses a file or folder which only the redirect knows has been stopped by us as well.
        """
        sys.stderr.flush()
        lines = {*_complaints_of(failure), *_complaints, *_complaints_in(self._output.read_bytes())}
        with unredirected():
            unknown = self.shadow.new_names() if lines else set()
        can_refuse = self.barrier or bool(self._overlays)
        refused = {line for line in lines if can_refuse and _REFUSAL.search(line)}
        missed = {line for line in lines if _MISSING.search(line) and any(_mentions(line, name) for name in unknown)}
        return sorted(refused | missed)


def _mentions(line: str, name: str) -> bool:
    return re.search(rf"(?<![\w.-]){re.escape(name)}(?=[/\\:'\")]|$)", line) is not None
