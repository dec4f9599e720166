"""Batches as a pure function of seed, epoch and position, so that a resumed run sees what an unbroken one would."""

import os
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from oomkit.messages import InputError

_BATCHES_PER_POOL = 16  # sorted by length together: more gives less padding, fewer gives more varied batches


class Samples(ABC):
    """One split of a case's data, held in arrays."""

    lengths: np.ndarray | None = None  # set it to get batches of similar length

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def collate(self, indices: np.ndarray, rng: np.random.Generator) -> Any:
        """The batch of these samples. Draw all that is random from `rng`."""


def split_indices(count: int, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Training and validation indices, with at least one sample in each."""
    if count < 2:
        raise InputError("data.train has a single sample, so none is left to validate on. Add more, or set data.val.")
    order = np.random.default_rng(seed).permutation(count)
    held_out = min(max(round(count * fraction), 1), count - 1)
    return np.sort(order[held_out:]), np.sort(order[:held_out])


@dataclass
class Batches(Sequence[np.ndarray]):
    """Each batch's sample indices, as slices of one array."""

    order: np.ndarray  # [samples]
    starts: np.ndarray  # [batches]
    size: int

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, number: Any) -> Any:
        return self.order[self.starts[number] : self.starts[number] + self.size]


def in_order(count: int, batch_size: int, lengths: np.ndarray | None = None) -> Batches:
    """Batches for evaluation: the longest samples first, or else as they come."""
    order = np.arange(count) if lengths is None else np.argsort(-lengths, kind="stable")
    return Batches(order, np.arange(0, count, batch_size), batch_size)


def shuffled(count: int, batch_size: int, lengths: np.ndarray | None, rng: np.random.Generator) -> Batches:
    """Batches for training. Given lengths, each holds samples of similar length, and the two costliest come first."""
    order, starts = rng.permutation(count), np.arange(0, count, batch_size)
    if lengths is not None:
        order = order[np.lexsort((-lengths[order], np.arange(count) // (batch_size * _BATCHES_PER_POOL)))]
        rng.shuffle(starts)
        # If memory runs out, it does so in the steps that are traced and planned: the second has optimizer state.
        costs = np.minimum(count - starts, batch_size) * lengths[order[starts]]
        first = np.argsort(costs, kind="stable")[-2:]
        starts = np.concatenate([starts[first], np.delete(starts, first)])
    return Batches(order, starts, batch_size)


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

    @property
    def total_batches(self) -> int:
        return -(-len(self.samples) // self.batch_size)

    def __len__(self) -> int:
        return -(-self.total_batches // self.world_size)

    def __iter__(self) -> Iterator[Any]:
        # A generator, so that the position is read at the first batch: Lightning asks for the iterator earlier.
        epoch, done = self.position() if self.position else (0, 0)
        count, lengths = len(self.samples), self.samples.lengths
        if self.position:
            batches = shuffled(count, self.batch_size, lengths, np.random.default_rng([self.seed, epoch]))
        else:
            batches = in_order(count, self.batch_size, lengths)
        # Every process takes as many steps, so the last round may wrap around. Evaluation drops those repeats.
        numbers = range(self.rank, len(self) * self.world_size, self.world_size)[done:]
        dataset = _Epoch(self.samples, batches, (self.seed, epoch))
        if self.workers:
            options: dict[str, Any] = {"generator": torch.Generator(), "worker_init_fn": _outlive_signals}
            yield from DataLoader(
                dataset, None, sampler=numbers, num_workers=self.workers, collate_fn=_as_it_is, **options
            )
        else:
            yield from (dataset[number] for number in numbers)

    def state_dict(self) -> dict[str, Any]:
        """Tells Lightning that this loader can resume. All its state is the trainer's position."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def _as_it_is(batch: Any) -> Any:
    return batch  # torch's default would turn its arrays into tensors


def _outlive_signals(worker: int) -> None:
    """A signal to the whole group, or to each process as Slurm sends it, must leave the run time to save its state."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_exit_when_parent_says, daemon=True).start()


def _exit_when_parent_says() -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
        pass
    os._exit(0)


@dataclass
class _Epoch(Dataset[Any]):
    samples: Samples
    batches: Batches
    key: tuple[int, int]

    def __getitem__(self, number: int) -> Any:
        rng = np.random.default_rng([*self.key, number + 1])
        return self.samples.collate(self.batches[number % len(self.batches)], rng)
