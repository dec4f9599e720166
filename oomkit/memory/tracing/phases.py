"""Detecting the phases of a training loop that does not announce them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from oomkit.memory.internals import in_backward
from oomkit.memory.records.ledger import STEP, VALIDATION, WEIGHTS, Allocation
from oomkit.memory.records.operators import Args, Kwargs, Operator, tensors_in
from oomkit.memory.tracing.iterations import Iterations
from oomkit.support.patches import Patches

_MAX_PASSES = 4  # in one step, such as a GAN's two


class PhaseDetector:
    """Infers phases and iterations from the calls of modules, optimizers and operators.

    A step begins when weights are used with autograd on. Validation is a model called in eval mode or without it.
    """

    def __init__(self, iterations: Iterations) -> None:
        self.iterations = iterations
        self.ledger = iterations.ledger
        self.passes = 0  # through a model, so far
        self._passes_left = 0  # in this step. There are none unless the program's loops can be seen.
        self._stepping = 0  # how many optimizers' `step` are running
        self._running = iterations.storages.modules.running
        self._sees_loops = False
        self._loop_advanced = False  # whether a loop of the program has come round since the last outermost module
        self._called: set[int] = set()  # the ids of this iteration's outermost modules

    def install(self, patches: Patches) -> None:
        patches.enter_context(register_module_forward_pre_hook(self._before_module))
        patches.enter_context(register_module_forward_hook(self._after_module, always_call=True))
        patches.enter_context(register_optimizer_step_pre_hook(self._before_step))
        patches.enter_context(register_optimizer_step_post_hook(self._after_step))

    @property
    def inside_module(self) -> bool:
        return bool(self._running)

    def turned(self) -> None:
        """Note that a loop of the program has begun its next iteration."""
        self._sees_loops = True
        self._loop_advanced = True

    def end_step(self) -> None:
        """Make the next forward pass a new step, since a loop around the last one has come round."""
        self._passes_left = 0

    def fetching(self) -> None:
        """End the iteration and enter the data phase, since a DataLoader is asked for a batch."""
        if not self.iterations.announced and not self.inside_module:
            self.iterations.end()
            self.iterations.enter("data")

    def _before_module(self, module: nn.Module, inputs: Args) -> None:
        nested = self.inside_module
        self.iterations.storages.enter_module(module)
        if in_backward():
            self.iterations.recomputes = True
            return
        if nested or next(module.parameters(), None) is None or self.iterations.announced:
            return
        if module.training and torch.is_grad_enabled():
            if self._begins_step(module, inputs):
                self._begin(STEP)
        elif self._begins_validation_batch(module):
            self._begin(VALIDATION)
        self._called.add(id(module))
        self._loop_advanced = False

    def _begins_step(self, module: nn.Module, inputs: Args) -> bool:
        """Tell whether this call of an outermost module, in training mode, begins a forward pass."""
        if self.ledger.phase != "forward":
            return True
        # Without a backward pass in between, it is a new batch only if it takes no state from the last call.
        is_repeated = self._loop_advanced and self._called == {id(module)}
        return is_repeated and not any(tensor.requires_grad for tensor in tensors_in(inputs))

    def _begins_validation_batch(self, module: nn.Module) -> bool:
        """Tell whether this call of an outermost module, in eval mode or without autograd, begins a new batch."""
        phase = self.ledger.phase
        called_before = id(module) in self._called
        if phase == "validation":
            return called_before
        if phase == "forward" and not called_before:
            return False
        # A frozen extractor or a teacher is part of the training step that it is called in, unless it runs alone.
        runs_alone = phase == "setup" or (called_before and self._loop_advanced)
        return runs_alone or any(weight.requires_grad for weight in module.parameters())

    def _after_module(self, module: nn.Module, inputs: Args, output: Any) -> None:
        if self._running:
            self._running.pop()

    def _before_step(self, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> None:
        self.iterations.optimizers.add(optimizer)
        self._stepping += 1

    def _after_step(self, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> None:
        self._stepping = max(self._stepping - 1, 0)
        if not self.iterations.announced and not self._stepping:
            self.iterations.enter("data")

    def observe(self, op: Operator | None, arguments: list[Tensor], inputs: list[Allocation], recording: bool) -> None:
        """Follow an operation that is about to run. `op` is None for a fused kernel of the pretended GPU."""
        in_place = op is not None and op.in_place
        if op and op.name in ("cat", "stack"):
            sizes = (part.numel() * part.itemsize for part in arguments)
            self.iterations.note_join(zip(inputs, sizes, strict=False))
        if not self.iterations.announced:
            self._update_phase(inputs, recording, in_place)
        if recording:
            self.iterations.note_graph_inputs(inputs, in_place)

    def _update_phase(self, inputs: list[Allocation], recording: bool, in_place: bool) -> None:
        phase = self.ledger.phase
        if in_backward():
            if phase == "validation":  # training in eval mode, as with frozen batch norm
                self.iterations.reclassify_as_step()
            self.iterations.enter("backward")
        elif recording and phase not in ("forward", "validation") and any(one.owner == WEIGHTS for one in inputs):
            self._begin(STEP)
        elif phase == "backward":
            updates_weight = in_place and bool(inputs) and inputs[0].owner == WEIGHTS
            if self._stepping or updates_weight:
                self.iterations.enter("optimizer")

    def _begin(self, loop: str) -> None:
        """Begin a pass through a model: as a further one of the step under way, or as a new iteration."""
        self._called.clear()
        self.passes += 1
        if loop == STEP and self._passes_left and self.iterations.is_open:
            self._passes_left -= 1
            self.iterations.enter("forward")
        else:
            self._passes_left = _MAX_PASSES - 1 if loop == STEP and self._sees_loops else 0
            self.iterations.begin(loop)
