"""The formats of graphs, and the one way in to all of them."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from latent_space.io.konect import read_konect
from latent_space.io.listing import Listing, listing_of
from latent_space.io.matrices import read_matrix_market, read_sparse
from latent_space.io.metis import check_is_not_metis, read_metis
from latent_space.io.networks import read_dimacs, read_gml, read_sif, read_xml
from latent_space.io.pajek import read_pajek
from latent_space.io.tables import WeightColumn, read_edges
from oomkit.data.formats import Format, recognise, root_element
from oomkit.data.lists import read_lists
from oomkit.data.plausible import is_word_for_missing, rows_without_id
from oomkit.data.reader import ReadOptions
from oomkit.data.refusals import with_all_refusals
from oomkit.support.messages import InputError


def _read_adjacency(path: Path, reading: ReadOptions) -> Listing:
    lists = read_lists(path, reading)
    return listing_of(lists.sources, lists.targets, lists.owners)


def _refuse(path: Path, reading: ReadOptions) -> Listing:
    raise InputError(f"{path} is in a format that is not read. Export it as GraphML, or as a list of edges.")


FORMATS: list[Format[Callable[[Path, ReadOptions], Listing]]] = [
    Format("table", read_edges),
    Format("adjacency", _read_adjacency, (".adjlist",)),
    Format("konect", read_konect, signature=r"\A%\s*(sym|asym|bip)\b"),
    Format("dimacs", read_dimacs, signature=r"\A(?:c\b.*\n|[ \t]*\n)*+p\s+[a-z]+\s+\d+\s+\d+\s*$"),
    Format("pajek", read_pajek, signature=r"^\s*\*vertices\s+\d"),  # other programs use .net for edge lists
    Format("metis", read_metis, (".metis",)),
    Format("sif", read_sif, (".sif",)),
    Format("gml", read_gml, (".gml",), r"^\s*graph\s*\[\s"),
    Format("graphml", read_xml, (".graphml",), root_element("graphml")),
    Format("gexf", read_xml, (".gexf",), root_element("gexf")),
    Format("matrix_market", read_matrix_market, (".mtx",), r"\A\s*%+MatrixMarket"),
    Format("scipy", read_sparse, (".npz",)),
    Format("other", _refuse, (".tgf", ".lgl", ".dot", ".gv", ".dl")),
]


def read_listing(
    path: Path, reading: ReadOptions, held_out: bool = False, weights: WeightColumn | None = None
) -> Listing:
    """Read a graph's file of any format. One that is `held_out` may mark its non-edges without a header."""

    def read(reading: ReadOptions) -> Listing:
        reader = recognise(path, FORMATS, reading.layout or "table").read
        if reader in (read_edges, _read_adjacency) and reading.checks_plausibility:
            check_is_not_metis(path, reading)
        if reader is read_edges:
            listing = read_edges(path, reading, held_out, weights)
        elif reader is read_konect:
            listing = read_konect(path, reading, weights)
        else:
            listing = reader(path, reading)
        if weights and (weights.required or listing.weights is not None):
            listing = _with_weights(listing, path)
        else:
            listing = listing._replace(weights=None)
        if reading.checks_plausibility:
            listing = _without_missing(listing, path, reading)
        return listing

    return with_all_refusals(read, reading)


def _with_weights(listing: Listing, path: Path) -> Listing:
    """Leave out the rows of weight 0, which are no edges."""
    if listing.weights is None:
        raise InputError(f"data.weights is read from tables and matrices, and {path} is neither. Export it as a table.")
    is_weight = np.isreal(listing.weights) & np.isfinite(listing.weights) & (listing.weights >= 0)
    if not is_weight.all():
        raise InputError(f"{path} has entries that are negative or not finite, and so no weights. Unset data.weights.")
    rows = listing.weights > 0
    return listing._replace(pairs=listing.pairs[:, rows], weights=listing.weights[rows].astype(float))


def _without_missing(listing: Listing, path: Path, reading: ReadOptions) -> Listing:
    """Leave out the edges of a hub that is a word for "missing", or refuse them."""
    names, pairs, non_edges, weights = listing
    if not pc.any(is_word_for_missing(names)).as_py():
        return listing
    ends = names.take(pairs.ravel())
    is_missing = rows_without_id(ends, "node", path, reading.skip_bad).reshape(2, -1)  # [2, rows]
    kept_nodes = ~np.isin(np.arange(len(names)), pairs[is_missing])
    kept_rows = ~is_missing.any(axis=0)
    new_numbers = np.cumsum(kept_nodes) - 1
    if weights is not None:
        weights = weights[kept_rows]
    return Listing(names.filter(kept_nodes), new_numbers[pairs[:, kept_rows]], non_edges, weights)
