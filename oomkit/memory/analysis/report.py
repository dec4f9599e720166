"""What a trace found, as data and as a few lines for the terminal."""

import linecache
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from oomkit.memory.analysis.findings import Finding
from oomkit.memory.cuda.usage import Usage
from oomkit.memory.records.ledger import Point
from oomkit.memory.records.sites import Site
from oomkit.support.units import format_bytes


@dataclass
class Report:
    """All sizes are live tensor bytes, unless their name says RSS or CUDA."""

    planned: bool
    budget_bytes: int | None
    peak_tensor_bytes: int  # with the allocation that was refused, and in a plan with projected growth
    peak_host_bytes: int  # of the tensors beside a device's, or of all of them where none is used
    peak_rss_bytes: int
    stopped_in: str | None  # the phase that first passed the budget
    free_memory_cap_bytes: int | None  # set if the machine's free memory stopped the run, and not its budget
    by_owner: dict[str, int]  # at the peak
    by_phase: dict[str, int]  # the peak of each
    largest: list[dict[str, Any]]  # tensors at the peak
    traced: str
    findings: list[Finding]
    notes: list[str]
    uncertain: list[str]
    timeline: list[Point] = field(repr=False)
    extra: dict[str, Any] = field(default_factory=dict)  # CUDA's figures, and a plan's largest batch size
    pages: dict[str, str] = field(default_factory=dict)  # for a kind of finding, the page that shows its fix
    usage: Usage | None = None  # in a plan for a card, all that it would hold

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
        apart = ("findings", "timeline", "extra", "pages", "usage")
        memory = {name: value for name, value in vars(self).items() if name not in apart}
        if self.usage:
            memory |= self.usage.to_dict()
        return {
            "status": self.status,
            "memory": memory | self.extra,
            "findings": list(map(Finding.to_dict, self.findings)),
        }

    @property
    def verdict(self) -> str:
        if self.usage:
            return self.usage.verdict
        peak, budget = format_bytes(self.peak_tensor_bytes), format_bytes(self.budget_bytes or 0)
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
        def listed(sizes: dict[str, int]) -> str:
            return ", ".join(f"{name} {format_bytes(size)}" for name, size in sizes.items() if size) or "none"

        process = f"peak RSS {format_bytes(self.peak_rss_bytes)}"
        if self.planned:
            process += " (of the plan itself)"
        if "cuda_peak_reserved_bytes" in self.extra:
            cuda = {name: self.extra[f"cuda_peak_{name}_bytes"] for name in ("allocated", "reserved")}
            process += f"; CUDA {listed(cuda)}"
        return [
            *([f"On the card: {listed(self.usage.parts)}"] if self.usage else []),
            f"At the peak: {listed(self.by_owner)}",
            f"By phase: {listed(self.by_phase)}",
            f"Traced: {self.traced}; {process}",
            *self.notes,
            *(f"Uncertain: {warn_uncertain}" for warn_uncertain in self.uncertain),
        ]

    def advice(self, finding: Finding) -> str:
        batch = "A smaller batch would help." if finding.smaller_batch_helps else "A smaller batch will not help."
        page = finding.like_a_case and self.pages.get(finding.kind)
        return f"{batch} A worked fix: {page}" if page else batch

    def __str__(self) -> str:
        lines = [self.verdict]
        for number, finding in enumerate(self.findings, 1):
            share = f", {format_bytes(finding.bytes)}" if finding.bytes else ""
            lines += ["", f"{number}. {finding.kind}{share}, {place(finding)}"]
            lines += [f"     {code}"] if (code := source_line(finding)) else []
            if kept := kept_elsewhere(finding):
                lines += [f"   kept at {where(*kept)}", f"     {source_line(kept)}"]
            lines += [_wrapped(text, "   ") for text in (finding.cause, f"Fix: {finding.fix}", self.advice(finding))]
        if self.findings:
            lines.append("")
        return "\n".join([*lines, *(_wrapped(text, "  ") for text in self.details)])


def where(file: str, line: int) -> str:
    path = Path(file)
    return f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}:{line}"


def place(finding: Finding) -> str:
    line = f"at {where(finding.file, finding.line)}"
    return f"{line}, in {finding.module}" if finding.module else line


def kept_elsewhere(finding: Finding) -> Site | None:
    return None if finding.kept_at == (finding.file, finding.line) else finding.kept_at


def source_line(at: Finding | Site) -> str:
    return linecache.getline(at.file, at.line).strip()


def _wrapped(text: str, indent: str) -> str:
    return textwrap.fill(
        text, 118, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False
    )
