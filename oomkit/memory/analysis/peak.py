"""The peak of a trace: the highest that was seen, or the one that a plan's projected growth leads to."""

from dataclasses import dataclass

from oomkit.memory.records.ledger import ACTIVATIONS, MODEL, Snapshot, total_bytes
from oomkit.memory.tracing.growth import Growth
from oomkit.memory.tracing.storages import Storages


@dataclass
class Peak:
    """The highest point of a trace, and of each of its phases."""

    snapshot: Snapshot  # the allocations that were alive at it
    projected: int  # the bytes that the iterations which were not run would add to those
    seen: int  # the highest that the live bytes did get, in any phase
    by_phase: dict[str, int]
    stopped_in: str | None  # the phase that first passed the budget

    @property
    def bytes(self) -> int:
        return self.snapshot.bytes + self.projected

    def by_owner(self, growth: Growth | None) -> dict[str, int]:
        """Split the peak by owner. What is projected counts as activations, unless it is models that pile up."""
        sizes = self.snapshot.by_owner()
        if growth:
            of_models = [allocation for allocation in growth.kept if allocation.owner in MODEL]
            model_bytes = total_bytes(of_models)
            for allocation in of_models:
                sizes[allocation.owner] += self.projected * allocation.bytes // model_bytes
        sizes[ACTIVATIONS] += self.bytes - sum(sizes.values())
        return sizes


def find_peak(storages: Storages, growth: Growth | None) -> Peak:
    """Return the peak of a trace: with the allocation that a real run refused, or with a plan's projected growth."""
    overflow = storages.overflow
    snapshots = dict(storages.ledger.peaks)
    if overflow and not storages.plan:
        snapshots[overflow.phase] = overflow
    highest = max(snapshots.values(), key=_size, default=storages.ledger.snapshot())
    peak = Peak(
        highest,
        projected=0,
        seen=highest.bytes,
        by_phase={phase: snapshot.bytes for phase, snapshot in snapshots.items()},
        stopped_in=overflow.phase if overflow else None,
    )
    if growth and storages.plan and growth.iterations_to_come:
        for base, final in _project(growth, list(snapshots.values()) or [highest]):
            _raise_peak(peak, base, final, storages.budget)
    return peak


def _project(growth: Growth, peaks: list[Snapshot]) -> list[tuple[Snapshot, int]]:
    """Return the peaks that the iterations not run would raise, and how high: the loop's own first."""
    in_loop = [peak for peak in peaks if peak.iteration and peak.iteration.loop == growth.last.loop]
    raised = [(max(in_loop or peaks, key=_size), growth.final_peak)]
    if not growth.rebuilt:  # what a loop has kept weighs on all that runs while it is held
        to_come = growth.rate * growth.iterations_to_come
        kept = max(growth.kept, key=lambda allocation: allocation.bytes)
        later = [peak for peak in peaks if peak not in in_loop and kept in peak.allocations]
        raised += [(peak, peak.bytes + to_come) for peak in later]
    return raised


def _raise_peak(peak: Peak, base: Snapshot, final: int, budget: int | None) -> None:
    """Account for one phase's peak, `base`, growing to `final` bytes."""
    peak.by_phase[base.phase] = max(final, base.bytes)
    if budget and final > budget and not peak.stopped_in:
        peak.stopped_in = base.phase
    if final > peak.bytes:
        peak.snapshot = base
        peak.projected = final - base.bytes


def _size(snapshot: Snapshot) -> int:
    return snapshot.bytes
