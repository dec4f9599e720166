"""The process of a plan. It confines itself before torch is imported, since both barriers need a single thread."""

import json
import pkgutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

from oomkit.check.sandbox import landlock, libraries, overlay, redirect
from oomkit.check.sandbox.held import HeldBack
from oomkit.check.sandbox.libc import libc
from oomkit.check.sandbox.shadow import Shadow
from oomkit.patches import Patches

_PR_SET_PDEATHSIG = 1


def main(folder: str) -> None:
    scratch = Path(folder)
    job = json.loads((scratch / "job.json").read_text())
    for cache in job["caches"]:
        with suppress(OSError):
            Path(cache).mkdir(parents=True, exist_ok=True)
    overlays = {}
    if sys.platform == "linux":
        overlays = overlay.cover(job["overlays"], job["caches"], scratch / "overlays")
        libc("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if job["barrier"]:
        landlock.restrict([folder, *overlays, *job["caches"]])

    held = HeldBack(Shadow(scratch, list(overlays), job["caches"]), overlays, scratch / "stderr", bool(job["barrier"]))
    patches = Patches()  # never undone: threads and exit handlers write too
    redirect.install(patches, held.shadow)
    libraries.install(patches, held)
    held.install(patches)
    result = pkgutil.resolve_name(job["function"])(held=held, **job["arguments"])
    (scratch / "result.json").write_text(json.dumps(result))
