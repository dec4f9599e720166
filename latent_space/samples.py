"""A graph's edges as samples: drawn with groups of nodes for training, and set against non-edges for scoring."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from latent_space.edges import adjacency, relative
from latent_space.fix import Sample, draw_groups
from latent_space.walks import Walks
from oomkit.data import Samples

STEPS_PER_EPOCH = 32


@dataclass(frozen=True)
class KnownEdges:
    """The edges that a model has been given."""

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

    @cached_property
    def _running_sums(self) -> np.ndarray:
        """Return the running sums of the shares, in the order of the graph's entries."""
        shares = adjacency(self.pairs, self.nodes, self.shares).data
        return np.concatenate([[0], np.cumsum(shares, dtype=float)])

    def step(self, nodes: np.ndarray, chances: np.ndarray) -> np.ndarray:
        """Return a neighbour of each node, chosen by the edges' shares with a uniform number from `chances`."""
        first, last = self.graph.indptr[nodes], self.graph.indptr[nodes + 1]
        if self.weights is None:
            return self.graph.indices[first + (chances * (last - first)).astype(np.int64)]
        sums = self._running_sums
        places = np.searchsorted(sums, sums[first] + chances * (sums[last] - sums[first]), side="right") - 1
        return self.graph.indices[places.clip(first, last - 1)]


@dataclass
class Edges(Samples):
    """Training samples. An epoch is a pass over the edges, or several if that would be only a few steps."""

    known: KnownEdges
    batch_size: int
    group_size: int
    walk: float = 0.0

    @property
    def edges(self) -> np.ndarray:
        return self.known.pairs

    def _walked(self, edges: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Move one end of each edge on to a neighbour, up to three times. Missing edges tend to close such paths."""
        count = edges.shape[1]
        fixed, moving = np.where(rng.random(count) < 0.5, edges, edges[::-1])
        for _ in range(3):
            onward = self.known.step(moving, rng.random((count,)))
            moving = np.where((rng.random(count) < self.walk) & (onward != fixed), onward, moving)
        return np.stack([fixed, moving], dtype=np.int64)

    def __len__(self) -> int:
        count = self.edges.shape[1]
        if self.batch_size >= count:
            return STEPS_PER_EPOCH * self.batch_size
        return count * max(STEPS_PER_EPOCH * self.batch_size // count, 1)

    def collate(self, indices: np.ndarray, rng: np.random.Generator) -> Sample:
        count = self.edges.shape[1]
        chosen, shares = slice(None) if len(indices) >= count else np.sort(indices % count), self.known.shares
        edges = self.edges[:, chosen]
        stand_ins = torch.from_numpy(self._walked(edges, rng)) if self.walk else None

        def choose(nodes: int, members: int) -> Tensor:
            return torch.from_numpy(rng.choice(nodes, members, replace=False))

        groups = draw_groups(self.known.nodes, self.batch_size, self.group_size, choose)  # about as many nodes as edges
        weights = None if shares is None else torch.from_numpy(shares[chosen])
        return Sample(torch.from_numpy(edges.astype(np.int64, order="C")), groups, count, weights, stand_ins)


class Links(Samples):
    """Evaluation samples: held-out edges and non-edges. A node that training never saw is -1."""

    nodes = unknown_nodes = 0  # how many a test's pairs name

    def __init__(self, edges: np.ndarray, others: np.ndarray, known: KnownEdges) -> None:
        self.known = known
        self.pairs = np.concatenate([edges, others], axis=1).astype(np.int64)
        self.is_edge = np.arange(len(self)) < edges.shape[1]

    def __len__(self) -> int:
        return self.pairs.shape[1]

    def collate(self, indices: np.ndarray, rng: np.random.Generator) -> tuple[Tensor, np.ndarray]:
        return torch.from_numpy(self.pairs[:, indices]), self.is_edge[indices]
