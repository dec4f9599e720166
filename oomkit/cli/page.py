"""A run's report.html, from the result that the terminal and result.json show."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from oomkit.cli.origin import cure_in_words, settings_as_typed
from oomkit.cli.results import Result, score_table, timing_in_words
from oomkit.memory import Report
from oomkit.report import render
from oomkit.support.files import write_text
from oomkit.training.fit import Fit


def write_page(path: Path, result: Result, report: Report, history: Sequence[dict[str, Any]], fit: Fit | None) -> None:
    """Write the page. `history` has the rows of metrics.jsonl, and a `fit` that ended well adds its task's own part."""
    title = f"case={result['case']} recipe={result['recipe']}"
    if result["bug"]:
        title += f" bug=[{','.join(result['bug'])}]"
    results_html = ""
    draw_results = None
    if fit and result["status"] == "ok":
        results_html = fit.task.results_html(fit.data)
        if fit.task.records:
            draw_results = partial(_draw_results, fit)
    page = render(
        "run.html",
        title=title,
        tone=_tone(result, report),
        lead=[line for line in (result["message"], result["headline"], report.verdict) if line],
        cure=result["cure"],
        cure_words=result["cure"] and cure_in_words(result["cure"]),
        facts=_facts(result, report),
        account=report.account(),
        scores=score_table(result),
        results_html=results_html,
        draw_results=draw_results,
        history=history,
    )
    write_text(path, page)


def _tone(result: Result, report: Report) -> str | None:
    """Return the colour of the lead. A trained model is never green, as only its user can say what score is good."""
    if result["status"] != "ok":
        return "bad"
    if result["message"] or result["bug"] or report.findings:
        return "doubtful"
    return "good" if report.planned else None


def _facts(result: Result, report: Report) -> dict[str, str]:
    sources = result["source"]
    facts = {"Data": "; ".join(f"{split}: {name}" for split, name in sources.items())}
    if sources["train"] == "generated":
        facts["Data"] = f"generated, at size={result['size']}"
    if result["data"]:
        facts["Counts"] = ", ".join(f"{name.replace('_', ' ')} {count:,}" for name, count in result["data"].items())
    facts["Changed settings"] = " ".join(settings_as_typed(result["settings"])) or "none"
    facts["Device"] = "none, as this is a plan" if report.planned else result["device"] or "none was reached"
    facts["Time"] = f"Ended at {result['finished']}. {timing_in_words(result)}"
    return facts


@torch.no_grad()
def _draw_results(fit: Fit, figure: Figure) -> None:
    fit.task.eval().plot(figure, fit.data)
