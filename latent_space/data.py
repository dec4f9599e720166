"""The batches that the model trains on, and the datamodule that makes them from a graph's file.

The original took all pairs of nodes in every step. Here a step takes some edges, and the pairs within a few groups.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from latent_space.fix import Sample, draw_groups
from latent_space.graph.edges import Weights, keys_of, removable
from latent_space.graph.known import KnownEdges
from latent_space.io.assets import Assets
from latent_space.io.files import read_listing
from latent_space.io.generate import generate_pairs
from latent_space.io.held_out import Links, links_of_test, links_of_validation
from latent_space.io.listing import Listing
from latent_space.io.rows import EdgeRows, gathered_weights, log_components, log_merges
from latent_space.io.tables import WeightColumn
from oomkit.data import DataModule, Parts, Samples
from oomkit.data.batching import Loader
from oomkit.data.fingerprint import Content
from oomkit.data.ids import numbered, vocabulary
from oomkit.data.leaks import among, distinct, keys_of_pairs
from oomkit.data.module import PathArgument
from oomkit.support.messages import InputError, log, quoted

_STEPS_PER_EPOCH = 32
_MIN_BATCH = 65_536  # edges, unless the graph has fewer
_MAX_HELD_OUT = 50_000


@dataclass
class Edges(Samples):
    """Training samples. An epoch is a pass over the edges, or several if that would be only a few steps."""

    known: KnownEdges
    batch_size: int
    group_size: int

    def __len__(self) -> int:
        count = self.known.pairs.shape[1]
        if self.batch_size >= count:
            return _STEPS_PER_EPOCH * self.batch_size
        return count * max(_STEPS_PER_EPOCH * self.batch_size // count, 1)

    def collate(self, indices: np.ndarray, rng: np.random.Generator) -> Sample:
        """Return the batch that `LinkPredictor.training_step` gets: these edges, and about as many nodes in groups."""
        count = self.known.pairs.shape[1]
        chosen = slice(None) if len(indices) >= count else np.sort(indices % count)
        edges = self.known.pairs[:, chosen]
        stand_ins = self.stand_ins(edges, rng)

        def choose(nodes: int, members: int) -> Tensor:
            return torch.from_numpy(rng.choice(nodes, members, replace=False))

        shares = self.known.shares
        return Sample(
            edges=torch.from_numpy(edges.astype(np.int64, order="C")),
            groups=draw_groups(self.known.nodes, self.batch_size, self.group_size, choose),
            total_edges=count,
            weights=None if shares is None else torch.from_numpy(shares[chosen]),
            stand_ins=stand_ins,
        )

    def stand_ins(self, edges: np.ndarray, rng: np.random.Generator) -> Tensor | None:
        """Return other pairs to pull together in place of these edges. There are none here: see tuned/data.py."""
        return None


class Graph(DataModule[EdgeRows]):
    """Reads an undirected graph, or generates one, and serves samples of its edges and pairs.

    Args:
        *files: `train`, `val` and `test`, as for any `DataModule`.
        test_negatives: the non-edges that go with `test`. Without them, some are drawn.
        weights: the column of an edge's weight.
        keep_earlier: whether fine-tuning trains on the earlier run's edges too.
        group_size: nodes are sampled in groups of this size, and all pairs within a group count.
        exact: whether every step takes all edges and all pairs.
        batch_size: edges in a step. By default it grows with the graph.
        val_batch_size: pairs that are scored at once.
        **settings: those of any `DataModule`.
    """

    assets_type = Assets
    usual_val_fraction = 0.05
    usual_min_val = 100
    assets: Assets
    earlier: Assets | None

    def __init__(
        self,
        *files: Any,
        test_negatives: PathArgument = None,
        weights: str | int | None = None,
        keep_earlier: bool = True,
        group_size: int = 1024,
        exact: bool = False,
        batch_size: int | None = None,
        val_batch_size: int = 65_536,
        **settings: Any,
    ) -> None:
        super().__init__(*files, batch_size=batch_size or 0, val_batch_size=val_batch_size, **settings)
        if test_negatives is not None and not self.test:
            raise InputError("data.test_negatives are the non-edges that go with data.test. Set that too.")
        if weights is not None and not self.train:
            raise InputError("data.weights names a column of data.train. Set that too.")
        self.test_negatives = self.path_of(test_negatives)
        self.weights = weights
        self.keep_earlier = keep_earlier
        self.group_size = group_size
        self.exact = exact
        self._edge_weights = Weights()

    @property
    def training_edges(self) -> np.ndarray:
        return cast(Edges, self.splits["train"]).known.pairs  # [2, edges]

    @property
    def earlier_nodes(self) -> int:
        """Count the nodes that `init_from` has positions for."""
        return len(self.earlier.nodes) if self.earlier else 0

    # Reading.

    def load_training(self) -> tuple[EdgeRows, EdgeRows | None]:
        """Read the files together, since they share one numbering of the nodes."""
        listings = [self._listing(self.train, weighted=True) if self.train else self._generated_listing()]
        if self.val:
            listings.append(self._listing(self.val))
        names = vocabulary(self.earlier and self.earlier.nodes, *(listing.names for listing in listings))
        train, *given_val = (EdgeRows.of(listing, names) for listing in listings)
        if not len(train.keys):
            raise InputError(f"{self.train} has no edge between two different nodes. Is it the right file?")
        log_merges(listings[0], train)
        self._edge_weights = gathered_weights(listings, names, self.earlier if self.keep_earlier else None)
        return train, given_val[0] if given_val else None

    def load_rows(self, path: Path, split: str) -> EdgeRows:
        """Read a test, with any non-edges that are given for it. It may name new nodes."""
        edges = self._listing(path, held_out=True)
        others = edges.non_edges
        if self.test_negatives:
            others = read_listing(self.test_negatives, self.reading, held_out=True)
        names = vocabulary(self.assets.nodes, edges.names, others and others.names)
        keys = EdgeRows.of(edges, names).keys
        other_keys = EdgeRows.of(others, names).keys if others else None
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

    # Splitting.

    def row_keys(self, rows: EdgeRows) -> np.ndarray:
        return keys_of_pairs(*rows.pairs)[:, None]

    def with_earlier(self, rows: EdgeRows) -> EdgeRows:
        """Add the earlier edges, since training pushes apart every pair that is not among its own."""
        if not self.earlier or not self.keep_earlier:
            return rows
        earlier = keys_of(self.earlier.pairs, len(rows.names))
        if 2 * (len(rows.keys) + len(earlier)) < self.earlier.edges:
            raise InputError(
                f"The earlier run has not kept its {self.earlier.edges:,} edges, and training forgets those that it "
                "lacks. Put them in data.train too, or set data.keep_earlier=false."
            )
        log.info("Adding the earlier run's %s edges.", f"{len(earlier):,}")
        return replace(rows, keys=distinct(np.concatenate([rows.keys, earlier])))

    def hold_out(self, rows: EdgeRows, keys: np.ndarray, is_new: np.ndarray | None) -> np.ndarray:
        """Choose among the edges without which no component falls apart."""
        nodes = len(rows.names)
        if is_new is not None:
            spare = np.flatnonzero(removable(rows.pairs, nodes, len(keys), self.rng) & is_new)
            return np.sort(self.rng.permutation(spare)[: min(self.val_count(is_new.sum()), _MAX_HELD_OUT)])
        chosen = np.flatnonzero(removable(rows.pairs, nodes, min(self.val_count(len(keys)), _MAX_HELD_OUT), self.rng))
        if not len(chosen):
            log.warning("No edge can be held out without cutting the graph, so there is no validation.")
        return chosen

    # What the model knows, and its samples.

    def make_assets(self, parts: Parts[EdgeRows]) -> Assets:
        whole = replace(parts.train, keys=np.sort(np.concatenate([parts.train.keys, _validated_keys(parts)])))
        self.batch_size = self._batch_size(len(whole.keys))
        return Assets(whole.names, len(whole.keys), whole.pairs, self._edge_weights.of(whole.keys))

    def _batch_size(self, edges: int) -> int:
        # A step touches every node's position once, so the batch grows with the graph and an epoch stays linear.
        chosen = self.batch_size or max(_MIN_BATCH, -(-edges // _STEPS_PER_EPOCH))
        return edges if self.exact else min(chosen, edges)

    def make_samples(self, rows: EdgeRows, split: str) -> Edges | Links:
        if split == "test":
            return links_of_test(rows, self.assets.known(), self.prevent_leaks, self.seed)
        if split == "val":
            return links_of_validation(rows, cast(Edges, self.splits["train"]).known, self.assets, self.rng)
        return self.edge_samples(KnownEdges(rows.pairs, len(rows.names), self._edge_weights.of(rows.keys)))

    def complete_splits(self, parts: Parts[EdgeRows]) -> None:
        if parts.val:
            self.splits["refit"] = self.edge_samples(self.assets.known())

    def edge_samples(self, known: KnownEdges) -> Edges:
        return Edges(known, self.batch_size, known.nodes if self.exact else self.group_size)

    def train_dataloader(self) -> Loader:
        edges = self.splits[self.training_split]
        if isinstance(edges, Edges):  # a plan tries other batch sizes, and the sampled pairs grow with them
            edges.batch_size = self.batch_size
        return super().train_dataloader()

    # What a run stores and says of its data.

    def fingerprinted(self, parts: Parts[EdgeRows]) -> Iterator[Content]:
        yield from (self.assets.nodes, parts.train.keys, _validated_keys(parts))
        if self.assets.weights is not None:
            yield self.assets.weights

    def describe(self, parts: Parts[EdgeRows]) -> None:
        names = self.assets.nodes
        self.counts = {"nodes": len(names), "edges": self.assets.edges}
        log_components(self.assets)
        shown = self.assets.pairs[:, :: -(-self.assets.edges // 3)].T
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


def _validated_keys(parts: Parts[EdgeRows]) -> np.ndarray:
    """Return the keys of the validation edges that training lacks."""
    if parts.val is None:
        return parts.train.keys[:0]
    return parts.val.keys[~among(parts.val.keys, parts.train.keys)]
