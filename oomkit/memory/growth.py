"""Memory that rises with every turn of a loop, and where that leads."""

from dataclasses import dataclass

from oomkit.memory.ledger import GRADIENTS, STATE, WEIGHTS, Block, Ledger, Round
from oomkit.units import KiB, MiB, format_bytes

# The first round sets things up, and one or two more may be held for a while. Three in a row is a trend.
_ROUNDS_IN_A_ROW = 3
ROUNDS_TO_SEE_GROWTH = _ROUNDS_IN_A_ROW + 2
_LEAST_WITH_GRAPH, _LEAST_WITHOUT = 16 * KiB, 1 * MiB  # a round; collecting a few predictions is no fault


@dataclass
class Growth:
    last: Round
    peak: int  # of that round
    rate: int  # bytes a round
    held: int  # by all rounds so far
    kept: list[Block]  # what one round left behind
    graph: bool  # whether that is still part of a graph
    total_rounds: int | None
    endless: bool = False  # the loop does not say how long it is

    @property
    def to_come(self) -> int:
        """The bytes that the rounds not run would add."""
        return self.rate * max((self.total_rounds or 0) - self.last.number, 0)

    def passes(self, budget: int) -> int:
        """The round in which the budget is passed, if the loop is long enough."""
        return self.last.number + (budget - self.peak) // self.rate + 1

    def describe(self, budget: int | None) -> str:
        text = f"Memory grows by {format_bytes(self.rate)} with each {self.last.loop}"
        if budget is None or self.peak > budget:
            return text + "."
        length = f" of {self.total_rounds:,}" if self.total_rounds and not self.endless else ""
        if self.total_rounds and self.passes(budget) > self.total_rounds:
            return f"{text}, and reaches {format_bytes(self.peak + self.to_come)} by the last{length}."
        return f"{text}, and passes {format_bytes(budget)} at {self.last.loop} {self.passes(budget):,}{length}."


def kept_from(ledger: Ledger, round_: Round) -> list[Block]:
    return [b for b in list(ledger.live) if b.round == round_ and b.owner not in (WEIGHTS, GRADIENTS, STATE)]


def find_growth(ledger: Ledger, rounds: list[Round], levels: list[int], total_rounds: int | None) -> Growth | None:
    """Called as the last of `rounds` ends. Its own blocks may still be on their way out, so those before it count."""
    earlier = rounds[1:-1][-_ROUNDS_IN_A_ROW:]
    if len(earlier) < _ROUNDS_IN_A_ROW or min(ledger.survivors[round_] for round_ in earlier) < _LEAST_WITH_GRAPH:
        return None
    kept = [kept_from(ledger, round_) for round_ in earlier]
    least, rate, _ = sorted(sum(block.bytes for block in blocks) for blocks in kept)
    graph = any(block.tensor and block.tensor() is not None for block in kept[1])
    # A full buffer keeps each new tensor too, but drops an old one for it.
    if least < (_LEAST_WITH_GRAPH if graph else _LEAST_WITHOUT) or levels[-1] - levels[-1 - _ROUNDS_IN_A_ROW] < least:
        return None
    return Growth(rounds[-1], ledger.round_peak, rate, rate * (rounds[-1].number - 1), kept[1], graph, total_rounds)
