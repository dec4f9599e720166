"""`oomkit check`: run a script under the tracer, and report."""

import builtins
import json
import os
import re
import sys
import traceback
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from time import perf_counter
from types import ModuleType
from typing import Any

import torch
from torch.utils.data import dataloader

from oomkit.check import lightning
from oomkit.check.device import PretendedGPU
from oomkit.check.loops import Enough, Loops
from oomkit.check.patching import Patches
from oomkit.check.rewrite import HOOKS, Importer, compile_with_hooks
from oomkit.check.saving import HeldBackSaves
from oomkit.config.catalog import pages_by_kind
from oomkit.files import write_text
from oomkit.folder import FORMAT
from oomkit.memory import Trace

_NAMES_A_GPU = rb"""(?m)^[^#\n]*(\.cuda\(|["']cuda|accelerator\W+(gpu|auto))"""
_LEFT_OUT = (
    "Not counted: the CUDA context, the workspaces of cuDNN and cuBLAS, and fragmentation. Leave a margin for them."
)
_WHOLE = "The script names no GPU, so all of its tensors count."
_PRETENDED = (
    "The GPU is pretended. Multi-tensor optimizers, fused attention and dropout follow CUDA's choices; "
    "recurrent layers and autocast follow the CPU's."
)


def check(
    script: Path,
    arguments: Sequence[str],
    budget: int | None,
    measure: bool,
    to_json: Path | None,
    to_html: Path | None,
) -> int:
    began, trace = perf_counter(), Trace(budget, plan=not measure)
    loops, saves, pretend = Loops(trace, cut=not measure), HeldBackSaves(), not (measure and torch.cuda.is_available())
    failure: BaseException | None = None
    notes = []
    try:
        with Patches() as patches:
            _prepare(patches, script, arguments, loops, saves, pretend)
            if not measure:
                saves.install(patches)
            trace.tracer.expects_device = measure and bool(re.search(_NAMES_A_GPU, script.read_bytes()))
            patches.enter_context(trace)
            if pretend:
                PretendedGPU(trace.tracer).install(patches)
            exec(compile_with_hooks(script.read_bytes(), str(script)), vars(sys.modules["__main__"]))
    except (Enough, torch.OutOfMemoryError) as error:
        failure = None if isinstance(error, Enough) or trace.tracer.overflow else error
    except SystemExit as error:
        failure = error if error.code else None
    except Exception as error:
        if loops.explains(error):
            notes.append(f"The script ended early, probably because its loops were cut short: {error!r}")
        else:
            failure = error

    loops.project()
    report = trace.report
    report.pages = pages_by_kind()
    report.notes += [f"Phases seen: {', '.join(report.by_phase) or 'none'}.", *notes]
    if saves.saved:
        report.notes.append(f"{len(saves.saved)} file(s) passed to torch.save were not written.")
    if not trace.tracer.has_device:
        report.notes.append(_WHOLE)
    elif pretend:
        report.notes.append(_PRETENDED)
    report.notes.append(_LEFT_OUT)
    result: dict[str, Any] = {"status": report.status, "message": None, "seconds": round(perf_counter() - began, 2)}
    if failure:
        _print_traceback(failure)
        result["message"] = f"The script failed: {type(failure).__name__}: {failure}"
        result["status"] = "over_budget" if report.stopped_in else "failed"  # memory would have stopped it first
    if result["status"] != "failed":
        print(f"\n{report}")
    if to_json:
        write_text(to_json, json.dumps({"format": FORMAT} | report.to_dict() | result, indent=2) + "\n")
    if to_html:
        from oomkit.page import write_page

        write_page(to_html, script.name, report, result)
    return {"ok": 0, "failed": 2, "over_budget": 3}[result["status"]]


def _prepare(
    patches: Patches, script: Path, arguments: Sequence[str], loops: Loops, saves: HeldBackSaves, pretend: bool
) -> None:
    """Set things up as `python script` would, with the hooks in place."""
    main = ModuleType("__main__")
    main.__file__ = str(script)
    patches.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
    sys.modules["__main__"] = main
    patches.set(sys, "argv", [str(script), *arguments])
    patches.set(sys, "path", [str(script.parent), *sys.path])
    patches.callback(os.chdir, Path.cwd())
    for namespace in (builtins, main):  # a function's own globals go with it to another process
        setattr(namespace, HOOKS, loops)

    patch_trainer = partial(lightning.patch_trainer, patches=patches, loops=loops, saves=saves, pretend=pretend)
    importer = Importer(loops.trace.tracer.locator.is_users, dict.fromkeys(lightning.MODULES, patch_trainer))
    patches.set(sys, "meta_path", [importer, *sys.meta_path])

    fetch = dataloader._SingleProcessDataLoaderIter._next_data

    def in_this_process(loader: Any) -> Any:  # workers would make their batches out of the tracer's sight
        vars(loader).update(num_workers=0, timeout=0, persistent_workers=False, pin_memory=False)
        return dataloader._SingleProcessDataLoaderIter(loader)

    def next_batch(batches: Any) -> Any:
        loops.on_batch()
        loops.trace.detector.fetching()
        return fetch(batches)

    patches.set(dataloader.DataLoader, "_get_iterator", in_this_process)
    patches.set(dataloader._SingleProcessDataLoaderIter, "_next_data", next_batch)
    patches.set(torch, "compile", lambda model=None, **_: (lambda later: later) if model is None else model)
    patches.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", ".*(pin_memory|does not have many workers|worker processes in total)")


def _print_traceback(error: BaseException) -> None:
    """From the script's first frame on, and without the tracer's."""
    summary = traceback.TracebackException.from_exception(error)
    own = str(Path(__file__).parent.parent)
    summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith(own)]
    print("".join(summary.format()), end="", file=sys.stderr)
    print("The script failed for a reason of its own, which is shown above.", file=sys.stderr)
