"""Pajek's networks and projects. networkx's reader passes over `*Edgeslist`, and merges vertices that share a label."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from latent_space.io.listing import Listing, check_declared, labelled
from oomkit.data.reader import ReadOptions
from oomkit.data.text import text_lines
from oomkit.support.messages import InputError, log, quoted

_BESIDE_NETWORK = "*partition", "*vector", "*permutation", "*cluster", "*hierarchy"  # the other parts of a project


@dataclass
class _Network:
    """A network as far as it has been read."""

    vertices: int
    first_mode: int  # how many of them are of the first kind, if there are two kinds
    labels: dict[int, str] = field(default_factory=dict)
    edges: list[tuple[int, int]] = field(default_factory=list)
    section: str = "*vertices"
    cells: int = 0  # of the current matrix, so far

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """Return the rows and columns of a matrix. Of two modes, the rows are the first and the columns the second."""
        return self.first_mode or self.vertices, self.vertices - self.first_mode

    def add(self, line: str) -> None:
        """Add a line of the current section."""
        first, *rest = line.split()
        if self.section == "*vertices":
            words = re.findall(r'"[^"]*"|\S+', line)
            self.labels[int(first)] = words[1].strip('"') if rest else first
        elif self.section in ("*edges", "*arcs"):
            self.edges.append((int(first), int(rest[0])))
        elif self.section in ("*edgeslist", "*arcslist"):  # a minus gives the edge the weight -1
            self.edges += [(int(first), abs(int(target))) for target in rest]
        elif self.section == "*matrix":
            self._add_cells([first, *rest])
        else:
            raise ValueError(f"unknown section {self.section}")

    def _add_cells(self, values: list[str]) -> None:
        _, width = self.matrix_shape
        for index, value in enumerate(values, start=self.cells):
            if float(value):
                row, column = divmod(index, width)
                self.edges.append((row + 1, self.first_mode + column + 1))
        self.cells += len(values)

    def end_section(self, path: Path) -> None:
        """Refuse a matrix that has too few or too many values."""
        height, width = self.matrix_shape
        if self.cells not in (0, height * width):
            raise InputError(f"{path}: *Matrix has {self.cells:,} values, but *Vertices makes it {height} × {width}.")
        self.cells = 0


def read_pajek(path: Path, reading: ReadOptions) -> Listing:
    """Read a Pajek network, or a project that holds one."""
    network = _read_network(path, reading)
    check_declared(path, network.vertices, len(network.labels) + len(network.edges))
    named = {*network.labels, *(end for edge in network.edges for end in edge)}
    if unknown := [vertex for vertex in named if not 0 < vertex <= network.vertices]:
        raise InputError(f"{path} names the vertex {min(unknown)}, but *Vertices declares 1 to {network.vertices}.")
    labels = {vertex: network.labels.get(vertex, str(vertex)) for vertex in range(1, network.vertices + 1)}
    return labelled(labels, network.edges)


def _read_network(path: Path, reading: ReadOptions) -> _Network:
    network = None
    for number, keyword, line in _network_lines(path, reading):
        if keyword == "*vertices" and network:
            raise InputError(f"{path}, line {number}: a second network of a Pajek project begins. Save one alone.")
        if network and keyword.startswith("*"):
            network.end_section(path)
            network.section = keyword
            continue
        try:
            if keyword == "*vertices":
                network = _declared_by(line)
            elif network:  # what stands above *Vertices is a title
                network.add(line)
        except (ValueError, IndexError, ZeroDivisionError):
            raise InputError(f"{path}, line {number}: {quoted(line)} is no part of a Pajek network.") from None
    if network is None:
        raise InputError(f"{path} holds no Pajek network, which begins with *Vertices.")
    network.end_section(path)
    return network


def _network_lines(path: Path, reading: ReadOptions) -> Iterator[tuple[int, str, str]]:
    """Yield the number, the first word in lower case and the text of each line that is part of a network."""
    is_network = True
    for number, line in text_lines(path, reading.encoding):
        keyword = line.split()[0].lower()
        if keyword in _BESIDE_NETWORK:
            log.info("%s: %s is not used.", path, quoted(line))
            is_network = False
        elif keyword == "*network":
            is_network = True
        elif is_network and not keyword.startswith("%"):
            yield number, keyword, line


def _declared_by(line: str) -> _Network:
    """Return the empty network of `*Vertices 5`, or of `*Vertices 5 2` for two modes."""
    sizes = line.split()[1:]
    first_mode = int(sizes[1]) if len(sizes) > 1 else 0
    return _Network(int(sizes[0]), first_mode)
