"""The pictures that every report has."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from oomkit.support.account import GROWTH, MARGIN, OVERHEAD, Chart
from oomkit.support.units import GiB, MiB, format_bytes

Rows = Sequence[dict[str, Any]]  # of metrics.jsonl

_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "legend.frameon": False,
    "text.parse_math": False,  # users' text may hold dollar signs
}
_OWNER_COLOURS = ("#0072b2", "#56b4e9", "#d55e00", "#009e73", "#e69f00", "#b0b0b0")  # safe for colour blindness
_OTHER_PARTS: dict[str, dict[str, Any]] = {
    GROWTH: {"facecolor": "#cc79a7"},
    OVERHEAD: {"facecolor": "#555555"},
    MARGIN: {"facecolor": "white", "edgecolor": "#555555", "hatch": "////"},
}
_LIMIT: dict[str, Any] = {"color": "#c00000", "linestyle": "--", "linewidth": 1.2}
_FARTHEST_LIMIT = 20  # times the highest bar. A limit beyond that would flatten the bars, and is not drawn.
_MAX_LABELLED = 30
_HALF_PAGE = 4.5, 3.8  # inches


def embedded(draw: Callable[[Figure], None]) -> str | None:
    """Return the drawing as a data URL, or None if it is empty."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(9, 4), dpi=130, layout="constrained")
        draw(figure)
        if not figure.axes:
            return None
        image = io.BytesIO()
        FigureCanvasAgg(figure).print_png(image)  # `savefig` would draw it twice
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()


def legend_below(figure: Figure, columns: int = 4) -> None:
    """Put the legend under the axes, where it can cover nothing."""
    figure.legend(loc="outside lower center", ncols=columns)


def draw_timeline(chart: Chart, figure: Figure) -> None:
    """Draw a chart's bars upright, in the order of time."""
    bars = chart["bars"]
    if not bars:
        return
    highest = max(_totals(chart))
    limit = chart["limit"] or 0
    shows_limit = 0 < limit < _FARTHEST_LIMIT * highest
    unit, unit_name = _unit(max(highest, limit) if shows_limit else highest)

    axes = figure.subplots()
    edges = np.arange(len(bars) + 1) - 0.5
    stacked = np.zeros(len(bars))
    for sizes, style in _layers(chart):
        axes.stairs(stacked + sizes / unit, edges, baseline=stacked, fill=True, **style)
        stacked = stacked + sizes / unit
    if shows_limit:
        axes.axhline(limit / unit, label=_limit_label(chart), **_LIMIT)
    ticks = np.unique(np.linspace(0, len(bars) - 1, min(len(bars), _MAX_LABELLED)).round().astype(int))
    axes.set_xticks(ticks, [bars[tick]["label"] for tick in ticks], rotation=60, ha="right", fontsize=7)
    axes.set(ylabel=f"{chart['counted']} ({unit_name})", xlim=(edges[0], edges[-1]), ylim=(0, None))
    legend_below(figure)


def draw_peaks(chart: Chart, figure: Figure) -> None:
    """Draw a chart's bars lying, each with its total, to be compared with each other and with the limit."""
    bars = chart["bars"]
    totals = _totals(chart)
    limit = chart["limit"] or 0
    top = max(limit, *totals)
    unit, unit_name = _unit(top)

    figure.set_figheight(1.5 + 0.45 * len(bars))
    axes = figure.subplots()
    rows = np.arange(len(bars))
    stacked = np.zeros(len(bars))
    for sizes, style in _layers(chart):
        axes.barh(rows, sizes / unit, 0.6, stacked, **style)
        stacked = stacked + sizes / unit
    for row, (bar, total) in enumerate(zip(bars, totals, strict=True)):
        needs = format_bytes(total - bar["parts"].get(MARGIN, 0))  # the figure that the text gives
        axes.text((total + 0.01 * top) / unit, row, needs, va="center", bbox={"color": "white", "pad": 1})
    axes.axvline(limit / unit, label=_limit_label(chart), **_LIMIT)
    axes.set_yticks(rows, [bar["label"] for bar in bars])
    axes.set(xlabel=f"{chart['counted']} at the peak ({unit_name})", xlim=(0, 1.12 * top / unit))
    axes.invert_yaxis()
    legend_below(figure)


def _totals(chart: Chart) -> list[int]:
    return [sum(bar["parts"].values()) for bar in chart["bars"]]


def _unit(size: int) -> tuple[int, str]:
    return (GiB, "GiB") if size >= GiB else (MiB, "MiB")


def _limit_label(chart: Chart) -> str:
    return f"{chart['limit_name']}, {format_bytes(chart['limit'] or 0)}"


def _layers(chart: Chart) -> Iterator[tuple[np.ndarray, dict[str, Any]]]:
    """Yield each part that is not empty: its bytes in each bar, and its style. The owners come first, in every bar."""
    parts = [bar["parts"] for bar in chart["bars"]]
    owners = [name for name in parts[0] if name not in _OTHER_PARTS]
    styles = {name: {"facecolor": colour} for name, colour in zip(owners, _OWNER_COLOURS, strict=False)}
    for name, style in (styles | _OTHER_PARTS).items():
        sizes = np.array([one.get(name, 0) for one in parts])
        if sizes.any():
            yield sizes, {"label": name, "linewidth": 0, **style}


def draw_losses(history: Rows, figure: Figure) -> None:
    """Draw the losses by epoch."""
    trained = [row for row in history if row["stage"] == "train"]
    refit = history[len(trained) :]
    axes = _by_epoch(figure, "loss")
    style = _markers(history)
    axes.plot(*_curve(trained, "train_loss"), label="training", **style)
    if any("val_loss" in row for row in trained):
        axes.plot(*_curve(trained, "val_loss"), label="validation", **style)
    if refit:
        epochs, losses = _curve(refit, "train_loss", epochs_before=trained[-1]["epoch"])
        axes.plot(epochs, losses, label="refit, with the validation data", **style)
    legend_below(figure, columns=2)


def draw_scores(history: Rows, figure: Figure) -> None:
    """Draw the validation scores by epoch. A rival's, such as `bm25_mrr`, has the colour of ours and a broken line."""
    trained = [row for row in history if row["stage"] == "train"]
    keys = dict.fromkeys(key for row in trained for key in row if key.startswith("val_") and key != "val_loss")
    if not keys:
        return
    axes = _by_epoch(figure, "validation score")
    colours: dict[str, Any] = {}
    rivals: dict[str, str] = {}  # the style of each one's lines
    for key in sorted(keys, key=lambda key: key.count("_")):
        name = key.removeprefix("val_")
        own = next((score for score in colours if name.endswith(f"_{score}")), None)
        if own is None:
            (line,) = axes.plot(*_curve(trained, key), label=name, zorder=3, **_markers(history))
            colours[name] = line.get_color()
            continue
        dashes = rivals.setdefault(name.removesuffix(f"_{own}"), ("--", ":", "-.")[len(rivals) % 3])
        axes.plot(*_curve(trained, key), color=colours[own], linestyle=dashes, linewidth=1, marker="_")
    for rival, dashes in rivals.items():
        axes.plot([], [], color="gray", linestyle=dashes, linewidth=1, label=rival)
    legend_below(figure, columns=3)


def _by_epoch(figure: Figure, label: str) -> Axes:
    figure.set_size_inches(_HALF_PAGE)
    axes = figure.subplots()
    axes.set(xlabel="epoch", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return axes


def _markers(history: Rows) -> dict[str, Any]:
    return {"marker": "o", "markersize": 3 if len(history) < 60 else 0}


def _curve(rows: Rows, name: str, epochs_before: int = 0) -> tuple[list[int], list[float]]:
    """Return the epochs that have a value of this name, and those values."""
    rows = [row for row in rows if name in row]
    return [epochs_before + row["epoch"] for row in rows], [row[name] for row in rows]
