"""What the default reporting costs: a short run, against the same with no tracing and no report.html.

The cost is fixed, since tracing ends with the first validation pass. So the figure to read is the difference of the two
times. In a long run it would drown in the noise.
"""

import gc
import io
import multiprocessing
import os
import sys
import tempfile
import types
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

from benchmarks.contest import Contest
from oomkit.cli import main
from oomkit.config.catalog import case_files

# Each run is a new process, so that it pays for all that is done once. Only the libraries are imported ahead.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["pytorch_lightning"])


def train(settings: list[str], reported: bool) -> None:
    gc.freeze()  # as the command does after those imports
    if not reported:
        from oomkit.memory import Trace

        nothing: Any = types.SimpleNamespace(write_page=lambda *_: None)
        sys.modules["oomkit.cli.page"], Trace.resume = nothing, lambda self: None  # type: ignore[method-assign]
    with tempfile.TemporaryDirectory() as out, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        sys.exit(main(["train", f"out={out}", *settings]))


def entry(settings: list[str], reported: bool) -> Callable[[int], None]:
    def run(_: int) -> None:
        process = _PROCESSES.Process(target=train, args=(settings, reported))
        process.start()
        process.join()
        if process.exitcode:
            raise RuntimeError(f"oomkit train {' '.join(settings)} ended with status {process.exitcode}.")

    return run


def contests(small: bool) -> Iterator[Contest]:
    for case in [*case_files(None)][: 1 if small else None]:
        settings = [f"case={case}", f"size={'smoke' if small else 'demo'}"]
        settings += ["trainer.max_epochs=1", "trainer.limit_train_batches=8", "refit=0"]
        entries = {"ours": entry(settings, True), f"{case}_unreported": entry(settings, False)}
        yield Contest(f"Eight steps of {case}, and validation", entries, rounds=1 if small else 3, warm_up=0)
