"""The classifier's part of a run's report: its score in words, and the confusion matrix."""

import numpy as np
from matplotlib.figure import Figure

from cluster_lstm.data import Sequences
from cluster_lstm.task import SequenceClassifier

_MAX_CLASSES_NAMED, _MAX_CLASSES_DRAWN = 25, 200


def headline(task: SequenceClassifier, data: Sequences) -> str:
    truth = task.records["truth"]
    commonest = np.bincount(truth).max() / len(truth)
    return f"{task.scores['accuracy']:.1%} get their class, against {commonest:.1%} for always answering the commonest"


def plot(task: SequenceClassifier, figure: Figure) -> None:
    """Draw the confusion matrix. Of very many classes, it has those with the most errors."""
    classes = task.assets.classes
    guess, truth = task.records["guess"], task.records["truth"]
    errors = np.bincount(truth[guess != truth], minlength=len(classes))  # with "(other)", if there is one
    rows = np.sort(np.argsort(-errors, kind="stable")[:_MAX_CLASSES_DRAWN])
    columns = rows[rows < len(classes)]
    drawn = np.isin(truth, rows) & np.isin(guess, columns)
    counts = np.zeros((len(rows), len(columns)), dtype=int)
    np.add.at(counts, (np.searchsorted(rows, truth[drawn]), np.searchsorted(columns, guess[drawn])), 1)
    shares = counts / np.bincount(truth, minlength=len(errors))[rows, None].clip(min=1)

    figure.set_size_inches(6, 5)
    axes = figure.subplots()
    if len(rows) < len(errors):
        axes.set_title(f"The {len(rows)} of {len(classes):,} classes with the most errors")
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="share of the true class", shrink=0.7)
    axes.set(xlabel="predicted class", ylabel="true class")
    if len(rows) > _MAX_CLASSES_NAMED:
        return
    names = [classes[row].as_py() if row < len(classes) else "(other)" for row in rows]
    axes.set_xticks(range(len(columns)), names[: len(columns)], rotation=45, ha="right")
    axes.set_yticks(range(len(names)), names)
    for row, column in np.argwhere(counts):
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, size=8)
