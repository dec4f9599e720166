"""Undirected edges as a [2, edges] array with the smaller node first: merging, splitting and sampling non-edges."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csgraph, csr_array

from oomkit.data.leaks import among, distinct
from oomkit.support.messages import InputError


def keys_of(pairs: np.ndarray, nodes: int) -> np.ndarray:
    """Return one integer a pair, the same for both directions."""
    return pairs.min(axis=0).astype(np.int64) * nodes + pairs.max(axis=0)


def pairs_of(keys: np.ndarray, nodes: int) -> np.ndarray:
    return np.stack(np.divmod(keys, nodes)).astype(np.int32)


def adjacency(edges: np.ndarray, nodes: int, weights: np.ndarray | None = None) -> csr_array:
    """Return the sparse adjacency matrix, with each edge in both directions."""
    both = np.concatenate([edges, edges[::-1]], axis=1)
    values = np.ones(both.shape[1], dtype=bool) if weights is None else np.tile(weights, 2)
    return csr_array((values, tuple(both)), shape=(nodes, nodes))


def relative(weights: np.ndarray | None) -> np.ndarray | None:
    """Return weights with a mean of 1. The highest hundredth are cut, or a few huge counts would be all that counts."""
    if weights is None:
        return None
    cut = np.minimum(weights, np.quantile(weights, 0.99, method="higher"))
    return np.maximum(cut / cut.mean(), 1e-6).astype(np.float32)


def components(edges: np.ndarray, nodes: int) -> np.ndarray:
    """Return the number of each node's component."""
    return csgraph.connected_components(adjacency(edges, nodes), connection="strong")[1]


def removable(edges: np.ndarray, nodes: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Mark up to `count` edges outside a random spanning forest. Without them no component falls apart."""
    order = rng.permutation(edges.shape[1])
    ranks = np.empty(len(order))
    ranks[order] = np.arange(1, len(order) + 1)
    forest = csgraph.minimum_spanning_tree(csr_array((ranks, tuple(edges)), shape=(nodes, nodes)), overwrite=True)
    spare = np.delete(order, forest.data.astype(np.int64) - 1)
    mask = np.zeros(len(order), dtype=bool)
    mask[rng.choice(spare, min(count, len(spare)), replace=False)] = True
    return mask


def non_edges(edge_keys: np.ndarray, nodes: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw up to `count` distinct pairs, uniformly from those that are not among the sorted `edge_keys`."""
    pairs = nodes * (nodes - 1) // 2
    count = min(count, pairs - len(edge_keys))
    if count <= 0:
        raise InputError("Every pair of nodes is an edge, so there are no non-edges to tell the edges from.")
    if pairs <= 4 * (len(edge_keys) + count):  # too dense to find them by trial
        keys = keys_of(np.stack(np.triu_indices(nodes, k=1)), nodes)
        found = keys[~among(keys, edge_keys)]
    else:
        found = np.empty(0, dtype=np.int64)
        while len(found) < count:
            drawn = rng.integers(nodes, size=(2, 2 * count))
            keys = keys_of(drawn[:, drawn[0] != drawn[1]], nodes)
            found = distinct(np.concatenate([found, keys[~among(keys, edge_keys)]]))
    return pairs_of(rng.choice(found, count, replace=False), nodes)


class Weights(NamedTuple):
    """The weights of some edges, by their sorted keys."""

    keys: np.ndarray = np.zeros(0, np.int64)
    values: np.ndarray = np.zeros(0)

    @classmethod
    def summed(cls, keys: np.ndarray, values: np.ndarray | None) -> "Weights":
        """Add up the weights of an edge that is listed several times."""
        keys, places = np.unique(keys, return_inverse=True)
        return cls(keys, np.bincount(places, values))

    def over(self, others: "Weights") -> "Weights":
        """Return these weights, and the others' for the edges that these lack."""
        lacking = ~among(others.keys, self.keys)
        return self.summed(np.append(self.keys, others.keys[lacking]), np.append(self.values, others.values[lacking]))

    def of(self, keys: np.ndarray) -> np.ndarray | None:
        """Return these edges' weights, if any edge has one. The rest get the median."""
        if not len(self.keys):
            return None
        found = self.values.take(np.searchsorted(self.keys, keys), mode="clip")
        return np.where(among(keys, self.keys), found, np.median(self.values))
