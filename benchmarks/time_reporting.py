"""What the default reporting costs: whole commands, against the same with no tracing and no report.html.

Tracing ends with the first validation pass, so one epoch holds all of the cost, and a longer run adds none.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.contest import Contest
from oomkit.config.catalog import case_files

_UNREPORTED = """
import oomkit.memory, types
oomkit.memory.Trace.resume = lambda trace: None
sys.modules["oomkit.page"] = types.SimpleNamespace(write_page=lambda *_: None)
"""
# torch reads this setting as it is imported, which the patch above does ahead of the command.
_COMMAND = """
import os, sys, oomkit.cli
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
{patch}
sys.exit(oomkit.cli.main(sys.argv[1:]))
"""


def command(patch: str, *settings: str) -> Callable[[int], None]:
    def run(_: int) -> None:
        with tempfile.TemporaryDirectory() as out:
            arguments = [sys.executable, "-c", _COMMAND.format(patch=patch), "train", f"out={out}", *settings]
            subprocess.run(arguments, check=True, capture_output=True, cwd=Path(__file__).parent.parent)

    return run


def contests(small: bool) -> Iterator[Contest]:
    for case in [*case_files(None)][: 1 if small else None]:
        settings = f"case={case}", "size=smoke" if small else "size=demo", "trainer.max_epochs=1"
        entries = {"ours": command("", *settings), f"{case}_unreported": command(_UNREPORTED, *settings)}
        yield Contest(f"One epoch of {case}", entries, rounds=1 if small else 2, warm_up=0)
