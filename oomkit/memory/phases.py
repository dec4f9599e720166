"""Telling the phases of a training loop that does not announce them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from oomkit.memory.ledger import STEP, VALIDATION, WEIGHTS, Block
from oomkit.memory.operators import Operator, tensors_in

if TYPE_CHECKING:
    from oomkit.memory.session import Trace

_MOST_PASSES = 4  # in one step, such as a GAN's two


class PhaseDetector:
    """A step begins when weights are used with autograd on. Validation is a model called in eval mode, or without."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.ledger = trace, trace.tracer.ledger
        self.stepping = 0  # how many optimizers' `step` are running
        self.passes = 0  # through a model, so far
        self._room = 0  # for more passes in this step. There is none unless the program's loops can be seen.
        self._sees_loops = False
        self._depth = 0
        self._turned = False  # whether a loop of the program has come round since the last outermost module
        self._called: set[int] = set()  # the outermost modules of this round

    def install(self) -> list[RemovableHandle]:
        return [
            register_module_forward_pre_hook(self._before_module),
            register_module_forward_hook(self._after_module, always_call=True),
        ]

    @property
    def inside_module(self) -> bool:
        return self._depth > 0

    def turned(self) -> None:
        self._turned = self._sees_loops = True

    def end_step(self) -> None:
        """A loop around the last pass has come round, so the next pass is a new step."""
        self._room = 0

    def fetching(self) -> None:
        """A DataLoader is asked for a batch, so whatever comes next is a new round."""
        if not self.trace.announced and not self.inside_module:
            self.trace.end_round()
            self.trace.enter("data")

    def _before_module(self, module: nn.Module, inputs: Any) -> None:
        self._depth += 1
        if self._depth > 1 or _in_backward() or next(module.parameters(), None) is None or self.trace.announced:
            return
        phase, again = self.ledger.phase, id(module) in self._called
        if module.training and torch.is_grad_enabled():
            # Without a backward pass in between, it is a new batch only if it takes no state from the last call.
            fresh = (
                self._turned and self._called == {id(module)} and not any(t.requires_grad for t in tensors_in(inputs))
            )
            if phase != "forward" or fresh:
                self._begin(STEP)
        elif phase == "validation":
            if again:
                self._begin(VALIDATION)
        # A frozen extractor or a teacher is part of the training step that it is called in.
        elif (phase != "forward" or again) and (phase == "setup" or any(p.requires_grad for p in module.parameters())):
            self._begin(VALIDATION)
        self._called.add(id(module))
        self._turned = False

    def _after_module(self, module: nn.Module, inputs: Any, output: Any) -> None:
        self._depth = max(self._depth - 1, 0)

    def observe(self, op: Operator, inputs: list[Block], recording: bool) -> None:
        if self.trace.announced:
            return
        phase = self.ledger.phase
        if _in_backward():
            if phase == "validation":  # training in eval mode, as with frozen batch norm
                self.trace.mistook_for_validation()
            self.trace.enter("backward")
        elif recording and phase not in ("forward", "validation") and any(b.owner == WEIGHTS for b in inputs):
            self._begin(STEP)
        elif phase == "backward" and (self.stepping or (op.in_place and inputs and inputs[0].owner == WEIGHTS)):
            self.trace.enter("optimizer")

    def _begin(self, loop: str) -> None:
        self._called.clear()
        self.passes += 1
        if loop == STEP and self._room and self.trace.round_open:
            self._room -= 1
            self.trace.enter("forward")
        else:
            self._room = _MOST_PASSES - 1 if loop == STEP and self._sees_loops else 0
            self.trace.begin_round(loop)


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
