"""The `.ts` files of sktime and aeon."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cluster_lstm.io.records import Records
from cluster_lstm.io.series import Known, Series, unpadded
from oomkit.data.reader import ReadOptions
from oomkit.data.text import text_lines
from oomkit.support.messages import InputError, quoted


def read_ts(path: Path, reading: ReadOptions, known: Known) -> Series:
    """Read a sequence a line: the values of each feature, and then any label, all joined by colons."""
    lines = text_lines(path, reading.encoding)
    flags = _read_header(lines, path)
    records = Records(path)
    for number, line in lines:
        if not line.startswith("#"):
            _add_line(records, number, line, labelled=flags.get("@classlabel", False))
    records.report_problems(reading.skip_bad)
    if not records.sequences:
        raise InputError(f"{path} has no sequences after an @data line. Is it a .ts file?")
    return records.to_series(known.missing)


def _read_header(lines: Iterator[tuple[int, str]], path: Path) -> dict[str, bool]:
    """Read the lines up to `@data`, and return for each keyword, in lower case, whether it is set to true."""
    flags = {}
    for _, line in lines:
        if line.lower() == "@data":
            break
        keyword, *values = line.lower().split()
        flags[keyword] = values[:1] == ["true"]
    for keyword, what in (("@timestamps", "time stamps"), ("@targetlabel", "regression targets")):
        if flags.get(keyword):
            raise InputError(f"{path} has {what}, which are not read. Use a long-form table with class labels.")
    return flags


def _add_line(records: Records, number: int, line: str, labelled: bool) -> None:
    parts = line.split(":")
    label = parts.pop().strip() if labelled else None
    steps = _parse_steps(parts)
    lacks_label = label is not None and (label == "" or "," in label)
    if steps is None or lacks_label:
        records.problems[number] = (
            f"{quoted(line)} is not equally long lists of numbers, joined by colons and followed by the label if "
            "@classLabel is true."
        )
    elif not records.fits(steps):
        records.problems[number] = f"{steps.shape[1]} series, but {records.sequences[0].shape[1]} above it."
    else:
        records.add(number, steps, label)


def _parse_steps(features: list[str]) -> np.ndarray | None:
    """Return [steps, features], or None unless these are equally long lists of numbers. A `?` is a gap."""
    if not features:
        return None
    try:
        values = np.array([feature.replace("?", "nan").split(",") for feature in features], dtype=np.float64)
    except ValueError:
        return None
    return unpadded(values.T)
