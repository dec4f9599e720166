"""From a trace's books to its report: the peak, the projected growth, and the findings."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from oomkit.memory import machine
from oomkit.memory.diagnose import Diagnosis, Finding, evaluation_finding, growth_finding
from oomkit.memory.growth import Growth
from oomkit.memory.ledger import ACTIVATIONS, STEP, VALIDATION, Block, Snapshot
from oomkit.memory.report import Report, where
from oomkit.units import format_bytes

if TYPE_CHECKING:
    from oomkit.memory.session import Trace


def summarise(trace: Trace) -> Report:
    tracer, planned = trace.tracer, trace.tracer.planner is not None
    peaks = dict(trace.ledger.peaks)
    if tracer.overflow and not planned:
        peaks[tracer.overflow.phase] = tracer.overflow
    by_phase = {phase: snapshot.bytes for phase, snapshot in peaks.items()}
    peak = max(peaks.values(), key=lambda snapshot: snapshot.bytes, default=trace.ledger.now())
    stopped_in = tracer.overflow.phase if tracer.overflow else None

    growth = max(trace.growth.values(), key=lambda growth: growth.peak + growth.to_come, default=None)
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
    findings, notes = _explain(trace, peak, growth, projected, over=stopped_in is not None)
    timeline = trace.ledger.timeline()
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
        traced=_coverage(trace),
        findings=findings,
        notes=notes,
        uncertain=[f"{where(*site)}: {reason}." for reason, site in tracer.doubts.items()],
        timeline=timeline,
        extra=machine.cuda_peaks(),
    )


def _explain(
    trace: Trace, peak: Snapshot, growth: Growth | None, projected: int, over: bool
) -> tuple[list[Finding], list[str]]:
    findings, notes = [], []
    if over:
        limit = (trace.tracer.cap if trace.tracer.capped else trace.tracer.budget) or peak.bytes
        # A plan goes on past the phase that would stop a real run. If that has the largest cause, it explains most.
        first = trace.ledger.peaks.get(trace.tracer.overflow.phase) if trace.tracer.overflow else None
        others = [first] if first and trace.tracer.planner and not projected else []
        diagnoses = [Diagnosis(snapshot, limit, growth, projected) for snapshot in (*others, peak)]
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
            growth_finding(growth, trace.tracer.budget, min(growth.held + projected, peak.bytes + projected))
        )
    if trace.recorded and "grad_in_eval" not in kinds:
        alive = set(trace.recorded) & set(trace.ledger.peaks.get("validation", peak).blocks)
        # Over the budget its blocks already count toward another cause, or are too few to matter.
        size = 0 if over else min(sum(block.bytes for block in alive or trace.recorded), peak.bytes)
        findings.append(evaluation_finding(trace.recorded, size))
    return sorted(findings, key=lambda finding: -finding.bytes), notes


def _coverage(trace: Trace) -> str:
    steps, batches = trace.traced[STEP] - trace.later_steps, trace.traced[VALIDATION]
    parts = [f"{'the first ' * trace.skipped}{steps:,} training step{'s' * (steps != 1)}"]
    if trace.later_steps:
        parts[0] += f", {trace.later_steps:,} more with larger batches or a new optimizer,"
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
