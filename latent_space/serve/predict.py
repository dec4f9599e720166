"""What a trained model answers, and the picture of its results for the report."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from latent_space.data import Graph
from latent_space.io.tables import ROLES
from latent_space.model import LatentSpace
from latent_space.samples import KnownEdges
from latent_space.serve.links import LinkFinder
from latent_space.serve.picture import picture
from latent_space.tuned import LinkScorer
from oomkit.data.columns import Columns, Role
from oomkit.data.ids import lookup, vocabulary
from oomkit.data.reader import ReadOptions, Source
from oomkit.data.writer import vector_column
from oomkit.support.messages import InputError, examples, log
from oomkit.training import Task

_ROWS_PER_BLOCK = 2**18
_NODE = Role("node", "id name vertex source")
_OTHER_END = replace(ROLES[1], optional=True)


class ScoringPairs(Task):
    """The half of `LinkPredictor` that serves the probabilities of edges and the positions of nodes."""

    model: LatentSpace
    nodes: pa.Array
    edges: int
    known: KnownEdges
    scorer: LinkScorer | None

    @property
    def has_its_edges(self) -> bool:
        """Tell whether the run has kept its edges, which an old one may not have."""
        return self.known.pairs.shape[1] == self.edges

    def _density(self, edges: int) -> float:
        return edges / math.comb(len(self.nodes), 2)

    def probabilities(self, pairs: Tensor) -> Tensor:
        """Score pairs in float64, where far ones do not round to 0.

        One with an unknown node gets the graph's density.
        """
        known = self.model(pairs.clamp(min=0)).cpu().double().sigmoid()
        return known.where((pairs >= 0).all(dim=0).cpu(), self._density(self.edges))

    def predictions(
        self,
        input: Source | None,
        export: str | None = None,
        columns: Columns | None = None,
        encoding: str | None = None,
        header: bool | None = None,
        skip_bad: bool = False,
        k: int | None = None,
    ) -> Iterator[pa.Table]:
        """Yield the edge probability of each pair. Without an input, the position of every node.

        With `export` or `k` the input is nodes. Each gets its position, or its k likeliest new edges.
        """
        reading = self.reading(columns, encoding, header, skip_bad)
        if k is not None:
            if export or k < 1:
                raise InputError("k= must be at least 1, and does not go with export=.")
            yield from self._new_links(self.nodes if input is None else self._read_nodes(input, reading), k)
            return
        if input is None or export:
            names = self.nodes if input is None else self._read_nodes(input, reading, ends=True)
            positions = self.model.positions.detach().cpu().numpy()[lookup(names, self.nodes)]
            yield pa.table({"node": names, "position": vector_column(positions)})
            return
        table = reading.table(input, ROLES, self.nodes)
        ends = table.convert(lambda table: (table.ids("source"), table.ids("target")))
        pairs = np.stack([lookup(end, self.nodes) for end in ends]).astype(np.int64)
        if len(unknown := vocabulary(*(end.filter(numbers < 0) for end, numbers in zip(ends, pairs, strict=True)))):
            log.warning(
                "%d unknown node(s), whose pairs score the graph's density: %s", len(unknown), examples(unknown)
            )
        for start in range(0, len(ends[0]), _ROWS_PER_BLOCK):
            rows = slice(start, start + _ROWS_PER_BLOCK)
            scores = self.probabilities(torch.from_numpy(pairs[:, rows]).to(self.device))
            yield pa.table({"source": ends[0][rows], "target": ends[1][rows], "score": scores.numpy()})

    def _read_nodes(self, source: Source, reading: ReadOptions, ends: bool = False) -> pa.Array:
        """Read a list of nodes. With `ends`, a table of pairs stands for the nodes at both of their ends."""
        table = reading._replace(trained_columns=None).table(source, [_NODE, _OTHER_END][: 1 + ends], self.nodes)
        names = table.convert(lambda table: table.ids("node"))
        if "target" in table and (lookup(table.columns["target"], self.nodes) >= 0).any():
            names = vocabulary(names, table.columns["target"])
        if (is_unknown := lookup(names, self.nodes) < 0).all():
            raise InputError(f"The model knows none of these nodes: {examples(names)}.")
        if len(unknown := vocabulary(names.filter(is_unknown))):
            log.warning("%d unknown node(s), which get no rows: %s", len(unknown), examples(unknown))
        return names.filter(~is_unknown)

    def _new_links(self, names: pa.Array, k: int) -> Iterator[pa.Table]:
        if not self.has_its_edges:
            raise InputError("This run has not kept its edges, so it cannot tell new ones. Train on with init_from=.")
        finder, nodes = LinkFinder(self.model, self.scorer, self.known.walks), lookup(names, self.nodes)
        for block in finder.blocks(nodes, k):
            scores, targets = finder.rank(nodes[block], k)
            rows, ranks = np.nonzero(targets >= 0)
            columns = names[block].take(rows), ranks + 1, self.nodes.take(targets[rows, ranks]), scores[rows, ranks]
            yield pa.table(dict(zip(("node", "rank", "target", "score"), columns, strict=True)))

    def results_html(self, data: Graph) -> str:
        return picture(self.nodes, self.model.positions.detach().cpu().numpy(), self.known.pairs)
