"""Sequences from a wide table, with a row a sequence and a column a step."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cluster_lstm.io.series import Known, Series, joined, unpadded
from cluster_lstm.io.steps import by_feature
from cluster_lstm.io.tables import GAP, LABEL, ROW_NUMBERS, SEQUENCE, numbers
from oomkit.data import Role, Table
from oomkit.data.plausible import check_thousands
from oomkit.data.reader import ReadOptions
from oomkit.data.refusals import Ambiguous
from oomkit.support.messages import InputError, examples, quoted


def read_ucr(path: Path, reading: ReadOptions, known: Known) -> Series:
    """Read a file of the UCR archive, whose label comes first."""
    return read_wide(path, reading, known, label_first=True)


def read_wide(path: Path, reading: ReadOptions, known: Known, label_first: bool = False) -> Series:
    """Take every column for a step, besides those of `data.columns`, which is `[label]` or `[sequence,label]`."""
    whole = reading._replace(columns=[0])
    if reading.header is None:
        top = whole._replace(header=False).table(path, [Role("first")], quiet=True, uses_all=True)
        whole = whole._replace(header=top.has_header or _is_header(top))
    table = whole.table(path, [Role("first")], quiet=True, uses_all=True)
    table.release("first")
    table.reading = reading
    table.drop_ignored()
    first = next(iter(table.spare))
    for role, name in _roles(table, reading, known, label_first).items():
        table.assign(role, name)
    names = [name for name in table.spare if not ROW_NUMBERS.fullmatch(name)]
    if (
        not table.has_header
        and not reading.columns
        and len(names) > 1
        and _counts_rows(*map(table.spare.get, names[:2]))
    ):
        label = int(table.labels.get("label", -1))
        raise Ambiguous(f"{path}: column {names[0]} may hold ids.", {"If so": {"columns": [int(names[0]), label]}})
    if known.wide and known.wide.get("names") and set(known.wide["names"]) <= set(names):
        names = known.wide["names"]
    groups = by_feature(names, path, reading.checks_plausibility) if table.has_header else [names]
    steps = [[f"value {name}" for name in group] for group in groups]
    table.columns |= {f"value {name}": table.spare.pop(name).cast(pa.string()).combine_chunks() for name in names}
    table.announce(
        f"{len(groups)} feature(s) of {len(groups[0])} steps, from {examples(group[0] for group in groups)} on"
    )

    def convert(table: Table) -> Series:
        cure = "Every column besides the label and the sequence's id is a step. See data.columns and data.ignore."
        for group in steps if reading.checks_plausibility else ():
            check_thousands(pa.concat_arrays([table.columns[role] for role in group]), table.source)
        table.reading = reading._replace(sanity_checks=False)  # one step's cells are too few to judge by
        values = np.stack([numbers(table, group, cure) for group in steps], axis=2)
        labels = _classes(table.ids("label")) if "label" in table and reading.prefix else None
        series = joined(list(map(unpadded, values)), labels, known.missing, table.where)
        series.ids = table.columns.get("sequence")
        series.wide = {"values": len(names), "label": "first" if table.labels.get("label") == first else "last"}
        series.wide["names"] = names if table.has_header else []
        return series

    return table.convert(convert)


def _roles(table: Table, reading: ReadOptions, known: Known, label_first: bool) -> dict[str, str]:
    """Return the names of the sequence's and the label's columns, of those that the table has."""
    path, names = table.source, list(table.spare)
    if reading.columns:
        chosen = [names[c] if isinstance(c, int) and -len(names) <= c < len(names) else c for c in reading.columns]
        if len(chosen) > 2 or len(set(chosen) & set(names)) < len(chosen):
            raise InputError(f"{path}: a wide table's columns are [label] or [sequence,label], of {examples(names)}.")
        return dict(zip(("sequence", "label")[-len(chosen) :], map(str, chosen), strict=True))
    found = {role.name: names[at] for role in (SEQUENCE, LABEL) if (at := role.find(names)) is not None}
    rest = [name for name in names if name != found.get("sequence") and not ROW_NUMBERS.fullmatch(name)]
    if len(rest) < 2 - ("label" not in found):
        raise InputError(f"{path} has no column of steps.")
    if "label" in found or len(rest) < 2 or (known.wide and len(rest) == known.wide["values"]):
        return found
    if known.wide or label_first:
        return found | {"label": rest[0 if not known.wide or known.wide["label"] == "first" else -1]}
    fits = [name for name in (rest[0], rest[-1]) if _could_be_classes(table.spare[name])]
    if len(fits) != 1:
        cures = {f"If it is {quoted(name)}": {"columns": [names.index(name)]} for name in fits}
        raise Ambiguous(f"{path}: cannot tell which column is the label. data.columns names it.", cures)
    return found | {"label": fits[0]}


def _counts_rows(column: pa.Array, following: pa.Array) -> bool:
    whole = [pc.all(pc.utf8_is_decimal(cells)).as_py() for cells in (column, following)]
    return whole == [True, False] and len(pc.unique(column)) == len(column) > 4


def _is_header(table: Table) -> bool:
    """Tell whether the first row is words above numbers, or the 0, 1, 2 that pandas writes."""
    columns = [column[:2].to_pylist() for column in (*table.columns.values(), *table.spare.values())]
    numeric = [
        [bool(re.fullmatch(rf"[-−+.,\de]*\d|{GAP}", cell, re.IGNORECASE)) for cell in cells] for cells in columns
    ]
    counts = np.diff([int(cells[0]) for cells in columns if cells[0].isdecimal()]) == 1
    is_text = np.sum([not flags[0] for flags in numeric]) > len(columns) / 2
    return is_text or [False, True] in (numeric[0], numeric[-1]) or counts.sum() >= max(len(columns) - 3, 3)


def _could_be_classes(column: pa.Array) -> bool:
    values = pc.unique(_classes(column))
    return (
        1 < len(values) <= len(column) / 2 and not pc.any(pc.match_substring_regex(values, rf"\d[.,]\d|{GAP}")).as_py()
    )


def _classes(labels: pa.Array) -> pa.Array:
    """Return classes as whole numbers, which NumPy and Matlab write as 1.0000000e+00."""
    if pc.all(pc.match_substring_regex(labels, r"^-?\d+\.\d+(e\+\d+)?$")).as_py():
        return labels.cast(pa.float64()).cast(pa.large_string())
    return labels
