"""The graph's part of a run's report: its score in words, and a picture in which one can zoom, point and search."""

import math
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latent_space.data import Graph
from latent_space.scoring.links import K
from latent_space.task import LinkPredictor
from oomkit.report import render

SCORES = {
    "auc": "how often a held-out edge scores above a non-edge; chance is 0.5",
    "distance_auc": "the same by distance alone, which judges the picture",
    "average_precision": "the mean precision down that ranking of edges and non-edges",
    "recall": "the share of a node's missing edges that its top {k} hold",
}
RIVALS = {"walks": "short random walks"}
# These make a page of about 4 MB.
_MAX_NODES = 100_000
_MAX_EDGES = 100_000
_MAX_NAME = 200
_GRID = 100_000  # whole numbers make a shorter page


def headline(task: LinkPredictor, data: Graph) -> str:
    ours = task.scores[f"recall@{K}"]
    walks = task.scores[f"walks_recall@{K}"]
    pairs = f"edge scores above a random non-edge {task.scores['auc']:.1%} of the time, against 50% by chance"
    if math.isnan(ours):
        return f"an {pairs}"
    return (
        f"a node's top {K} hold {ours:.1%} of its missing edges, against {walks:.1%} for short random walks. An {pairs}"
    )


def results_html(task: LinkPredictor, data: Graph) -> str:
    return picture(task.assets.nodes, task.model.positions.detach().cpu().numpy(), task.assets.pairs)


def picture(names: pa.Array, positions: np.ndarray, edges: np.ndarray) -> str:
    """Return the HTML of the graph along its two widest axes. Of a large one, it has the nodes of highest degree."""
    points = np.pad(positions - positions.mean(axis=0), [(0, 0), (0, 1)])  # a second axis, if dim is 1
    points = points @ np.linalg.eigh(points.T @ points)[1][:, :-3:-1]
    points = np.round(points * _GRID / max(np.abs(points).max(), 1e-9)).astype(int)
    degrees = np.bincount(edges.ravel(), minlength=len(points))
    shown = np.argsort(degrees, kind="stable")[-_MAX_NODES:]  # hubs come last, and so lie on top
    places = np.full(len(points), -1)
    places[shown] = np.arange(len(shown))
    ends = places[edges]
    ends = np.random.default_rng(0).permutation(ends[:, (ends >= 0).all(axis=0)].T)[:_MAX_EDGES]
    graph = {
        "names": pc.utf8_slice_codeunits(names.take(shown), 0, _MAX_NAME).to_pylist(),
        "x": points[shown, 0].tolist(),
        "y": points[shown, 1].tolist(),
        "degrees": degrees[shown].tolist(),
        "ends": ends.ravel().tolist(),
    }
    counts = f"{len(shown):,} of {len(points):,} nodes, and {len(ends):,} of {edges.shape[1]:,} edges"
    return render(Path(__file__).with_name("picture.html"), graph=graph, counts=counts)
