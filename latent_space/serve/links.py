"""Each node's likeliest new edges, a block of nodes at a time."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array
from scipy.spatial import KDTree
from scipy.special import expit

from latent_space.fix import SMOOTHING
from latent_space.model import LatentSpace
from latent_space.tuned import Candidates, LinkScorer
from latent_space.walks import Walks
from oomkit.data.batching import within_budget
from oomkit.data.leaks import among

_FROM_SPACE, _FROM_WALKS = 16, 64  # candidates, unless more links are asked for
_NODES_PER_BLOCK, _CANDIDATES_PER_BLOCK = 4096, 2**19


class LinkFinder:
    """A model's positions in a k-d tree, with the graph whose edges are known."""

    def __init__(self, model: LatentSpace, scorer: LinkScorer | None, walks: Walks) -> None:
        self.scorer, self.walks = scorer, walks
        self.positions = np.nan_to_num(model.positions.detach().cpu().numpy()).astype(np.float32)
        own = (
            np.zeros(len(self.positions), np.float32)
            if model.node_bias is None
            else model.node_bias.detach().cpu().numpy()
        )
        self.node_bias, self.bias = own, float(model.bias.detach())
        # A tree cannot split points that coincide, and would search through all of them.
        self.tree = KDTree(self.positions + 1e-7 * np.random.default_rng(0).random(self.positions.shape))

    def blocks(self, nodes: np.ndarray, k: int) -> Iterator[slice]:
        return within_budget(self.walks.degrees[nodes] + 2 * k + _FROM_WALKS, _NODES_PER_BLOCK, _CANDIDATES_PER_BLOCK)

    def candidates(self, nodes: np.ndarray, k: int) -> Candidates:
        ends = self.walks.ends(nodes, max(k, _FROM_WALKS), self._nearest(nodes, max(k, _FROM_SPACE)))
        offsets = self.positions[ends.targets] - self.positions[nodes, None]  # [nodes, candidates, dim]
        distances = np.sqrt(np.einsum("ncd,ncd->nc", offsets, offsets) + np.float32(SMOOTHING))
        degrees = self.walks.degrees[ends.targets].astype(np.float32)
        return Candidates(ends, distances, degrees, self.node_bias[ends.targets])

    def _nearest(self, nodes: np.ndarray, count: int) -> np.ndarray:
        """Return [nodes, count]: the nearest that are no neighbours. Nodes of like degree are sought together."""
        found, total = np.full((len(nodes), count), -1), len(self.positions)
        needed = np.minimum(count + 1 + 2 ** np.ceil(np.log2(self.walks.degrees[nodes] + 1)).astype(int), total)
        for size in np.unique(needed):
            rows = np.flatnonzero(needed == size)
            near = self.tree.query(self.positions[nodes[rows]], int(size))[1].reshape(len(rows), size)
            is_new = ~are_edges(self.walks.graph, nodes[rows], near) & (near != nodes[rows, None])
            first = np.argsort(~is_new, kind="stable")[:, :count]
            found[rows, : first.shape[1]] = np.take_along_axis(np.where(is_new, near, -1), first, 1)
        return found

    def scores(self, nodes: np.ndarray, candidates: Candidates) -> np.ndarray:
        """Return the scorer's scores, or without one the model's probabilities."""
        if self.scorer:
            return self.scorer(candidates)
        return expit(self.bias + self.node_bias[nodes, None] + candidates.biases - candidates.distances.astype(float))

    def rank(self, nodes: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        candidates = self.candidates(nodes, k := min(k, len(self.positions)))
        return best_of(self.scores(nodes, candidates), candidates.ends.targets, k)

    def by_walks(self, nodes: np.ndarray, k: int) -> np.ndarray:
        """Return the lists of the baseline, which knows nothing of the space."""
        ends = self.walks.ends(nodes, k, np.zeros((len(nodes), 0)))
        return best_of(ends.chances, ends.targets, k)[1]


def best_of(scores: np.ndarray, targets: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    order = np.argsort(np.where(targets >= 0, -scores, np.inf), kind="stable")[:, :k]
    return np.take_along_axis(scores, order, 1), np.take_along_axis(targets, order, 1)


def are_edges(graph: csr_array, nodes: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Tell for each node's [nodes, any] targets whether the graph has that edge. -1 is no target."""
    own, width = graph[nodes].tocoo(), graph.shape[1] + 1
    keys = np.arange(len(nodes))[:, None] * width + targets
    return among(keys, np.sort(own.row.astype(np.int64) * width + own.col))
