"""Preparing the voters of votes.py: each item's nearest items, by keywords and by clicks."""

import numpy as np
from scipy.sparse import csr_array

from recsys_dssm.io.bags import unit_rows
from recsys_dssm.io.catalogue import Catalogue
from recsys_dssm.scoring.compiled_products import COMPILED
from recsys_dssm.scoring.ease import ease_of
from recsys_dssm.scoring.neighbours import NEIGHBOURS, ClickGraph, click_graph
from recsys_dssm.scoring.products import Rows
from recsys_dssm.tuned.votes import Voters

_VOTES = 2**23  # 64 MiB: the items of a large catalogue get fewer neighbours, down to 10


def voters_of(catalogue: Catalogue) -> Voters:
    """Return the voters of the catalogue that was trained on. They know nothing of items that were added later."""
    return (catalogue.trained or catalogue).derived(_prepare)


def _prepare(catalogue: Catalogue) -> Voters:
    graph = catalogue.derived(click_graph)
    return Voters(graph, _keyword_votes(catalogue), _click_votes(graph), catalogue.derived(ease_of))


def _keyword_votes(catalogue: Catalogue) -> Rows:
    """Return [items, items], where column j shares one vote among j's nearest by keywords, by squared cosines."""
    items = catalogue.sizes["item"]
    count = 1  # j itself
    if catalogue.item_keywords.nnz:
        count += int(np.clip(_VOTES // items, 10, NEIGHBOURS))
    profiles = catalogue.item_profiles
    nearest = COMPILED.nearest(Rows.of(profiles), Rows.of(profiles.T.tocsr()), np.ones(items, np.float32), count)
    is_other = nearest.indices != np.arange(items).repeat(count)
    similar = csr_array((nearest.data * is_other, nearest.indices, nearest.indptr), (items, items))
    similar.eliminate_zeros()
    return Rows.of(unit_rows(similar).power(2).T.tocsr())


def _click_votes(graph: ClickGraph) -> Rows:
    """Return [items, items], where row j shares one vote among j and its nearest by clicks, by squared cosines."""
    count = int(np.clip(_VOTES // 2 // len(graph.popularity), 10, NEIGHBOURS))
    activity = np.maximum(np.diff(graph.clicks.indptr), 1).astype(np.float32)
    weighted = graph.clickers._replace(data=(activity**-0.5)[graph.clickers.indices])
    similar = COMPILED.nearest(weighted, graph.clicks, np.sqrt(graph.popularity, dtype=np.float32), count)
    shares = np.square(similar.data, out=similar.data).reshape(-1, count)
    shares /= shares.sum(axis=1, keepdims=True).clip(min=1e-12)
    return similar
