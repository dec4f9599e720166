"""Sequences from a melted table, with a row a value."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cluster_lstm.io.long import column_of, from_long_table
from cluster_lstm.io.rows import VALUE, VARIABLE, number_sequences, order_rows, read_rows, row_times, to_series
from cluster_lstm.io.series import Known, Series
from cluster_lstm.io.tables import numbers, value_columns
from oomkit.data.ids import lookup, vocabulary
from oomkit.data.reader import ReadOptions
from oomkit.data.table import Table
from oomkit.support.messages import InputError, examples


def read_melted(path: Path, reading: ReadOptions, known: Known) -> Series:
    """Take the two columns besides the sequence, the label and the time for a feature's name and its value."""
    table = read_rows(path, reading, known)
    if known.features and all(column_of(name, table) for name in known.features):  # a further file may be long
        return from_long_table(table, known)
    spare = value_columns(table)
    if VARIABLE.matches(*spare) and VALUE.matches(*spare):
        table.adopt(VARIABLE)
        table.adopt(VALUE)
    elif len(spare) == 2:
        variable, value = sorted(spare, key=lambda name: len(pc.unique(table.spare[name])))
        table.assign("variable", variable)
        table.assign("value", value)
    else:
        raise InputError(f"{path} needs the columns variable and value, but has {examples(spare) or 'no others'}.")
    table.announce()
    return table.convert(lambda table: _pivot(table, known))


def _pivot(table: Table, known: Known) -> Series:
    """Gather the values that share a sequence and a time into one step."""
    sequence, _ = number_sequences(table)
    sequence = sequence.astype(np.int64)
    names = table.ids("variable")
    features = known.features or sorted(vocabulary(names).to_pylist())
    feature = lookup(names, pa.array(features, pa.large_string()))
    if (feature < 0).any():
        table.refuse("variable", feature < 0, f"the features are {examples(features)}.")

    channel = sequence * len(features) + feature  # [rows], one number for each feature of each sequence
    if "time" in table:
        time = row_times(table, channel)
        order_rows(table, channel, time)  # for its refusal of repeats
    else:  # each feature's values are in order
        time = _rank_within(channel)
    moments, moment_of_row = np.unique(time, return_inverse=True)
    steps, step_of_row = np.unique(sequence * len(moments) + moment_of_row, return_inverse=True)
    if len(steps) * len(features) > 10 * len(table):
        raise InputError(f"{table.source}: its {len(features):,} features share hardly any times. Resample them.")

    values = np.full((len(steps), len(features)), np.nan, dtype=np.float32)
    values[step_of_row, feature] = numbers(table, ["value"], "That column holds the values of all features.")[:, 0]
    lengths = np.bincount(steps // len(moments))
    return to_series(table, values, lengths, features, known)


def _rank_within(groups: np.ndarray) -> np.ndarray:
    """Return for each row how many rows of its group come before it."""
    order = np.argsort(groups, kind="stable")
    group_starts = np.searchsorted(groups[order], groups[order])
    ranks = np.arange(len(groups)) - group_starts
    return ranks[np.argsort(order)]
