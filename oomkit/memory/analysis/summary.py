"""From a trace's books to its report: the peak, the projected growth, and the findings."""

from dataclasses import replace
from typing import Any

from oomkit.memory.analysis.advice import Advisor
from oomkit.memory.analysis.diagnose import Diagnosis
from oomkit.memory.analysis.findings import Finding, evaluation_finding, growth_finding, total, workspace_finding
from oomkit.memory.analysis.report import Report, where
from oomkit.memory.cuda import machine
from oomkit.memory.cuda.usage import usage
from oomkit.memory.records.ledger import (
    ACTIVATIONS,
    INPUTS,
    MODEL,
    STATE,
    STEP,
    TEMPORARIES,
    VALIDATION,
    WEIGHTS,
    Allocation,
    Snapshot,
)
from oomkit.memory.tracing.growth import Growth
from oomkit.memory.tracing.iterations import Iterations
from oomkit.memory.tracing.tracer import Tracer
from oomkit.support import system
from oomkit.support.cards import CONTEXT_BYTES, Card
from oomkit.support.units import KiB, format_bytes

_LEAST_GRAPH = 1 * KiB  # in an evaluation. Less is a few scalars, which no advice is worth.


def summarise(iterations: Iterations, tracer: Tracer, card: Card | None, advisor: Advisor) -> Report:
    storages, ledger, planned = iterations.storages, iterations.ledger, iterations.storages.plan
    if card and storages.own_limit:
        card = card._replace(bytes=min(card.bytes, storages.own_limit + CONTEXT_BYTES))
    peaks, timeline = dict(ledger.peaks), ledger.timeline()
    if storages.overflow and not planned:
        peaks[storages.overflow.phase] = storages.overflow
        timeline.append(storages.overflow.point())
    by_phase = {phase: snapshot.bytes for phase, snapshot in peaks.items()}
    peak = max(peaks.values(), key=_size, default=ledger.now())
    stopped_in = storages.overflow.phase if storages.overflow else None

    growth, seen, projected = iterations.worst_growth, peak.bytes, 0
    if growth and planned and growth.iterations_to_come:
        for base, final in _project(growth, list(peaks.values()) or [peak]):
            by_phase[base.phase] = max(final, base.bytes)
            if storages.budget and final > storages.budget:
                stopped_in = stopped_in or base.phase
            if final > peak.bytes + projected:
                peak, projected = base, final - base.bytes
    tensors = peak.bytes + projected
    on_card = (
        usage(ledger.record or (), card, tensors, tensors - seen, stopped_in or peak.phase)
        if card and planned
        else None
    )
    if on_card:
        stopped_in = on_card.full_in
    if growth and growth.rebuilt and not (stopped_in and projected):
        growth = None  # a cache that fits is no fault
    if growth and planned and not stopped_in and growth.stops_at is not None:
        growth = None  # nor is a buffer that does when it is full
    if growth and planned and not stopped_in and not growth.graph and growth.last.loop == VALIDATION:
        growth = None  # nor are predictions that do, to the last one

    by_owner = peak.by_owner()
    of_models = [allocation for allocation in growth.kept if allocation.owner in MODEL] if growth else []
    for allocation in of_models:
        by_owner[allocation.owner] += projected * allocation.bytes // total(of_models)
    by_owner[ACTIVATIONS] += tensors - sum(by_owner.values())
    advisor = replace(advisor, done=_topics_done(iterations, peak))
    if tracer.samples_meet:
        advisor = advisor.keeping_the_batch()
    if card and card.capability < (8, 0):
        advisor = advisor.without_bf16()
    findings, notes = _explain(iterations, peak, growth, projected, advisor, over=stopped_in is not None)
    if storages.own_limit:
        notes.append(f"set_per_process_memory_fraction leaves the program {format_bytes(storages.own_limit)}.")
    report = Report(
        planned=planned,
        budget_bytes=card.bytes if on_card and card else storages.budget,
        peak_tensor_bytes=tensors,
        peak_host_bytes=storages.host.peak if storages.has_device else tensors,
        peak_rss_bytes=system.peak_rss(),
        stopped_in=stopped_in,
        free_memory_cap_bytes=storages.cap if storages.capped else None,
        by_owner=by_owner,
        by_phase=by_phase,
        largest=[
            _describe(allocation)
            for allocation in sorted(peak.allocations, key=lambda allocation: -allocation.bytes)[:10]
        ],
        traced=_coverage(iterations),
        findings=findings,
        notes=notes,
        uncertain=[f"{where(*site)}: {reason}." for reason, site in tracer.doubts.items()],
        timeline=timeline,
        extra={} if planned or storages.pretending else machine.cuda_peaks(),
        usage=on_card,
    )
    return _as_inference(report) if iterations.only_infers else report


def _as_inference(report: Report) -> Report:
    """Reword the report of a program that trains nothing. The tracer cannot know that until the end."""

    def named(phase: Any) -> Any:
        return "inference" if phase == "validation" else phase

    findings = [
        replace(finding, phase=named(finding.phase), cause=finding.cause.replace(VALIDATION, "batch"))
        for finding in report.findings
    ]
    return replace(
        report,
        stopped_in=named(report.stopped_in),
        by_phase={named(phase): size for phase, size in report.by_phase.items()},
        largest=[tensor | {"phase": named(tensor["phase"])} for tensor in report.largest],
        findings=findings,
        timeline=[point._replace(phase=named(point.phase)) for point in report.timeline],
        usage=report.usage and replace(report.usage, full_in=named(report.usage.full_in)),
    )


def _size(snapshot: Snapshot) -> int:
    return snapshot.bytes


def _project(growth: Growth, peaks: list[Snapshot]) -> list[tuple[Snapshot, int]]:
    """Return the peaks that the iterations not run would raise, and how high: the loop's own first."""
    in_loop = [peak for peak in peaks if peak.iteration and peak.iteration.loop == growth.last.loop]
    candidates = [(max(in_loop or peaks, key=_size), growth.final_peak)]
    if not growth.rebuilt:  # what a loop has kept weighs on all that runs while it is held
        to_come, kept = (
            growth.rate * growth.iterations_to_come,
            max(growth.kept, key=lambda allocation: allocation.bytes),
        )
        later = [peak for peak in peaks if peak not in in_loop and kept in peak.allocations]
        candidates += [(peak, peak.bytes + to_come) for peak in later]
    return candidates


def _topics_done(iterations: Iterations, peak: Snapshot) -> frozenset[str]:
    """Return the advice that this program has no use for."""
    held = peak.by_owner()
    in_half = {
        allocation.owner
        for allocation in peak.allocations
        if allocation.dtype.is_floating_point and allocation.dtype.itemsize <= 2
    }
    done = {
        "half": WEIGHTS in in_half,
        "bf16": bool(in_half - {INPUTS}),
        "no_grad": iterations.storages.differentiates_inputs,
        "checkpointing": iterations.recomputes,
        "adafactor": held[STATE] < held[WEIGHTS] / 2,
        "foreach": peak.phase != "optimizer" or held[TEMPORARIES] < held[WEIGHTS] / 2,
    }
    return frozenset(topic for topic, is_done in done.items() if is_done)


def _explain(
    iterations: Iterations, peak: Snapshot, growth: Growth | None, projected: int, advisor: Advisor, over: bool
) -> tuple[list[Finding], list[str]]:
    storages, peaks = iterations.storages, iterations.ledger.peaks
    findings, notes = [], []
    if over:
        limit = (storages.cap if storages.capped else storages.budget) or peak.bytes
        # A plan goes on past the phase that would stop a real run. If that has the largest cause, it explains most.
        first = peaks.get(storages.overflow.phase) if storages.overflow else None
        others = [first] if first and storages.plan and not projected else []
        unused = storages.plan and not growth and not peaks.keys() & {"backward", "optimizer"}
        diagnoses = [
            Diagnosis(snapshot, limit, growth, projected, advisor, unused, storages.differentiates_inputs)
            for snapshot in (*others, peak)
        ]
        diagnosis = max(diagnoses, key=lambda diagnosis: sum(f.bytes for f in diagnosis.findings[:1]))
        findings = diagnosis.findings
        if not any(finding.is_growth for finding in findings):  # an old graph may be gone by the peak
            findings += [f for other in diagnoses for f in other.findings if f.is_growth][:1]
        if (
            (workspace := iterations.ledger.workspace)
            and workspace.bytes > limit / 10
            and workspace.bytes + workspace.live_bytes > peak.bytes + projected
        ):
            findings.append(workspace_finding(workspace, advisor))
        if diagnosis.fixed_bytes > limit:
            fixed = format_bytes(diagnosis.fixed_bytes)
            notes.append(f"No batch size fits: the weights and what the optimizer makes of them need {fixed}.")
    kinds = {finding.kind for finding in findings}
    if growth and not any(finding.is_growth for finding in findings):
        findings.append(growth_finding(growth, storages.budget, min(growth.held, peak.bytes) + projected, advisor))
    if (
        total(iterations.recorded) >= _LEAST_GRAPH
        and "grad_in_eval" not in kinds
        and not storages.differentiates_inputs
    ):
        alive = set(iterations.recorded) & set(peaks.get("validation", peak).allocations)
        # Over the budget its allocations already count toward another cause, or are too few to matter.
        size = 0 if over else min(sum(allocation.bytes for allocation in alive or iterations.recorded), peak.bytes)
        findings.append(evaluation_finding(iterations.recorded, size, advisor))
    return sorted(findings, key=lambda finding: -finding.bytes), notes


def _coverage(iterations: Iterations) -> str:
    if iterations.only_infers:
        batches = iterations.traced[VALIDATION]
        return f"the set-up and {_counted(batches, 'batch', 'batches')} of inference" if batches else "no model's call"
    steps = _counted(iterations.traced[STEP] - iterations.later_steps, "training step", "training steps")
    if iterations.skipped and iterations.traced[STEP]:
        steps = f"the first {steps}"
    if iterations.later_steps:
        steps += f", {iterations.later_steps:,} more with larger batches or a new optimizer,"
    batches = iterations.traced[VALIDATION]
    validation = _counted(batches, "validation batch", "validation batches") if batches else "no validation"
    return f"the set-up, {steps} and {validation}"


def _counted(number: int, one: str, several: str) -> str:
    return f"{number:,} {one if number == 1 else several}"


def _describe(allocation: Allocation) -> dict[str, Any]:
    return {
        "bytes": allocation.bytes,
        "shape": list(allocation.shape),
        "dtype": str(allocation.dtype).removeprefix("torch."),
        "owner": allocation.owner,
        "phase": allocation.phase,
        "file": allocation.site.file,
        "line": allocation.site.line,
    }
