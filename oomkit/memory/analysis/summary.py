"""From a trace's ledger to its report: the peak, the verdict on a card, and the findings."""

from dataclasses import replace

from oomkit.memory.analysis.advice import Advisor
from oomkit.memory.analysis.diagnose import Diagnosis
from oomkit.memory.analysis.findings import Finding, evaluation_finding, growth_finding, workspace_finding
from oomkit.memory.analysis.peak import Peak, find_peak
from oomkit.memory.analysis.report import NO_BATCH_FITS, Report, TensorSummary, where
from oomkit.memory.analysis.timeline import projected_points
from oomkit.memory.cuda import machine
from oomkit.memory.cuda.usage import Usage, usage
from oomkit.memory.records.ledger import (
    INPUTS,
    STATE,
    STEP,
    TEMPORARIES,
    VALIDATION,
    WEIGHTS,
    Allocation,
    Point,
    Snapshot,
    total_bytes,
)
from oomkit.memory.tracing.growth import Growth
from oomkit.memory.tracing.iterations import Iterations
from oomkit.memory.tracing.storages import Storages
from oomkit.memory.tracing.tracer import Tracer
from oomkit.support import system
from oomkit.support.cards import CONTEXT_BYTES, Card
from oomkit.support.units import KiB, format_bytes

_LEAST_GRAPH = 1 * KiB  # in an evaluation. Less is a few scalars, which no advice is worth.
_LARGEST_SHOWN = 10  # tensors


def summarise(iterations: Iterations, tracer: Tracer, card: Card | None, advisor: Advisor) -> Report:
    """Build the report of all that has been traced so far."""
    storages = iterations.storages
    growth = iterations.worst_growth
    peak = find_peak(storages, growth)
    on_card = _usage_on(card, storages, peak) if card and storages.plan else None
    if on_card:
        peak.stopped_in = on_card.full_in
    projection = projected_points(peak, growth)
    if growth and _is_harmless(growth, peak, storages.plan):
        growth = None

    advisor = _fit_advisor(advisor, iterations, tracer, card, peak.snapshot)
    findings, notes = _explain(iterations, peak, growth, advisor)
    if storages.own_limit:
        notes.append(f"set_per_process_memory_fraction leaves the program {format_bytes(storages.own_limit)}.")
    largest = sorted(peak.snapshot.allocations, key=lambda allocation: -allocation.bytes)[:_LARGEST_SHOWN]
    report = Report(
        planned=storages.plan,
        budget_bytes=on_card.card.bytes if on_card else storages.budget,
        peak_tensor_bytes=peak.bytes,
        peak_host_bytes=storages.host.peak if storages.has_device else peak.bytes,
        peak_rss_bytes=system.peak_rss(),
        stopped_in=peak.stopped_in,
        free_memory_cap_bytes=storages.cap if storages.capped else None,
        by_owner=peak.by_owner(growth),
        by_phase=peak.by_phase,
        largest=list(map(_summarise_tensor, largest)),
        traced=_coverage(iterations),
        findings=findings,
        notes=notes,
        uncertain=[f"{where(*site)}: {reason}." for reason, site in tracer.uncertainties.items()],
        timeline=_timeline(storages),
        projection=projection,
        usage=on_card,
    )
    if not storages.plan and not storages.pretending:
        report.extra |= machine.cuda_peaks()
    if iterations.only_infers:
        _rename_validation_to_inference(report)
    return report


def _usage_on(card: Card, storages: Storages, peak: Peak) -> Usage:
    """Return what a plan takes on a card, or on the part of it to which the program has limited itself."""
    if storages.own_limit:
        card = card._replace(bytes=min(card.bytes, storages.own_limit + CONTEXT_BYTES))
    record = storages.ledger.record or ()
    phase = peak.stopped_in or peak.snapshot.phase
    return usage(record, card, tensors=peak.bytes, projected=peak.bytes - peak.seen, projected_in=phase)


def _is_harmless(growth: Growth, peak: Peak, planned: bool) -> bool:
    """Tell whether growth is no fault, and so gets no finding."""
    if growth.rebuilt and not (peak.stopped_in and peak.projected):
        return True  # a cache that fits
    if not planned or peak.stopped_in:
        return False
    is_buffer = growth.stops_at is not None  # which fits when it is full
    is_predictions = not growth.graph and growth.last.loop == VALIDATION  # which fit, to the last one
    return is_buffer or is_predictions


def _fit_advisor(
    advisor: Advisor, iterations: Iterations, tracer: Tracer, card: Card | None, peak: Snapshot
) -> Advisor:
    """Return an advisor that leaves out what does not suit this program or this card."""
    advisor = replace(advisor, done=_topics_done(iterations, peak))
    if tracer.samples_meet:
        advisor = advisor.keeping_the_batch()
    if card and card.capability < (8, 0):
        advisor = advisor.without_bf16()
    return advisor


def _topics_done(iterations: Iterations, peak: Snapshot) -> frozenset[str]:
    """Return the advice that this program has no use for."""
    held = peak.by_owner()
    owners_in_half = {
        allocation.owner
        for allocation in peak.allocations
        if allocation.dtype.is_floating_point and allocation.dtype.itemsize <= 2
    }
    done = {
        "half": WEIGHTS in owners_in_half,
        "bf16": bool(owners_in_half - {INPUTS}),
        "no_grad": iterations.storages.differentiates_inputs,
        "checkpointing": iterations.recomputes,
        "adafactor": held[STATE] < held[WEIGHTS] / 2,
        "foreach": peak.phase != "optimizer" or held[TEMPORARIES] < held[WEIGHTS] / 2,
    }
    return frozenset(topic for topic, is_done in done.items() if is_done)


def _explain(
    iterations: Iterations, peak: Peak, growth: Growth | None, advisor: Advisor
) -> tuple[list[Finding], list[str]]:
    """Return the findings, largest first, and the notes. Growth and a graph in evaluation count even if they fit."""
    storages = iterations.storages
    findings: list[Finding] = []
    notes: list[str] = []
    if peak.stopped_in:
        findings, notes = _explain_overflow(iterations, peak, growth, advisor)
    if growth and not any(finding.is_growth for finding in findings):
        size = min(growth.held, peak.snapshot.bytes) + peak.projected
        findings.append(growth_finding(growth, storages.budget, size, advisor, iterations.only_infers))
    graph = iterations.validation_graph
    is_wasted = total_bytes(graph) >= _LEAST_GRAPH and not storages.differentiates_inputs
    if is_wasted and not any(finding.kind == "grad_in_eval" for finding in findings):
        findings.append(evaluation_finding(graph, _share_of_validation_graph(iterations, peak), advisor))
    findings.sort(key=lambda finding: -finding.bytes)
    return findings, notes


def _explain_overflow(
    iterations: Iterations, peak: Peak, growth: Growth | None, advisor: Advisor
) -> tuple[list[Finding], list[str]]:
    """Return the findings and the notes for a peak that does not fit."""
    storages = iterations.storages
    limit = storages.cap if storages.capped else storages.budget
    if not limit:  # a real device was full
        limit = peak.snapshot.bytes
    diagnoses = _diagnose(iterations, peak, limit, growth, advisor)
    best = max(diagnoses, key=_largest_cause_bytes)
    findings = list(best.findings)
    if not any(finding.is_growth for finding in findings):  # an old graph may be gone by the peak
        of_growth = [finding for diagnosis in diagnoses for finding in diagnosis.findings if finding.is_growth]
        findings += of_growth[:1]
    workspace = storages.ledger.workspace
    if workspace and workspace.bytes > limit / 10 and workspace.bytes + workspace.live_bytes > peak.bytes:
        findings.append(workspace_finding(workspace, advisor))
    notes = []
    if best.fixed_bytes > limit:
        fixed = format_bytes(best.fixed_bytes)
        notes.append(f"{NO_BATCH_FITS}: the weights and what the optimizer makes of them need {fixed}.")
    return findings, notes


def _diagnose(
    iterations: Iterations, peak: Peak, limit: int, growth: Growth | None, advisor: Advisor
) -> list[Diagnosis]:
    """Diagnose the peak, and in a plan the peak of the phase that would stop a real run too.

    A plan goes on past that phase. If it has the largest cause, it explains most.
    """
    storages = iterations.storages
    phase_peaks = storages.ledger.peaks
    snapshots = [peak.snapshot]
    if storages.plan and not peak.projected and storages.overflow and storages.overflow.phase in phase_peaks:
        snapshots.insert(0, phase_peaks[storages.overflow.phase])
    has_trained = "backward" in phase_peaks or "optimizer" in phase_peaks
    return [
        Diagnosis(
            snapshot,
            limit,
            growth,
            peak.projected,
            advisor,
            never_backward=storages.plan and not growth and not has_trained,
            evaluation_needs_graph=storages.differentiates_inputs,
            only_infers=iterations.only_infers,
        )
        for snapshot in snapshots
    ]


def _largest_cause_bytes(diagnosis: Diagnosis) -> int:
    return diagnosis.findings[0].bytes if diagnosis.findings else 0


def _share_of_validation_graph(iterations: Iterations, peak: Peak) -> int:
    """Return the bytes to put down to the graph that validation has recorded."""
    if peak.stopped_in:
        return 0  # its allocations already count toward another cause, or are too few to matter
    validation_peak = iterations.ledger.peaks.get("validation", peak.snapshot)
    alive = set(iterations.validation_graph) & set(validation_peak.allocations)
    return min(total_bytes(alive or iterations.validation_graph), peak.snapshot.bytes)


def _timeline(storages: Storages) -> list[Point]:
    """Return the ledger's timeline. That of a real run ends in the allocation that was refused."""
    timeline = storages.ledger.timeline()
    if storages.overflow and not storages.plan:
        timeline.append(storages.overflow.point())
    return timeline


def _rename_validation_to_inference(report: Report) -> None:
    """Rename the phase in the report of a program that trains nothing. The tracer cannot know that until the end."""

    def renamed(phase: str) -> str:
        return "inference" if phase == "validation" else phase

    if report.stopped_in:
        report.stopped_in = renamed(report.stopped_in)
    if report.usage and report.usage.full_in:
        report.usage = replace(report.usage, full_in=renamed(report.usage.full_in))
    report.by_phase = {renamed(phase): size for phase, size in report.by_phase.items()}
    report.findings = [replace(finding, phase=renamed(finding.phase)) for finding in report.findings]
    report.timeline = [point._replace(phase=renamed(point.phase)) for point in report.timeline]
    for tensor in report.largest:
        tensor["phase"] = renamed(tensor["phase"])


def _coverage(iterations: Iterations) -> str:
    """Say in words what was traced."""
    batches = iterations.traced[VALIDATION]
    if iterations.only_infers:
        return f"the set-up and {_counted(batches, 'batch', 'batches')} of inference" if batches else "no model's call"
    steps = _counted(iterations.traced[STEP] - iterations.later_steps, "training step", "training steps")
    if iterations.skipped and iterations.traced[STEP]:
        steps = f"the first {steps}"
    if iterations.later_steps:
        steps += f", {iterations.later_steps:,} more with larger batches or a new optimizer,"
    validation = _counted(batches, "validation batch", "validation batches") if batches else "no validation"
    return f"the set-up, {steps} and {validation}"


def _counted(number: int, one: str, several: str) -> str:
    return f"{number:,} {one if number == 1 else several}"


def _summarise_tensor(allocation: Allocation) -> TensorSummary:
    return {
        "bytes": allocation.bytes,
        "shape": list(allocation.storage_shape),
        "dtype": str(allocation.dtype).removeprefix("torch."),
        "owner": allocation.owner,
        "phase": allocation.phase,
        "file": allocation.site.file,
        "line": allocation.site.line,
    }
