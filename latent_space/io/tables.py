"""Edges from a table, with a row for each."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latent_space.io.listing import Listing, listing_of
from oomkit.data import Role, Table
from oomkit.data.lists import suggesting_adjacency
from oomkit.data.reader import ReadOptions
from oomkit.data.refusals import Ambiguous
from oomkit.data.table import are_flags
from oomkit.support.messages import InputError, log

ROLES = [
    Role("source", "src from from_node source_node node1 node_a id1 head start origin"),
    Role("target", "dst dest to to_node target_node node2 node_b id2 tail end destination"),
    Role("weight", "value count rating label timestamp time date", optional=True),
]
_USER = Role("user", "customer author actor")
_ITEM = Role("item", "product movie film book song track paper article")
_TIME = Role("time", "timestamp date")
_SAMPLE_ROWS = 10_000
_MAX_SPELLINGS = 20  # of 0 and 1, and of what may have damaged them
_IF_LISTS = "If each line is a node and then its neighbours"
_FIRST_TWO = {"If the first two columns are the nodes": {"columns": [0, 1]}}


class WeightColumn(NamedTuple):
    """Where the edges' weights are. Only the training data must have them."""

    name: str | int
    required: bool = True

    @property
    def setting(self) -> str | None:
        """Return the setting to blame if a table lacks the column, or None if it may."""
        return "data.weights" if self.required else None


def read_edges(
    path: Path, reading: ReadOptions, held_out: bool = False, weights: WeightColumn | None = None
) -> Listing:
    """Read a table of edges. A third column of 0 and 1 says which rows are edges, and which are non-edges."""
    with suggesting_adjacency(_IF_LISTS):
        table = reading.table(path, ROLES, quiet=True)
    _check_is_no_matrix(table)
    if weights:
        _claim_weights(table, weights, held_out)
    if "edge weight" not in table and not reading.columns:
        _check_is_edge_list(table)
    if not _marks_non_edges(table):
        table.release("weight")
    elif not (table.has_header or table.reading.columns or held_out):
        cures = {
            "If 0 marks a pair that is no edge": {"columns": [0, 1, 2]},
            "If every row is an edge": {"columns": [0, 1]},
        }
        raise Ambiguous(f"{table.source}: column 2 is 0 or 1.", cures)
    table.announce()

    sources, targets, is_edge, values = table.convert(_convert)
    if kinds := _two_kinds(table, sources, targets):
        sources, targets = with_kinds(sources, targets, kinds, path)
    listing = _listing(sources, targets, is_edge, values)
    _warn_of_float_ids(listing.names, path)
    return listing


def _convert(table: Table) -> tuple[pa.Array, pa.Array, np.ndarray | None, np.ndarray | None]:
    return table.ids("source"), table.ids("target"), _edge_mask(table), edge_weights(table)


def _listing(sources: pa.Array, targets: pa.Array, is_edge: np.ndarray | None, weights: np.ndarray | None) -> Listing:
    """Return the edges, with the rows that are marked as none set apart."""
    if is_edge is None:
        return listing_of(sources, targets)._replace(weights=weights)
    edges = listing_of(sources.filter(is_edge), targets.filter(is_edge))
    non_edges = listing_of(sources.filter(~is_edge), targets.filter(~is_edge))
    return edges._replace(non_edges=non_edges, weights=None if weights is None else weights[is_edge])


def _warn_of_float_ids(names: pa.Array, path: Path) -> None:
    """Warn of `7` beside `7.0`, as pandas saves a column of integers beside one with a gap."""
    floats = names.filter(pc.ends_with(names, ".0"))
    integers = pc.utf8_slice_codeunits(floats, 0, -2)
    twice = integers.filter(pc.is_in(integers, names))
    if len(twice):
        name = twice[0]
        log.warning("%s: ids are text, so %s and %s.0 are two nodes. Save both columns as integers.", path, name, name)


def _claim_weights(table: Table, weights: WeightColumn, held_out: bool) -> None:
    """Take that column for the weights. Another may still mark the rows that are no edges."""
    if held_out and not weights.required and not table.has_header and _marks_non_edges(table):
        return
    third = table.labels.get("weight")
    table.release("weight")
    table.claim("edge weight", weights.name, weights.setting)
    if third is not None and third in table.spare:
        table.assign("weight", third)
    elif "label" in table.spare:
        table.assign("weight", "label")


def edge_weights(table: Table) -> np.ndarray | None:
    return table.weights("edge weight") if "edge weight" in table else None


def _two_kinds(table: Table, sources: pa.Array, targets: pa.Array) -> tuple[str, str] | None:
    """Return the kinds of the sources and of the targets, if they are users and items that share an id."""
    headers = [table.headers.get("source", ""), table.headers.get("target", "")]
    if {_USER.find(headers), _ITEM.find(headers)} != {0, 1}:
        return None
    if not pc.any(pc.is_in(sources, targets)).as_py():
        return None
    return ("user", "item") if _USER.find(headers) == 0 else ("item", "user")


def with_kinds(sources: pa.Array, targets: pa.Array, kinds: tuple[str, str], path: Path) -> tuple[pa.Array, pa.Array]:
    """Put its kind before each id, so that user 7 and item 7 are two nodes."""
    log.info("%s has two kinds of node, each with its own ids. They are named %s:ID and %s:ID.", path, *kinds)
    return pc.utf8_replace_slice(sources, 0, 0, f"{kinds[0]}:"), pc.utf8_replace_slice(targets, 0, 0, f"{kinds[1]}:")


def _width(table: Table) -> int:
    return len(table.spare) + len(table.columns)


def _check_is_no_matrix(table: Table) -> None:
    if _width(table) >= len(table) > 4 and table.is_flag("target"):
        cure = "List one edge a row, or use scipy.sparse.save_npz."
        raise InputError(f"{table.source} looks like an adjacency matrix. {cure}")
    if len(table) == 2 and _width(table) > 5 and not table.has_header:
        raise InputError(f"{table.source} looks like an edge_index, with a column for each edge. Transpose it.")


def _check_is_edge_list(table: Table) -> None:
    """Refuse the tables that are as regular as an edge list, but are something else."""
    table.check_first_row()
    if table.has_header or _width(table) < 3:
        return
    columns = [*table.columns.values(), *table.spare.values()]
    first, second, third = (set(column[:_SAMPLE_ROWS].to_pylist()) for column in columns[:3])
    if _holds_no_nodes(second, first, third):  # `a likes b`
        cures = {"If so": {"columns": [0, 2]}, **_FIRST_TWO}
        raise Ambiguous(f"{table.source}: column 1 may hold relations or times.", cures)
    if _holds_no_nodes(first, second, third):  # `time a b`
        cures = {"If so": {"columns": [1, 2]}, **_FIRST_TWO}
        raise Ambiguous(f"{table.source}: column 0 may hold relations or times.", cures)

    rows = min(len(table), _SAMPLE_ROWS)
    has_one_line_each = len(first) == rows
    third_is_varied = rows > 6 and len(third) > rows / 3
    third_holds_nodes = len(third & (first | second)) > len(third) / 2
    if has_one_line_each and third_is_varied and third_holds_nodes:
        problem = f"{table.source}: column 2 seems to hold nodes too."
        raise Ambiguous(problem, {_IF_LISTS: {"layout": "adjacency"}, **_FIRST_TWO})


def _holds_no_nodes(suspect: set[str], nodes: set[str], third: set[str]) -> bool:
    """Tell from their values whether the third column, and not the `suspect`, holds the other ends of `nodes`."""
    if not suspect.isdisjoint(nodes):
        return False
    if len(third & nodes) > max(len(third), len(nodes)) / 4:
        return True
    has_few_values = 3 * len(suspect) <= min(len(nodes), len(third))
    return has_few_values and all(cell[:1].isalpha() for cell in suspect | third)


def _marks_non_edges(table: Table) -> bool:
    """Tell whether the third column is 0 and 1, perhaps with damaged cells, and so holds neither weights nor times."""
    if "weight" not in table or _TIME.matches(table.headers.get("weight", "")):
        return False
    values = pc.unique(table.columns["weight"])
    if len(values) > _MAX_SPELLINGS:
        return False
    flags = [value for value in values.to_pylist() if are_flags(pa.array([value]))]
    numbers = pc.sum(pc.match_substring_regex(values, r"^[-+]?[\d.,]+(e[-+]?\d+)?$")).as_py()
    numeric_flags = sum(flag[0].isdigit() for flag in flags)
    if numbers > numeric_flags:
        return False
    # Zeros alone list the non-edges of a test, so both values must be there.
    of_flags = replace(table, columns={"weight": pa.array(flags, pa.large_string())})
    return set(of_flags.flags("weight", "")) == {False, True}


def _edge_mask(table: Table) -> np.ndarray | None:
    """Return which rows are edges, if the table says so."""
    if "weight" not in table:
        return None
    is_edge = table.flags("weight", "If that column does not say which rows are edges, set data.columns=[0,1].")
    log.info("%s: %s rows are marked 0, and are no edges.", table.source, f"{np.sum(~is_edge):,}")
    return is_edge
