"""METIS graphs: a line of counts, and then a line of neighbours for each node. No line names its own node."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from latent_space.io.listing import Listing, check_declared, numbered
from oomkit.data.reader import ReadOptions
from oomkit.data.text import text_blocks
from oomkit.support.messages import InputError


def read_metis(path: Path, reading: ReadOptions) -> Listing:
    """Read the edges, between nodes that are numbered from 1. Any sizes and weights are passed over."""
    lines = _lines(path, reading.encoding)
    counts = next((numbers for numbers in lines if numbers), [])
    if not 2 <= len(counts) <= 4:
        raise InputError(f"{path} does not begin with the numbers of nodes and edges, as a METIS file does.")
    nodes, edges = counts[:2]
    has_size, has_weights, has_edge_weights = (digit == "1" for digit in f"{counts[2] if counts[2:] else 0:03}"[-3:])
    first = has_size + has_weights * (counts[3] if counts[3:] else 1)  # the place of a line's first neighbour

    sources: list[int] = []
    targets: list[int] = []
    for node, numbers in enumerate(lines, 1):
        neighbours = numbers[first :: 1 + has_edge_weights]
        if neighbours and (node > nodes or not 1 <= min(neighbours) <= max(neighbours) <= nodes):
            raise InputError(f"{path} declares the nodes 1 to {nodes:,}, but its list number {node:,} goes past them.")
        sources += [node] * len(neighbours)
        targets += neighbours
    check_declared(path, nodes, len(targets))
    pairs = np.array([sources, targets], dtype=np.int64) - 1
    if len(targets) != 2 * edges or not _is_symmetric(pairs, nodes):
        raise InputError(f"{path} does not list its {edges:,} edges from both ends, as a METIS file does.")
    return numbered(nodes, pairs[:, pairs[0] < pairs[1]], first=1)


def check_is_not_metis(path: Path, reading: ReadOptions) -> None:
    """Refuse a file that holds to all of METIS's rules. As a table or as lists, it would be another graph."""
    is_metis = False
    with suppress(InputError):  # nearly every other file fails in its first lines
        is_metis = read_metis(path, reading).pairs.size > 0
    if is_metis:
        raise InputError(
            f"{path} is in METIS's format: after two counts, line n lists the neighbours of node n. "
            f"Set {reading.prefix}layout=metis, or if it is not, {reading.prefix}sanity_checks=false."
        )


def _lines(path: Path, encoding: str | None) -> Iterator[list[int]]:
    """Yield the numbers of each line that is no comment. A blank one counts, as it is a node without neighbours."""
    for block in text_blocks(path, encoding):
        for line in block[:-1].split("\n"):
            if line.lstrip().startswith("%"):
                continue
            words = line.split()
            if not all(word.isdecimal() and len(word) < 19 for word in words):
                raise InputError(f"{path} holds something else than whole numbers, and so is no METIS file.")
            yield list(map(int, words))


def _is_symmetric(pairs: np.ndarray, nodes: int) -> bool:
    sources, targets = pairs
    return np.array_equal(np.sort(sources * nodes + targets), np.sort(targets * nodes + sources))
