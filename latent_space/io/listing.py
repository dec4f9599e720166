"""What every reader of graphs returns."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from oomkit.data.ids import lookup, vocabulary
from oomkit.support.messages import InputError

Node = TypeVar("Node")
MAX_NODES = 100_000_000  # that a file may declare
# A node costs memory with or without an edge, so a file that declares many must have the entries to show for them.
_NODES_FREE = 100_000
_NODES_PER_ENTRY = 20


class Listing(NamedTuple):
    """A file's pairs as they stand: with self-loops, repeats and both directions."""

    names: pa.Array
    pairs: np.ndarray  # [2, rows], as positions in `names`
    non_edges: "Listing | None" = None  # a table's rows that are marked 0
    weights: np.ndarray | None = None  # [rows]


def listing_of(sources: pa.Array, targets: pa.Array, nodes: pa.Array | None = None) -> Listing:
    """Number the nodes in order of appearance, starting with any `nodes`, which need not have an edge."""
    ends = pa.concat_arrays([sources, targets]).dictionary_encode()
    names = vocabulary(nodes, ends)
    return Listing(names, lookup(ends, names).reshape(2, -1))


def named(nodes: Sequence[str], edges: Sequence[tuple[str, str]]) -> Listing:
    """Return the listing of nodes and edges that are given by name."""
    sources = pa.array([source for source, _ in edges], pa.large_string())
    targets = pa.array([target for _, target in edges], pa.large_string())
    return listing_of(sources, targets, pa.array(nodes, pa.large_string()))


def labelled(labels: Mapping[Node, object], edges: Sequence[tuple[Node, Node]]) -> Listing:
    """Name the nodes by their labels where each has one of its own, and otherwise by their numbers."""
    distinct = None not in labels.values() and len(set(map(str, labels.values()))) == len(labels)
    names = {node: str(label if distinct else node) for node, label in labels.items()}
    return named(list(names.values()), [(names[source], names[target]) for source, target in edges])


def numbered(count: int, pairs: np.ndarray, first: int) -> Listing:
    """Name the nodes by their numbers, counted from `first` as the format counts. `pairs` count from 0."""
    return Listing(pa.array(np.arange(first, first + count)).cast(pa.large_string()), pairs)


def check_declared(path: Path, nodes: int, entries: int) -> None:
    """Refuse a file that declares far more nodes than its entries could name."""
    if nodes > min(MAX_NODES, max(_NODES_FREE, _NODES_PER_ENTRY * entries)):
        raise InputError(
            f"{path} declares {nodes:,} nodes, but has only {entries:,} entries, so nearly all of them have no edge. "
            "Correct its size, or give the edges as a table, whose nodes are those that it names."
        )
