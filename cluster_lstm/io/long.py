"""Sequences from a long table, with a row a step, or from a melted one, with a row a value."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cluster_lstm.io.series import Known, Series, fill_gaps
from cluster_lstm.io.tables import LABEL, ROW_NUMBERS, SEQUENCE, numbers
from oomkit.data import Role, Table
from oomkit.data.ids import lookup, vocabulary
from oomkit.data.reader import ReadOptions
from oomkit.data.refusals import Ambiguous, Implausible
from oomkit.support.messages import InputError, examples, log, quoted

_TIME = Role("time", "t step time_step timestep timestamp frame datetime date reading_id time_point", optional=True)
_VARIABLE = Role("variable", "dim dimension channel feature sensor signal metric kind name axis")
_VALUE = Role("value", "val reading measurement")
_TIME_WORD = re.compile(
    r"(?i)(?<![a-z])(time(stamp)?|t|ts|epoch|unix|elapsed|(milli)?seconds?|millis|ms|day|hour|minute)s?(?![a-z])"
)
_DAY = 86_400
_EARLIEST_STAMP = 1e9  # in seconds or any finer unit
_WIDE = {"If each row is a sequence": {"layout": "wide"}}
_LONG = {"If each row is a step": {"layout": "long"}}
_MELTED = {"If each row is one value of a step": {"layout": "melted"}}


def read_long(path: Path, reading: ReadOptions, known: Known) -> Series:
    """Take every column besides the sequence, the label and the time for a feature."""
    table = _read(path, reading, known)
    if not reading.layout and not known.features:
        _check_is_long(table)
    return _by_column(table, known)


def read_melted(path: Path, reading: ReadOptions, known: Known) -> Series:
    """Take the two columns besides the sequence, the label and the time for a feature's name and its value."""
    table = _read(path, reading, known)
    if known.features and all(_column_of(name, table) for name in known.features):
        return _by_column(table, known)
    spare = [name for name in table.spare if not ROW_NUMBERS.fullmatch(name)]
    if _VARIABLE.find(spare) is not None and _VALUE.find(spare) is not None:
        table.adopt(_VARIABLE)
        table.adopt(_VALUE)
    elif len(spare) == 2:
        spare.sort(key=lambda name: len(pc.unique(table.spare[name])))
        table.assign("variable", spare[0])
        table.assign("value", spare[1])
    else:
        raise InputError(f"{path} needs the columns variable and value, but has {examples(spare) or 'no others'}.")
    table.announce()
    return table.convert(lambda table: _by_row(table, known))


def _read(path: Path, reading: ReadOptions, known: Known) -> Table:
    features = {name.casefold() for name in known.features or ()}
    roles = [SEQUENCE, LABEL, _TIME] if reading.prefix else [SEQUENCE, _TIME]  # `predict` has no use for labels
    roles = [replace(r, aliases=" ".join(a for a in r.aliases.split() if a not in features)) for r in roles]
    if reading.header is None and not reading.columns:
        reading = reading._replace(header=True)
    table = reading.table(path, roles, quiet=True, uses_all=True)
    table.drop_ignored()
    if known.time in table.spare and len(reading.columns or ()) < len(roles):
        table.release("time")
        table.assign("time", known.time)
    if "time" in table:
        table.join_date("time")
    return table


def _check_is_long(table: Table) -> None:
    path, spare = table.source, list(table.spare)
    if (
        (variable := _VARIABLE.find(spare)) is not None
        and _VALUE.find(spare) is not None
        and table.reading.checks_plausibility
    ):
        raise Ambiguous(f"{path}: {quoted(spare[variable])} may say which feature a value is of.", _MELTED | _LONG)
    if table.reading.columns:
        return
    if re.fullmatch(r"[-+.\deE]+", table.headers["sequence"]):
        raise Ambiguous(f"{path} has no header. Name the columns of a table with a row a step in data.columns.", _WIDE)
    if len(spare) > 1 and len(pc.unique(table.columns["sequence"])) == len(table):
        raise Ambiguous(f"{path}: each sequence would have a single step.", _WIDE | _LONG)
    if SEQUENCE.find([table.headers["sequence"]]) is None and len(spare) > 1:
        text = "%s: taking %s for the sequence's id. If each row is a sequence, set data.layout=wide."
        log.warning(text, path, table.headers["sequence"])


def _column_of(feature: str, table: Table) -> str | None:
    """Return the spare column of this name, or else the only one that differs from it in letter case alone."""
    alike = [name for name in table.spare if name.casefold() == feature.casefold()]
    return feature if feature in alike else alike[0] if len(alike) == 1 else None


def _by_column(table: Table, known: Known) -> Series:
    features = known.features or [name for name in table.spare if not ROW_NUMBERS.fullmatch(name)]
    columns = [_column_of(name, table) for name in features]
    absent = [name for n, name in enumerate(features) if not columns[n] or columns[n] in columns[:n]]
    if absent or not features:
        raise Ambiguous(f"{table.source} has no column for the feature(s) {examples(absent)}.", _WIDE)
    table.columns |= {
        f"feature {name}": table.spare.pop(str(at)).combine_chunks() for name, at in zip(features, columns, strict=True)
    }
    table.announce(f"features = {examples(features, 12)}")

    def convert(table: Table) -> Series:
        cure = "Every column besides the sequence, the label and the time is a feature, unless data.ignore names it."
        sequence, _ = _sequences(table)
        time = _times(table, sequence) if "time" in table else np.arange(len(table))
        order = _order(table, sequence, time)
        values = numbers(table, [f"feature {name}" for name in features], cure)
        if table.reading.checks_plausibility and not table.reading.columns and not known.features:
            _check_roles(table, sequence, time, dict(zip(features, values.T, strict=True)))
        return _series(table, values[order], np.bincount(sequence), features, known)

    return table.convert(convert)


def _by_row(table: Table, known: Known) -> Series:
    sequence, _ = _sequences(table)
    names = table.ids("variable")
    features = known.features or sorted(vocabulary(names).to_pylist())
    feature = lookup(names, pa.array(features, pa.large_string()))
    if (feature < 0).any():
        table.refuse("variable", feature < 0, f"the features are {examples(features)}.")
    own = sequence.astype(np.int64) * len(features) + feature
    if "time" in table:
        _order(table, own, time := _times(table, own))
    else:  # each feature's values are in order
        order = np.argsort(own, kind="stable")
        time = (np.arange(len(own)) - np.searchsorted(own[order], own[order]))[np.argsort(order)]
    moments, moment = np.unique(time, return_inverse=True)
    steps, step = np.unique(sequence.astype(np.int64) * len(moments) + moment, return_inverse=True)
    if len(steps) * len(features) > 10 * len(table):
        raise InputError(f"{table.source}: its {len(features):,} features share hardly any times. Resample them.")
    values = np.full((len(steps), len(features)), np.nan, dtype=np.float32)
    values[step, feature] = numbers(table, ["value"], "That column holds the values of all features.")[:, 0]
    return _series(table, values, np.bincount(steps // len(moments)), features, known)


def _sequences(table: Table) -> tuple[np.ndarray, pa.Array]:
    """Return the number of each row's sequence, and the sequences' ids."""
    ids = vocabulary(owners := table.ids("sequence"))
    return lookup(owners, ids), ids


def _times(table: Table, owner: np.ndarray) -> np.ndarray:
    """Return the times. Times of day that always move on by less than 12 hours may pass midnight."""
    time = table.times("time")
    if not re.match(r"\d?\d:\d\d", table.columns["time"][0].as_py()):
        return time
    order = np.argsort(owner, kind="stable")
    within, steps = np.diff(owner[order]) == 0, np.diff(time[order]) % _DAY
    if (steps[within] < _DAY / 2).all():
        time[order] += _DAY * np.concatenate([[0], np.cumsum(within & (np.diff(time[order]) < 0))])
    return time


def _order(table: Table, owner: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Return the rows by owner and time, where no two have both in common."""
    order = np.lexsort((time, owner))
    repeated = np.zeros(len(table), dtype=bool)
    repeated[order[1:]] = (np.diff(owner[order]) == 0) & (np.diff(time[order]) == 0)
    if 3 * repeated.sum() > len(table):
        problem = (
            f"{table.source}: many rows of a sequence share their time, which is column {quoted(table.labels['time'])}."
        )
        as_feature = {"If that is a feature": {"columns": _columns(table)}} if len(table.labels["time"]) == 1 else {}
        raise Ambiguous(problem, {**_MELTED, **as_feature})
    if repeated.any():
        column = quoted(table.labels["time"])
        table.refuse(
            "time", repeated, f"its sequence already has that step in column {column}. Give each step one row."
        )
    return order


def _columns(table: Table, *time: str) -> list[str | int]:
    """Return `data.columns` for this table's sequence and label, and the given column of times."""
    names = [*(table.labels[role] for role in ("sequence", "label") if role in table), *time]
    return [name if table.has_header else int(name) for name in names]


def _check_roles(table: Table, sequence: np.ndarray, time: np.ndarray, features: dict[str, np.ndarray]) -> None:
    """Refuse a column whose name gives it one role, and whose values give it another."""
    as_feature = {"If it is a feature": {"columns": _columns(table)}}
    counts_steps = len(table.labels.get("time", "")) > 1 and not (time % 1).any()  # a lone T may be whole degrees
    if "time" in table and not counts_steps and not _orders_steps(time, sequence):
        name = table.labels["time"]
        problem = f"{table.source}: {quoted(name)} is named like a time, but its values are in no order or step."
        raise Ambiguous(problem, {**as_feature, "If it is the time": {"columns": _columns(table, name)}})
    for name, values in features.items():
        is_stamp = np.nanmin(values, initial=np.inf) >= _EARLIEST_STAMP and np.ptp(values) < values[0] / 2
        if "time" not in table and (is_stamp or (_TIME_WORD.search(name) and _orders_steps(values, sequence))):
            problem = f"{table.source}: {quoted(name)} would be a feature, but looks like the time."
            raise Ambiguous(problem, {"If so": {"columns": _columns(table, name)}, **as_feature})
        ignored = {"To leave it out": {"ignore": [*(table.reading.ignore or ()), name]}}
        if is_stamp and _TIME_WORD.search(name):
            raise Implausible(f"{table.source}: {quoted(name)} would be a feature, but holds time stamps.", ignored)
        if "label" in table and _is_copy(values, table.columns["label"], sequence.max() + 1):
            raise Implausible(
                f"{table.source}: {quoted(name)} would be a feature, but is a copy of the label.", ignored
            )
    for name, cells in table.spare.items():
        if pc.any(pc.match_substring_regex(cells[:1000], r"^-?\d*[.,]\d*[1-9]$")).as_py():
            raise Implausible(
                f"{table.source}: {quoted(name)} is named like row numbers, but holds measurements. Rename it."
            )


def _is_copy(values: np.ndarray, labels: pa.Array, sequences: int) -> bool:
    """Tell whether each class has one value, and one of its own, though it has several sequences."""
    classes = labels.dictionary_encode().indices.to_numpy()
    of_class = values[np.unique(classes, return_index=True)[1]]
    return 1 < len(np.unique(of_class)) == len(of_class) <= sequences / 3 and (of_class[classes] == values).all()


def _orders_steps(values: np.ndarray, sequence: np.ndarray) -> bool:
    """Tell whether values behave as times do: they run one way in each sequence, or lie on a grid, or are stamps."""
    within = np.diff(sequence[order := np.argsort(sequence, kind="stable")]) == 0
    as_given, in_order = np.diff(values[order])[within], np.diff(values[np.lexsort((values, sequence))])[within]
    if not len(as_given) or (as_given > 0).all() or (as_given < 0).all() or values.min() >= _EARLIEST_STAMP:
        return True
    return bool(np.median(in_order) > 0 and np.isclose(in_order, np.median(in_order), rtol=0.05).mean() > 0.7)


def _series(table: Table, values: np.ndarray, lengths: np.ndarray, features: list[str], known: Known) -> Series:
    (sequence, ids), labels = _sequences(table), None
    if "label" in table and pc.any(pc.not_equal(table.columns["label"], "")).as_py():
        of_rows = table.ids("label")
        labels = of_rows.take(np.unique(sequence, return_index=True)[1])
        if (differs := pc.not_equal(of_rows, labels.take(sequence)).to_numpy(zero_copy_only=False)).any():
            cure = f"A sequence has one label. If {quoted(table.labels['label'])} is not that, see data.columns."
            table.refuse("label", differs, f"its sequence has another one above. {cure}")
    series = Series(values, lengths, labels, ids, features, time=table.headers.get("time"))
    fill_gaps(series, known.missing, lambda row: f"{table.source}, sequence {ids[row]}")
    return series
