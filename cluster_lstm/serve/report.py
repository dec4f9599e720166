"""The classifier's part of a run's report: its scores in words, and the confusion matrix."""

from pathlib import Path

import numpy as np

from cluster_lstm.data import Sequences
from cluster_lstm.task import SequenceClassifier
from oomkit.report import render

SCORES = {
    "accuracy": "the share of sequences that get their class",
    "macro_f1": "each class's F1, averaged, so that a rare class counts as much as a common one",
}
_MAX_CLASSES = 50
_MAX_NAME = 40  # characters


def headline(task: SequenceClassifier, data: Sequences) -> str:
    truth = task.records["truth"]
    commonest = np.bincount(truth).max() / len(truth)
    return f"{task.scores['accuracy']:.1%} get their class, against {commonest:.1%} for always answering the commonest"


def results_html(task: SequenceClassifier, data: Sequences) -> str:
    if not task.records:
        return ""
    return confusion_table([*task.assets.classes.to_pylist(), "(other)"], task.records["truth"], task.records["guess"])


def confusion_table(names: list[str], truth: np.ndarray, guess: np.ndarray) -> str:
    """Return the confusion matrix as HTML, in which a browser can show names in any script.

    Of very many classes it has those with the most errors, and a last column for all the others.
    """
    present = np.union1d(truth, guess)
    errors = np.bincount(truth[guess != truth], minlength=len(names))
    shown = np.sort(present[np.argsort(-errors[present], kind="stable")[:_MAX_CLASSES]])
    places = np.full(len(names), len(shown))
    places[shown] = np.arange(len(shown))
    counts = np.zeros((len(shown) + 1, len(shown) + 1), dtype=int)
    np.add.at(counts, (places[truth], places[guess]), 1)

    rows = [names[number] for number in shown]
    is_whole = len(shown) == len(present)
    columns = rows if is_whole else [*rows, "(the rest)"]
    return render(
        Path(__file__).with_name("confusion.html"),
        columns=columns,
        rows=zip(rows, counts[:-1, : len(columns)].tolist(), strict=True),
        left_out=len(present) - len(shown),
        longest=_MAX_NAME,
    )
