"""The tuned recipe's samples: one end of each edge takes a short walk. Missing edges tend to close such paths."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latent_space.data import Edges, Graph
from latent_space.graph.edges import adjacency
from latent_space.graph.known import KnownEdges

_STEPS = 3


@dataclass
class WalkedEdges(Edges):
    """Edges whose own terms go to the pairs that walks make of them."""

    walk: float  # the chance of each step

    def stand_ins(self, edges: np.ndarray, rng: np.random.Generator) -> Tensor:
        count = edges.shape[1]
        fixed, moving = np.where(rng.random(count) < 0.5, edges, edges[::-1])
        for _ in range(_STEPS):
            onward = self.step(moving, rng.random((count,)))
            moving = np.where((rng.random(count) < self.walk) & (onward != fixed), onward, moving)
        return torch.from_numpy(np.stack([fixed, moving], dtype=np.int64))

    def step(self, nodes: np.ndarray, chances: np.ndarray) -> np.ndarray:
        """Return a neighbour of each node, chosen by the edges' shares with a uniform number from `chances`."""
        graph = self.known.graph
        first, last = graph.indptr[nodes], graph.indptr[nodes + 1]
        if self.known.weights is None:
            return graph.indices[first + (chances * (last - first)).astype(np.int64)]
        sums = self._running_sums
        places = np.searchsorted(sums, sums[first] + chances * (sums[last] - sums[first]), side="right") - 1
        return graph.indices[places.clip(first, last - 1)]

    @cached_property
    def _running_sums(self) -> np.ndarray:
        """Return the running sums of the shares, in the order of the graph's entries."""
        shares = adjacency(self.known.pairs, self.known.nodes, self.known.shares).data
        return np.concatenate([[0], np.cumsum(shares, dtype=float)])


class WalkingGraph(Graph):
    """A `Graph` that trains on walked edges. `data.walk` selects it.

    Args:
        *files: `train`, `val` and `test`.
        walk: the chance, three times over, that an end of a training edge moves on to a neighbour.
        **settings: those of `Graph`.
    """

    def __init__(self, *files: Any, walk: float = 0.0, **settings: Any) -> None:
        super().__init__(*files, **settings)
        self.walk = walk

    def edge_samples(self, known: KnownEdges) -> Edges:
        plain = super().edge_samples(known)
        return WalkedEdges(known, plain.batch_size, plain.group_size, self.walk) if self.walk else plain
