"""Held-out edges as samples, each set against a non-edge."""

import numpy as np
import torch
from torch import Tensor

from latent_space.graph.edges import keys_of, non_edges, pairs_of
from latent_space.graph.known import KnownEdges
from latent_space.io.assets import Assets
from latent_space.io.rows import EdgeRows
from oomkit.data import Samples
from oomkit.data.leaks import among, distinct
from oomkit.support.messages import log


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


def links_of_validation(rows: EdgeRows, trained: KnownEdges, assets: Assets, rng: np.random.Generator) -> Links:
    nodes = len(rows.names)
    edges = rows.keys[~among(rows.keys, keys_of(trained.pairs, nodes))]  # no list names a known edge
    others = non_edges(keys_of(assets.pairs, nodes), nodes, max(len(edges), 1), rng)
    return Links(pairs_of(edges, nodes), others[:, : len(edges)], trained)


def links_of_test(rows: EdgeRows, graph: KnownEdges, prevent_leaks: bool, seed: int) -> Links:
    """Set a test's edges against its own non-edges, or against as many that are drawn from the seed alone."""
    if not len(rows.keys):
        return Links(rows.pairs, rows.pairs, graph)
    nodes = len(rows.names)
    true = distinct(np.concatenate([keys_of(graph.pairs, nodes), rows.keys]))
    given = rows.keys[:0] if rows.non_edges is None else rows.non_edges
    wrong = among(given, true)
    if prevent_leaks and wrong.any():
        log.warning("%d of the test's non-edges are edges in the other files, and are left out.", wrong.sum())
        given = given[~wrong]
    if len(given):
        others = pairs_of(given, nodes)
    else:
        others = non_edges(true, nodes, len(rows.keys), np.random.default_rng(seed))

    links = Links(rows.pairs, others, graph)
    links.nodes = len(np.unique(links.pairs))
    links.unknown_nodes = nodes - graph.nodes
    if links.unknown_nodes:
        log.warning("%d test nodes were not in training. Their pairs score the graph's density.", links.unknown_nodes)
    links.pairs[links.pairs >= graph.nodes] = -1
    return links
