"""Wide rows that hold several features of each step in turn, as x, y, x, y. Only `data.features_per_step` says so."""

from pathlib import Path

import numpy as np

from oomkit.data.refusals import Ambiguous
from oomkit.support.messages import InputError

_SAMPLE_ROWS = 300
_MOST_FEATURES = 64
_FEWEST_STEPS = 3
# Values a step apart differ by less than this share of what nearer ones do. A longer period may be a week's rhythm.
_CLEARLY_NEARER = {2: 0.8, 3: 0.8}
_FAR_NEARER = 0.5
_RUNS_ON = 0.7  # neighbours in one series differ by less than this share of what values a step apart do


def in_turn(names: list[str], features: int, path: Path) -> list[list[str]]:
    """Deal the columns out to so many features."""
    if len(names) % features:
        raise InputError(f"{path} has {len(names)} values a row, which make no whole steps of {features} features.")
    return [names[feature::features] for feature in range(features)]


def one_or_several(problem: str, *counts: int) -> Ambiguous:
    """Return the refusal of rows that may be one series, or any of these numbers of them."""
    cures = {f"If there are {count} features a step": {"features_per_step": count} for count in counts}
    return Ambiguous(problem, cures | {"If a row is one series": {"features_per_step": 1}})


def check_is_one_series(values: np.ndarray, path: Path) -> None:
    """Refuse [rows, steps, 1] in which a value is more like the one a few places on than like its neighbours."""
    rows = _sample(values)
    count = rows.shape[1]
    distances: list[float] = []
    for period in range(1, min(_MOST_FEATURES, count // _FEWEST_STEPS) + 1):
        distance = _distance(rows, period)
        is_nearest = distances and distance < _CLEARLY_NEARER.get(period, _FAR_NEARER) * min(distances)
        if is_nearest and count % period == 0:
            problem = f"{path}: its values alternate, as if each step had {period} features side by side."
            raise one_or_several(problem, period)
        distances.append(distance)


def check_is_several_series(values: np.ndarray, path: Path) -> None:
    """Refuse [rows, steps, features] that run on smoothly from each feature to the next, and so into the next step."""
    features = values.shape[2]
    rows = _sample(values)
    across_steps = _distance(rows[:, features - 1 :], 1, stride=features)
    if max(_distance(rows, 1), across_steps) < _RUNS_ON * _distance(rows, features):
        problem = f"{path}: its headers name {features} features, but its values run on as those of one series do."
        raise one_or_several(problem, features)


def _sample(values: np.ndarray) -> np.ndarray:
    """Return [rows, values] for some of the rows, with the features in turn."""
    rows = values[:: len(values) // _SAMPLE_ROWS + 1]
    return rows.reshape(len(rows), -1)


def _distance(rows: np.ndarray, places: int, stride: int = 1) -> float:
    """Return the mean difference of values so many places apart, or NaN, which passes no test, if there are none."""
    differences = np.abs(rows[:, places:] - rows[:, :-places])[:, ::stride]
    known = differences[np.isfinite(differences)]
    return float(known.mean()) if len(known) else np.nan
