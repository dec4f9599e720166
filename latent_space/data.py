"""From a graph's file, or the generator, to samples of edges and pairs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa

from latent_space.edges import Weights, components, keys_of, non_edges, pairs_of, removable
from latent_space.io.files import read_listing
from latent_space.io.generate import generate_pairs
from latent_space.io.listing import Listing
from latent_space.io.tables import WeightColumn
from latent_space.samples import STEPS_PER_EPOCH, Edges, KnownEdges, Links
from oomkit.data import DataModule, Parts
from oomkit.data.batching import Loader
from oomkit.data.fingerprint import Content
from oomkit.data.ids import lookup, numbered, vocabulary
from oomkit.data.leaks import among, distinct, keys_of_pairs
from oomkit.data.module import PathArgument
from oomkit.support.messages import InputError, log, quoted

_MIN_BATCH = 65_536  # edges, unless the graph has fewer
_MAX_HELD_OUT = 50_000


@dataclass(frozen=True)
class Assets:
    """What a graph's model knows of its data."""

    nodes: pa.Array  # their names
    edges: int  # how many, in training and validation together
    pairs: np.ndarray  # [2, edges]
    weights: np.ndarray | None = None  # [edges], if the graph has any

    def known(self) -> KnownEdges:
        return KnownEdges(self.pairs, len(self.nodes), self.weights)


@dataclass(frozen=True)
class EdgeRows:
    """Distinct edges between two different nodes."""

    names: pa.Array  # of the nodes
    keys: np.ndarray  # [edges], sorted, as `keys_of` gives them for so many nodes
    non_edges: np.ndarray | None = None  # the keys of those that a test lists

    @property
    def pairs(self) -> np.ndarray:
        return pairs_of(self.keys, len(self.names))

    def take(self, indices: np.ndarray) -> "EdgeRows":
        return replace(self, keys=self.keys[indices])


class Graph(DataModule[EdgeRows]):
    """Reads an undirected graph, or generates one, and serves samples of its edges and pairs."""

    assets_type = Assets
    usual_val_fraction, usual_min_val = 0.05, 100
    assets: Assets
    earlier: Assets | None

    def __init__(
        self,
        *args: Any,
        test_negatives: PathArgument = None,
        weights: str | int | None = None,
        keep_earlier: bool = True,
        group_size: int = 1024,
        exact: bool = False,
        walk: float = 0.0,
        batch_size: int | None = None,
        val_batch_size: int = 65_536,
        **settings: Any,
    ) -> None:
        super().__init__(*args, batch_size=batch_size or 0, val_batch_size=val_batch_size, **settings)
        if test_negatives is not None and not self.test:
            raise InputError("data.test_negatives are the non-edges that go with data.test. Set that too.")
        self.test_negatives = self.path_of(test_negatives)
        if weights is not None and not self.train:
            raise InputError("data.weights names a column of data.train. Set that too.")
        self.weights, self.keep_earlier = weights, keep_earlier
        self._edge_weights = Weights()
        self.group_size, self.exact, self.walk = group_size, exact, walk

    @property
    def earlier_nodes(self) -> int:
        """Count the nodes that `init_from` has positions for."""
        return len(self.earlier.nodes) if self.earlier else 0

    def load_training(self) -> tuple[EdgeRows, EdgeRows | None]:
        """Read the files together, since they share one numbering of the nodes."""
        listings = [self._listing(self.train, weighted=True) if self.train else self._generated_listing()]
        if self.val:
            listings.append(self._listing(self.val))
        names = vocabulary(self.earlier and self.earlier.nodes, *(listing.names for listing in listings))
        train, *given = (EdgeRows(names, _edge_keys(listing, names)) for listing in listings)
        if not len(train.keys):
            raise InputError(f"{self.train} has no edge between two different nodes. Is it the right file?")
        loops = int(np.equal(*listings[0].pairs).sum())
        repeats = listings[0].pairs.shape[1] - loops - len(train.keys)
        text = "Dropped %s self-loops and merged %s repeats (a b and b a are one edge)."
        log.info(text, f"{loops:,}", f"{repeats:,}")
        self._edge_weights = self._gathered_weights(listings, names)
        return train, given[0] if given else None

    def load_rows(self, path: Path, split: str) -> EdgeRows:
        """Read a test, with any non-edges that are given for it. It may name new nodes."""
        edges = self._listing(path, held_out=True)
        others = (
            read_listing(self.test_negatives, self.reading, held_out=True) if self.test_negatives else edges.non_edges
        )
        names = vocabulary(self.assets.nodes, edges.names, others and others.names)
        keys, other_keys = _edge_keys(edges, names), _edge_keys(others, names) if others else None
        if not len(keys) or (other_keys is not None and not len(other_keys)):
            raise InputError(f"{path} or data.test_negatives has no pair of two different nodes.")
        return EdgeRows(names, keys, other_keys)

    def _listing(self, path: Path, weighted: bool = False, held_out: bool = False) -> Listing:
        """Read a file with its weights, which it may lack unless it is `weighted`."""
        weights = None if self.weights is None else WeightColumn(self.weights, required=weighted)
        return read_listing(path, self.reading, held_out, weights)

    def _generated_listing(self) -> Listing:
        sizes = {"nodes": 1000, "degree": 10} | self.generated
        return Listing(numbered("n", sizes["nodes"]), generate_pairs(**sizes, seed=self.seed))

    def _gathered_weights(self, listings: list[Listing], names: pa.Array) -> Weights:
        """Gather the weights of these files, and those of the earlier run's edges that they do not list again."""
        weights = Weights()
        for listing in (listing for listing in listings if listing.weights is not None):
            pairs = lookup(listing.names, names)[listing.pairs]
            weights = weights.over(Weights.summed(keys_of(pairs, len(names)), listing.weights))
        if self.earlier and self.keep_earlier and self.earlier.weights is not None:
            return weights.over(Weights.summed(keys_of(self.earlier.pairs, len(names)), self.earlier.weights))
        return weights

    def row_keys(self, rows: EdgeRows) -> np.ndarray:
        return keys_of_pairs(*rows.pairs)[:, None]

    def with_earlier(self, rows: EdgeRows) -> EdgeRows:
        """Add the earlier edges, since training pushes apart every pair that is not among its own."""
        if not self.earlier or not self.keep_earlier:
            return rows
        earlier, count = keys_of(self.earlier.pairs, len(rows.names)), self.earlier.edges
        if 2 * (len(rows.keys) + len(earlier)) < count:
            raise InputError(
                f"The earlier run has not kept its {count:,} edges, and training forgets those that it lacks. "
                "Put them in data.train too, or set data.keep_earlier=false."
            )
        log.info("Adding the earlier run's %s edges.", f"{len(earlier):,}")
        return replace(rows, keys=distinct(np.concatenate([rows.keys, earlier])))

    def hold_out(self, rows: EdgeRows, keys: np.ndarray, is_new: np.ndarray | None) -> np.ndarray:
        """Choose among the edges without which no component falls apart."""
        nodes, count = len(rows.names), len(keys)
        if is_new is not None:
            spare = np.flatnonzero(removable(rows.pairs, nodes, count, self.rng) & is_new)
            return np.sort(self.rng.permutation(spare)[: min(self.val_count(is_new.sum()), _MAX_HELD_OUT)])
        chosen = np.flatnonzero(removable(rows.pairs, nodes, min(self.val_count(count), _MAX_HELD_OUT), self.rng))
        if not len(chosen):
            log.warning("No edge can be held out without cutting the graph, so there is no validation.")
        return chosen

    def make_assets(self, parts: Parts[EdgeRows]) -> Assets:
        whole = replace(parts.train, keys=np.sort(np.concatenate([parts.train.keys, _validated_keys(parts)])))
        self.batch_size = self._batch_size(len(whole.keys))
        return Assets(whole.names, len(whole.keys), whole.pairs, self._edge_weights.of(whole.keys))

    def _batch_size(self, edges: int) -> int:
        # A step touches every node's position once, so the batch grows with the graph and an epoch stays linear.
        chosen = self.batch_size or max(_MIN_BATCH, -(-edges // STEPS_PER_EPOCH))
        return edges if self.exact else min(chosen, edges)

    def make_samples(self, rows: EdgeRows, split: str) -> Edges | Links:
        nodes = len(rows.names)
        if split == "test":
            return self._test_links(rows)
        if split == "train":
            return self._edges(KnownEdges(rows.pairs, nodes, self._edge_weights.of(rows.keys)))
        trained = cast(Edges, self.splits["train"]).known
        edges = rows.keys[~among(rows.keys, keys_of(trained.pairs, nodes))]  # no list names a known edge
        others = non_edges(keys_of(self.assets.pairs, nodes), nodes, max(len(edges), 1), self.rng)
        return Links(pairs_of(edges, nodes), others[:, : len(edges)], trained)

    def complete_splits(self, parts: Parts[EdgeRows]) -> None:
        if parts.val:
            self.splits["refit"] = self._edges(self.assets.known())

    def _edges(self, known: KnownEdges) -> Edges:
        return Edges(known, self.batch_size, known.nodes if self.exact else self.group_size, self.walk)

    def _test_links(self, rows: EdgeRows) -> Links:
        """Set a test's edges against its own non-edges, or against as many that are drawn from the seed alone."""
        graph, nodes = self.assets.known(), len(rows.names)
        if not len(rows.keys):
            return Links(rows.pairs, rows.pairs, graph)
        true = distinct(np.concatenate([keys_of(graph.pairs, nodes), rows.keys]))
        given = rows.non_edges
        if given is not None and self.prevent_leaks and (wrong := among(given, true)).any():
            log.warning("%d of the test's non-edges are edges in the other files, and are left out.", wrong.sum())
            given = given[~wrong]
        if given is not None and len(given):
            others = pairs_of(given, nodes)
        else:
            others = non_edges(true, nodes, len(rows.keys), np.random.default_rng(self.seed))
        if unknown := nodes - graph.nodes:
            log.warning("%d test nodes were not in training. Their pairs score the graph's density.", unknown)
        links = Links(rows.pairs, others, graph)
        links.nodes, links.unknown_nodes = len(np.unique(links.pairs)), unknown
        links.pairs[links.pairs >= graph.nodes] = -1
        return links

    def fingerprinted(self, parts: Parts[EdgeRows]) -> Iterator[Content]:
        yield from (self.assets.nodes, parts.train.keys, _validated_keys(parts))
        if self.assets.weights is not None:
            yield self.assets.weights

    def describe(self, parts: Parts[EdgeRows]) -> None:
        names, pairs = self.assets.nodes, self.assets.pairs
        self.counts = {"nodes": len(names), "edges": self.assets.edges}
        sizes = np.bincount(components(pairs, len(names)))
        log.info(
            "%s nodes and %s edges, in %s: the largest has %s nodes, and %s nodes are isolated.",
            f"{len(names):,}",
            f"{self.assets.edges:,}",
            "1 component" if len(sizes) == 1 else f"{len(sizes):,} components",
            f"{sizes.max():,}",
            f"{np.sum(sizes == 1):,}",
        )
        shown = pairs[:, :: -(-self.assets.edges // 3)].T
        self.examples = [f"an edge between {quoted(names[one])} and {quoted(names[other])}" for one, other in shown]

    def count_test(self, rows: EdgeRows, samples: Links) -> dict[str, int]:
        return {
            "nodes": samples.nodes,
            "edges": len(rows.keys),
            "non_edges": len(samples) - len(rows.keys),
            "unknown_nodes": samples.unknown_nodes,
        }

    def known_ids(self, rows: EdgeRows) -> dict[str, np.ndarray]:
        return {"nodes": distinct(rows.pairs) < self.earlier_nodes}

    def train_dataloader(self) -> Loader:
        edges = self.splits[self.training_split]
        if isinstance(edges, Edges):  # a plan tries other batch sizes, and the sampled pairs grow with them
            edges.batch_size = self.batch_size
        return super().train_dataloader()


def _validated_keys(parts: Parts[EdgeRows]) -> np.ndarray:
    """Return the keys of the validation edges that training lacks."""
    if parts.val is None:
        return parts.train.keys[:0]
    return parts.val.keys[~among(parts.val.keys, parts.train.keys)]


def _edge_keys(listing: Listing, names: pa.Array) -> np.ndarray:
    pairs = lookup(listing.names, names)[listing.pairs]
    return distinct(keys_of(pairs, len(names))[pairs[0] != pairs[1]])
