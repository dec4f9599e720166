"""What a search found, in words and as JSON."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oomkit.check.catalog import CHANGES, is_exact
from oomkit.check.largest import PLACEHOLDER, accumulation
from oomkit.check.trial import Trial
from oomkit.support import system
from oomkit.support.account import wrapped
from oomkit.support.resources import fixes_by_kind
from oomkit.support.units import format_bytes


@dataclass(frozen=True)
class Remedy:
    """A set of changes, with the plan that was made of it."""

    trial: Trial
    host_before: int  # the bytes on the host without them

    @property
    def changes(self) -> list[str]:
        return list(self.trial.job.changes)

    @property
    def headline(self) -> str:
        exact = "exact" if is_exact(self.changes) else "not exact"
        return f"--with {','.join(self.changes)} ({exact}): {self.trial.in_brief()}"

    @property
    def edits(self) -> list[str]:
        return [edit for name in self.changes for edit in self.trial.survey.how.get(name, ())]

    @property
    def price(self) -> str:
        prices = [self._price_of(name) for name in self.changes]
        if len(prices) == 1:
            return f"{prices[0]}."
        return " ".join(f"For {name}, {price}." for name, price in zip(self.changes, prices, strict=True))

    def _price_of(self, change: str) -> str:
        price = CHANGES[change].price
        if change != "offload":
            return price
        host = self.trial.memory.host
        price += f", and take {format_bytes(max(host - self.host_before, 0))} there"
        if self.trial.job.ram is None and host > system.total_memory():
            price += ", which this machine does not have"
        return price

    def to_dict(self) -> dict[str, Any]:
        """Return an entry of the JSON's `remedies`."""
        memory = self.trial.memory
        on_card = {"device_bytes": memory.total, "margin_bytes": memory.margin} if self.trial.job.gpu else {}
        return {
            "changes": self.changes,
            "peak_tensor_bytes": memory.tensors,
            "peak_host_bytes": memory.host,
            **on_card,
            "fits": self.trial.status == "ok",
            "exact": is_exact(self.changes),
            "how": " ".join(self.edits),
            "price": self.price,
        }


@dataclass(frozen=True)
class Summary:
    """The answer to `--fix`."""

    first: Trial  # the job as it was given
    remedies: list[Remedy]
    refused: dict[str, str]  # why each of these changes is not offered

    @property
    def lead(self) -> str:
        """Return the first sentence, which says whether anything was found."""
        if self.first.within:
            return "Nothing to fix: all that the plan saw fits."
        if self.first.is_cut_short:
            return "No change was tried, as the plan was ended before it passed the limit."
        if self.remedies and self.remedies[0].trial.within:
            return "What makes it fit, best first. Each figure is a plan of its own."
        if self.remedies:
            return "No change makes it fit. The nearest miss:"
        return "No change makes it fit, or brings it any nearer."

    @property
    def notes(self) -> list[str]:
        """Return what follows the remedies: what is unproven or left over, and the changes that were refused."""
        if self.first.status != "over_budget" and not self.first.outcome.rests_on_guesses:
            return []
        best = self.remedies[0].trial if self.remedies else self.first
        notes = []
        if best.status == "incomplete":
            notes.append(f"That is not proven. Not seen: {'; '.join(best.outcome.not_seen)}.")
        elif not best.within:
            notes += _what_is_left(best)
        notes += [f"{name} is not offered, as it would not be exact: {why}." for name, why in self.refused.items()]
        return notes

    @property
    def worked_fix(self) -> tuple[str, Path] | None:
        """Return a sentence and the file with the cure, where no setting removes the first finding's cause."""
        survey = self.first.survey
        if self.first.within or survey.cause is None or not survey.like_a_case:
            return None
        if self.remedies and "no_grad" in self.remedies[0].changes:
            return None
        path = fixes_by_kind().get(survey.cause)
        if not path:
            return None
        return f"The cure for {survey.cause} is another algorithm, which no setting gives. One to copy:", path

    def __str__(self) -> str:
        lines = [self.lead]
        for number, remedy in enumerate(self.remedies, 1):
            lines.append(f"{number}. {remedy.headline}")
            lines += [wrapped(text, "   ") for text in (*remedy.edits, f"Price: {remedy.price}")]
        lines += map(wrapped, self.notes)
        if self.worked_fix:
            lines += map(str, self.worked_fix)
        return "\n".join(lines)


def summarise(first: Trial, trials: list[Trial], refused: dict[str, str]) -> Summary:
    return Summary(first, [Remedy(trial, first.memory.host) for trial in trials], refused)


def _what_is_left(trial: Trial) -> list[str]:
    """Describe what a plan that does not fit still holds, and what else could shrink it."""
    held = {owner: size for owner, size in trial.memory.by_owner.items() if size}
    by_size = sorted(held, key=held.__getitem__, reverse=True)
    sizes = ", ".join(f"{owner} {format_bytes(held[owner])}" for owner in by_size)
    notes = [f"What is left: {sizes}."]
    weights = held.get("weights", 0)
    gradients = held.get("gradients", 0)
    limit = format_bytes(trial.memory.limit)
    if weights > trial.memory.limit:
        notes.append(f"The weights alone pass {limit}. Load them in 16 bits or fewer, or take a smaller model.")
    elif weights + gradients > trial.memory.limit:
        notes.append(f"The weights and their gradients alone pass {limit}. Train fewer of them (LoRA), or shard them.")
    elif trial.survey.smaller_batch_helps:
        notes.append("A smaller batch would help, and --largest finds it.")
    return notes


def describe_largest(largest: int | None, values: range, trial: Trial) -> str:
    """Word the answer to `--largest`."""
    arguments = " ".join(trial.job.arguments)
    if trial.status == "failed":
        return f"The search ended, as the script fails with the arguments {arguments}."
    if largest is None and trial.is_cut_short:
        return f"The search ended, as the plan with the arguments {arguments} has no verdict."
    if largest is None:
        return f"No value of {PLACEHOLDER} fits: even {values.start} needs {format_bytes(trial.memory.total)}."
    fits = "fits" if trial.status == "ok" else "fits, as far as seen,"
    answer = f"The largest value of {PLACEHOLDER} that {fits} is {largest}"
    if largest == values[-1]:
        return f"{answer}, the end of the range."
    return f"{answer}, and {largest + 1} does not. {_advice_on_accumulation(largest, values[-1], trial)}"


def _advice_on_accumulation(largest: int, wanted: int, trial: Trial) -> str:
    if trial.survey.samples_meet:
        return "The samples of a batch are compared with each other, so a smaller one has another loss."
    steps, size = accumulation(largest, wanted)
    if trial.survey.accumulation:
        edit = f"multiply {trial.survey.accumulation} by {steps}"
    else:
        edit = (
            "weight each loss by its share of all the samples or tokens that count, "
            f"and step the optimizer once in {steps} batches"
        )
    return (
        f"If it is the batch size, accumulate {steps} steps of {size} for an effective batch of {steps * size}: "
        f"{edit}. The gradients then stay through each forward pass, so check the script again."
    )
