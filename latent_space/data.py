"""From a graph's file, or the generator, to samples of edges and pairs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from latent_space.edges import Weights, among, components, distinct, keys_of, non_edges, pairs_of, removable
from latent_space.io.files import read_listing
from latent_space.io.generate import generate_pairs
from latent_space.io.listing import Listing
from latent_space.io.tables import WeightColumn
from latent_space.samples import STEPS_PER_EPOCH, Edges, KnownEdges, Links
from oomkit.data import DataModule
from oomkit.data.batching import Loader
from oomkit.data.ids import lookup, numbered, vocabulary
from oomkit.data.module import PathArgument
from oomkit.support.messages import InputError, log, quoted

_MIN_BATCH = 65_536  # edges, unless the graph has fewer
_MAX_HELD_OUT = 50_000
_MIN_NEW_EDGES = 20  # that fine-tuning needs, to validate on those alone


@dataclass(frozen=True)
class Assets:
    """What a graph's model knows of its data."""

    nodes: pa.Array  # their names
    edges: int  # how many, in training and validation together
    pairs: np.ndarray  # [2, edges]
    weights: np.ndarray | None = None  # [edges], if the graph has any

    def known(self) -> KnownEdges:
        return KnownEdges(self.pairs, len(self.nodes), self.weights)


class Graph(DataModule):
    """Reads an undirected graph, or generates one, and serves samples of its edges and pairs."""

    assets_type = Assets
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
        val_fraction: float = 0.05,
        **settings: Any,
    ) -> None:
        super().__init__(
            *args, batch_size=batch_size or 0, val_batch_size=val_batch_size, val_fraction=val_fraction, **settings
        )
        if test_negatives is not None and not self.test:
            raise InputError("data.test_negatives are the non-edges that go with data.test. Set that too.")
        self.test_negatives = self.path_of(test_negatives)
        if weights is not None and not self.train:
            raise InputError("data.weights names a column of data.train. Set that too.")
        self.weights, self.keep_earlier = weights, keep_earlier
        self.earlier_nodes = 0  # that `init_from` has positions for
        self.group_size, self.exact, self.walk = group_size, exact, walk

    def read(self) -> None:
        rng = np.random.default_rng(self.seed)
        listings = [self._listing(self.train, weighted=True) if self.train else self._generate()]
        listings += [self._listing(self.val)] if self.val else []
        names = vocabulary(self.earlier and self.earlier.nodes, *(listing.names for listing in listings))
        nodes = len(names)
        train, *given = (_edge_keys(listing, names) for listing in listings)
        loops = int(np.equal(*listings[0].pairs).sum())
        repeats = listings[0].pairs.shape[1] - loops - len(train)
        weighted = self._weighted(listings, names)
        del listings
        train = self._with_earlier(train, nodes)
        if not len(train):
            raise InputError(f"{self.train} has no edge between two different nodes. Is it the right file?")
        sizes = np.bincount(components(pairs_of(train, nodes), nodes))
        log.info(
            "%s nodes and %s edges, after dropping %s self-loops and merging %s repeats (a b and b a are one edge). "
            "%s: the largest has %s nodes, and %s nodes are isolated.",
            *(f"{n:,}" for n in (nodes, len(train), loops, repeats)),
            "1 component" if len(sizes) == 1 else f"{len(sizes):,} components",
            *(f"{n:,}" for n in (sizes.max(), np.sum(sizes == 1))),
        )

        if given:
            val = given[0][~among(given[0], train)]
            if not len(val):
                raise InputError(
                    f"{self.val} has no edge between two different nodes that data.train lacks, so there is nothing "
                    "to validate on. Give new edges, or unset data.val."
                )
            self.unseen(among(given[0], train), self.val, "val")
            known = np.sort(np.concatenate([train, val]))
        else:
            count = min(max(round(len(train) * self.val_fraction), 1), _MAX_HELD_OUT)
            held_out = self._hold_out(train, nodes, count, rng)
            known, train, val = train, train[~held_out], train[held_out]
        self.batch_size = self._batch_size(len(known))
        early, whole = (KnownEdges(pairs_of(keys, nodes), nodes, weighted.of(keys)) for keys in (train, known))
        self.splits["train"] = self._edges(early)
        if len(val):
            self.splits["val"] = Links(pairs_of(val, nodes), non_edges(known, nodes, len(val), rng), early)
            self.splits["refit"] = self._edges(whole)
        else:
            log.warning("No edge can be held out without cutting the graph, so there is no validation.")
        if self.test:
            self.splits["test"] = self._read_test(self.test, names, whole, rng)
        self.assets = Assets(names, len(known), whole.pairs, whole.weights)
        self.remember(names, train, val, *([] if whole.weights is None else [whole.weights]))
        self.counts = {"nodes": nodes, "edges": len(known)}
        shown = pairs_of(known[:: -(-len(known) // 3)], nodes).T
        self.examples = [f"an edge between {quoted(names[one])} and {quoted(names[other])}" for one, other in shown]

    def held_out(self, path: Path) -> Links:
        links = self._read_test(path, self.assets.nodes, self.assets.known(), np.random.default_rng(self.seed))
        self.counts = {
            "nodes": links.nodes,
            "edges": int(links.is_edge.sum()),
            "non_edges": int(np.sum(~links.is_edge)),
        }
        self.counts["unknown_nodes"] = links.unknown_nodes
        return links

    def _listing(self, path: Path, weighted: bool = False, held_out: bool = False) -> Listing:
        """Read a file with its weights, which it may lack unless it is `weighted`."""
        weights = None if self.weights is None else WeightColumn(self.weights, required=weighted)
        return read_listing(path, self.reading, held_out, weights)

    def _weighted(self, listings: list[Listing], names: pa.Array) -> Weights:
        """Gather the weights of these files, and those of the earlier run's edges that they do not list again."""
        weights = Weights()
        for listing in (listing for listing in listings if listing.weights is not None):
            pairs = lookup(listing.names, names)[listing.pairs]
            weights = weights.over(Weights.summed(keys_of(pairs, len(names)), listing.weights))
        if self.earlier and self.keep_earlier and self.earlier.weights is not None:
            return weights.over(Weights.summed(keys_of(self.earlier.pairs, len(names)), self.earlier.weights))
        return weights

    def _with_earlier(self, keys: np.ndarray, nodes: int) -> np.ndarray:
        """Training pushes apart every pair that is not among its edges, so `init_from` must not lose the old ones."""
        self.earlier_nodes = len(self.earlier.nodes) if self.earlier else 0
        if not self.earlier or not self.keep_earlier:
            return keys
        earlier, count = keys_of(self.earlier.pairs, nodes), self.earlier.edges
        if 2 * (len(keys) + len(earlier)) < count:
            raise InputError(
                f"The earlier run has not kept its {count:,} edges, and training forgets those that it lacks. "
                "Put them in data.train too, or set data.keep_earlier=false."
            )
        log.info("Adding the earlier run's %s edges.", f"{len(earlier):,}")
        return distinct(np.concatenate([keys, earlier]))

    def _hold_out(self, keys: np.ndarray, nodes: int, count: int, rng: np.random.Generator) -> np.ndarray:
        """Choose the validation edges, among the new ones if that can be: inherited weights have seen the rest."""
        edges = pairs_of(keys, nodes)
        if self.earlier and self.prevent_leaks:
            is_new = ~among(keys, np.sort(keys_of(self.earlier.pairs, nodes)))
            spare = np.flatnonzero(removable(edges, nodes, len(keys), rng) & is_new)
            if len(spare) >= _MIN_NEW_EDGES:
                chosen = rng.permutation(spare)[: min(count, max(round(is_new.sum() * self.val_fraction), 1))]
                return np.isin(np.arange(len(keys)), chosen)
            log.warning("Too few edges are new, so validation is on edges that the earlier run trained on.")
        return removable(edges, nodes, count, rng)

    def train_dataloader(self) -> Loader:
        edges = self.splits[self.training_split]
        if isinstance(edges, Edges):  # a plan tries other batch sizes, and the sampled pairs grow with them
            edges.batch_size = self.batch_size
        return super().train_dataloader()

    def _generate(self) -> Listing:
        sizes = {"nodes": 1000, "degree": 10} | self.generated
        return Listing(numbered("n", sizes["nodes"]), generate_pairs(**sizes, seed=self.seed))

    def _batch_size(self, edges: int) -> int:
        # A step touches every node's position once, so the batch grows with the graph and an epoch stays linear.
        chosen = self.batch_size or max(_MIN_BATCH, -(-edges // STEPS_PER_EPOCH))
        return edges if self.exact else min(chosen, edges)

    def _edges(self, known: KnownEdges) -> Edges:
        return Edges(known, self.batch_size, known.nodes if self.exact else self.group_size, self.walk)

    def _read_test(self, path: Path, names: pa.Array, graph: KnownEdges, rng: np.random.Generator) -> Links:
        listings = [self._listing(path, held_out=True)]
        listings += [read_listing(self.test_negatives, self.reading, held_out=True)] if self.test_negatives else []
        if not self.test_negatives and listings[0].non_edges:
            listings.append(listings[0].non_edges)
        everyone = vocabulary(names, *(listing.names for listing in listings))
        nodes, trained = len(everyone), len(names)
        edges, *given = (_edge_keys(listing, everyone) for listing in listings)
        known = keys_of(graph.pairs, nodes)
        if not all(map(len, (edges, *given))):
            raise InputError(f"{path} or data.test_negatives has no pair of two different nodes.")
        true = distinct(np.concatenate([known, edges]))
        edges = edges[self.unseen(among(edges, known), path, "test")]
        if given and self.prevent_leaks and (wrong := among(given[0], true)).any():
            log.warning("%d of the test's non-edges are edges in the other files, and are left out.", wrong.sum())
            given = [given[0][~wrong]] * (not wrong.all())
        if not len(edges):
            return Links(pairs_of(edges, nodes), pairs_of(edges, nodes), graph)
        if nodes > trained:
            log.warning("%d test nodes were not in training. Their pairs score the graph's density.", nodes - trained)
        others = pairs_of(given[0], nodes) if given else non_edges(true, nodes, len(edges), rng)
        links = Links(pairs_of(edges, nodes), others, graph)
        links.nodes, links.unknown_nodes = len(np.unique(links.pairs)), nodes - trained
        links.pairs[links.pairs >= trained] = -1
        return links


def _edge_keys(listing: Listing, names: pa.Array) -> np.ndarray:
    pairs = lookup(listing.names, names)[listing.pairs]
    return distinct(keys_of(pairs, len(names))[pairs[0] != pairs[1]])
