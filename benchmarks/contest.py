"""What a benchmark hands to run.py."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec


@dataclass
class Contest:
    title: str
    entries: Mapping[str, Callable[[int], object]]  # ours first; each is called with the number of the round
    rounds: int = 15
    warm_up: int = 3
    figures: dict[str, dict[str, float]] = field(default_factory=dict)  # for each entry, any besides its time


def has_peer(module: str, install: str = "pip install '.[peers]'") -> bool:
    if not (found := find_spec(module) is not None):
        print(f"{module} is not installed, so its baseline is left out. Install it with: {install}")
    return found
