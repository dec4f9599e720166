"""report.html: one self-contained page with the verdict, the findings and the pictures."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import Environment
from matplotlib.figure import Figure

from oomkit.memory.analysis.findings import shape_text
from oomkit.memory.analysis.report import Report, kept_elsewhere, place, source_line, where
from oomkit.report.figures import draw_curves, draw_memory, embedded
from oomkit.support.files import write_text
from oomkit.support.units import format_bytes


def write_page(
    path: Path,
    title: str,
    report: Report,
    result: dict[str, Any],
    history: Sequence[dict[str, Any]] = (),
    draw_results: Callable[[Figure], None] | None = None,
    results_html: str = "",
) -> None:
    """Write the page. `history` has the rows of metrics.jsonl, and `results_html` is taken as it is, unescaped."""
    pictures = {}
    if report.timeline:
        pictures["memory"] = embedded(partial(draw_memory, report=report))
    if history:
        pictures["curves"] = embedded(partial(draw_curves, history=history))
    if draw_results:
        pictures["results"] = embedded(draw_results)
    page = render(
        "report.html",
        results_html=results_html,
        title=title,
        report=report,
        result=result,
        pictures=pictures,
        size=format_bytes,
        shape=shape_text,
        where=where,
        place=place,
        kept_elsewhere=kept_elsewhere,
        source_line=source_line,
    )
    write_text(path, page)


def render(template: str | Path, **values: Any) -> str:
    """Fill one of our templates, or the one at an absolute path. All values are escaped."""
    source = (Path(__file__).parent / template).read_text("utf-8")
    return Environment(autoescape=True).from_string(source).render(**values)
