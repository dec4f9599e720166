"""Tables whose rows are divided among the processes of a run, and the one collective that they talk through."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oomkit.support.factored import FactoredTable

PIECE_BYTES = 2**23  # of a table that are drawn, saved or read at once


@dataclass(frozen=True)
class Peers:
    """The processes of a run, as one of them sees them. All must make the same calls, in the same order."""

    rank: int = 0
    count: int = 1

    def share(self, size: int) -> int:
        """Return how many of `size` rows a process holds. The last ones may hold fewer, as with DTensor's `Shard`."""
        return -(-size // self.count)

    def own(self, size: int) -> range:
        """Return which of `size` rows this process holds."""
        share = self.share(size)
        first = self.rank * share
        return range(size)[first : first + share]

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send the next `sent[p]` rows to process p, and return those that all send here. gloo and NCCL can both."""
        if self.count == 1:
            return rows
        answers = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(answers, rows.contiguous(), received, sent)
        return answers

    def gather(self, rows: Tensor, received: list[int] | None = None) -> Tensor:
        """Return the rows of all processes. `received` has their numbers, if those differ."""
        sent = [len(rows)] * self.count
        return self.exchange(torch.cat([rows] * self.count), sent, received or sent)

    def numbers(self, own: int, device: torch.device) -> list[int]:
        """Return each process's number."""
        return self.gather(torch.tensor([own], device=device)).tolist()


class PlannedPeers(Peers):
    """The first process of a planned run. Each of the others seems to send it what it sends itself."""

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return torch.cat([rows[: sent[0]]] * self.count)


class RowSource(Protocol):
    """A tensor, or a stored table, from which a range of rows can be read."""

    @property
    def shape(self) -> torch.Size: ...

    def __getitem__(self, rows: slice, /) -> Tensor: ...


def pieces(rows: range, like: Tensor) -> Iterator[slice]:
    """Cut a range of rows at places that depend on a row's bytes alone, and so not on the number of processes."""
    row_bytes = like.shape[1:].numel() * like.element_size()
    step = max(PIECE_BYTES // row_bytes, 1)
    if not rows:
        return
    for start in range(rows.start - rows.start % step, rows.stop, step):
        yield slice(max(start, rows.start), min(start + step, rows.stop))


@torch.no_grad()
def copy_rows(target: Tensor, source: RowSource, first: int = 0) -> Tensor:
    """Fill `target` with the source's rows from `first` on, as far as there are any."""
    stop = min(first + len(target), source.shape[0])
    for piece in pieces(range(first, stop), target):
        target[piece.start - first : piece.stop - first] = source[piece]
    return target


class ShardedTable(FactoredTable):
    """A table of `size` rows, whose `weight` has only this process's `rows`.

    It has none until it is placed, since the first process builds the model before the others are started.
    """

    def __init__(self, size: int, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.shape = torch.Size((size, width))
        self.rows = range(0)
        self.weight = nn.Parameter(torch.empty(0, width, dtype=dtype))
        self.peers: Peers | None = None
        self.stored: RowSource | None = None  # the rows that it will take when it is placed
        self.register_state_dict_pre_hook(_hold_stored)
        self.register_load_state_dict_pre_hook(_hold)

    def first_values(self, rows: range, known: int) -> Tensor:
        """Return these rows of a new table. Those before the table's row `known` will be written over."""
        raise NotImplementedError

    def place(self, peers: Peers) -> None:
        """Take this process's rows: the stored ones, and new ones for the rest."""
        if peers == self.peers:
            return
        source = self.weight.detach() if self.peers else self.stored
        rows = peers.own(self.shape[0])
        known = 0 if source is None else source.shape[0]
        values = self.first_values(rows, known)
        if source is not None:
            copy_rows(values, source, rows.start)  # if this fails, the table is as it was
        self.peers = peers
        self.rows = rows
        self.stored = None
        self.weight = nn.Parameter(values)

    def hold(self) -> Peers:
        """Return the table's processes. Outside a run's, this one takes all the rows."""
        peers = self.peers or Peers()
        self.place(peers)
        return peers

    def load(self, source: RowSource) -> None:
        """Take the source's rows, now or once the table is placed. A small table need not wait."""
        if self.peers or self.shape.numel() * self.weight.element_size() <= PIECE_BYTES:
            self.hold()
            copy_rows(self.weight, source, self.rows.start)
        else:
            self.stored = source


def _hold(table: ShardedTable, *_: Any) -> None:
    table.hold()


def _hold_stored(table: ShardedTable, *_: Any) -> None:
    if table.stored is not None:
        table.hold()


def sharded_tables(module: nn.Module) -> dict[str, ShardedTable]:
    """Return a module's sharded tables, by their weight's name in its state."""
    return {f"{name}.weight": one for name, one in module.named_modules() if isinstance(one, ShardedTable)}
