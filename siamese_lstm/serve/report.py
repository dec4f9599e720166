"""The part of a run's report for sentence pairs: the score in words, and a picture."""

import warnings
from typing import cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from oomkit.report.figures import legend_below
from oomkit.training import Records
from oomkit.training.metrics import auc
from siamese_lstm.data import PairSamples, SentencePairs
from siamese_lstm.io.search import SearchSamples
from siamese_lstm.serve.predictor import Predictor
from siamese_lstm.task import Similarity

SCORES = {
    "pearson": "the correlation of the scores with the labels",
    "spearman": "the same for their order alone",
    "auc": "how often an alike pair scores above an unlike one; chance is 0.5",
    "accuracy": "the share of pairs on the right side of the threshold",
    "f1": "the harmonic mean of precision and recall, for the alike pairs",
    "recall": "the share of queries with a right answer among their first {k}",
    "mrr": "the mean of 1 / the place of the first right answer",
}
_MAX_DRAWN = 20_000
_LONGEST_LIST = 20
RIVALS = {"untrained": "the untrained encoder", "bm25": "BM25"}


def headline(task: Similarity, data: SentencePairs) -> str:
    samples = cast(PairSamples | SearchSamples, data.splits.get("test") or data.splits["val"])
    if isinstance(samples, SearchSamples):
        return _headline_of_search(task.scores, len(samples.documents))
    overlap = samples.word_overlap
    alike = samples.alike[: len(overlap)]
    rival = "for the share of words that two texts have in common"
    if "auc" in task.scores:
        return f"the AUC is {task.scores['auc']:.3f}, against {auc(overlap, alike > 0.5):.3f} {rival}"
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):  # constant labels give NaN
        theirs = np.corrcoef(overlap, alike)[0, 1]
    return f"Pearson's correlation with the labels is {task.scores['pearson']:.3f}, against {theirs:.3f} {rival}"


def _headline_of_search(scores: dict[str, float], documents: int) -> str:
    rivals = [
        f"{scores[f'{name}_recall@1']:.1%} for {words}" for name, words in RIVALS.items() if f"{name}_mrr" in scores
    ]
    return (
        f"the first match among {documents:,} texts is right for {scores['recall@1']:.1%} of the queries, against "
        + " and ".join(rivals)
    )


def _plot_search(records: Records, axes: Axes) -> None:
    """Draw the share of queries whose answer is among their first k matches."""
    lengths = np.arange(1, _LONGEST_LIST + 1)
    lines = {"this model": "ranks"} | {words: f"{name}_ranks" for name, words in RIVALS.items()}
    for label, name in lines.items():
        if name in records:
            axes.plot(lengths, (records[name][:, None] <= lengths).mean(axis=0), marker=".", label=label)
    axes.set(xlabel="matches shown, k", ylabel="Recall@k", xticks=[1, *lengths[4::5]], ylim=(0, 1.02))


def plot(task: Similarity, figure: Figure) -> None:
    """Draw the held-out pairs' scores: a histogram for each of two labels, or else against their grades."""
    axes = figure.subplots()
    if "ranks" in task.records:
        _plot_search(task.records, axes)
        legend_below(figure)
        return
    scores = Predictor.of(task).answers(task.records["opinions"])["score"]
    alike = task.records["alike"]
    labels = task.assets.labels
    if labels["binary"]:
        bins = np.histogram_bin_edges(scores, 30).tolist()
        axes.hist(scores[alike < 0.5], bins, alpha=0.6, label=f"unlike (label {labels['unlike']:g})")
        axes.hist(scores[alike > 0.5], bins, alpha=0.6, label=f"alike (label {labels['alike']:g})")
        axes.axvline(float(task.decision.threshold), color="black", linestyle="--", label="threshold")
        axes.set(xlabel="score", ylabel="held-out pairs")
        legend_below(figure)
    else:
        grades = labels["unlike"] + alike * (labels["alike"] - labels["unlike"])
        axes.scatter(grades[:_MAX_DRAWN], scores[:_MAX_DRAWN], s=8, alpha=0.35, lw=0)
        axes.set(xlabel="label of a held-out pair", ylabel="score")
