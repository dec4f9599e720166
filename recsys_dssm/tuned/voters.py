"""Preparing the voters of votes.py: each item's nearest items, by keywords and by clicks."""

import numpy as np
from scipy.sparse import csr_array

from recsys_dssm.io.bags import unit_rows
from recsys_dssm.io.catalogue import Catalogue
from recsys_dssm.scoring.compiled_products import COMPILED
from recsys_dssm.scoring.ease import ease_of
from recsys_dssm.scoring.neighbours import NEIGHBOURS, ClickGraph, click_graph
from recsys_dssm.scoring.products import Products, Rows
from recsys_dssm.tuned.votes import Voters

_VOTES = 2**23  # 64 MiB: the items of a large catalogue get fewer neighbours, down to 10


def voters_of(catalogue: Catalogue) -> Voters:
    """Return the voters of the catalogue that was trained on. They know nothing of items that were added later."""
    return (catalogue.trained or catalogue).derived(_prepare)


def _prepare(catalogue: Catalogue) -> Voters:
    every = np.arange(catalogue.sizes["item"])
    return _voters(catalogue, every, every, COMPILED)


def voters_for_one(catalogue: Catalogue, bag: np.ndarray, candidates: np.ndarray) -> Voters:
    """Return voters that know only what one bag says of these candidates. For one request, that is far less work."""
    catalogue = catalogue.trained or catalogue
    candidates = candidates[candidates < catalogue.sizes["item"]]
    return _voters(catalogue, np.unique(bag), np.unique(candidates), Products())


def _voters(catalogue: Catalogue, clicked: np.ndarray, candidates: np.ndarray, products: Products) -> Voters:
    graph = catalogue.derived(click_graph)
    by_keywords = _keyword_votes(catalogue, candidates, products)
    return Voters(graph, by_keywords, _click_votes(graph, clicked, products), catalogue.derived(ease_of))


def _keyword_votes(catalogue: Catalogue, candidates: np.ndarray, products: Products) -> Rows:
    """Return [items, items], where a candidate's column shares one vote among its nearest by keywords."""
    items = catalogue.sizes["item"]
    if not catalogue.item_keywords.nnz:
        return Rows.of(csr_array((items, items), dtype=np.float32))
    count = 1 + int(np.clip(_VOTES // items, 10, NEIGHBOURS))  # the first is the candidate itself
    profiles = catalogue.item_profiles
    ones = np.ones(items, np.float32)
    nearest = products.nearest(Rows.of(profiles[candidates]), Rows.of(profiles.T.tocsr()), ones, count)
    is_other = nearest.indices != candidates.repeat(count)
    similar = csr_array((nearest.data * is_other, nearest.indices, _starts(candidates, count, items)), (items, items))
    similar.eliminate_zeros()
    return Rows.of(unit_rows(similar).power(2).T.tocsr())  # the shares follow the squared cosines


def _click_votes(graph: ClickGraph, clicked: np.ndarray, products: Products) -> Rows:
    """Return [items, items], where a clicked item's row shares one vote among it and its nearest by clicks."""
    items = len(graph.popularity)
    count = int(np.clip(_VOTES // 2 // items, 10, NEIGHBOURS))
    activity = np.maximum(np.diff(graph.clicks.indptr), 1).astype(np.float32)
    clickers = graph.clickers if len(clicked) == items else graph.clickers.take(clicked)
    weighted = clickers._replace(data=(activity**-0.5)[clickers.indices])
    similar = products.nearest(weighted, graph.clicks, np.sqrt(graph.popularity, dtype=np.float32), count)
    shares = np.square(similar.data, out=similar.data).reshape(-1, count)
    shares /= shares.sum(axis=1, keepdims=True).clip(min=1e-12)
    return similar._replace(indptr=_starts(clicked, count, items))


def _starts(rows: np.ndarray, count: int, height: int) -> np.ndarray:
    """Return the row pointers of a matrix in which each of these sorted rows has `count` entries, and no other any."""
    return count * np.searchsorted(rows, np.arange(height + 1))
