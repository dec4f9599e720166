"""Edges from a table: anybody's, and those of the KONECT collection."""

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latent_space.io.listing import Listing, listing_of
from oomkit.data import Role, Table
from oomkit.data.formats import head_of
from oomkit.data.lists import perhaps_lists
from oomkit.data.reader import ReadOptions
from oomkit.data.refusals import Ambiguous
from oomkit.support.messages import InputError, log

ROLES = [
    Role("source", "src from from_node source_node node1 node_a id1 head start origin"),
    Role("target", "dst dest to to_node target_node node2 node_b id2 tail end destination"),
    Role("weight", "value count rating label timestamp time date", optional=True),
]
_USER, _ITEM = Role("user", "customer author actor"), Role("item", "product movie film book song track paper article")
_ENDS = "source", "target"
_ROWS_LOOKED_AT = 10_000
_MAX_SPELLINGS = 20  # of 0 and 1, and of what may have damaged them
_IF_LISTS = "If each line is a node and then its neighbours"
_FIRST_TWO = {"If the first two columns are the nodes": {"columns": [0, 1]}}


class WeightColumn(NamedTuple):
    """Where the edges' weights are. Only the training data must have them."""

    name: str | int
    required: bool = True


def read_edges(
    path: Path, reading: ReadOptions, held_out: bool = False, weights: WeightColumn | None = None
) -> Listing:
    with perhaps_lists(_IF_LISTS):
        table = reading.table(path, ROLES, quiet=True)
    _check_is_no_matrix(table)
    if weights and (weights.required or table.headers or not (held_out and _marks_non_edges(table, held_out))):
        _claim_weights(table, weights)
    if "edge weight" not in table and not reading.columns:
        _check_is_edge_list(table)
    if not _marks_non_edges(table, held_out):
        table.release("weight")
    table.announce()
    ends, is_edge, values = table.convert(lambda table: ([*map(table.ids, _ENDS)], _marks(table), _weights(table)))
    if sides := _two_kinds(table, ends):
        ends = _prefixed(ends, sides, path)
    listing = listing_of(ends[0], ends[1]) if is_edge is None else _marked(ends, is_edge)
    names = listing.names
    whole = pc.utf8_slice_codeunits(names.filter(pc.ends_with(names, ".0")), 0, -2)
    if len(twice := whole.filter(pc.is_in(whole, names))):
        log.warning(
            "%s: ids are text, so %s and %s.0 are two nodes. Save both columns as integers.", path, *[twice[0]] * 2
        )
    return listing._replace(weights=values if values is None or is_edge is None else values[is_edge])


def _claim_weights(table: Table, weights: WeightColumn) -> None:
    """Take that column for the weights. Another may still mark the rows that are no edges."""
    marks = table.labels.get("weight", "label")
    table.release("weight")
    table.claim("edge weight", weights.name, "data.weights" if weights.required else None)
    if (label := marks if marks in table.spare else "label") in table.spare:
        table.assign("weight", label)


def _weights(table: Table) -> np.ndarray | None:
    return table.weights("edge weight") if "edge weight" in table else None


def read_konect(path: Path, reading: ReadOptions, weights: WeightColumn | None = None) -> Listing:
    """Read rows of two nodes, a weight and a time, between any blanks. The first line names the kind of network."""
    banner = re.findall(r"\w+", head_of(path).partition("\n")[0].lower())
    roles = [Role("source"), Role("target"), *(Role(name, optional=True) for name in ("change", "time"))]
    own = reading._replace(columns=None, header=False, separator=" ")
    table = own.table(path, roles) if "dynamic" in banner else own._replace(columns=[0, 1]).table(path, roles[:2])
    if weights and "change" not in table:
        table.claim("edge weight", 2, "data.weights" if weights.required else None)
    ends, values = table.convert(
        lambda table: (_final(table, banner[0]) if "change" in table else [*map(table.ids, _ENDS)], _weights(table))
    )
    return listing_of(*(_prefixed(ends, ("left", "right"), path) if banner[0] == "bip" else ends))._replace(
        weights=values
    )


def _final(table: Table, kind: str) -> list[pa.Array]:
    """Replay a dynamic network, in which +1 adds an edge and -1 removes it, and return the ends of what is left."""
    added = table.numbers("change", "In a dynamic network it is +1 or -1.") > 0
    order = np.argsort(table.times("time"), kind="stable") if "time" in table else np.arange(len(table))
    ends = [*map(table.ids, _ENDS)]
    names, pairs, *_ = listing_of(*ends)
    low, high = (np.sort(pairs, axis=0) if kind == "sym" else pairs).astype(np.int64)
    latest = order[::-1][np.unique((low * len(names) + high)[order[::-1]], return_index=True)[1]]
    log.info("%s is dynamic: %s edges were removed, and are left out.", table.source, f"{np.sum(~added[latest]):,}")
    return [end.take(np.sort(latest[added[latest]])) for end in ends]


def _prefixed(ends: list[pa.Array], sides: tuple[str, str], path: Path) -> list[pa.Array]:
    log.info("%s has two kinds of node, each with its own ids. They are named %s:ID and %s:ID.", path, *sides)
    return [pc.utf8_replace_slice(end, 0, 0, f"{side}:") for side, end in zip(sides, ends, strict=True)]


def _check_is_no_matrix(table: Table) -> None:
    width = len(table.spare) + len(table.columns)
    if width >= len(table) > 4 and table.is_flag("target"):
        cure = "List one edge a row, or use scipy.sparse.save_npz."
        raise InputError(f"{table.source} looks like an adjacency matrix. {cure}")
    if len(table) == 2 and width > 5 and not table.has_header:
        raise InputError(f"{table.source} looks like an edge_index, with a column for each edge. Transpose it.")


def _check_is_edge_list(table: Table) -> None:
    """Refuse the tables that are as regular as an edge list, but are something else."""
    path, width = table.source, len(table.spare) + len(table.columns)
    table.check_first_row()
    if table.headers or width < 3:
        return
    first, second, third = (set(column[:_ROWS_LOOKED_AT].to_pylist()) for column in table.columns.values())
    for odd, nodes, columns in ((second, first, [0, 2]), (first, second, [1, 2])):  # `a likes b`, and `time a b`
        overlap = len(third & nodes) > max(len(third), len(nodes)) / 4
        few_words = 3 * len(odd) <= min(len(nodes), len(third)) and all(cell[:1].isalpha() for cell in odd | third)
        if odd.isdisjoint(nodes) and (overlap or few_words):
            problem = f"{path}: column {3 - sum(columns)} may hold relations or times."
            raise Ambiguous(problem, {"If so": {"columns": columns}} | _FIRST_TWO)
    rows = min(len(table), _ROWS_LOOKED_AT)
    if len(first) == rows and len(third) > rows / 3 > 2 and len(third & (first | second)) > len(third) / 2:
        raise Ambiguous(
            f"{path}: column 2 seems to hold nodes too.", {_IF_LISTS: {"layout": "adjacency"}, **_FIRST_TWO}
        )


def _marks_non_edges(table: Table, held_out: bool) -> bool:
    """Tell whether a weight or label of 0 marks some rows as no edges. A time of 0 does not."""
    is_time = Role("time", "timestamp date").find([table.headers.get("weight", "")]) is not None
    if "weight" not in table or is_time or not _has_marks(table):
        return False
    if not (table.headers or table.reading.columns or held_out):
        cures = {
            "If 0 marks a pair that is no edge": {"columns": [0, 1, 2]},
            "If every row is an edge": {"columns": [0, 1]},
        }
        raise Ambiguous(f"{table.source}: column 2 is 0 or 1.", cures)
    return True


def _marks(table: Table) -> np.ndarray | None:
    """Return which rows are edges, if the table says so."""
    if "weight" not in table:
        return None
    is_edge = table.flags("weight", "If that column does not say which rows are edges, set data.columns=[0,1].")
    log.info("%s: %s rows are marked 0, and are no edges.", table.source, f"{np.sum(~is_edge):,}")
    return is_edge


def _has_marks(table: Table) -> bool:
    """Tell a column of 0 and 1, perhaps with damaged cells, from weights. Zeros alone list the non-edges of a test."""
    values = pc.unique(table.columns["weight"])
    flags = [value for value in values[:_MAX_SPELLINGS].to_pylist() if _as_column(table, [value]).is_flag("weight")]
    numbers = pc.sum(pc.match_substring_regex(values, r"^[-+]?[\d.,]+(e[-+]?\d+)?$")).as_py()
    if len(values) > _MAX_SPELLINGS or numbers > sum(flag[0].isdigit() for flag in flags):
        return False
    return len(set(_as_column(table, flags).flags("weight", ""))) == 2


def _as_column(table: Table, cells: list[str]) -> Table:
    return replace(table, columns={"weight": pa.array(cells, pa.large_string())})


def _marked(ends: list[pa.Array], is_edge: np.ndarray) -> Listing:
    edges, others = (listing_of(ends[0].filter(rows), ends[1].filter(rows)) for rows in (is_edge, ~is_edge))
    return edges._replace(non_edges=others)


def _two_kinds(table: Table, ends: list[pa.Array]) -> tuple[str, str] | None:
    """User 7 and item 7 are two nodes."""
    headers = [table.headers.get(role, "") for role in _ENDS]
    if {_USER.find(headers), _ITEM.find(headers)} != {0, 1} or not pc.any(pc.is_in(ends[0], ends[1])).as_py():
        return None
    return ("user", "item") if _USER.find(headers) == 0 else ("item", "user")
