"""Telling the phases of a training loop that does not announce them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from oomkit.memory.internals import in_backward
from oomkit.memory.records.ledger import STEP, VALIDATION, WEIGHTS, Allocation
from oomkit.memory.records.operators import Operator, tensors_in
from oomkit.memory.tracing.iterations import Iterations
from oomkit.support.patches import Patches

_MAX_PASSES = 4  # in one step, such as a GAN's two


class PhaseDetector:
    """A step begins when weights are used with autograd on. Validation is a model called in eval mode, or without."""

    def __init__(self, iterations: Iterations) -> None:
        self.iterations, self.ledger = iterations, iterations.ledger
        self._stepping = 0  # how many optimizers' `step` are running
        self.passes = 0  # through a model, so far
        self._room = 0  # for more passes in this step. There is none unless the program's loops can be seen.
        self._sees_loops = False
        self._running = iterations.storages.modules.running
        self._turned = False  # whether a loop of the program has come round since the last outermost module
        self._called: set[int] = set()  # the outermost modules of this iteration

    def install(self, patches: Patches) -> None:
        patches.enter_context(register_module_forward_pre_hook(self._before_module))
        patches.enter_context(register_module_forward_hook(self._after_module, always_call=True))
        patches.enter_context(register_optimizer_step_pre_hook(self._before_step))
        patches.enter_context(register_optimizer_step_post_hook(self._after_step))

    @property
    def inside_module(self) -> bool:
        return bool(self._running)

    def turned(self) -> None:
        self._turned = self._sees_loops = True

    def end_step(self) -> None:
        """A loop around the last pass has come round, so the next pass is a new step."""
        self._room = 0

    def fetching(self) -> None:
        """A DataLoader is asked for a batch, so whatever comes next is a new iteration."""
        if not self.iterations.announced and not self.inside_module:
            self.iterations.end()
            self.iterations.enter("data")

    def _before_module(self, module: nn.Module, inputs: Any) -> None:
        nested = self.inside_module
        self.iterations.storages.enter_module(module)
        if in_backward():
            self.iterations.recomputes = True
            return
        if nested or next(module.parameters(), None) is None or self.iterations.announced:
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
        elif (phase != "forward" or again) and self._is_evaluated(module, again):
            self._begin(VALIDATION)
        self._called.add(id(module))
        self._turned = False

    def _is_evaluated(self, module: nn.Module, again: bool) -> bool:
        """A frozen extractor or a teacher is part of the training step that it is called in, unless it runs alone."""
        alone = self.ledger.phase == "setup" or (again and self._turned)
        return alone or any(weight.requires_grad for weight in module.parameters())

    def _after_module(self, module: nn.Module, inputs: Any, output: Any) -> None:
        del self._running[-1:]

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self.iterations.optimizers.add(optimizer)
        self._stepping += 1

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._stepping = max(self._stepping - 1, 0)
        if not self.iterations.announced and not self._stepping:
            self.iterations.enter("data")

    def observe(self, op: Operator | None, arguments: list[Tensor], inputs: list[Allocation], recording: bool) -> None:
        if op and op.name in ("cat", "stack"):
            self.iterations.joining(zip(inputs, (part.numel() * part.itemsize for part in arguments), strict=False))
        if not self.iterations.announced:
            self._follow(op, inputs, recording)
        if recording:
            self.iterations.recording(inputs, in_place=bool(op and op.in_place))

    def _follow(self, op: Operator | None, inputs: list[Allocation], recording: bool) -> None:
        phase = self.ledger.phase
        if in_backward():
            if phase == "validation":  # training in eval mode, as with frozen batch norm
                self.iterations.mistook_for_validation()
            self.iterations.enter("backward")
        elif recording and phase not in ("forward", "validation") and any(b.owner == WEIGHTS for b in inputs):
            self._begin(STEP)
        elif phase == "backward" and (self._stepping or (op and op.in_place and inputs and inputs[0].owner == WEIGHTS)):
            self.iterations.enter("optimizer")

    def _begin(self, loop: str) -> None:
        self._called.clear()
        self.passes += 1
        if loop == STEP and self._room and self.iterations.is_open:
            self._room -= 1
            self.iterations.enter("forward")
        else:
            self._room = _MAX_PASSES - 1 if loop == STEP and self._sees_loops else 0
            self.iterations.begin(loop)
