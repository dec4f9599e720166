"""`trace()`: follows a program through its phases and rounds, and makes the report."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Sequence
from types import TracebackType
from typing import Any

import torch
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from oomkit.memory import machine
from oomkit.memory.diagnose import Diagnosis, Finding, evaluation_finding, growth_finding
from oomkit.memory.growth import Growth, find_growth
from oomkit.memory.ledger import ACTIVATIONS, STEP, TEMPORARIES, VALIDATION, WEIGHTS, Block, Round, Snapshot
from oomkit.memory.phases import PhaseDetector
from oomkit.memory.report import Report, where
from oomkit.memory.sites import Locator
from oomkit.memory.tracer import Tracer
from oomkit.units import format_bytes, parse_bytes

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
        self.weights_made = 0
        self.detector = PhaseDetector(self)
        self._rounds: dict[str, list[Round]] = {STEP: [], VALIDATION: []}
        self._round_open = False
        self._recorded: list[Block] = []  # the largest graph that a validation batch has made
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
        self._round_open = True

    def end_round(self) -> None:
        if not self._round_open or self.ledger.round is None:
            return
        self._round_open, loop = False, self.ledger.round.loop
        self._recorded = max(self._recorded, self.tracer.recorded_in_round, key=lambda made: sum(b.bytes for b in made))
        self.tracer.recorded_in_round = []
        if growth := find_growth(self.ledger, self._rounds[loop], self.total_rounds[loop]):
            known = self.growth.get(loop)
            self.growth[loop] = growth if not known or growth.peak >= known.peak else known

    def last_round(self, loop: str) -> Round:
        return self._rounds[loop][-1]

    def still_holds(self, round_: Round) -> bool:
        """Whether a growing loop has kept what it made in this round."""
        growth = self.growth.get(round_.loop)
        return growth is not None and self.ledger.survivors[round_] >= growth.rate / 4

    def mistook_for_validation(self) -> None:
        """The round under way calls `backward`, so it is a training step."""
        made, self.tracer.recorded_in_round = self.tracer.recorded_in_round, []
        self._round_open, self.ledger.phase = False, "forward"
        self.traced[VALIDATION] -= 1
        self.begin_round(STEP)
        for block in made:
            self.ledger.move(block, "forward", self.ledger.round)
        if (overflow := self.tracer.overflow) and overflow.phase == "validation" and not self.traced[VALIDATION]:
            overflow.phase = "forward"

    @property
    def report(self) -> Report:
        self.ledger.close_segment()
        tracer, planned = self.tracer, self.tracer.planner is not None
        peaks = dict(self.ledger.peaks)
        if tracer.overflow and not planned:
            peaks[tracer.overflow.phase] = tracer.overflow
        by_phase = {phase: snapshot.bytes for phase, snapshot in peaks.items()}
        peak = max(peaks.values(), key=lambda snapshot: snapshot.bytes, default=self.ledger.now())
        stopped_in = tracer.overflow.phase if tracer.overflow else None

        growth = max(self.growth.values(), key=lambda growth: growth.peak + growth.to_come, default=None)
        projected = 0
        if growth and planned and growth.peak + growth.to_come > peak.bytes:
            in_loop = [s for s in peaks.values() if s.round and s.round.loop == growth.last.loop]
            peak = max(in_loop, key=lambda snapshot: snapshot.bytes, default=peak)
            projected = by_phase[peak.phase] = growth.peak + growth.to_come
            projected -= peak.bytes
            if tracer.budget and peak.bytes + projected > tracer.budget:
                stopped_in = stopped_in or peak.phase

        by_owner = peak.by_owner()
        by_owner[ACTIVATIONS] += projected
        findings, notes = self._explain(peak, growth, projected, over=stopped_in is not None)
        timeline = self.ledger.timeline()
        if tracer.overflow and not planned:
            timeline.append(tracer.overflow.point())
        return Report(
            planned=planned,
            budget_bytes=tracer.budget,
            peak_tensor_bytes=peak.bytes + projected,
            peak_rss_bytes=machine.peak_rss(),
            stopped_in=stopped_in,
            free_memory_cap_bytes=tracer.cap if tracer.capped else None,
            by_owner=by_owner,
            by_phase=by_phase,
            largest=[_describe(block) for block in sorted(peak.blocks, key=lambda block: -block.bytes)[:10]],
            traced=self._coverage(),
            findings=findings,
            notes=notes,
            uncertain=[f"{where(*site)}: {reason}." for reason, site in tracer.doubts.items()],
            timeline=timeline,
            extra=machine.cuda_peaks(),
        )

    def _explain(
        self, peak: Snapshot, growth: Growth | None, projected: int, over: bool
    ) -> tuple[list[Finding], list[str]]:
        findings, notes = [], []
        if over:
            limit = (self.tracer.cap if self.tracer.capped else self.tracer.budget) or peak.bytes
            # A plan goes on past the phase that would stop a real run. If that has the largest cause, it explains most.
            first = self.ledger.peaks.get(self.tracer.overflow.phase) if self.tracer.overflow else None
            others = [first] if first and self.tracer.planner and not projected else []
            diagnoses = [Diagnosis(snapshot, limit, growth, projected) for snapshot in (peak, *others)]
            diagnosis = max(diagnoses, key=lambda diagnosis: sum(f.bytes for f in diagnosis.findings[:1]))
            findings = diagnosis.findings
            if all(finding.kind != "graph_growth" for finding in findings):  # an old graph may be gone by the peak
                findings += [f for other in diagnoses for f in other.findings if f.kind == "graph_growth"][:1]
            if diagnosis.fixed_bytes > limit:
                fixed = format_bytes(diagnosis.fixed_bytes)
                notes.append(f"No batch size fits: the weights and what the optimizer makes of them need {fixed}.")
        kinds = {finding.kind for finding in findings}
        if growth and "graph_growth" not in kinds:
            findings.append(
                growth_finding(growth, self.tracer.budget, min(growth.held + projected, peak.bytes + projected))
            )
        if self._recorded and "grad_in_eval" not in kinds:
            alive = set(self._recorded) & set(self.ledger.peaks.get("validation", peak).blocks)
            # Over the budget its blocks already count toward another cause, or are too few to matter.
            size = 0 if over else min(sum(block.bytes for block in alive or self._recorded), peak.bytes)
            findings.append(evaluation_finding(self._recorded, size))
        return sorted(findings, key=lambda finding: -finding.bytes), notes

    def _coverage(self) -> str:
        steps, batches = self.traced[STEP], self.traced[VALIDATION]
        parts = [f"{'the first ' * self.skipped}{steps:,} training step{'s' * (steps != 1)}"]
        parts.append(f"{batches:,} validation batch{'es' * (batches != 1)}" if batches else "no validation")
        return "the set-up, " + " and ".join(parts)


def _describe(block: Block) -> dict[str, Any]:
    return {
        "bytes": block.bytes,
        "shape": list(block.shape),
        "dtype": str(block.dtype).removeprefix("torch."),
        "owner": block.owner,
        "phase": block.phase,
        "file": block.site.file,
        "line": block.site.line,
    }
