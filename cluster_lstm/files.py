"""Sequences of any length from `.npz`, `.ts` and long-form tables."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oomkit.data import Role, Table, read_table
from oomkit.data.ids import lookup, vocabulary
from oomkit.data.npz import read_npz
from oomkit.data.table import Reading
from oomkit.data.text import extension, text_lines
from oomkit.messages import InputError, examples, quoted

_ROW_NUMBERS = re.compile(r"|id|index|row_?id|Unnamed: \d+|__index_level_\d+__", re.IGNORECASE)  # are no features
_ROLES = [
    Role("sequence", "seq series sample instance case id index"),
    Role("label", "class target y", optional=True),
    Role("time", "t step time_step timestep timestamp frame date", optional=True),
]


@dataclass
class Series:
    """Sequences laid end to end."""

    values: np.ndarray  # [all steps, features]
    lengths: np.ndarray  # [sequences]
    labels: pa.Array | None
    ids: pa.Array | None = None  # a table's own
    features: list[str] | None = None  # a table's column names

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    def padded(self, rows: np.ndarray) -> np.ndarray:
        """[rows, longest, features], with NaN past each sequence's end."""
        steps = np.arange(self.lengths[rows].max())
        real = steps < self.lengths[rows, None]
        padded = np.full((*real.shape, self.values.shape[1]), np.nan, dtype=np.float32)
        padded[real] = self.values[(self.starts[rows, None] + steps)[real]]
        return padded


def read_series(path: Path, reading: Reading, features: list[str] | None = None) -> Series:
    """`features` names the columns to take from a table, if they are known already."""
    if extension(path) == ".npz":
        return from_arrays(read_npz(path), str(path))
    if extension(path) == ".ts":
        return _read_ts(path, reading.encoding)
    roles = [role for role in _ROLES if reading.prefix or role.name != "label"]  # `predict` has no use for labels
    roles = [
        replace(role, aliases=" ".join(a for a in role.aliases.split() if a not in (features or ()))) for role in roles
    ]
    if reading.header is None and not reading.columns:
        reading = reading._replace(header=True)
    return _from_table(read_table(path, roles, *reading), features)


def from_arrays(arrays: dict[str, np.ndarray], where: str) -> Series:
    x, y, lengths = arrays.get("x", arrays.get("X")), arrays.get("y", arrays.get("Y")), arrays.get("lengths")
    if x is None or x.ndim not in (2, 3) or x.dtype.kind not in "biuf" or not x.size:
        raise InputError(
            f"{where} needs an array x of numbers, [sequences, steps, features]. It has {examples(arrays)}."
        )
    x = x.reshape(*x.shape[:2], -1)
    for name, array in (("y", y), ("lengths", lengths)):
        if array is not None and array.shape not in ((len(x),), (len(x), 1)):
            raise InputError(
                f"{where}: {name} is {list(array.shape)}, but needs one value for each of {len(x)} sequences."
            )
    if lengths is None:  # NaN may pad the end
        lengths = np.array([max(x.shape[1] - np.isnan(steps).all(axis=1)[::-1].argmin(), 1) for steps in x])
    elif lengths.dtype.kind not in "iuf" or not ((lengths >= 1) & (lengths <= x.shape[1]) & (lengths % 1 == 0)).all():
        raise InputError(f"{where}: lengths must be whole numbers from 1 to {x.shape[1]}, the steps of x.")
    lengths = lengths.ravel().astype(np.int64)
    # A sequence at a time: one long one makes x mostly padding, which is not worth a copy or a mask.
    values = np.concatenate([steps[:length] for steps, length in zip(x, lengths, strict=True)], dtype=np.float32)
    if len(bad := np.flatnonzero(~np.isfinite(values).all(axis=1))):
        row = np.searchsorted(lengths.cumsum(), bad[0], side="right")
        raise InputError(f"{where}: x[{row}, {bad[0] - lengths[:row].sum()}] is missing or not finite. Fill it in.")
    if y is not None and (y.dtype.kind not in "biufUS" or (y.dtype.kind == "f" and not (y % 1 == 0).all())):
        raise InputError(f"{where}: y must hold classes, as whole numbers or text.")
    labels = None if y is None else np.char.decode(y, errors="replace") if y.dtype.kind == "S" else y
    return Series(values, lengths, None if labels is None else pa.array(labels.ravel()).cast(pa.large_string()))


def _read_ts(path: Path, encoding: str | None) -> Series:
    lines, headers = text_lines(path, encoding), {}
    for _, line in lines:
        if line.lower() == "@data":
            break
        if line.startswith("@"):
            headers[line.lower().split()[0]] = line.lower().split()[1:2] == ["true"]
    for header, what in (("@timestamps", "time stamps"), ("@targetlabel", "regression targets")):
        if headers.get(header):
            raise InputError(f"{path} has {what}, which are not read. Use a long-form table with class labels.")
    sequences: list[np.ndarray] = []
    labels, labelled = [], headers.get("@classlabel", False)
    for number, line in lines:
        if line.startswith("#"):
            continue
        parts = line.replace("?", "nan").split(":")
        labels += [parts.pop().strip()] if labelled else []
        try:
            steps = np.array([part.split(",") for part in parts], dtype=np.float64).T
        except ValueError:
            steps = np.empty((0, 0))
        while steps.size and np.isnan(steps[-1]).all():  # padding
            steps = steps[:-1]
        if not steps.size or not (np.abs(steps) < 3e38).all() or (labelled and not labels[-1]):
            raise InputError(
                f"{path}, line {number}: {quoted(line)} is not equally long lists of numbers, none missing, joined "
                "by colons and followed by the label if @classLabel is true."
            )
        if sequences and steps.shape[1] != sequences[0].shape[1]:
            raise InputError(f"{path}, line {number}: {steps.shape[1]} series, but {sequences[0].shape[1]} above it.")
        sequences.append(steps.astype(np.float32))
    if not sequences:
        raise InputError(f"{path} has no sequences after an @data line. Is it a .ts file?")
    lengths = np.array([len(steps) for steps in sequences])
    return Series(np.concatenate(sequences), lengths, pa.array(labels, pa.large_string()) if labelled else None)


def _from_table(table: Table, features: list[str] | None) -> Series:
    """One row a step. Every column besides the sequence, the label and the time is a feature."""
    spare = {name.casefold(): column for name, column in table.spare.items() if not _ROW_NUMBERS.fullmatch(name)}
    features = features or list(spare)
    if not features or (missing := [name for name in features if name not in spare]):
        raise InputError(f"{table.source} has no column for the feature(s) {examples(missing if features else '')}.")
    table.columns |= {f"feature {name}": spare[name].combine_chunks() for name in features}
    cure = "Every column besides the sequence, the label and the time is a feature."
    values = np.stack([table.numbers(f"feature {name}", cure).astype(np.float32) for name in features], axis=1)

    ids = vocabulary(table.ids("sequence"))
    sequence, time = lookup(table.ids("sequence"), ids), _times(table) if "time" in table else np.arange(len(table))
    order = np.lexsort((time, sequence))
    repeated = np.zeros(len(table), dtype=bool)
    repeated[order[1:]] = (np.diff(sequence[order]) == 0) & (np.diff(time[order]) == 0)
    if repeated.any():
        table.refuse("time", repeated, "its sequence already has that step. Give each step one row.")
    labels = None
    if "label" in table and pc.any(pc.not_equal(table.columns["label"], "")).as_py():
        labels = table.ids("label").take(np.unique(sequence, return_index=True)[1])
        if (differs := pc.not_equal(table.ids("label"), labels.take(sequence)).to_numpy(zero_copy_only=False)).any():
            table.refuse("label", differs, "its sequence has another one above. A sequence has one label.")
    return Series(values[order], np.bincount(sequence), labels, ids, features)


def _times(table: Table) -> np.ndarray:
    for kind in (pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        try:
            return table.ids("time").cast(kind).cast(pa.int64()).to_numpy()
        except pa.ArrowInvalid:
            continue
    return table.numbers("time", "Write times as numbers, or as 2026-01-31 12:00:00.")
