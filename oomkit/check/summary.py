"""What a search found, in words and as JSON."""

import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oomkit.check.catalog import CHANGES, is_exact
from oomkit.check.largest import PLACEHOLDER, accumulation
from oomkit.check.trial import Trial
from oomkit.support import system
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
        if change != "offload":
            return CHANGES[change].price
        price = f"{CHANGES[change].price}, and take {format_bytes(max(self.trial.host - self.host_before, 0))} there"
        if self.trial.job.ram is None and self.trial.host > system.total_memory():
            return f"{price}, which this machine does not have"
        return price

    def to_dict(self) -> dict[str, Any]:
        on_card = {name: self.trial.memory[name] for name in ("device_bytes", "margin_bytes") if self.trial.job.gpu}
        return {
            "changes": self.changes,
            "peak_tensor_bytes": self.trial.tensors,
            "peak_host_bytes": self.trial.host,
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
        if self.first.status != "over_budget" and "least_bytes" not in self.first.memory:
            return []
        best = self.remedies[0].trial if self.remedies else self.first
        notes = [f"{name} is not offered, as it would not be exact: {why}." for name, why in self.refused.items()]
        if best.status == "incomplete":
            return [f"That is not proven. Not seen: {'; '.join(best.outcome.not_seen)}.", *notes]
        return notes if best.within else [*_what_is_left(best), *notes]

    @property
    def worked_fix(self) -> tuple[str, Path] | None:
        """Return a sentence and the file with the cure, where no setting removes the first finding's cause."""
        first = self.first
        if first.within or not first.survey.like_a_case or any("no_grad" in r.changes for r in self.remedies[:1]):
            return None
        kind = first.findings[0]["kind"]
        if not (path := fixes_by_kind().get(kind)):
            return None
        return f"The cure for {kind} is another algorithm, which no setting gives. One to copy:", path

    def __str__(self) -> str:
        lines = [self.lead]
        for number, remedy in enumerate(self.remedies, 1):
            lines.append(f"{number}. {remedy.headline}")
            lines += [_wrapped(text, "   ") for text in (*remedy.edits, f"Price: {remedy.price}")]
        lines += map(_wrapped, self.notes)
        if self.worked_fix:
            lines += map(str, self.worked_fix)
        return "\n".join(lines)


def summarise(first: Trial, trials: list[Trial], refused: dict[str, str]) -> Summary:
    return Summary(first, [Remedy(trial, first.host) for trial in trials], refused)


def _what_is_left(trial: Trial) -> list[str]:
    held = {owner: size for owner, size in trial.memory["by_owner"].items() if size}
    by_size = sorted(held, key=held.__getitem__, reverse=True)
    notes = [f"What is left: {', '.join(f'{owner} {format_bytes(held[owner])}' for owner in by_size)}."]
    weights, gradients, room = held.get("weights", 0), held.get("gradients", 0), format_bytes(trial.room)
    if weights > trial.room:
        notes.append(f"The weights alone pass {room}. Load them in 16 bits or fewer, or take a smaller model.")
    elif weights + gradients > trial.room:
        notes.append(f"The weights and their gradients alone pass {room}. Train fewer of them (LoRA), or shard them.")
    elif any(finding["smaller_batch_helps"] for finding in trial.findings[:1]):
        notes.append("A smaller batch would help, and --largest finds it.")
    return notes


def describe_largest(largest: int | None, values: range, trial: Trial) -> str:
    if trial.status == "failed":
        return f"The search ended, as the script fails with the arguments {' '.join(trial.job.arguments)}."
    if largest is None and trial.is_cut_short:
        return f"The search ended, as the plan with the arguments {' '.join(trial.job.arguments)} has no verdict."
    if largest is None:
        return f"No value of {PLACEHOLDER} fits: even {values.start} needs {format_bytes(trial.total)}."
    text = f"The largest value of {PLACEHOLDER} that fits{', as far as seen,' if trial.status != 'ok' else ''} is "
    if largest == values[-1]:
        return f"{text}{largest}, the end of the range."
    text += f"{largest}, and {largest + 1} does not."
    if trial.survey.samples_meet:
        return _wrapped(
            f"{text} The samples of a batch are compared with each other, so a smaller one has another loss."
        )
    steps, size = accumulation(largest, values[-1])
    if setting := trial.survey.accumulation:
        edit = f"multiply {setting} by {steps}"
    else:
        edit = (
            "weight each loss by its share of all the samples or tokens that count, "
            f"and step the optimizer once in {steps} batches"
        )
    return _wrapped(
        f"{text} If it is the batch size, accumulate {steps} steps of {size} for an effective batch of {steps * size}: "
        f"{edit}. The gradients then stay through each forward pass, so check the script again."
    )


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text, 118, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False
    )
