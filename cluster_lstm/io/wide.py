"""Sequences from a wide table, with a row a sequence and a column a step."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cluster_lstm.io.interleaved import check_is_one_series, check_is_several_series, in_turn
from cluster_lstm.io.open_headers import by_numbered_feature, check_headers_decide, name_times
from cluster_lstm.io.series import Known, Series, joined, unpadded
from cluster_lstm.io.steps import by_feature, by_feature_name, check_run_forwards
from cluster_lstm.io.tables import GAP, LABEL, SEQUENCE, numbers, value_columns
from oomkit.data import Role, Table
from oomkit.data.columns import Columns
from oomkit.data.plausible import check_thousands
from oomkit.data.reader import ReadOptions
from oomkit.data.refusals import Ambiguous
from oomkit.support.messages import InputError, examples, quoted

_NUMBER_OR_GAP = re.compile(rf"[-−+.,\de]*\d|{GAP}", re.IGNORECASE)

ValueTest = Callable[[np.ndarray, Path], None]


def read_ucr(path: Path, reading: ReadOptions, known: Known) -> Series:
    """Read a file of the UCR archive, whose label comes first, and whose rows are one series each."""
    return read_wide(path, reading, known, is_ucr=True)


def read_wide(path: Path, reading: ReadOptions, known: Known, is_ucr: bool = False) -> Series:
    """Take every column for a step, besides those of `data.columns`, which is `[label]` or `[sequence,label]`."""
    table = _read_all_spare(path, reading)
    first_column = next(iter(table.spare), None)
    roles = _chosen_roles(table, reading.columns) if reading.columns else _guessed_roles(table, known, is_ucr)
    for role, name in roles.items():
        table.assign(role, name)
    names = _step_columns(table, known)
    features = reading.features_per_step or (known.wide or {}).get("features_per_step")
    is_open = reading.checks_plausibility and not (features or known.trained or is_ucr)  # how many features there are
    if is_open and table.has_header:
        check_headers_decide(names, path)
    groups = _by_feature(table, names, features, path)
    test = _test_of_values(table, names, groups) if is_open else None
    for name in names:
        table.columns[f"value {name}"] = table.spare.pop(name).cast(pa.string()).combine_chunks()
    firsts = examples(group[0] for group in groups)
    table.announce(f"{len(groups)} feature(s) of {len(groups[0])} steps, from {firsts} on")

    series = table.convert(lambda table: _to_series(table, groups, reading, known, test))
    series.wide = {
        "values": len(names),
        "label": "first" if roles.get("label") == first_column else "last",
        "names": names if table.has_header else [],
        "features_per_step": features,
    }
    return series


def _by_feature(table: Table, names: list[str], features: int | None, path: Path) -> list[list[str]]:
    """Return each feature's columns: as the headers name them, or in turn if that gives another number than is set."""
    if features and (groups := by_numbered_feature(names, features, path)):
        if table.reading.checks_plausibility:
            check_run_forwards(groups, path)
        return groups
    named_features = len(by_feature_name(names))
    if table.has_header and (features in (None, named_features) or named_features == 1):
        groups = by_feature(names, path, table.reading.checks_plausibility)
        if features in (None, len(groups)):
            return groups
        names = groups[0]  # in the order of their numbers
    return in_turn(names, features or 1, path)


def _test_of_values(table: Table, names: list[str], groups: list[list[str]]) -> ValueTest | None:
    """Return the test by which the values may show that the headers have given the wrong number of features."""
    if len(groups) == 1:
        return None if table.has_header and name_times(names) else check_is_one_series
    stand_in_turn = [group[0] for group in groups] == names[: len(groups)]
    return check_is_several_series if stand_in_turn else None


def _read_all_spare(path: Path, reading: ReadOptions) -> Table:
    """Read the table with no column given a role."""
    roles = [Role("first")]  # a table cannot be read without one
    options = reading._replace(columns=[0])
    if reading.header is None:
        raw = options._replace(header=False).table(path, roles, quiet=True, uses_all=True)
        if raw.has_header or _starts_with_header(raw):  # otherwise the signs of any table's header decide
            options = options._replace(header=True)
    table = options.table(path, roles, quiet=True, uses_all=True)
    table.release("first")
    table.reading = reading
    table.drop_ignored()
    return table


def _starts_with_header(table: Table) -> bool:
    """Tell whether the first row is words above numbers, or the 0, 1, 2 that pandas writes."""
    columns = [column[:2].to_pylist() for column in (*table.columns.values(), *table.spare.values())]
    first_row = [cells[0] for cells in columns]
    words = [cell for cell in first_row if not _NUMBER_OR_GAP.fullmatch(cell)]
    if len(words) > len(first_row) / 2:
        return True
    if _is_word_above_number(columns[0]) or _is_word_above_number(columns[-1]):
        return True
    whole_numbers = [int(cell) for cell in first_row if cell.isdecimal()]
    counts_up = np.diff(whole_numbers) == 1
    return bool(counts_up.sum() >= max(len(first_row) - 3, 3))


def _is_word_above_number(cells: list[str]) -> bool:
    return len(cells) == 2 and not _NUMBER_OR_GAP.fullmatch(cells[0]) and bool(_NUMBER_OR_GAP.fullmatch(cells[1]))


def _chosen_roles(table: Table, columns: Columns) -> dict[str, str]:
    """Return the names of the label's and any sequence's column, from `data.columns`. Position -1 is the last."""
    names = list(table.spare)
    chosen = []
    for column in columns:
        is_position = isinstance(column, int) and -len(names) <= column < len(names)
        chosen.append(names[int(column)] if is_position else column)
    if len(chosen) > 2 or len(set(chosen) & set(names)) < len(chosen):
        raise InputError(
            f"{table.source}: a wide table's columns are [label] or [sequence,label], of {examples(names)}."
        )
    roles = ["sequence", "label"] if len(chosen) == 2 else ["label"]
    return dict(zip(roles, map(str, chosen), strict=True))


def _guessed_roles(table: Table, known: Known, label_first: bool) -> dict[str, str]:
    """Return the names of the sequence's and the label's columns, of those that the table has."""
    names = list(table.spare)
    roles = {}
    for role in (SEQUENCE, LABEL):
        position = role.find(names)
        if position is not None:
            roles[role.name] = names[position]
    rest = [name for name in value_columns(table) if name != roles.get("sequence")]  # the label and the steps
    fewest = 2 if "label" in roles else 1
    if len(rest) < fewest:
        raise InputError(f"{table.source} has no column of steps.")
    are_all_steps = len(rest) == 1 or (known.wide and len(rest) == known.wide["values"])
    if "label" not in roles and not are_all_steps:
        roles["label"] = _label_at_an_end(table, rest[0], rest[-1], known, label_first)
    return roles


def _label_at_an_end(table: Table, first: str, last: str, known: Known, label_first: bool) -> str:
    """Return the column that is the label: as in training, or as the format has it, or else by its values."""
    if known.wide:
        return first if known.wide["label"] == "first" else last
    if label_first:
        return first
    fitting = [name for name in (first, last) if _could_be_classes(table.spare[name])]
    if len(fitting) != 1:
        names = list(table.spare)
        cures = {f"If it is {quoted(name)}": {"columns": [names.index(name)]} for name in fitting}
        raise Ambiguous(f"{table.source}: cannot tell which column is the label. data.columns names it.", cures)
    return fitting[0]


def _could_be_classes(column: pa.Array) -> bool:
    """Tell whether a column has a few values that recur, with no fraction and no gap among them."""
    values = pc.unique(_classes(column))
    if not 1 < len(values) <= len(column) / 2:
        return False
    return not pc.any(pc.match_substring_regex(values, rf"\d[.,]\d|{GAP}")).as_py()


def _step_columns(table: Table, known: Known) -> list[str]:
    """Return the names of the columns of steps. If the table has those of training, they are taken in that order."""
    names = value_columns(table)
    if not names:
        raise InputError(f"{table.source} has no column of steps.")
    is_guessed = not table.has_header and not table.reading.columns
    if is_guessed and len(names) > 1 and _holds_ids(table.spare[names[0]], table.spare[names[1]]):
        columns = [int(names[0]), int(table.labels.get("label", -1))]
        raise Ambiguous(f"{table.source}: column {names[0]} may hold ids.", {"If so": {"columns": columns}})
    trained = known.wide.get("names") if known.wide else None
    if trained and set(trained) <= set(names):
        return trained
    return names


def _holds_ids(column: pa.Array, following: pa.Array) -> bool:
    """Tell whether a column holds whole numbers that all differ, while the next one holds other numbers."""
    if not pc.all(pc.utf8_is_decimal(column)).as_py() or pc.all(pc.utf8_is_decimal(following)).as_py():
        return False
    return len(pc.unique(column)) == len(column) > 4


def _to_series(
    table: Table, groups: list[list[str]], reading: ReadOptions, known: Known, test: ValueTest | None
) -> Series:
    """Convert the cells. `groups` has the names of each feature's columns, in the order of their steps."""
    features = [[f"value {name}" for name in group] for group in groups]
    if reading.checks_plausibility:
        for steps in features:
            check_thousands(pa.concat_arrays([table.columns[step] for step in steps]), table.source)
    table.reading = reading._replace(sanity_checks=False)  # one step's cells are too few to judge by
    cure = "Every column besides the label and the sequence's id is a step. See data.columns and data.ignore."
    values = np.stack([numbers(table, steps, cure) for steps in features], axis=2)  # [sequences, steps, features]
    if test:
        test(values, Path(table.source))
    labels = None
    if "label" in table and not reading.is_predicting:
        labels = _classes(table.ids("label"))
    series = joined([unpadded(sequence) for sequence in values], labels, known.missing, table.where)
    series.ids = table.columns.get("sequence")
    return series


def _classes(labels: pa.Array) -> pa.Array:
    """Return classes as whole numbers, which NumPy and Matlab write as 1.0000000e+00."""
    if pc.all(pc.match_substring_regex(labels, r"^-?\d+\.\d+(e\+\d+)?$")).as_py():
        return labels.cast(pa.float64()).cast(pa.large_string())
    return labels
