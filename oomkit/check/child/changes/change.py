"""The base class of the changes, and the hooks with which they get between a script and its models."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn

import torch
from torch import nn

from oomkit.check.child.script import Script
from oomkit.check.job import Job
from oomkit.memory.analysis.report import where
from oomkit.memory.internals import in_backward
from oomkit.memory.records.sites import Site, layer_being_built
from oomkit.support.patches import Patches, passes_through

BACKWARD = torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad
ON_GRADIENTS = torch.Tensor.register_hook, torch.Tensor.retain_grad
Call = Callable[..., Any]  # takes the module, and then its arguments


class NotExact(BaseException):
    """Ends a run before a change can alter what it computes. A script does not catch it."""


class Change:
    """One way to save memory.

    A change always looks for the places where it would go, and notes an edit for each in `edit_at`. That is how
    `--fix` learns which changes apply: one without an edit is never offered. Only if it is `applied` does it alter what
    runs there.

    Args:
        job: What is being checked.
        script: Tells which line of the script is running, and which libraries it uses.
        applied: Whether `--with` names this change.
        for_real: Whether the run is a real one, and not a plan.
    """

    def __init__(self, job: Job, script: Script, applied: bool, for_real: bool) -> None:
        self.job = job
        self.script = script
        self.applied = applied
        self.for_real = for_real
        self.refusal: str | None = None  # why it has left a place alone: the first such reason
        self.has_stopped = False
        self.edit_at: dict[Site, str] = {}  # for a line of the script, what to write there

    def refuse(self, reason: str, site: Site | None = None) -> None:
        """Note why the change would not be exact at this line."""
        if self.refusal is None:
            site = site or self.script.here()
            self.refusal = f"at {where(*site)}, {reason}"

    def stop(self, reason: str, site: Site | None = None) -> NoReturn:
        """End the run, as it is too late to leave the place alone."""
        self.has_stopped = True
        self.refusal = None  # this reason replaces any earlier one
        self.refuse(reason, site)
        raise NotExact

    def install(self, patches: Patches) -> None:
        """Patch torch, so that the change sees its places and can act there."""
        raise NotImplementedError

    def edits(self) -> dict[Site, str]:
        """Return what to write at which line, to have the change without oomkit. Empty if it has nothing to work on."""
        return self.edit_at


def around_modules(patches: Patches, wrapper: Callable[..., Any]) -> None:
    """Turn each call of a module into `wrapper(call, module, *args, **kwargs)`.

    The modules themselves stay as they are, so the script can still copy and pickle them.
    """
    call = nn.Module.__call__

    @wraps(call)
    def called(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(call, module, *args, **kwargs)

    patches.set(nn.Module, "__call__", called)


def around_models(patches: Patches, wrapper: Callable[..., Any]) -> None:
    """Wrap the calls of models alone: modules with weights that no other module or backward pass calls."""
    thread = threading.local()

    @passes_through
    def if_model(call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        nested = getattr(thread, "inside", False) or in_backward() or layer_being_built() is not None
        if nested or next(module.parameters(), None) is None:
            return call(module, *args, **kwargs)
        thread.inside = True
        try:
            return wrapper(call, module, *args, **kwargs)
        finally:
            thread.inside = False

    around_modules(patches, if_model)


def device_type(model: nn.Module) -> str:
    return next(model.parameters()).device.type
