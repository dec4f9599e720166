"""Sequences from arrays, in memory or in an `.npz` file."""

import numpy as np
import pyarrow as pa

from cluster_lstm.io.series import Series, joined, unpadded
from oomkit.support.messages import InputError, examples


def from_arrays(
    arrays: dict[str, np.ndarray], where: str, missing: str | None = None, layout: str | None = None
) -> Series:
    """Take `x`, with any `y` and `lengths`. Its steps come before its features, unless `layout` is `channels_first`."""
    x = arrays.get("x", arrays.get("X"))
    y = arrays.get("y", arrays.get("Y"))
    lengths = arrays.get("lengths")
    if x is None or x.ndim not in (2, 3) or x.dtype.kind not in "biuf" or not x.size:
        raise InputError(
            f"{where} needs an array x of numbers, [sequences, steps, features]. It has {examples(arrays)}."
        )
    if x.ndim == 2:
        x = x[..., None]
    elif layout == "channels_first":
        x = x.swapaxes(1, 2)
    for name, array in (("y", y), ("lengths", lengths)):
        if array is not None and array.shape not in ((len(x),), (len(x), 1)):
            raise InputError(
                f"{where}: {name} is {list(array.shape)}, but needs one value for each of {len(x)} sequences."
            )
    sequences = _without_padding(x, lengths, where)
    labels = None if y is None else _as_labels(y, where)
    return joined(sequences, labels, missing, lambda row: f"{where}, x[{row}]")


def _without_padding(x: np.ndarray, lengths: np.ndarray | None, where: str) -> list[np.ndarray]:
    """Return each sequence up to its length, or without `lengths` up to the NaN at its end."""
    if lengths is None:
        return [unpadded(steps) for steps in x] if x.dtype.kind == "f" else list(x)
    longest = x.shape[1]
    if lengths.dtype.kind not in "iuf" or not np.isin(lengths, np.arange(1, longest + 1)).all():
        raise InputError(f"{where}: lengths must be whole numbers from 1 to {longest}, the steps of x.")
    return [steps[: int(length)] for steps, length in zip(x, lengths.ravel(), strict=True)]


def _as_labels(classes: np.ndarray, where: str) -> pa.Array:
    """Return classes of any type as text."""
    kind = classes.dtype.kind
    has_fractions = kind == "f" and not (classes % 1 == 0).all()
    if kind not in "biufUS" or has_fractions:
        raise InputError(f"{where}: y must hold classes, as whole numbers or text.")
    if kind == "S":
        classes = np.char.decode(classes, errors="replace")
    return pa.array(classes.ravel()).cast(pa.large_string())
