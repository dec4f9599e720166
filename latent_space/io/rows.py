"""A graph's edges in one numbering of the nodes, with their weights."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from latent_space.graph.edges import Weights, components, keys_of, pairs_of
from latent_space.io.assets import Assets
from latent_space.io.listing import Listing
from oomkit.data.ids import lookup
from oomkit.data.leaks import distinct
from oomkit.support.messages import log


@dataclass(frozen=True)
class EdgeRows:
    """Distinct edges between two different nodes."""

    names: pa.Array  # of the nodes
    keys: np.ndarray  # [edges], sorted, as `keys_of` gives them for so many nodes
    non_edges: np.ndarray | None = None  # the keys of those that a test lists

    @classmethod
    def of(cls, listing: Listing, names: pa.Array) -> "EdgeRows":
        """Drop a file's self-loops and merge its repeats. All of its nodes are among `names`."""
        pairs = lookup(listing.names, names)[listing.pairs]
        return cls(names, distinct(keys_of(pairs, len(names))[pairs[0] != pairs[1]]))

    @property
    def pairs(self) -> np.ndarray:
        return pairs_of(self.keys, len(self.names))

    def take(self, indices: np.ndarray) -> "EdgeRows":
        return replace(self, keys=self.keys[indices])


def gathered_weights(listings: list[Listing], names: pa.Array, earlier: Assets | None) -> Weights:
    """Gather the weights of these files, and those of the earlier run's edges that they do not list again."""
    weights = Weights()
    for listing in listings:
        if listing.weights is not None:
            pairs = lookup(listing.names, names)[listing.pairs]
            weights = weights.over(Weights.summed(keys_of(pairs, len(names)), listing.weights))
    if earlier and earlier.weights is not None:
        weights = weights.over(Weights.summed(keys_of(earlier.pairs, len(names)), earlier.weights))
    return weights


def log_merges(listing: Listing, rows: EdgeRows) -> None:
    loops = int(np.equal(*listing.pairs).sum())
    repeats = listing.pairs.shape[1] - loops - len(rows.keys)
    log.info("Dropped %s self-loops and merged %s repeats (a b and b a are one edge).", f"{loops:,}", f"{repeats:,}")


def log_components(assets: Assets) -> None:
    sizes = np.bincount(components(assets.pairs, len(assets.nodes)))
    log.info(
        "%s nodes and %s edges, in %s: the largest has %s nodes, and %s nodes are isolated.",
        f"{len(assets.nodes):,}",
        f"{assets.edges:,}",
        "1 component" if len(sizes) == 1 else f"{len(sizes):,} components",
        f"{sizes.max():,}",
        f"{np.sum(sizes == 1):,}",
    )
