"""Batches as a pure function of seed, epoch and position, so that a resumed run sees what an unbroken one would."""

import math
import multiprocessing
import os
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

_BATCHES_PER_POOL = 16  # sorted by length together: more gives less padding, fewer gives more varied batches
# A sample is long from 4 times the length that 9 in 10 stay within. Of the real data sets tried, none passes 3 times.
_USUAL_SHARE = 0.9
_USUAL_FACTOR = 4


class Samples(ABC):
    """One split of a case's data, held in arrays. A subclass implements `__len__` and `collate`.

    Attributes:
        lengths: of each sample. Set it to get batches of similar length, and small ones for long samples.
        by_length: False leaves the lengths mixed, for a model in which the samples of a batch meet.
        fewest: the least number of samples in the training batch of a long one. Batch normalisation needs two.
        are_batches: whether each sample is a whole batch, so that they are served one at a time.
    """

    lengths: np.ndarray | None = None
    by_length = True
    fewest = 2
    are_batches = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def collate(self, indices: np.ndarray, rng: np.random.Generator) -> Any:
        """Return the batch of these samples. Draw all that is random from `rng`."""

    def after(self, seen: int) -> "Samples":
        """Return the samples as they are once training has seen about so many, for a curriculum."""
        return self


@dataclass
class Batches(Sequence[np.ndarray]):
    """Each batch's sample indices, as slices of one array."""

    order: np.ndarray  # [samples]
    starts: np.ndarray  # [batches]
    size: int
    cuts: dict[int, int] = field(default_factory=dict)  # the start and size of each batch of long samples

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, number: Any) -> Any:
        start = self.starts[number]
        return self.order[start : start + self.cuts.get(start, self.size)]

    def measure(self, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each batch's number of samples, its longest length, and the sum of its lengths."""
        lengths = lengths[self.order].astype(float)
        starts = np.sort(self.starts)  # as `reduceat` needs them
        counts = np.diff(starts, append=len(lengths))
        longest = np.maximum.reduceat(lengths, starts)
        totals = np.add.reduceat(lengths, starts)
        as_served = np.searchsorted(starts, self.starts)
        return counts[as_served], longest[as_served], totals[as_served]


def long_first(
    order: np.ndarray, batch_size: int, lengths: np.ndarray | None, usual: float | None = None, fewest: int = 1
) -> Batches:
    """Return the samples longer than `usual` in small batches, the longest first, and then the others as they come.

    A batch holds as many long samples as cost what a full batch of the usual length does, even where the cost is
    quadratic in the length. The last one is filled up with other samples. No size depends on `order`.
    """
    cuts: dict[int, int] = {}
    taken = 0
    if lengths is not None and len(order):
        usual = usual or _USUAL_FACTOR * max(float(np.quantile(lengths, _USUAL_SHARE, method="lower")), 1)
        is_long = lengths[order] > usual
        long = order[is_long]
        long = long[np.argsort(-lengths[long], kind="stable")]
        order = np.concatenate([long, order[~is_long]])
        while taken < len(long):
            size = max(int(batch_size * (usual / lengths[long[taken]]) ** 2), fewest)
            is_last = taken + size >= len(long)
            left_over = (len(order) - taken - size) % batch_size
            if is_last and left_over < fewest:
                size += left_over  # too few for a last batch of their own
            size = min(size, batch_size, len(order) - taken)
            cuts[taken] = size
            taken += size
    long_starts = np.array(list(cuts), dtype=np.int64)
    other_starts = np.arange(taken, len(order), batch_size)
    return Batches(order, np.concatenate([long_starts, other_starts]), batch_size, cuts)


def in_order(
    count: int, batch_size: int, lengths: np.ndarray | None = None, usual: float | None = None, by_length: bool = True
) -> Batches:
    """Batches for evaluation: the longest samples first, or else as they come."""
    order = np.argsort(-lengths, kind="stable") if lengths is not None and by_length else np.arange(count)
    return long_first(order, batch_size, lengths, usual)


def shuffled(
    count: int,
    batch_size: int,
    lengths: np.ndarray | None,
    rng: np.random.Generator,
    usual: float | None = None,
    by_length: bool = True,
    fewest: int = 1,
) -> Batches:
    """Batches for training. Given lengths, each holds samples of similar length, and the two costliest come first."""
    batches = long_first(rng.permutation(count), batch_size, lengths, usual, fewest)
    if lengths is None or not (by_length or batches.cuts):
        return batches
    if by_length:
        rest = batches.order[sum(batches.cuts.values()) :]
        pools = np.arange(len(rest)) // (batch_size * _BATCHES_PER_POOL)
        rest[:] = rest[np.lexsort((-lengths[rest], pools))]
    rng.shuffle(batches.starts)
    # If memory runs out, it does so at once. The costliest is second, since that step has optimizer state.
    counts, longest, _ = batches.measure(lengths)
    first = np.argsort(counts * longest, kind="stable")[-2:]
    batches.starts = np.concatenate([batches.starts[first], np.delete(batches.starts, first)])
    return batches


def within_budget(costs: np.ndarray, most_rows: int, budget: int) -> Iterator[slice]:
    """Yield blocks of consecutive rows whose costs sum to at most `budget`. A costlier row is a block of its own."""
    totals = np.concatenate([[0], np.cumsum(costs, dtype=np.int64)])
    start = 0
    while start < len(costs):
        fitting = int(np.searchsorted(totals, totals[start] + budget, side="right")) - 1
        stop = min(max(fitting, start + 1), start + most_rows)
        yield slice(start, stop)
        start = stop


@dataclass
class Loader:
    """What Lightning iterates over: this process's share of an epoch's batches, from the position reached."""

    samples: Samples
    batch_size: int
    seed: int
    position: Callable[[], tuple[int, int]] | None = None  # epoch and batches done; None for evaluation
    rank: int = 0
    world_size: int = 1
    workers: int = 0
    usual_length: float | None = None
    # Of the latest batch. A loss is a mean, which would make a long sample count for more the fewer it travels with.
    weight: float = field(default=1.0, init=False)
    _pool: "_Workers | None" = field(default=None, init=False, repr=False, compare=False)

    def batches(self, epoch: int) -> Batches:
        """Return the batches of all processes, in turn."""
        samples = self.samples
        count = len(samples)
        lengths = samples.lengths
        usual = self.usual_length
        if self.position:
            rng = np.random.default_rng([self.seed, epoch])
            batches = shuffled(count, self.batch_size, lengths, rng, usual, samples.by_length, samples.fewest)
        else:
            batches = in_order(count, self.batch_size, lengths, usual, samples.by_length)
        if lengths is not None and self.world_size > 1:
            self._give_costliest_to_first_process(batches, lengths)
        return batches

    def _give_costliest_to_first_process(self, batches: Batches, lengths: np.ndarray) -> None:
        """Sort the batches of each step by cost, since it is the first process that reports the memory."""
        counts, longest, _ = batches.measure(lengths)
        whole = len(batches) - len(batches) % self.world_size  # the batches of steps in which every process has one
        costs = (counts * longest**2)[:whole]
        steps = np.arange(whole) // self.world_size
        batches.starts[:whole] = batches.starts[np.lexsort((-costs, steps))]

    @property
    def total_batches(self) -> int:
        if self.samples.lengths is None:
            return math.ceil(len(self.samples) / self.batch_size)
        return len(self.batches(0))

    def __len__(self) -> int:
        return math.ceil(self.total_batches / self.world_size)

    def __iter__(self) -> Iterator[Any]:
        # A generator, so that the position is read at the first batch: Lightning asks for the iterator earlier.
        epoch, done = self.position() if self.position else (0, 0)
        batches = self.batches(epoch)
        # Every process takes as many steps, so the last round may wrap around. Evaluation drops those repeats.
        numbers = range(self.rank, len(self) * self.world_size, self.world_size)[done:]
        full_size = min(self.batch_size, len(self.samples))
        shares = {start: min(size / full_size, 1) for start, size in batches.cuts.items()}
        made = self._collate(epoch, batches, numbers)
        for number in numbers:
            self.weight = shares.get(batches.starts[number % len(batches)], 1.0)
            yield next(made)
        next(made, None)  # lets the workers end

    def _collate(self, epoch: int, batches: Batches, numbers: Sequence[int]) -> Iterator[Any]:
        draws = (
            _Draw(
                indices=batches[number % len(batches)],
                seed=(self.seed, epoch, number + 1),
                seen=epoch * len(self.samples) + number * self.batch_size,
            )
            for number in numbers
        )
        if not self.workers:
            return map(_Collator(self.samples).__getitem__, draws)
        if self._pool is None:
            self._pool = _Workers(self.samples, self.workers)
        return self._pool.collate(draws)

    def end_workers(self) -> None:
        self._pool = None  # torch stops them when their DataLoader goes

    def state_dict(self) -> dict[str, Any]:
        """Tells Lightning that this loader can resume. All its state is the trainer's position."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class _Draw(NamedTuple):
    """All that makes a batch. A worker is sent this, and so need know nothing of the epoch."""

    indices: np.ndarray
    seed: tuple[int, ...]
    seen: int  # samples before it


@dataclass
class _Collator(Dataset[Any]):
    samples: Samples

    def __getitem__(self, draw: _Draw) -> Any:
        return self.samples.after(draw.seen).collate(draw.indices, np.random.default_rng(draw.seed))


class _Draws:
    """A sampler that can be refilled. A DataLoader keeps the one that it was made with."""

    pending: Iterable[_Draw] = ()

    def __iter__(self) -> Iterator[_Draw]:
        return iter(self.pending)


class _Workers:
    """Processes that collate batches.

    Forked ones last for one pass. Spawned ones, as on Windows and macOS, stay: each has to import torch.
    """

    def __init__(self, samples: Samples, count: int) -> None:
        self._draws = _Draws()
        self._loader = DataLoader(
            _Collator(samples),
            batch_size=None,
            sampler=self._draws,
            num_workers=count,
            collate_fn=_as_it_is,
            worker_init_fn=_outlive_signals,
            generator=torch.Generator(),
            persistent_workers=multiprocessing.get_start_method() != "fork",
        )

    def collate(self, draws: Iterable[_Draw]) -> Iterator[Any]:
        self._draws.pending = draws
        return iter(self._loader)


def _as_it_is(batch: Any) -> Any:
    return batch  # torch's default would turn its arrays into tensors


def _outlive_signals(worker: int) -> None:
    """Have a worker ignore all signals to stop but its parent's, so that the run has time to save its state.

    A terminal signals the whole group, and Slurm each process.
    """
    if hasattr(os, "setpgrp"):
        os.setpgrp()
    else:  # Windows sends Ctrl-C to every process of the console
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_exit_when_parent_says, daemon=True).start()


def _exit_when_parent_says() -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
        pass
    os._exit(0)
