"""The words of a report, as far as the script's process knows them. `Outcome` adds the rest."""

import os
from pathlib import Path

from oomkit.check.child.monitor import TraceController
from oomkit.check.child.sandbox.journal import FLAG_ADVICE
from oomkit.memory.analysis.report import Report, where
from oomkit.memory.records.sites import Site
from oomkit.support import system
from oomkit.support.units import format_bytes

_HELD_BACK = {
    "written": "Writes held back",
    "deleted": "Deletions held back",
    "weights": "Not downloaded, and read as zeros",
    "uploads": "Calls to the Hub held back",
    "network": "Traffic held back",
    "processes": "Programs not started",
    "stopped": "Stopped by the write barrier",
}
_MAX_LISTED = 8


def verdict_with_host(report: Report, ram: int | None, host_site: Site | None) -> tuple[str, str]:
    """Return the verdict, and a warning about the host if it needs one.

    `ram` is the host's limit, and `host_site` the line that made most of the host's tensors.
    """
    on_host = f"{format_bytes(report.peak_host_bytes)} of tensors on the host"
    has_culprit = False
    if host_site and host_site.file:
        on_host += f", most of them from {where(*host_site)}"
        has_culprit = True

    if ram is not None and report.peak_host_bytes > ram:
        too_much = f"keeps {on_host}, and --ram is {format_bytes(ram)}."
        if report.stopped_in:
            return report.verdict, f"It also {too_much}"
        return f"Does not fit: it {too_much}", ""
    if ram is None and has_culprit and report.peak_host_bytes > system.total_memory():
        warning = f"Warning: it keeps {on_host}. This machine has {format_bytes(system.total_memory())} of RAM."
        return report.verdict, warning
    return report.verdict, ""


def describe_held_back(held_back: dict[str, list[str]]) -> list[str]:
    """Return a note for each kind of side effect that the plan held back."""
    notes = []
    for kind, label in _HELD_BACK.items():
        items = [item.removeprefix(f"{Path.cwd()}{os.sep}") for item in held_back.get(kind, [])]
        if not items:
            continue
        listed = ", ".join(items[:_MAX_LISTED])
        if len(items) > _MAX_LISTED:
            listed += f" and {len(items) - _MAX_LISTED:,} more"
        notes.append(f"{label}: {listed}.")
    if held_back.get("network") or held_back.get("processes"):
        notes.append(FLAG_ADVICE)
    return notes


def describe_host(report: Report, monitor: TraceController) -> list[str]:
    """Return a note on the tensors that are not on a GPU, if there are any."""
    if not monitor.used_device:
        return ["The script names no GPU, so all of its tensors count."]
    if endless := monitor.projections.endless_on_host:
        return [f"On the host: more with each iteration of the loop at {where(*endless)}, whose end is not known."]
    if report.peak_host_bytes:
        return [f"On the host: at most {format_bytes(report.peak_host_bytes)} of tensors."]
    return []
