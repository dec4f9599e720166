"""The edges that a model has been given, and how much each of them counts."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from latent_space.graph.edges import adjacency, relative
from latent_space.graph.walks import Walks


@dataclass(frozen=True)
class KnownEdges:
    """An undirected graph as a list of edges."""

    pairs: np.ndarray  # [2, edges]
    nodes: int
    weights: np.ndarray | None = None  # [edges], as they were read

    @cached_property
    def shares(self) -> np.ndarray | None:
        """Return how much each edge counts in training, with a mean of 1.

        Each end rates the edge against its own heaviest edge, and the two ratings are added. So weights say which of a
        node's edges matter, and not which nodes do. On one scale for the whole graph, the heavy edges among hubs would
        outweigh all that ties the hubs to their communities.
        """
        if self.weights is None:
            return None
        heaviest = np.zeros(self.nodes)
        for ends in self.pairs:
            np.maximum.at(heaviest, ends, self.weights)
        ratings = (self.weights / heaviest[self.pairs]).sum(axis=0)  # [edges]
        return (ratings / ratings.mean()).astype(np.float32)

    @cached_property
    def graph(self) -> csr_array:
        """Return the graph whose walks rank a node's next links."""
        return adjacency(self.pairs, self.nodes, relative(self.weights))

    @cached_property
    def walks(self) -> Walks:
        return Walks(self.graph)
