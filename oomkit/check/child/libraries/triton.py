"""Triton: a launch allocates nothing, so a plan skips it. What it would have written is then unknown."""

from importlib import import_module
from types import ModuleType
from typing import Any

from oomkit.check.child.libraries import Context


def adapt(autotuner: ModuleType, context: Context) -> None:
    if not context.loops.cut:
        return

    def launch(kernel: Any, *args: Any, **kwargs: Any) -> None:
        context.loops.monitor.values_skipped([args, kwargs])

    for launcher in (import_module("triton.runtime.jit").JITFunction, autotuner.Autotuner):
        context.patches.set(launcher, "run", launch)
