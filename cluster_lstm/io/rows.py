"""What long and melted tables share: rows that each belong to one sequence, at one time."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cluster_lstm.io.series import Known, Series, fill_gaps
from cluster_lstm.io.tables import LABEL, SEQUENCE
from oomkit.data.columns import Role
from oomkit.data.ids import lookup, vocabulary
from oomkit.data.reader import ReadOptions
from oomkit.data.refusals import Ambiguous
from oomkit.data.table import Table
from oomkit.data.times import is_time_of_day
from oomkit.support.messages import quoted

_TIME = Role("time", "t step time_step timestep timestamp frame datetime date reading_id time_point", optional=True)
VARIABLE = Role("variable", "dim dimension channel feature sensor signal metric kind name axis")
VALUE = Role("value", "val reading measurement")
IF_MELTED = {"If each row is one value of a step": {"layout": "melted"}}
_DAY = 86_400


def read_rows(path: Path, reading: ReadOptions, known: Known) -> Table:
    """Read a table, and find its sequence, its label and its time. The other columns stay spare."""
    roles = [SEQUENCE, _TIME] if reading.is_predicting else [SEQUENCE, LABEL, _TIME]
    features = {name.casefold() for name in known.features or ()}
    roles = [_without_aliases(role, features) for role in roles]  # what was a feature in training stays one
    if reading.header is None and not reading.columns:
        reading = reading._replace(header=True)
    table = reading.table(path, roles, quiet=True, uses_all=True)
    table.drop_ignored()
    time_is_chosen = len(reading.columns or ()) >= len(roles)
    if known.time in table.spare and not time_is_chosen:
        table.release("time")
        table.assign("time", known.time)
    if "time" in table:
        table.join_date("time")
    return table


def _without_aliases(role: Role, names: set[str]) -> Role:
    return replace(role, aliases=" ".join(alias for alias in role.aliases.split() if alias not in names))


def columns_setting(table: Table, time: str | None = None) -> dict[str, list[str | int]]:
    """Return the `data.columns` that names this table's sequence and label, and any column of times."""
    names = [table.labels[role] for role in ("sequence", "label") if role in table]
    if time is not None:
        names.append(time)
    return {"columns": [name if table.has_header else int(name) for name in names]}


def number_sequences(table: Table) -> tuple[np.ndarray, pa.Array]:
    """Return the number of each row's sequence, and the sequences' ids."""
    owners = table.ids("sequence")
    ids = vocabulary(owners)
    return lookup(owners, ids), ids


def row_times(table: Table, owner: np.ndarray) -> np.ndarray:
    """Return each row's time. Times of day may pass midnight, if an owner's always move on by less than 12 hours."""
    time = table.times("time")
    if not is_time_of_day(table.columns["time"][0].as_py()):
        return time
    order = np.argsort(owner, kind="stable")
    same_owner = np.diff(owner[order]) == 0
    changes = np.diff(time[order])
    if (changes[same_owner] % _DAY < _DAY / 2).all():
        midnights = np.cumsum(same_owner & (changes < 0))
        time[order[1:]] += _DAY * midnights
    return time


def order_rows(table: Table, owner: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Return the order of the rows by owner and time, and refuse two that have both in common."""
    order = np.lexsort((time, owner))
    is_repeat = np.zeros(len(table), dtype=bool)
    is_repeat[order[1:]] = (np.diff(owner[order]) == 0) & (np.diff(time[order]) == 0)
    if not is_repeat.any():
        return order
    name = table.labels["time"]
    if 3 * is_repeat.sum() <= len(table):
        requirement = f"its sequence already has that step in column {quoted(name)}. Give each step one row."
        table.refuse("time", is_repeat, requirement)
    problem = f"{table.source}: many rows of a sequence share their time, which is column {quoted(name)}."
    if len(name) == 1:  # T may be a temperature
        raise Ambiguous(problem, {**IF_MELTED, "If that is a feature": columns_setting(table)})
    raise Ambiguous(problem, IF_MELTED)


def to_series(table: Table, values: np.ndarray, lengths: np.ndarray, features: list[str], known: Known) -> Series:
    """Return the table's sequences, given their values in order, as [all steps, features]."""
    sequence, ids = number_sequences(table)
    labels = _sequence_labels(table, sequence)
    series = Series(values, lengths, labels, ids, features, time=table.headers.get("time"))
    fill_gaps(series, known.missing, lambda row: f"{table.source}, sequence {ids[row]}")
    return series


def _sequence_labels(table: Table, sequence: np.ndarray) -> pa.Array | None:
    """Return the label of each sequence, which all its rows must share, or None if the table has no labels."""
    if "label" not in table or not pc.any(pc.not_equal(table.columns["label"], "")).as_py():
        return None
    of_rows = table.ids("label")
    _, first_rows = np.unique(sequence, return_index=True)
    labels = of_rows.take(first_rows)
    differs = pc.not_equal(of_rows, labels.take(sequence)).to_numpy(zero_copy_only=False)
    if differs.any():
        cure = (
            "A sequence has one label. Where it changes within a recording, give each stretch or window its own id. "
            f"If {quoted(table.labels['label'])} is not the label, see data.columns."
        )
        table.refuse("label", differs, f"its sequence has another one above. {cure}")
    return labels
