"""The process of a plan. It confines itself before torch is imported, since a namespace needs a single thread."""

import atexit
import gc
import json
import os
import signal
import sys
from pathlib import Path

from oomkit.check.child.interim import RESULT, write_outcome
from oomkit.check.child.sandbox import landlock, libraries, overlay, redirect, spawning
from oomkit.check.child.sandbox.guards import SHARED_MEMORY
from oomkit.check.child.sandbox.held import HeldBack
from oomkit.check.child.sandbox.libc import libc
from oomkit.check.child.sandbox.network import Network
from oomkit.check.child.sandbox.shadow import Shadow
from oomkit.check.job import Job
from oomkit.support.patches import Patches

_PR_SET_PDEATHSIG = 1


def main(folder: str) -> None:
    scratch = Path(folder)
    atexit.register(_leave, scratch / RESULT)  # first, so that it runs after every other handler
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C reaches the parent too, which asks for a report
    job = json.loads((scratch / "job.json").read_text())
    overlays = {}
    if sys.platform == "linux":
        overlays = overlay.cover(job["overlays"], scratch / "overlays")
        libc("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    patches = Patches()  # never undone: threads and exit handlers write too
    if job["barrier"]:
        landlock.restrict([folder, *overlays, *job["caches"], SHARED_MEMORY])

    shadow = Shadow(scratch, list(overlays), job["caches"])
    held = HeldBack(shadow, overlays, scratch, bool(job["barrier"]))
    redirect.install(patches, shadow)
    libraries.install(patches, held)
    held.install(patches)
    if job["hold_network"]:
        Network(scratch).install(patches)
    if job["hold_processes"]:
        spawning.forbid(patches, held.journal)

    # The collector would walk torch's objects many times as they are made, and they live to the end.
    gc.disable()
    from oomkit.check.child.run import run
    from oomkit.memory.internals import import_lazy_modules

    import_lazy_modules()
    gc.freeze()
    gc.enable()
    write_outcome(scratch / RESULT, run(Job(**job["job"]), held, interim=True))


def _leave(result: Path) -> None:
    """End a finished plan without taking its libraries apart, which takes a fifth of a short plan's time."""
    if result.exists():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)
