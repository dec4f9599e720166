"""Each node's likeliest new edges, a block of nodes at a time, and how many of the held-out edges those find."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.spatial import KDTree
from scipy.special import expit

from latent_space.fix import SMOOTHING
from latent_space.graph.edges import adjacency
from latent_space.graph.known import KnownEdges
from latent_space.graph.walks import Ends
from latent_space.io.assets import Assets
from latent_space.model import LatentSpace
from oomkit.data.batching import within_budget
from oomkit.data.leaks import among

K = 10  # of Recall@k
_FROM_SPACE, _FROM_WALKS = 16, 64  # candidates, unless more links are asked for
_NODES_PER_BLOCK, _CANDIDATES_PER_BLOCK = 4096, 2**19
_MAX_VALIDATED, _MAX_TESTED = 2000, 50_000  # nodes whose lists are scored


class Candidates(NamedTuple):
    """What is known of some nodes' candidates. All are [nodes, candidates]."""

    ends: Ends
    distances: np.ndarray
    degrees: np.ndarray
    biases: np.ndarray  # the candidate's own

    def take(self, rows: np.ndarray) -> "Candidates":
        ends, *others = self
        return Candidates(Ends(*(part[rows] for part in ends)), *(part[rows] for part in others))


class LinkFinder:
    """Finds candidates in the space and by short walks over the known edges, and ranks them by their probability."""

    def __init__(self, model: LatentSpace, known: KnownEdges) -> None:
        self.walks = known.walks
        self.positions = np.nan_to_num(model.positions.detach().cpu().numpy()).astype(np.float32)
        self.bias = float(model.bias.detach())
        self.node_bias = np.zeros(len(self.positions), np.float32)
        if model.node_bias is not None:
            self.node_bias = model.node_bias.detach().cpu().numpy()
        # A tree cannot split points that coincide, and would search through all of them.
        self.tree = KDTree(self.positions + 1e-7 * np.random.default_rng(0).random(self.positions.shape))

    def rank(self, nodes: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores and the targets of each node's best new edges, both [nodes, k]."""
        k = min(k, len(self.positions))
        candidates = self.candidates(nodes, k)
        return best_of(self.scores(nodes, candidates), candidates.ends.targets, k)

    def scores(self, nodes: np.ndarray, candidates: Candidates) -> np.ndarray:
        return expit(self.bias + self.node_bias[nodes, None] + candidates.biases - candidates.distances.astype(float))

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
        found = np.full((len(nodes), count), -1)
        rounded_degrees = 2 ** np.ceil(np.log2(self.walks.degrees[nodes] + 1)).astype(int)
        needed = np.minimum(count + 1 + rounded_degrees, len(self.positions))
        for size in np.unique(needed):
            rows = np.flatnonzero(needed == size)
            near = self.tree.query(self.positions[nodes[rows]], int(size))[1].reshape(len(rows), size)
            is_new = ~are_edges(self.walks.graph, nodes[rows], near) & (near != nodes[rows, None])
            first = np.argsort(~is_new, kind="stable")[:, :count]
            found[rows, : first.shape[1]] = np.take_along_axis(np.where(is_new, near, -1), first, 1)
        return found

    def by_walks(self, nodes: np.ndarray, k: int) -> np.ndarray:
        """Return the lists of the baseline, which knows nothing of the space."""
        ends = self.walks.ends(nodes, k, np.zeros((len(nodes), 0)))
        return best_of(ends.chances, ends.targets, k)[1]


class HeldOutLinks(NamedTuple):
    """The nodes whose lists are scored, with their held-out edges."""

    nodes: np.ndarray
    wanted: np.ndarray  # [nodes], how many each has. An edge to an unknown node is among them, as a miss
    graph: csr_array

    @classmethod
    def of(cls, edges: np.ndarray, assets: Assets, is_test: bool) -> "HeldOutLinks":
        """Take an even sample of the nodes that have any of these edges."""
        count = len(assets.nodes)
        wanted = np.bincount(edges[edges >= 0], minlength=count)
        nodes = np.flatnonzero(wanted) if assets.lists_all_edges else wanted[:0]
        most = _MAX_TESTED if is_test else _MAX_VALIDATED
        nodes = nodes[:: max(-(-len(nodes) // most), 1)]
        return cls(nodes, wanted[nodes], adjacency(edges[:, (edges >= 0).all(axis=0)], count))

    def hits(self, targets: np.ndarray) -> np.ndarray:
        return are_edges(self.graph, self.nodes, targets)


def recall_scores(finder: LinkFinder, held_out: HeldOutLinks, lists: np.ndarray | None = None) -> dict[str, float]:
    """Return the Recall@10 of these `lists`, or else of the finder's own, beside that of short walks."""
    nodes = held_out.nodes
    if not len(nodes):
        return {f"recall@{K}": math.nan, f"walks_recall@{K}": math.nan}
    if lists is None:
        lists = np.concatenate([finder.rank(nodes[block], K)[1] for block in finder.blocks(nodes, K)])
    compared = {f"recall@{K}": lists, f"walks_recall@{K}": finder.by_walks(nodes, K)}
    return {name: np.mean(held_out.hits(targets).sum(axis=1) / held_out.wanted) for name, targets in compared.items()}


def best_of(scores: np.ndarray, targets: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    order = np.argsort(np.where(targets >= 0, -scores, np.inf), kind="stable")[:, :k]
    return np.take_along_axis(scores, order, 1), np.take_along_axis(targets, order, 1)


def are_edges(graph: csr_array, nodes: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Tell for each node's [nodes, any] targets whether the graph has that edge. -1 is no target."""
    own = graph[nodes].tocoo()
    width = graph.shape[1] + 1
    keys = np.arange(len(nodes))[:, None] * width + targets
    return among(keys, np.sort(own.row.astype(np.int64) * width + own.col))
