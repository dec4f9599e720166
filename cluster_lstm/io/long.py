"""Sequences from a long table, with a row a step."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cluster_lstm.io.rows import (
    IF_MELTED,
    VALUE,
    VARIABLE,
    columns_setting,
    number_sequences,
    order_rows,
    read_rows,
    row_times,
    to_series,
)
from cluster_lstm.io.series import Known, Series
from cluster_lstm.io.tables import SEQUENCE, numbers, value_columns
from oomkit.data import Table
from oomkit.data.reader import ReadOptions
from oomkit.data.refusals import Ambiguous, Implausible
from oomkit.support.messages import InputError, examples, log, quoted

_TIME_WORD = re.compile(
    r"(?i)(?<![a-z])(time(stamp)?|t|ts|epoch|unix|elapsed|(milli)?seconds?|millis|ms|day|hour|minute)s?(?![a-z])"
)
_EARLIEST_STAMP = 1e9  # in seconds or any finer unit
_IF_WIDE = {"If each row is a sequence": {"layout": "wide"}}
_IF_LONG = {"If each row is a step": {"layout": "long"}}


def read_long(path: Path, reading: ReadOptions, known: Known) -> Series:
    """Take every column besides the sequence, the label and the time for a feature."""
    if reading.layout or known.features:
        return from_long_table(read_rows(path, reading, known), known)
    try:
        table = read_rows(path, reading, known)
    except InputError as error:
        if error.trial:  # a matter of the text or of some rows, and not of the layout
            raise
        raise Ambiguous(str(error), _IF_WIDE) from None
    _check_is_long(table)
    return from_long_table(table, known)


def _check_is_long(table: Table) -> None:
    """Refuse a table that may be melted or wide."""
    path = table.source
    spare = list(table.spare)
    variable = VARIABLE.find(spare)
    if variable is not None and VALUE.matches(*spare) and table.reading.checks_plausibility:
        raise Ambiguous(f"{path}: {quoted(spare[variable])} may say which feature a value is of.", IF_MELTED | _IF_LONG)
    if table.reading.columns:
        return
    header = table.labels["sequence"]  # a position, if data.header=false
    if re.fullmatch(r"[-+.\deE]+", header):
        problem = f"{path} has no header. Name the columns of a table with a row a step in data.columns."
        raise Ambiguous(problem, _IF_WIDE)
    if len(spare) > 1 and len(pc.unique(table.columns["sequence"])) == len(table):
        raise Ambiguous(f"{path}: each sequence would have a single step.", _IF_WIDE | _IF_LONG)
    if len(spare) > 1 and not SEQUENCE.matches(header):
        if not _could_be_ids(table):
            raise Ambiguous(f"{path}: {quoted(header)} does not look like a sequence's id.", _IF_WIDE | _IF_LONG)
        text = "%s: taking %s for the sequence's id. If each row is a sequence, set data.layout=wide."
        log.warning(text, path, header)


def _could_be_ids(table: Table) -> bool:
    """Tell whether the sequence's column gives sequences of several rows, most of them with one label."""
    sequences = len(pc.unique(table.columns["sequence"]))
    if 2 * sequences > len(table):
        return False
    if "label" not in table:
        return True
    pairs = pa.table(table.columns).group_by(["sequence", "label"]).aggregate([])
    return len(pairs) < 1.5 * sequences


def column_of(feature: str, table: Table) -> str | None:
    """Return the spare column of this name, or else the only one that differs from it in letter case alone."""
    if feature in table.spare:
        return feature
    alike = [name for name in table.spare if name.casefold() == feature.casefold()]
    return alike[0] if len(alike) == 1 else None


def from_long_table(table: Table, known: Known) -> Series:
    """Take the spare columns for features, or of a further file those that training had."""
    features = known.features or value_columns(table)
    for feature, column in _feature_columns(table, features).items():
        table.columns[f"feature {feature}"] = table.spare.pop(column).combine_chunks()
    table.announce(f"features = {examples(features, 12)}")
    return table.convert(lambda table: _convert(table, features, known))


def _feature_columns(table: Table, features: list[str]) -> dict[str, str]:
    """Return the column of each feature. Each needs one of its own."""
    columns: dict[str, str] = {}
    absent = []
    for feature in features:
        column = column_of(feature, table)
        if column and column not in columns.values():
            columns[feature] = column
        else:
            absent.append(feature)
    if absent or not features:
        raise Ambiguous(f"{table.source} has no column for the feature(s) {examples(absent)}.", _IF_WIDE)
    return columns


def _convert(table: Table, features: list[str], known: Known) -> Series:
    sequence, _ = number_sequences(table)
    time = row_times(table, sequence) if "time" in table else np.arange(len(table))
    order = order_rows(table, sequence, time)
    cure = "Every column besides the sequence, the label and the time is a feature, unless data.ignore names it."
    values = numbers(table, [f"feature {name}" for name in features], cure)  # [rows, features]

    # Names have given the columns their roles, and their values may say otherwise.
    if table.reading.checks_plausibility and not table.reading.columns and not known.features:
        if "time" in table:
            _check_time(table, time, sequence)
        for name, column in zip(features, values.T, strict=True):
            _check_feature(table, name, column, sequence)
        _check_row_numbers(table)
    return to_series(table, values[order], np.bincount(sequence), features, known)


def _check_time(table: Table, time: np.ndarray, sequence: np.ndarray) -> None:
    """Refuse a column that is named like a time, and does not behave as one."""
    name = table.labels["time"]
    counts_steps = len(name) > 1 and not (time % 1).any()  # a lone T may be whole degrees
    if not counts_steps and not _behave_as_times(time, sequence):
        problem = f"{table.source}: {quoted(name)} is named like a time, but its values are in no order or step."
        cures = {"If it is a feature": columns_setting(table), "If it is the time": columns_setting(table, name)}
        raise Ambiguous(problem, cures)


def _check_feature(table: Table, name: str, values: np.ndarray, sequence: np.ndarray) -> None:
    """Refuse a feature that looks like the time, or is a copy of the label."""
    problem = f"{table.source}: {quoted(name)} would be a feature, but"
    are_stamps = np.nanmin(values, initial=np.inf) >= _EARLIEST_STAMP and np.ptp(values) < values[0] / 2
    is_named_as_time = _TIME_WORD.search(name) is not None
    if "time" not in table and (are_stamps or (is_named_as_time and _behave_as_times(values, sequence))):
        cures = {"If so": columns_setting(table, name), "If it is a feature": columns_setting(table)}
        raise Ambiguous(f"{problem} looks like the time.", cures)
    ignore_it = {"To leave it out": {"ignore": [*(table.reading.ignore or ()), name]}}
    if are_stamps and is_named_as_time:
        raise Implausible(f"{problem} holds time stamps.", ignore_it)
    if "label" in table and _copies_label(values, table.columns["label"], sequence.max() + 1):
        raise Implausible(f"{problem} is a copy of the label.", ignore_it)


def _check_row_numbers(table: Table) -> None:
    """Refuse fractions in the columns that are still spare, which were taken for row numbers."""
    for name, cells in table.spare.items():
        if pc.any(pc.match_substring_regex(cells[:1000], r"^-?\d*[.,]\d*[1-9]$")).as_py():
            raise Implausible(
                f"{table.source}: {quoted(name)} is named like row numbers, but holds measurements. Rename it."
            )


def _copies_label(values: np.ndarray, labels: pa.Array, sequences: int) -> bool:
    """Tell whether each class has one value, and one of its own, though it has several sequences."""
    classes = labels.dictionary_encode().indices.to_numpy()
    _, first_rows = np.unique(classes, return_index=True)
    of_class = values[first_rows]
    if not 1 < len(of_class) <= sequences / 3:
        return False
    all_differ = len(np.unique(of_class)) == len(of_class)
    return all_differ and bool((of_class[classes] == values).all())


def _behave_as_times(values: np.ndarray, sequence: np.ndarray) -> bool:
    """Tell whether values run one way in each sequence, or are time stamps, or lie on a grid."""
    order = np.argsort(sequence, kind="stable")
    same_sequence = np.diff(sequence[order]) == 0
    changes = np.diff(values[order])[same_sequence]
    if (changes > 0).all() or (changes < 0).all() or values.min() >= _EARLIEST_STAMP:
        return True
    spacings = np.diff(values[np.lexsort((values, sequence))])[same_sequence]
    usual = np.median(spacings)
    return bool(usual > 0 and np.isclose(spacings, usual, rtol=0.05).mean() > 0.7)
