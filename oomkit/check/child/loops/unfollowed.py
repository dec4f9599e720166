"""Noticing a long loop inside a library. It has no hook, so the plan starts again with hooks in that module."""

import dis
import sys
import threading
from functools import cache
from types import CodeType, FrameType

from oomkit.check.child.loops.rewrite import has_hooks
from oomkit.check.child.monitor import TraceController
from oomkit.memory.internals import in_backward

# Starting again costs the imports, so a loop first gets this many operations, of which a plan runs 15,000 a second.
_WITH_A_MODEL = 30_000
_WITHOUT_A_MODEL = 150_000
_PASSES = 8  # through a model, which make a loop one of batches
_NEXT_LOOK = 2_000
# Their loops are torch's own plumbing, only pass items on, or are cut by an adapter.
_NOT_FOLLOWED = (
    *("oomkit.", "torch.", "tqdm.", "pytorch_lightning.", "lightning.", "lightning_fabric."),
    *("transformers.trainer.", "transformers.generation."),
)


class StopPlan(BaseException):
    """Ends a program that has to start again."""


class UnfollowedLoops:
    """Watches for much work between two iterations of the loops that a plan follows."""

    def __init__(self, monitor: TraceController) -> None:
        self._monitor = monitor
        self.modules: list[str] = []  # those to follow next time
        # The counts as a followed loop last ended an iteration, and one with a batch.
        self._operations_at_iteration = 0
        self._operations_at_batch = 0
        self._passes_at_batch = 0
        self._next_look = 0

    def iteration_ended(self, with_batch: bool) -> None:
        self._operations_at_iteration = self._monitor.operations
        if with_batch:
            self._operations_at_batch = self._monitor.operations
            self._passes_at_batch = self._monitor.passes

    def look(self) -> None:
        """Raise `StopPlan` if a library is in a long loop that has no hook. Call it after each operation."""
        operations = self._monitor.operations
        if operations < self._next_look:
            return
        passes = self._monitor.passes - self._passes_at_batch
        long_with_a_model = passes >= _PASSES and operations - self._operations_at_batch > _WITH_A_MODEL
        long_without = operations - self._operations_at_iteration > _WITHOUT_A_MODEL
        if not (self.modules or long_with_a_model or long_without):
            return
        if in_backward() or threading.current_thread() is not threading.main_thread():
            return
        if not self.modules:
            self.modules = _modules_in_a_loop()
        if self.modules:
            raise StopPlan
        self._next_look = operations + _NEXT_LOOK


def _modules_in_a_loop() -> list[str]:
    """Name the modules without hooks that are running a loop, outside the call of any model."""
    modules: list[str] = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        name = frame.f_globals.get("__name__") or ""
        if name == "torch.nn.modules.module" and frame.f_code.co_name == "_call_impl":
            modules.clear()
        elif name == "oomkit.check.child.entry":
            break
        elif _may_follow(name) and not has_hooks(frame.f_code) and _is_in_a_loop(frame.f_code, frame.f_lasti):
            modules.append(name)
        frame = frame.f_back
    return sorted(set(modules))


def _may_follow(module: str) -> bool:
    return module.partition(".")[0] not in sys.stdlib_module_names and not f"{module}.".startswith(_NOT_FOLLOWED)


@cache
def _is_in_a_loop(code: CodeType, offset: int) -> bool:
    """Tell whether a backward jump spans the instruction at this offset."""
    jumps = (step for step in dis.get_instructions(code) if step.opcode in dis.hasjrel)
    return any(jump.argval <= offset <= jump.offset for jump in jumps)
