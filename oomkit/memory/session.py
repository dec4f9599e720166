"""`trace()`: follows a program through its phases and rounds."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Sequence
from types import TracebackType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from oomkit.memory import machine
from oomkit.memory.growth import Growth, find_growth, kept_from
from oomkit.memory.ledger import ACTIVATIONS, STEP, TEMPORARIES, VALIDATION, WEIGHTS, Block, Round
from oomkit.memory.phases import PhaseDetector
from oomkit.memory.report import Report
from oomkit.memory.sites import Locator
from oomkit.memory.summary import summarise
from oomkit.memory.tracer import Tracer
from oomkit.units import parse_bytes

_USABLE = 0.9  # of the free memory: operations have workspaces that are no tensors


def trace(budget: str | int | None = None, *, plan: bool = False) -> Trace:
    """Count live tensor bytes inside a `with` block.

    An allocation that would pass `budget` raises `torch.OutOfMemoryError` instead. With `plan`, large tensors take
    no memory and hold no values, nothing is raised, and the report says what the block would need.

        with trace("2GiB") as memory:
            train()
        print(memory.report)
    """
    return Trace(budget, plan=plan)


class Trace:
    """What `trace()` returns. Its one public attribute is `report`, which can be read inside the block or after it."""

    def __init__(
        self, budget: str | int | None = None, *, plan: bool = False, own_packages: Sequence[str] = ()
    ) -> None:
        limit = None if budget is None else parse_bytes(budget)
        self.tracer = Tracer(limit, None, plan, Locator(tuple(own_packages)))
        self.ledger = self.tracer.ledger
        self.announced = False  # whether the loop reports its phases itself
        self.total_rounds: dict[str, int | None] = {STEP: None, VALIDATION: None}
        self.growth: dict[str, Growth] = {}
        self.traced: Counter[str] = Counter()
        self.skipped = False  # whether any round went untraced
        self.later_steps = 0  # traced after that
        self.weights_made = 0
        self.detector = PhaseDetector(self)
        self._rounds: dict[str, list[Round]] = {STEP: [], VALIDATION: []}
        self._levels: dict[str, list[int]] = {STEP: [], VALIDATION: []}  # live bytes as the last rounds ended
        self.round_open = False
        self.recorded: list[Block] = []  # the largest graph that a validation batch has made
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._hooks: list[RemovableHandle] = []

    def __enter__(self) -> Trace:
        if not self.tracer.planner:
            self.tracer.cap = int(_USABLE * machine.free_memory())
        self.resume()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, torch.OutOfMemoryError) and not self.tracer.overflow:  # a real device's own
            self.tracer.overflow = self.ledger.now()
        self.pause()

    @property
    def running(self) -> bool:
        return bool(self._hooks)

    def resume(self) -> None:
        if self.running:
            return
        self.tracer.observer = self.detector.observe
        self._hooks = [
            register_module_parameter_registration_hook(self._on_parameter),
            register_module_buffer_registration_hook(self._on_buffer),
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
            *self.detector.install(),
        ]
        self.tracer.label_model(self._optimizers)
        self.tracer.__enter__()

    def pause(self) -> None:
        if not self.running:
            return
        self.tracer.__exit__(None, None, None)
        for hook in self._hooks:
            hook.remove()
        self._hooks = []
        self._label()
        self.ledger.close_segment()
        self.end_round()

    def _on_parameter(self, module: Any, name: str, weight: torch.Tensor) -> None:
        self.weights_made += 1
        if (
            type(weight) is nn.Parameter
            and weight.layout == torch.strided
            and (block := self.tracer.block_of(weight))
            and block.owner != WEIGHTS
        ):
            block.site = self.tracer.locator.here()  # the layer is the line to change, and not what loaded its values
        self.tracer.add_parameter(weight)

    def _on_buffer(self, module: Any, name: str, buffer: torch.Tensor | None) -> None:
        if self.ledger.phase == "setup":
            self.tracer.label(buffer, WEIGHTS)

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        self._optimizers.add(optimizer)
        self.detector.stepping += 1

    def _after_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        self.detector.stepping = max(self.detector.stepping - 1, 0)
        if not self.announced and not self.detector.stepping:
            self.enter("data")

    def enter(self, phase: str) -> None:
        if phase != self.ledger.phase:
            self.tracer.settle()
            self._label()
            self.ledger.close_segment()
            self.ledger.phase = phase

    def _label(self) -> None:
        """What is alive as a phase ends shows what it was for."""
        if self.ledger.phase == "forward":
            for block in list(self.ledger.live):
                if block.owner == TEMPORARIES and block.phase == "forward":
                    block.owner = ACTIVATIONS
        elif self.ledger.phase in ("setup", "backward", "optimizer"):
            self.tracer.label_model(self._optimizers)

    def begin_round(self, loop: str, number: int | None = None) -> None:
        previous = self.ledger.round
        self.enter("forward" if loop == STEP else "validation")
        self.ledger.close_segment()
        self.end_round()
        rounds = self._rounds[loop]
        if loop == VALIDATION and (number == 1 or (number is None and previous and previous.loop == STEP)):
            rounds.clear()
        self.traced[loop] += 1
        run = rounds[0].run if rounds else self.traced[loop]
        rounds.append(Round(loop, number or (rounds[-1].number + 1 if rounds else 1), run))
        del rounds[1:-8]
        self.ledger.round, self.ledger.round_peak = rounds[-1], self.ledger.bytes
        self.round_open = True

    def end_round(self) -> None:
        if not self.round_open or self.ledger.round is None:
            return
        self.round_open, loop = False, self.ledger.round.loop
        self.recorded = max(self.recorded, self.tracer.recorded_in_round, key=lambda made: sum(b.bytes for b in made))
        self.tracer.recorded_in_round = []
        self._levels[loop] = [*self._levels[loop][-8:], self.ledger.bytes]
        if growth := find_growth(self.ledger, self._rounds[loop], self._levels[loop], self.total_rounds[loop]):
            known = self.growth.get(loop)
            self.growth[loop] = growth if not known or growth.peak >= known.peak else known

    def last_round(self, loop: str) -> Round:
        return self._rounds[loop][-1]

    def still_holds(self, round_: Round) -> bool:
        """Whether a growing loop has kept what it made in this round."""
        growth = self.growth.get(round_.loop)
        return growth is not None and sum(b.bytes for b in kept_from(self.ledger, round_)) >= growth.rate / 4

    def mistook_for_validation(self) -> None:
        """The round under way calls `backward`, so it is a training step."""
        made, self.tracer.recorded_in_round = self.tracer.recorded_in_round, []
        self.round_open, self.ledger.phase = False, "forward"
        self.traced[VALIDATION] -= 1
        self.begin_round(STEP)
        for block in made:
            self.ledger.move(block, "forward", self.ledger.round)
        if (overflow := self.tracer.overflow) and overflow.phase == "validation" and not self.traced[VALIDATION]:
            overflow.phase = "forward"

    @property
    def report(self) -> Report:
        self.ledger.close_segment()
        return summarise(self)
