"""What a trace found, as data and as a few lines for the terminal."""

import linecache
from dataclasses import dataclass, field
from typing import Any, TypedDict

from oomkit.memory.analysis.findings import Finding, shape_text
from oomkit.memory.analysis.timeline import bars_of
from oomkit.memory.cuda.usage import Usage
from oomkit.memory.records.ledger import Point
from oomkit.memory.records.sites import Site
from oomkit.support.account import MARGIN, OVERHEAD, Account, Chart, Line, WordedFinding, account_text
from oomkit.support.messages import shown_path
from oomkit.support.units import format_bytes

_NOT_IN_MEMORY = (
    "findings",
    "timeline",
    "projection",
    "extra",
    "pages",
    "usage",
)  # the fields that are no keys of `memory`
NO_BATCH_FITS = "No batch size fits"  # starts a note that a report has at most once


class TensorSummary(TypedDict):
    """One of the largest tensors at the peak, as result.json lists it."""

    bytes: int
    shape: list[int]
    dtype: str
    owner: str
    phase: str
    file: str
    line: int


@dataclass
class Report:
    """What a trace found. Print it for a summary, or call `to_dict` for the fields of result.json.

    All sizes are live tensor bytes, unless their name says RSS or CUDA.

    Attributes:
        planned: Whether it was a dry run.
        budget_bytes: The budget, or in a plan for a card that card's size.
        peak_tensor_bytes: The peak, with the allocation that was refused, and in a plan with projected growth.
        peak_host_bytes: The peak of the tensors beside a device's, or of all of them where none is used.
        peak_rss_bytes: The peak of the whole process in RAM.
        stopped_in: The phase that first passed the budget, or None if it fits.
        free_memory_cap_bytes: Set if the machine's free memory stopped the run, and not its budget.
        by_owner: The peak, split into weights, gradients and so on.
        by_phase: The peak of each phase.
        largest: The ten largest tensors at the peak.
        traced: What was traced, in words.
        findings: The causes, largest first.
        notes: Further remarks, such as that no batch size fits.
        uncertain: What a plan could not know, each with its line.
        timeline: The peaks of the successive phases, by owner.
        projection: The same for some of the iterations that a plan did not run, if memory would grow in them.
        extra: Further keys for result.json: CUDA's figures, and a plan's largest batch size.
        pages: For a kind of finding, the page that shows its fix.
        usage: In a plan for a card, all that the card would hold.
    """

    planned: bool
    budget_bytes: int | None
    peak_tensor_bytes: int
    peak_host_bytes: int
    peak_rss_bytes: int
    stopped_in: str | None
    free_memory_cap_bytes: int | None
    by_owner: dict[str, int]
    by_phase: dict[str, int]
    largest: list[TensorSummary]
    traced: str
    findings: list[Finding]
    notes: list[str]
    uncertain: list[str]
    timeline: list[Point] = field(repr=False)
    projection: list[Point] = field(default_factory=list, repr=False)
    extra: dict[str, Any] = field(default_factory=dict)
    pages: dict[str, str] = field(default_factory=dict)
    usage: Usage | None = None

    @property
    def status(self) -> str:
        return "over_budget" if self.stopped_in else "ok"

    @property
    def needed_bytes(self) -> int:
        """Return what `budget_bytes` is held against."""
        if not self.usage:
            return self.peak_tensor_bytes
        needed = self.usage.total + self.usage.margin
        return max(needed, self.usage.card.bytes + 1) if self.stopped_in else needed

    def to_dict(self) -> dict[str, Any]:
        """Return the `status`, `memory` and `findings` of result.json."""
        memory = {name: value for name, value in vars(self).items() if name not in _NOT_IN_MEMORY}
        if self.usage:
            memory |= self.usage.to_dict()
        return {
            "status": self.status,
            "memory": memory | self.extra,
            "findings": [finding.to_dict() for finding in self.findings],
        }

    @property
    def verdict(self) -> str:
        """Return the report's first sentence: whether it fits, and what it needs."""
        if self.usage:
            return self.usage.verdict
        peak = format_bytes(self.peak_tensor_bytes)
        budget = format_bytes(self.budget_bytes or 0)
        if self.free_memory_cap_bytes:
            free = format_bytes(self.free_memory_cap_bytes)
            return f"Stopped in {self.stopped_in} by the {free} free on this machine: it asked for {peak} of tensors."
        if self.stopped_in and self.planned:
            return f"Does not fit: it needs {peak} of tensors, and passes the budget of {budget} in {self.stopped_in}."
        if self.stopped_in:
            limit = f"the budget is {budget}" if self.budget_bytes else "the device is full"
            return f"Out of memory in {self.stopped_in}: it asked for {peak} of tensors, and {limit}."
        within = f", within the budget of {budget}" if self.budget_bytes else ""
        return f"Fits: it needs {peak} of tensors{within}." if self.planned else f"Peak: {peak} of tensors{within}."

    @property
    def details(self) -> list[str]:
        """Return the lines that follow the findings."""
        lines = []
        if self.usage:
            lines.append(f"On the card: {_listed(self.usage.parts)}")
        lines.append(f"At the peak: {_listed(self.by_owner)}")
        lines.append(f"By phase: {_listed(self.by_phase)}")
        lines.append(f"Traced: {self.traced}; {self._describe_process()}")
        lines += self.notes
        lines += [f"Uncertain: {reason}" for reason in self.uncertain]
        return lines

    def _describe_process(self) -> str:
        text = f"peak RSS {format_bytes(self.peak_rss_bytes)}"
        if self.planned:
            text += " (of the plan itself)"
        if "cuda_peak_reserved_bytes" in self.extra:
            cuda = {name: self.extra[f"cuda_peak_{name}_bytes"] for name in ("allocated", "reserved")}
            text += f"; CUDA {_listed(cuda)}"
        return text

    def account(self) -> Account:
        """Return all that follows the verdict, as plain data."""
        return Account(
            findings=list(map(self._worded, self.findings)),
            details=self.details,
            largest=list(map(_tensor_row, self.largest)),
            chart=self._chart(),
        )

    def __str__(self) -> str:
        return f"{self.verdict}\n{account_text(self.account())}"

    def _worded(self, finding: Finding) -> WordedFinding:
        made_at = Site(finding.file, finding.line)
        made = _line(made_at)
        if finding.module:
            made["place"] += f", in {finding.module}"
        advice = "A smaller batch would help." if finding.smaller_batch_helps else "A smaller batch will not help."
        if finding.like_a_case and finding.kind in self.pages:
            advice += f" A worked fix: {self.pages[finding.kind]}"
        return WordedFinding(
            heading=f"{finding.kind}, {format_bytes(finding.bytes)}" if finding.bytes else finding.kind,
            made=made,
            kept=_line(finding.kept_at) if finding.kept_at and finding.kept_at != made_at else None,
            cause=finding.cause,
            fix=finding.fix,
            advice=advice,
        )

    def _chart(self) -> Chart:
        """Return the timeline with all that the verdict counts, so that its highest bar is what the run needs.

        What a card holds beside tensors is known only at the peak, and is put on every bar.
        """
        if self.usage:
            beside = {OVERHEAD: self.usage.total - self.usage.tensors, MARGIN: self.needed_bytes - self.usage.total}
            bars = bars_of(self.timeline, self.projection, beside)
            return Chart(bars=bars, counted="on the card", limit=self.budget_bytes, limit_name=self.usage.card.name)
        return Chart(
            bars=bars_of(self.timeline, self.projection, {}),
            counted="live tensors",
            limit=self.free_memory_cap_bytes or self.budget_bytes,
            limit_name="free memory" if self.free_memory_cap_bytes else "budget",
        )


def where(file: str, line: int) -> str:
    return f"{shown_path(file)}:{line}"


def _line(site: Site) -> Line:
    return Line(place=f"at {where(*site)}", code=linecache.getline(*site).strip())


def _tensor_row(tensor: TensorSummary) -> dict[str, str]:
    return {
        "size": format_bytes(tensor["bytes"]),
        "shape": f"{shape_text(tensor['shape'])} {tensor['dtype']}",
        "owner": tensor["owner"],
        "made in": tensor["phase"],
        "line": where(tensor["file"], tensor["line"]),
    }


def _listed(sizes: dict[str, int]) -> str:
    return ", ".join(f"{name} {format_bytes(size)}" for name, size in sizes.items() if size) or "none"
