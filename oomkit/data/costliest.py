"""The batches that a plan takes: the first ones, and the costliest of all that a run would reach."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from oomkit.data.batching import Loader, Samples


class Reach(NamedTuple):
    """The first `batches` of an epoch."""

    loader: Loader
    epoch: int
    batches: int


class Pick(NamedTuple):
    """One of the batches that a plan runs."""

    samples: Samples
    indices: np.ndarray
    key: tuple[int, int, int]  # of its random draws


class Picked:
    """A loader over chosen batches."""

    def __init__(self, picks: list[Pick]) -> None:
        self.picks = picks
        self.samples = picks[0].samples

    def __len__(self) -> int:
        return len(self.picks)

    def __iter__(self) -> Iterator[Any]:
        return (pick.samples.collate(pick.indices, np.random.default_rng(pick.key)) for pick in self.picks)


def with_costliest(reached: Sequence[Reach], first: int, warm_up: int = 0) -> list[Pick]:
    """Return the `first` batches, then any that is costlier than those past `warm_up`. Empty if there is no such batch.

    How a model's cost rises is not known, so each of these gets its costliest: the padded size, the same with the
    length squared, the size without padding, and the length.
    """
    places = []
    costs = []
    for part in reached:
        if not isinstance(part.loader, Loader) or part.loader.samples.lengths is None:
            return []
        counts, longest, total = part.loader.batches(part.epoch).measure(part.loader.samples.lengths)
        own_costs = np.stack([counts * longest, counts * longest**2, total, longest], axis=1)[: part.batches]
        costs.append(own_costs)
        places += [(part, number) for number in range(len(own_costs))]

    table = np.concatenate(costs)  # [batches, measures]
    chosen = list(range(min(first, len(places))))
    for measure in table.T:
        highest = measure[warm_up:].max(initial=0)
        highest_chosen = measure[chosen[warm_up:]].max(initial=0)
        if highest > highest_chosen:
            chosen.append(warm_up + int(measure[warm_up:].argmax()))
    if len(chosen) <= first:
        return []
    return [_pick(*places[index]) for index in chosen]


def _pick(part: Reach, number: int) -> Pick:
    loader = part.loader
    indices = loader.batches(part.epoch)[number].copy()
    return Pick(loader.samples, indices, key=(loader.seed, part.epoch, number + 1))
