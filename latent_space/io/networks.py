"""Formats that describe a whole graph, with its isolated nodes: SIF, DIMACS, GML, GraphML and GEXF."""

import re
from pathlib import Path

import numpy as np

from latent_space.io.listing import Listing, check_declared, labelled, named, numbered
from oomkit.data.markup import elements
from oomkit.data.reader import ReadOptions
from oomkit.data.text import text_blocks, text_lines
from oomkit.support.messages import InputError, quoted

_DIMACS_PROBLEM = re.compile(r"p\s+(?!cnf)\w+\s+(\d{1,18})\s+\d+", re.IGNORECASE)
_DIMACS_EDGE = re.compile(r"(?:[ea]\s+)?(\d{1,18})\s+(\d{1,18})(?:\s.*)?")
_DIMACS_UNUSED = re.compile(r"[cn]\b")  # a comment, or a node's value


def read_sif(path: Path, reading: ReadOptions) -> Listing:
    """Read Cytoscape's lines of a node, a relation, and more nodes. If the file has a tab, names may hold spaces."""
    lines = list(text_lines(path, reading.encoding))
    separator = "\t" if any("\t" in line for _, line in lines) else None
    nodes = []
    edges = []
    for number, line in lines:
        cells = [cell.strip() for cell in line.split(separator) if cell.strip()]
        if len(cells) == 2:
            raise InputError(f"{path}, line {number}: {quoted(line)} needs a node, a relation and another node.")
        source = cells[0]
        targets = cells[2:]
        nodes += [source, *targets]
        edges += [(source, target) for target in targets]
    return named(nodes, edges)


def read_dimacs(path: Path, reading: ReadOptions) -> Listing:
    """Read `p edge NODES EDGES`, and then `e 1 2` for each edge, or `a 1 2 WEIGHT` for each arc."""
    nodes = 0
    ends = []
    for number, line in text_lines(path, reading.encoding):
        problem = _DIMACS_PROBLEM.fullmatch(line)
        if problem and not nodes:
            nodes = int(problem[1])
            continue
        if _DIMACS_UNUSED.match(line):
            continue
        edge = _DIMACS_EDGE.fullmatch(line)
        if not edge or not all(0 < int(end) <= nodes for end in edge.groups()):
            raise InputError(f"{path}, line {number}: {quoted(line)} is no edge of a DIMACS graph of {nodes:,} nodes.")
        ends += [int(edge[1]), int(edge[2])]
    check_declared(path, nodes, len(ends) // 2)
    pairs = np.array(ends, dtype=np.int64).reshape(-1, 2).T  # [2, edges]
    return numbered(nodes, pairs - 1, first=1)


def read_gml(path: Path, reading: ReadOptions) -> Listing:
    """Read GML, always as a multigraph, or an edge that comes twice would be an error."""
    import networkx as nx

    text = "".join(text_blocks(path, reading.encoding))
    text = re.sub(r"(?m)^\s*multigraph \d", "", text)
    text = re.sub(r"\bgraph\s*\[", "graph [ multigraph 1", text, count=1)
    try:
        graph = nx.parse_gml(text, label=None)
    except RecursionError:
        raise InputError(f"{path} has lists nested hundreds deep. Export it again, without them.") from None
    except (nx.NetworkXError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is no readable GML file ({error}). Export it again.") from None
    return labelled(dict(graph.nodes(data="label")), list(graph.edges()))


def read_xml(path: Path, reading: ReadOptions) -> Listing:
    """Read GraphML or GEXF, with the graphs that are nested in its nodes, which networkx leaves out."""
    nodes = []
    edges = []
    graphs = 0
    for tags, element in elements(path):
        if "data" in tags:  # what other programs attach, in tags of their own
            continue
        try:
            if element.tag == "node":
                nodes.append(element.attrib["id"])
            elif element.tag == "edge":
                edges.append((element.attrib["source"], element.attrib["target"]))
            elif element.tag == "hyperedge":
                raise InputError(f"{path} has hyperedges, which join more than two nodes. Export them as edges.")
        except KeyError as error:
            raise InputError(f"{path} has a <{element.tag}> without {error}. Export it again.") from None
        if tags[1:] == ["graph"]:  # straight below the root
            graphs += 1
        element.clear()
    if graphs != 1:
        raise InputError(f"{path} holds {graphs} graphs. Export the one to train on.")
    return named(nodes, edges)
