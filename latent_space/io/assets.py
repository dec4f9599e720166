"""What a graph's model knows of its data, and stores with its run."""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from latent_space.graph.known import KnownEdges


@dataclass(frozen=True)
class Assets:
    """The nodes' names and the edges, of training and validation together."""

    nodes: pa.Array
    edges: int  # how many
    pairs: np.ndarray  # [2, edges]
    weights: np.ndarray | None = None  # [edges], if the graph has any

    @property
    def density(self) -> float:
        """Return the share of all pairs of nodes that are edges."""
        return self.edges / math.comb(len(self.nodes), 2)

    @property
    def lists_all_edges(self) -> bool:
        """Tell whether `pairs` is complete, without which a new edge cannot be told from a known one."""
        return self.pairs.shape[1] == self.edges

    def known(self) -> KnownEdges:
        return KnownEdges(self.pairs, len(self.nodes), self.weights)
