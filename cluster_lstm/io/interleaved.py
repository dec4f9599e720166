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


def in_turn(names: list[str], features: int, path: Path) -> list[list[str]]:
    """Deal the columns out to so many features."""
    if len(names) % features:
        raise InputError(f"{path} has {len(names)} values a row, which make no whole steps of {features} features.")
    return [names[feature::features] for feature in range(features)]


def one_or_several(problem: str, features: int) -> Ambiguous:
    """Return the refusal of rows that may be one series, or so many side by side."""
    cures = {
        f"If there are {features} features a step": {"features_per_step": features},
        "If a row is one series": {"features_per_step": 1},
    }
    return Ambiguous(problem, cures)


def check_is_one_series(values: np.ndarray, path: Path) -> None:
    """Refuse [rows, values] in which a value is more like the one a few places on than like its neighbours."""
    rows = values[:: len(values) // _SAMPLE_ROWS + 1]
    count = rows.shape[1]
    distances: list[float] = []
    for period in range(1, min(_MOST_FEATURES, count // _FEWEST_STEPS) + 1):
        differences = np.abs(rows[:, period:] - rows[:, :-period])
        known = differences[np.isfinite(differences)]
        if not len(known):
            return
        is_nearest = distances and known.mean() < _CLEARLY_NEARER.get(period, _FAR_NEARER) * min(distances)
        if is_nearest and count % period == 0:
            problem = f"{path}: its values alternate, as if each step had {period} features side by side."
            raise one_or_several(problem, period)
        distances.append(known.mean())
