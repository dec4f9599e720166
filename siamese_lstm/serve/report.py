"""The part of a run's report for sentence pairs: the score in words, and a picture."""

import warnings
from typing import cast

import numpy as np
from matplotlib.figure import Figure

from oomkit.training.metrics import auc
from siamese_lstm.data import PairSamples, SentencePairs
from siamese_lstm.serve.predictor import Predictor
from siamese_lstm.task import Similarity

_MAX_DRAWN = 20_000


def headline(task: Similarity, data: SentencePairs) -> str:
    samples = cast(PairSamples, data.splits.get("test") or data.splits["val"])
    overlap = samples.word_overlap
    alike = samples.alike[: len(overlap)]
    rival = "for the share of words that two texts have in common"
    if "auc" in task.scores:
        return f"the AUC is {task.scores['auc']:.3f}, against {auc(overlap, alike > 0.5):.3f} {rival}"
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):  # constant labels give NaN
        theirs = np.corrcoef(overlap, alike)[0, 1]
    return f"Pearson's correlation with the labels is {task.scores['pearson']:.3f}, against {theirs:.3f} {rival}"


def plot(task: Similarity, figure: Figure) -> None:
    """Draw the held-out pairs' scores: a histogram for each of two labels, or else against their grades."""
    axes = figure.subplots()
    scores = Predictor.of(task).answers(task.records["opinions"])["score"]
    alike = task.records["alike"]
    labels = task.assets.labels
    if labels["binary"]:
        bins = np.histogram_bin_edges(scores, 30).tolist()
        axes.hist(scores[alike < 0.5], bins, alpha=0.6, label=f"unlike (label {labels['unlike']:g})")
        axes.hist(scores[alike > 0.5], bins, alpha=0.6, label=f"alike (label {labels['alike']:g})")
        axes.axvline(float(task.decision.threshold), color="black", linestyle="--", label="threshold")
        axes.set(xlabel="score", ylabel="held-out pairs")
        axes.legend()
    else:
        grades = labels["unlike"] + alike * (labels["alike"] - labels["unlike"])
        axes.scatter(grades[:_MAX_DRAWN], scores[:_MAX_DRAWN], s=8, alpha=0.35, lw=0)
        axes.set(xlabel="label of a held-out pair", ylabel="score")
