"""The networks of the KONECT collection."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa

from latent_space.io.listing import Listing, listing_of
from latent_space.io.tables import WeightColumn, edge_weights, with_kinds
from oomkit.data.columns import Role
from oomkit.data.formats import head_of
from oomkit.data.reader import ReadOptions
from oomkit.data.table import Table
from oomkit.support.messages import log

_ENDS = [Role("source"), Role("target")]
_HISTORY = [Role("change", optional=True), Role("time", optional=True)]


def read_konect(path: Path, reading: ReadOptions, weights: WeightColumn | None = None) -> Listing:
    """Read rows of two nodes, a weight and a time, between any blanks. The first line names the kind of network."""
    first_line, _, _ = head_of(path).partition("\n")
    banner = re.findall(r"\w+", first_line.lower())  # such as `% sym dynamic`
    reading = reading._replace(header=False, separator=" ")
    if "dynamic" in banner:
        table = reading._replace(columns=None).table(path, _ENDS + _HISTORY)
    else:
        table = reading._replace(columns=[0, 1]).table(path, _ENDS)
    if weights and "change" not in table:
        table.claim("edge weight", 2, weights.setting)

    def convert(table: Table) -> tuple[pa.Array, pa.Array, np.ndarray | None]:
        if "change" in table:
            return *_final_edges(table, is_undirected=banner[0] == "sym"), None
        return table.ids("source"), table.ids("target"), edge_weights(table)

    sources, targets, values = table.convert(convert)
    if banner[0] == "bip":
        sources, targets = with_kinds(sources, targets, ("left", "right"), path)
    return listing_of(sources, targets)._replace(weights=values)


def _final_edges(table: Table, is_undirected: bool) -> tuple[pa.Array, pa.Array]:
    """Replay a dynamic network, in which +1 adds an edge and -1 removes it, and return the ends of what is left."""
    is_added = table.numbers("change", "In a dynamic network it is +1 or -1.") > 0
    in_time = np.argsort(table.times("time"), kind="stable") if "time" in table else np.arange(len(table))
    sources = table.ids("source")
    targets = table.ids("target")

    listing = listing_of(sources, targets)
    pairs = np.sort(listing.pairs, axis=0) if is_undirected else listing.pairs
    edge_of_row = pairs[0].astype(np.int64) * len(listing.names) + pairs[1]
    newest_first = in_time[::-1]
    _, first_seen = np.unique(edge_of_row[newest_first], return_index=True)
    last_rows = newest_first[first_seen]  # [edges], the last change of each

    remains = is_added[last_rows]
    log.info("%s is dynamic: %s edges were removed, and are left out.", table.source, f"{np.sum(~remains):,}")
    rows = np.sort(last_rows[remains])
    return sources.take(rows), targets.take(rows)
