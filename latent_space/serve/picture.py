"""The graph as a picture for the report, in which one can zoom, point at a node and search for one."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oomkit.report import render

_MAX_NODES, _MAX_EDGES, _MAX_NAME = 100_000, 100_000, 200  # which make a page of about 4 MB
_GRID = 100_000  # whole numbers make a shorter page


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
    return render(Path(__file__).with_suffix(".html"), graph=graph, counts=counts)
