"""The recommender's part of a run's report: its score in words, and a picture."""

import numpy as np
from matplotlib.figure import Figure

from oomkit.report.figures import legend_below
from recsys_dssm.data import Clicks
from recsys_dssm.task import Recommender

SCORES = {
    "recall": "the share of a user's held-out clicks that their top {k} hold",
    "ndcg": "the same, with more credit for a higher place; 1 is the best list",
}
_BASELINES = {"ease": "EASE", "userknn": "UserKNN", "followers": "counting what follows", "buy_again": "buying again"}
RIVALS = _BASELINES | {"popularity": "the most popular items", "towers": "the towers alone, without the second stage"}
_BAR = 0.27  # its width


def _rival(task: Recommender) -> str:
    return next(name for name in _BASELINES if f"{name}_recall" in task.records)


def headline(task: Recommender, data: Clicks) -> str:
    rival = _rival(task)
    ours = task.scores.get(f"recall@{task.k}", np.nan)
    theirs = task.scores.get(f"{rival}_recall@{task.k}", np.nan)
    popular = task.scores.get(f"popularity_recall@{task.k}", np.nan)
    return (
        f"a user's top {task.k} hold {ours:.1%} of their held-out clicks, against {theirs:.1%} for "
        f"{RIVALS[rival]} and {popular:.1%} for the most popular items"
    )


def plot(task: Recommender, figure: Figure) -> None:
    """Draw recall by the length of a user's history, beside that of the baselines."""
    groups = np.ceil(np.log2(task.records["history"] + 1)).astype(int)  # 0, 1, 2-3, 4-7 and so on
    present = np.unique(groups)
    rival = _rival(task)
    bars = {"this model": "recall", RIVALS[rival]: f"{rival}_recall", "most popular": "popularity_recall"}
    axes = figure.subplots()
    for place, (label, name) in enumerate(bars.items(), -1):
        means = [task.records[name][groups == group].mean() for group in present]
        axes.bar(np.arange(len(present)) + place * _BAR, means, _BAR, label=label)
    ranges = [f"{2 ** (group - 1)}–{2**group - 1}" if group > 1 else str(group) for group in present]
    ticks = [f"{span}\n({np.sum(groups == group):,})" for span, group in zip(ranges, present, strict=True)]
    axes.set_xticks(range(len(present)), ticks)
    axes.set(xlabel="clicks in the user's history (users)", ylabel=f"Recall@{task.k}")
    legend_below(figure)
