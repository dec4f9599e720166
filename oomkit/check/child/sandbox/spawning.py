"""Where nothing could confine another program, a plan starts none. A fork keeps the plan's hooks, and may go ahead."""

import os
import subprocess
import sys
from multiprocessing.process import BaseProcess
from typing import Any

from oomkit.check.child.sandbox.journal import HeldBackError, Journal
from oomkit.support.patches import Patches, pass_on

# The audit events that start a program, and which of their arguments is its command.
_EVENTS = {"subprocess.Popen": 1, "os.system": 0, "os.exec": 1, "os.posix_spawn": 1, "os.spawn": 2, "os.startfile": 0}


def forbid(patches: Patches, journal: Journal) -> None:
    """Make each attempt to start a program raise `HeldBackError`, and list it in the journal."""

    def refuse(command: Any) -> None:
        words = [command] if isinstance(command, str | bytes | os.PathLike) else command
        text = subprocess.list2cmdline(words) if len(words) > 1 else os.fsdecode(words[0])
        journal.add("processes", text)
        raise HeldBackError(f"the program `{text}`")

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS:
            refuse(arguments[_EVENTS[event]])

    def started(process: BaseProcess) -> None:
        """Refuse multiprocessing's new interpreters, for which it raises no audit event."""
        method = getattr(process, "_start_method", None) or sys.modules["multiprocessing"].get_start_method()
        if method != "fork":
            refuse(f"multiprocessing's {process.name}")
        pass_on(start, process)

    start = BaseProcess.start
    patches.set(BaseProcess, "start", started)
    sys.addaudithook(audit)
