"""A run's results, worked out once: result.json holds them, and the terminal and the page show them."""

import math
from collections.abc import Iterator
from typing import Any, TypedDict

from rich.table import Table

from oomkit.cli.origin import Cure, cure_in_words
from oomkit.memory import Report
from oomkit.support.console import console
from oomkit.support.messages import log
from oomkit.training.fit import Fit
from oomkit.training.history import Row

Scores = dict[str, float | None]
_FEWEST_TRUSTED = 30  # samples under a score


class Result(TypedDict):
    """What result.json says beside the memory."""

    case: str
    recipe: str
    size: str | None
    bug: list[str]
    status: str
    message: str | None  # why the run did not end well, or ended too early
    cure: Cure | None  # after a bug flag
    metrics: Scores
    start: Scores | None  # of the trained weights that the run began with
    score_names: dict[str, str]  # what each score is, in words
    source: dict[str, str]  # of each split
    data: dict[str, int]  # counts of what was read and scored
    settings: dict[str, Any]  # those that differ from the recipe's
    monitor: str | None
    headline: str | None
    device: str | None
    seconds: float
    finished: str


def metrics_of(fit: Fit) -> Scores:
    """Return the scores of the weights that were kept, and the figures of the last epoch."""
    best = fit.best.row
    last = fit.history.training_rows[-1]
    metrics = _named("val", best.scores if best else {}) | _named("test", fit.test_scores)
    if best:
        metrics["best_epoch"] = best.epoch
    metrics["steps"] = last.step
    metrics["train_loss"] = _finite(last.train_loss)
    metrics["epoch_seconds"] = _finite(last.epoch_seconds)
    metrics["data_share"] = _finite(last.data_share)
    return metrics


def start_of(fit: Fit) -> Scores | None:
    """Return the validation scores of the trained weights that the run began with, if it began with any."""
    start = fit.history.start
    return _named("val", start.scores) if start else None


def score_names_of(fit: Fit, metrics: Scores) -> dict[str, str]:
    """Return the task's words for each score, by its name without the split's."""
    names = [key.partition("_")[2] for key in metrics if key.startswith(("val_", "test_"))]
    return {name: fit.task.score_name(name) for name in names}


def _named(split: str, scores: dict[str, float]) -> Scores:
    return {f"{split}_{name}": _finite(score) for name, score in scores.items()}


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def headline_of(fit: Fit) -> str | None:
    """Say in words how good the model is, how it compares with its start, and how far that can be trusted."""
    sentences = []
    if fit.task.records:
        split = "test" if fit.test_scores else "validation"
        sentences.append(f"On the {split} data, {fit.task.headline(fit.data)}.")
    scores = fit.best.row.scores if fit.best.row else {}
    is_scored = math.isfinite(scores.get(fit.task.monitor, math.nan))
    if fit.history.start and fit.best.row and is_scored:
        sentences.append(_against_start(fit.task.monitor, fit.history.start, fit.best.row))
    sentences += _caveats(fit, is_scored)
    return " ".join(sentences) or None


def _caveats(fit: Fit, is_scored: bool) -> Iterator[str]:
    """Yield a sentence for each reason to doubt the scores."""
    if fit.data.is_generated:
        yield "The data is generated, so the scores say nothing of real data."
    for split, word in (("val", "validation"), ("test", "test")):
        count = fit.scored_samples.get(f"{split}_samples", _FEWEST_TRUSTED)
        if count < _FEWEST_TRUSTED:
            samples = "sample" if count == 1 else "samples"
            yield f"The {word} scores rest on {count} {samples}, too few to trust."
    if fit.data.earlier is None:
        return
    if not is_scored:
        yield (
            "There is no validation score to hold against the start, so the last weights are kept unchecked. "
            "That takes samples which the earlier weights have not seen: give more, or some in data.val."
        )
    elif not fit.data.earlier_keys.are_complete:
        yield "Validation may hold samples that the earlier run trained on, and so be too good."


def _against_start(monitor: str, start: Row, best: Row) -> str:
    before = start.scores[monitor]
    after = best.scores.get(monitor, math.nan)
    if not best.epoch:
        return f"No epoch bettered the start's val_{monitor} of {before:.4f}, so the starting weights are kept."
    return f"Training took val_{monitor} from {before:.4f} at the start to {after:.4f}."


def print_results(result: Result, report: Report) -> None:
    console.print()
    if table := score_table(result):
        headings, *rows = table
        shown = Table(*headings, box=None)
        for row in rows:
            shown.add_row(*row)
        console.print(shown)
        console.print(timing_in_words(result), end="\n\n")
    if result["headline"]:
        console.print(result["headline"], end="\n\n")
    console.print(str(report))
    if cure := result["cure"]:
        console.print(f"\n{cure_in_words(cure)}\n  {cure['command']}\n")
    if result["message"]:
        log.warning("%s", result["message"])


def timing_in_words(result: Result) -> str:
    """Say which epoch was kept, and how long an epoch and the run took."""
    metrics = result["metrics"]
    sentences = []
    if metrics.get("steps"):
        if "best_epoch" in metrics:
            kept = metrics["best_epoch"] or "none, so the weights from before training are kept"
            sentences.append(f"Best epoch: {kept}.")
        seconds, share = metrics.get("epoch_seconds"), metrics.get("data_share")
        if seconds is not None and share is not None:
            sentences.append(f"A whole epoch takes {seconds:.1f} s, {share:.0%} of it for making batches.")
    return " ".join([*sentences, f"The run took {result['seconds']:.0f} s."])


def score_table(result: Result) -> list[list[str]]:
    """Return the scores as rows of text under a header, with their meaning and the samples that they rest on."""
    columns = {
        "start": _column(result["start"] or {}, "val", result["data"]),
        "val": _column(result["metrics"], "val", result["data"]),
        "test": _column(result["metrics"], "test", result["data"]),
    }
    columns = {heading: cells for heading, cells in columns.items() if cells}
    if not columns:
        return []
    names = list(dict.fromkeys(name for cells in columns.values() for name in cells))
    names.sort(key=lambda name: name == "samples")  # that row comes last
    meanings = result["score_names"] | {"samples": "how many the scores rest on"}
    rows = [[name, *(cells.get(name, "-") for cells in columns.values()), meanings.get(name, "")] for name in names]
    return [["", *columns, ""], *rows]


def _column(scores: Scores, split: str, counts: dict[str, int]) -> dict[str, str]:
    """Return one split's scores as text, by their names without the split's."""
    prefix = f"{split}_"
    cells = {}
    for name, score in scores.items():
        if name.startswith(prefix):
            cells[name.removeprefix(prefix)] = "-" if score is None else f"{score:.4f}"
    samples = counts.get(f"{split}_samples")
    if cells and samples:
        cells["samples"] = f"{samples:,}"
    return cells
