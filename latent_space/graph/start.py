"""Starting positions: classical scaling of the shortest-path distances to a few pivot nodes (pivot MDS).

From a random start the graph folds over itself, and gradient steps cannot undo a fold.
"""

import math

import numpy as np
import torch
from scipy.sparse import csgraph, csr_array

from latent_space.graph.edges import adjacency, components
from latent_space.model import LatentSpace

_PIVOTS = 100
_EDGE_LENGTH = 0.3  # small, so that the layout sorts itself out while it expands
_EDGE_VISITS = 3e8  # large graphs get fewer pivots, as each costs a breadth-first search


@torch.no_grad()
def start_from_graph(model: LatentSpace, edges: np.ndarray, rng: np.random.Generator) -> None:
    """Set the positions to the pivot layout, and the biases so that about as many edges are expected as there are."""
    nodes, dim = model.positions.shape
    positions = pivot_layout(edges, nodes, dim, rng)
    model.positions.copy_(torch.from_numpy(positions))
    node_bias = np.zeros(nodes)
    if model.node_bias is not None:
        log_degrees = np.log1p(np.bincount(edges.ravel(), minlength=nodes))
        node_bias = log_degrees - log_degrees.mean()
        model.node_bias.copy_(torch.from_numpy(node_bias))

    first = rng.integers(nodes, size=2**18)  # of random pairs
    second = (first + rng.integers(1, nodes, size=len(first))) % nodes
    distances = np.linalg.norm(positions[first] - positions[second], axis=1)
    odds = np.exp(node_bias[first] + node_bias[second] - distances)
    density = edges.shape[1] / math.comb(nodes, 2)
    model.bias.fill_(math.log(density / odds.mean()))


@torch.no_grad()
def place_new_nodes(model: LatentSpace, edges: np.ndarray, placed: int, rng: np.random.Generator) -> None:
    """Start each node from `placed` on among its neighbours, in a model that has inherited the others' positions."""
    moved = among_neighbours(model.positions.cpu().numpy(), edges, placed, rng)
    model.positions.copy_(torch.from_numpy(moved))


def pivot_layout(edges: np.ndarray, nodes: int, dim: int, rng: np.random.Generator) -> np.ndarray:
    """Return [nodes, dim], centred, and scaled so that edges have a root mean square length of `_EDGE_LENGTH`."""
    graph = _connected(edges, nodes, rng)
    count = min(max(min(_PIVOTS, int(_EDGE_VISITS / edges.shape[1])), 2 * dim, 16), nodes)
    squares = np.empty((count, nodes), dtype=np.float32)
    for row, pivot in zip(squares, rng.choice(nodes, count, replace=False), strict=True):
        row[:] = np.square(_hops(graph, pivot), dtype=np.float32)
    squares -= squares.mean(axis=0)
    squares -= squares.mean(axis=1, keepdims=True)
    values, vectors = np.linalg.eigh(squares @ squares.T)
    kept = min(dim, count - 1)
    axes = vectors[:, : -kept - 1 : -1] / np.maximum(values[: -kept - 1 : -1], 1e-6 * values[-1]) ** 0.25
    positions = np.zeros((nodes, dim), dtype=np.float32)
    positions[:, :kept] = squares.T @ axes
    positions /= np.sqrt(np.square(positions[edges[0]] - positions[edges[1]]).sum(axis=1).mean()) or 1
    positions += rng.normal(scale=0.05, size=positions.shape)  # parts nodes that look alike
    return _EDGE_LENGTH * positions


def _connected(edges: np.ndarray, nodes: int, rng: np.random.Generator) -> csr_array:
    """Return the graph in both directions, with each smaller component tied to a random node of the largest."""
    labels = components(edges, nodes)
    largest = np.bincount(labels).argmax()
    loose = np.delete(np.unique(labels, return_index=True)[1], largest)
    ties = np.stack([loose, rng.choice(np.flatnonzero(labels == largest), len(loose))]).astype(edges.dtype)
    return adjacency(np.concatenate([edges, ties], axis=1), nodes).astype(np.float64)


def _hops(graph: csr_array, pivot: int) -> np.ndarray:
    """Return each node's depth in the search tree, by pointer jumping. SciPy's shortest_path would run Dijkstra."""
    ancestor = csgraph.breadth_first_order(graph, pivot)[1]
    ancestor[pivot] = pivot
    hops = (np.arange(len(ancestor)) != pivot).astype(np.int32)
    while (ancestor != pivot).any():
        hops = hops + hops[ancestor]
        ancestor = ancestor[ancestor]
    return hops


def among_neighbours(positions: np.ndarray, edges: np.ndarray, placed: int, rng: np.random.Generator) -> np.ndarray:
    """Move each node from `placed` on to the mean of its placed neighbours, outward from the known nodes."""
    graph = adjacency(edges, len(positions)).astype(np.float32)
    positions = positions.copy()
    known = np.arange(len(positions)) < placed
    waiting = np.flatnonzero(~known)
    while len(waiting):
        counts = graph[waiting] @ known  # of placed neighbours
        if not counts.any():
            break
        ready, waiting = waiting[counts > 0], waiting[counts == 0]
        means = graph[ready] @ (positions * known[:, None]) / counts[counts > 0, None]  # [ready, dim]
        positions[ready] = means + rng.normal(scale=0.05, size=means.shape)
        known[ready] = True
    return positions
