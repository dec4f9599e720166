"""Where short random walks from a node end. Missing edges tend to close such paths.

With P the matrix of one step, these are the rows of P² and P³, as a compiled loop. A row's work is bounded, so that a
hub cannot make it quadratic: a step follows at most `MAX_STEPS` of a node's edges, and the third starts from only the
`MAX_STARTS` likeliest ends of the second.
"""

from typing import NamedTuple

import numba
import numpy as np
from scipy.sparse import csr_array

from oomkit.support.compiled import keep_best

MAX_STEPS, MAX_STARTS = 256, 128
THIRD_STEP = 0.5  # how much the chance after three steps counts, beside that after two


class Ends(NamedTuple):
    """For each of some nodes, candidates that are neither it nor its neighbours. All are [nodes, candidates]."""

    targets: np.ndarray  # -1 where there are too few
    two: np.ndarray  # the chance to be there after two steps
    three: np.ndarray
    common: np.ndarray  # neighbours

    @property
    def chances(self) -> np.ndarray:
        """Return the chances after two and three steps as one score."""
        return self.two + THIRD_STEP * self.three


class Walks:
    """Walks over a graph, along each edge with a chance that follows its weight."""

    def __init__(self, graph: csr_array) -> None:
        self.graph = graph
        self.degrees = np.diff(graph.indptr)
        strengths = graph.sum(axis=1).astype(np.float32)
        self._chances = graph.data / strengths.repeat(self.degrees)
        self._sums = np.zeros((graph.shape[0], 4), np.float32)  # two, three, common, and whether the node is taken

    def ends(self, nodes: np.ndarray, count: int, more: np.ndarray) -> Ends:
        """Return each node's `more` [nodes, any] candidates, and after those the `count` likeliest others."""
        targets = np.pad(more.astype(np.int32), [(0, 0), (0, count)], constant_values=-1)
        values = np.zeros((3, *targets.shape), np.float32)
        _ends((self.graph.indptr, self.graph.indices, self._chances), nodes, self._sums, count, targets, values)
        return Ends(targets, *values)


# It holds the GIL, so that threads may share a `Walks` and its sums.
@numba.njit(cache=True)
def _ends(
    graph: tuple, nodes: np.ndarray, sums: np.ndarray, count: int, targets: np.ndarray, values: np.ndarray
) -> None:
    starts, neighbours, _ = graph
    touched = np.empty(min(len(sums), MAX_STEPS * (MAX_STEPS + MAX_STARTS)) + 1, np.int32)
    best = np.empty(count, np.float32)
    for row, node in enumerate(nodes):
        reached = touched[: _walk(graph, node, sums, touched)]
        own = targets[row]
        given = own[: len(own) - count]
        known = neighbours[starts[node] : starts[node + 1]]
        _mark(sums, node, known, given, 1)
        best[:] = 0
        for end in reached:
            chance = sums[end, 0] + THIRD_STEP * sums[end, 1]
            if count and chance > best[0] and not sums[end, 3]:
                keep_best(best, own[len(given) :], chance, end)
        for place, end in enumerate(own):
            if end >= 0:
                for kind in range(3):
                    values[kind, row, place] = sums[end, kind]
        for end in reached:
            sums[end, 0] = sums[end, 1] = sums[end, 2] = 0
        _mark(sums, node, known, given, 0)


@numba.njit(cache=True)
def _walk(graph: tuple, node: int, sums: np.ndarray, touched: np.ndarray) -> int:
    """Add the chances of a node's walks to `sums`. List the nodes that they reach, and return how many."""
    starts, neighbours, chances = graph
    found = 0
    degree = starts[node + 1] - starts[node]
    for place in range(min(degree, MAX_STEPS)):
        edge = starts[node] + place * max(degree, MAX_STEPS) // MAX_STEPS
        found = _step(graph, neighbours[edge], chances[edge], 0, sums, touched, found)

    # The third step starts from the likeliest ends of the second.
    masses = np.zeros(MAX_STARTS, np.float32)
    origins = np.full(MAX_STARTS, -1, np.int32)
    for end in touched[:found]:
        if sums[end, 0] > masses[0]:
            keep_best(masses, origins, sums[end, 0], end)
    for place in range(MAX_STARTS):
        if origins[place] >= 0:
            found = _step(graph, origins[place], masses[place], 1, sums, touched, found)
    return found


@numba.njit(cache=True)
def _step(graph: tuple, node: int, mass: float, column: int, sums: np.ndarray, touched: np.ndarray, found: int) -> int:
    """Spread a node's mass over its neighbours. List those that are new, and return how many are listed."""
    starts, neighbours, chances = graph
    degree = starts[node + 1] - starts[node]
    for place in range(min(degree, MAX_STEPS)):
        edge = starts[node] + place * max(degree, MAX_STEPS) // MAX_STEPS
        touched[found] = end = neighbours[edge]
        found += sums[end, 0] == 0 and sums[end, 1] == 0
        sums[end, column] += max(mass * chances[edge], 1e-30)
        sums[end, 2] += column == 0
    return found


@numba.njit(cache=True)
def _mark(sums: np.ndarray, node: int, known: np.ndarray, given: np.ndarray, taken: int) -> None:
    """Mark a node, its neighbours and its given candidates as taken, or clear those marks."""
    sums[node, 3] = taken
    for end in known:
        sums[end, 3] = taken
    for end in given:
        sums[end if end >= 0 else node, 3] = taken
