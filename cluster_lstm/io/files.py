"""The formats of sequences, and the one way in to all of them."""

import re
from collections.abc import Callable
from pathlib import Path

from cluster_lstm.io.arff import read_arff
from cluster_lstm.io.arrays import from_arrays
from cluster_lstm.io.long import read_long
from cluster_lstm.io.melted import read_melted
from cluster_lstm.io.series import Known, Series
from cluster_lstm.io.ts import read_ts
from cluster_lstm.io.wide import read_ucr, read_wide
from oomkit.data.formats import Format, recognise
from oomkit.data.npz import read_npz
from oomkit.data.reader import ReadOptions
from oomkit.data.refusals import Implausible, with_all_refusals
from oomkit.support.messages import InputError

_AXES = "steps_first", "channels_first"  # the layouts of arrays
_UCR_NAME = re.compile(r"_(TRAIN|TEST)(\.tsv|\.txt)?(\.gz)?$")
# From this many features, and this many for each step, the two axes are likely to have been swapped.
_MIN_FEATURES = 8
_FEATURES_PER_STEP = 3


def _read_npz(path: Path, reading: ReadOptions, known: Known) -> Series:
    return from_arrays(read_npz(path), str(path), known.missing, reading.layout)


FORMATS: list[Format[Callable[[Path, ReadOptions, Known], Series]]] = [
    Format("long", read_long),
    Format("melted", read_melted),
    Format("wide", read_wide),
    Format("ucr", read_ucr),
    Format("npz", _read_npz, (".npz",)),
    Format("ts", read_ts, (".ts",), r"^@(problemName|classLabel)\s"),
    Format("arff", read_arff, (".arff",), r"^\s*@relation\s"),
]


def read_series(path: Path, reading: ReadOptions, known: Known) -> Series:
    """Read a file of sequences. Once there is training data, a table must have the shape that is `known` of it."""
    if path.is_dir():
        raise InputError(
            f"{path} is a folder, but sequences are read from one table. Join the files into one with a row a step, "
            "and add a column for the sequence's id and a column for its label."
        )

    def read(reading: ReadOptions) -> Series:
        file_format = recognise(path, FORMATS, _layout(path, reading, known))
        fills_gaps = "missing" in reading.settled
        series = file_format.read(path, reading, known._replace(missing="interpolate") if fills_gaps else known)
        names_axes = file_format.name == "ts" or reading.layout in _AXES
        if reading.checks_plausibility and not known.trained and not names_axes:
            _check_axes(series, path)
        return series

    return with_all_refusals(read, reading)


def _layout(path: Path, reading: ReadOptions, known: Known) -> str:
    """Return the layout that the file has, if it is a table."""
    if reading.layout and reading.layout not in _AXES:
        return reading.layout
    if not known.features and not reading.columns and _UCR_NAME.search(path.name):
        return "ucr"
    return "wide" if known.wide else "long"


def _check_axes(series: Series, path: Path) -> None:
    """Refuse sequences of many features and few steps."""
    steps = series.lengths.max()
    features = series.values.shape[1]
    if features < max(_MIN_FEATURES, _FEATURES_PER_STEP * steps):
        return
    if path.suffix.lower() == ".npz":
        cures = {"If x is [cases, channels, steps], as in aeon and torch": {"layout": "channels_first"}}
    else:
        cures = {"If each row is a sequence": {"layout": "wide"}}
    problem = f"{path} would have {features:,} features and only {steps:,} step(s), so the two axes may be swapped."
    raise Implausible(problem, cures)
