"""What every reader of graphs returns."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from oomkit.data.ids import lookup, vocabulary
from oomkit.support.messages import InputError

MAX_NODES = 100_000_000  # that a file may declare
# A node costs memory with or without an edge, so a file that declares many must have the entries to show for them.
_NODES_FREE, _NODES_PER_ENTRY = 100_000, 20


class Listing(NamedTuple):
    """A file's pairs as they stand: with self-loops, repeats and both directions."""

    names: pa.Array
    pairs: np.ndarray  # [2, rows], as positions in `names`
    non_edges: "Listing | None" = None  # a table's rows that are marked 0
    weights: np.ndarray | None = None  # [rows]


def listing_of(sources: pa.Array, targets: pa.Array, nodes: pa.Array | None = None) -> Listing:
    ends = pa.concat_arrays([sources, targets]).dictionary_encode()
    names = vocabulary(nodes, ends)
    return Listing(names, lookup(ends, names).reshape(2, -1))


def named(nodes: Sequence[str], edges: Sequence[tuple[str, str]]) -> Listing:
    sources, targets = ([edge[end] for edge in edges] for end in (0, 1))
    return listing_of(*(pa.array(names, pa.large_string()) for names in (sources, targets, nodes)))


def labelled(labels: Mapping[Any, Any], edges: Sequence[tuple[Any, Any]]) -> Listing:
    """Name the nodes by their labels where each has one of its own, and otherwise by their numbers."""
    distinct = None not in labels.values() and len(set(map(str, labels.values()))) == len(labels)
    names = {node: str(label if distinct else node) for node, label in labels.items()}
    return named(list(names.values()), [(names[source], names[target]) for source, target in edges])


def numbered(count: int, pairs: np.ndarray, first: int) -> Listing:
    """Name the nodes by their numbers, counted from `first` as the format counts. `pairs` count from 0."""
    return Listing(pa.array(np.arange(first, first + count)).cast(pa.large_string()), pairs)


def check_declared(path: Path, nodes: int, entries: int) -> None:
    if nodes > min(MAX_NODES, max(_NODES_FREE, _NODES_PER_ENTRY * entries)):
        raise InputError(
            f"{path} declares {nodes:,} nodes, but has only {entries:,} entries, so nearly all of them have no edge. "
            "Correct its size, or give the edges as a table, whose nodes are those that it names."
        )
