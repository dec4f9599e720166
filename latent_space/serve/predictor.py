"""What a trained graph model answers: the probabilities of edges, a node's next links, and its position."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch

from latent_space.io.assets import Assets
from latent_space.io.tables import ROLES
from latent_space.model import LatentSpace
from latent_space.scoring.links import LinkFinder
from latent_space.scoring.pairs import probabilities
from latent_space.tuned.scorer import LinkScorer, RerankingFinder
from oomkit import serving
from oomkit.data.columns import Role
from oomkit.data.damage import NoTable
from oomkit.data.ids import as_meant, lookup, vocabulary
from oomkit.data.reader import ReadOptions, Source
from oomkit.data.writer import ranked_table, vector_column
from oomkit.support.messages import InputError, examples, log

_ROWS_PER_BLOCK = 2**18
_NODE = Role("node", "id name vertex source")
_OTHER_END = replace(ROLES[1], optional=True)


class Predictor(serving.Predictor):
    """Serves the positions of a graph's nodes.

    Args:
        model: the trained positions and biases.
        assets: the nodes' names, and the edges that are known.
        scorer: the tuned ranking of new links. Without one they are ranked by their probability.
    """

    assets_type = Assets
    model: LatentSpace
    assets: Assets

    def __init__(self, model: LatentSpace, assets: Assets, scorer: LinkScorer | None = None) -> None:
        super().__init__(model, assets)
        self.scorer = scorer
        self.known = assets.known()

    @classmethod
    def of(cls, task: Any) -> Self:
        return cls(task.model, task.assets, getattr(task, "scorer", None))

    @classmethod
    def untrained(cls, assets: Assets, model: Callable[..., Any], settings: Mapping[str, Any]) -> Self:
        return cls(model(len(assets.nodes)), assets, LinkScorer() if settings.get("rerank") else None)

    # The questions.

    def score_pairs(self, sources: pa.Array, targets: pa.Array) -> Iterator[pa.Table]:
        """Yield each pair's probability of an edge."""
        nodes = self.assets.nodes
        sources, targets = as_meant(sources, nodes), as_meant(targets, nodes)
        pairs = np.stack([lookup(sources, nodes), lookup(targets, nodes)]).astype(np.int64)
        unknown = vocabulary(sources.filter(pairs[0] < 0), targets.filter(pairs[1] < 0))
        if len(unknown):
            text = "%d unknown node(s), whose pairs score the graph's density: %s"
            log.warning(text, len(unknown), examples(unknown))
        for start in range(0, len(sources), _ROWS_PER_BLOCK):
            rows = slice(start, start + _ROWS_PER_BLOCK)
            scores = probabilities(self.model, torch.from_numpy(pairs[:, rows]).to(self.device), self.assets.density)
            yield pa.table({"source": sources[rows], "target": targets[rows], "score": scores.numpy()})

    def new_links(self, names: pa.Array, k: int) -> Iterator[pa.Table]:
        """Yield each node's k likeliest new edges."""
        if not self.assets.lists_all_edges:
            raise InputError("This run has not kept its edges, so it cannot tell new ones. Train on with init_from=.")
        finder = (
            RerankingFinder(self.model, self.known, self.scorer) if self.scorer else LinkFinder(self.model, self.known)
        )
        nodes = lookup(names, self.assets.nodes)
        for block in finder.blocks(nodes, k):
            scores, targets = finder.rank(nodes[block], k)
            yield ranked_table(names[block], scores, targets, self.assets.nodes, ["node", "rank", "target", "score"])

    def positions(self, names: pa.Array) -> pa.Table:
        positions = self.model.positions.detach().cpu().numpy()[lookup(names, self.assets.nodes)]
        return pa.table({"node": names, "position": vector_column(positions)})

    # From a request to its question.

    def predictions(
        self, input: Source | None, reading: ReadOptions, export: str | None = None, k: int | None = None
    ) -> Iterator[pa.Table]:
        """Score the input's pairs. With `k` or `export` the input is nodes, and without an input all are taken."""
        if k and export:
            raise InputError("k= does not go with export=.")
        if k:
            yield from self.new_links(self._read_nodes(input, reading, [_NODE]), k)
        elif export or input is None:
            yield self.positions(self._read_nodes(input, reading, [_NODE, _OTHER_END]))
        else:
            try:
                table = reading.table(input, ROLES, self.assets.nodes)
            except NoTable as error:
                raise InputError(f"{error} For a list of nodes, add k= for their links or export=vectors.") from None
            yield from self.score_pairs(*table.convert(lambda table: (table.ids("source"), table.ids("target"))))

    def _read_nodes(self, source: Source | None, reading: ReadOptions, roles: list[Role]) -> pa.Array:
        """Return the known nodes of a list. Given two roles, a table of pairs stands for the nodes at both ends."""
        nodes = self.assets.nodes
        if source is None:
            return nodes
        table = reading._replace(trained_columns=None).table(source, roles, nodes)
        names = table.convert(lambda table: table.ids("node"))
        if "target" in table and (lookup(table.columns["target"], nodes) >= 0).any():
            names = vocabulary(names, table.columns["target"])
        is_known = lookup(names, nodes) >= 0
        if not is_known.any():
            raise InputError(f"The model knows none of these nodes: {examples(names)}.")
        if not is_known.all():
            unknown = vocabulary(names.filter(~is_known))
            log.warning("%d unknown node(s), which get no rows: %s", len(unknown), examples(unknown))
        return as_meant(names.filter(is_known), nodes)
