"""The section that `oomkit check --fix` adds to a page: the remedies, and memory before and after."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from oomkit.check.summary import Summary
from oomkit.check.trial import Trial
from oomkit.memory.records.ledger import OWNERS
from oomkit.report import render
from oomkit.report.figures import COLOURS, embedded
from oomkit.support.units import GiB, MiB, format_bytes


def render_remedies(summary: Summary) -> str:
    """Return the section's HTML."""
    picture = None
    if summary.remedies:
        trials = [summary.first, *(remedy.trial for remedy in summary.remedies)]
        picture = embedded(partial(_draw_before_and_after, trials=trials))
    return render("remedies.html", summary=summary, picture=picture)


def _draw_before_and_after(figure: Figure, trials: list[Trial]) -> None:
    """Draw a stacked bar for the peak of each plan, and a line for the limit."""
    gpu = trials[0].job.gpu
    limit = trials[0].memory.limit
    top = max(limit, *(trial.memory.needed for trial in trials))
    unit, unit_name = (GiB, "GiB") if top >= GiB else (MiB, "MiB")

    figure.set_figheight(1.5 + 0.45 * len(trials))
    axes = figure.subplots()
    rows = np.arange(len(trials))
    ends = np.zeros(len(trials))
    for sizes, style in _segments(trials):
        widths = np.array(sizes) / unit
        bars = axes.barh(rows, widths, 0.6, ends, **style)
        ends = ends + widths
    totals = [format_bytes(trial.memory.total) for trial in trials]
    axes.bar_label(bars, totals, padding=4, bbox={"color": "white", "pad": 1})

    axes.axvline(limit / unit, color="#c00000", linestyle="--")
    label = f"{gpu or 'budget'}, {format_bytes(limit)}"
    axes.text(limit / unit, 1.02, label, color="#c00000", ha="center", transform=axes.get_xaxis_transform())

    axes.set_yticks(rows, ["\n+ ".join(trial.job.changes) or "as written" for trial in trials])
    counted = "on the card" if gpu else "live tensors"
    axes.set(xlabel=f"{counted} at the peak ({unit_name})", xlim=(0, 1.1 * top / unit))
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=4 if gpu else 6)


def _segments(trials: list[Trial]) -> Iterator[tuple[list[int], dict[str, Any]]]:
    """Yield each segment of the bars: its bytes in each plan, and its style."""
    peaks = [trial.memory for trial in trials]
    for owner, colour in zip(OWNERS, COLOURS, strict=True):
        yield [peak.by_owner[owner] for peak in peaks], {"label": owner, "color": colour}
    if trials[0].job.gpu:
        overhead = {"label": "context, workspaces, fragmentation", "color": "#555555"}
        yield [peak.total - peak.tensors for peak in peaks], overhead
        margin = {"label": "margin", "color": "white", "edgecolor": "#555555", "hatch": "////", "linewidth": 0}
        yield [peak.margin for peak in peaks], margin
