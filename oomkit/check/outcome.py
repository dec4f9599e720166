"""What one run of a script under the tracer found. It travels from the plan's process as JSON.

Only the parent process knows why a plan was ended, and what a second plan found. So an outcome holds its report in
parts, and words the verdict when it is asked for its text or its page.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from oomkit.support.account import Account, account_text, wrapped
from oomkit.support.units import format_bytes

Status = Literal["ok", "over_budget", "incomplete", "failed"]

_JSON_FORMAT = 1


@dataclass(frozen=True)
class Memory:
    """A run's figures at its peak, in bytes."""

    tensors: int
    total: int  # all that the card holds, or without a card the tensors
    limit: int
    margin: int = 0  # what a real run may take beyond the total
    context: int = 0  # CUDA's own part of the total
    host: int = 0
    by_owner: dict[str, int] = field(default_factory=dict)
    least: int | None = None  # the total if every guess goes the best way

    @property
    def needed(self) -> int:
        """Return the figure that is held against the limit."""
        return self.total + self.margin


@dataclass(frozen=True)
class Survey:
    """What a search for remedies needs to know of a script."""

    how: dict[str, list[str]] = field(default_factory=dict)  # the edits, for each change that applies
    unused_graphs: Mapping[str, tuple[str, int]] = field(default_factory=dict)  # where `no_grad` would go
    refusals: dict[str, str] = field(default_factory=dict)  # why a change would not be exact
    moments: list[tuple[str, dict[str, int]]] = field(default_factory=list)  # a phase, and the bytes by owner
    accumulation: str | None = None  # the script's own setting for it, and where that stands
    samples_meet: bool = False  # whether the samples of a batch are compared, so that accumulation changes the loss

    # Of the first finding
    cause: str | None = None  # its kind
    like_a_case: bool = False  # whether a case of ours cures it
    smaller_batch_helps: bool = False


@dataclass(frozen=True)
class Checked:
    """What an outcome is about. After a search, that is one of the jobs that it tried."""

    script: str = ""
    arguments: Sequence[str] = ()
    changes: Sequence[str] = ()
    gpu: str | None = None
    ram: int | None = None
    nproc: int | None = None
    planned: bool = True


@dataclass(frozen=True)
class Outcome:
    """The verdict on a job, with the report behind it."""

    status: Status
    memory: Memory
    survey: Survey = field(default_factory=Survey)
    checked: Checked = field(default_factory=Checked)
    verdict: str = ""  # unless the outcome is incomplete
    host_warning: str = ""  # a line under the verdict
    account: Account | None = None
    message: str | None = None  # of a failure
    errors: str = ""  # for stderr
    unreached: list[str] = field(default_factory=list)  # the parts of the script that the plan did not see
    unfinished: bool = False  # whether the script was still running. The rest of it is then the last of `unreached`.
    guesses: list[str] = field(default_factory=list)  # what the plan took at its worst before the budget was passed
    rests_on_guesses: bool = False  # whether it might fit if those went the other way
    opened: list[str] = field(default_factory=list)  # those of the job's `replaced` that the script opened

    # Reasons to plan the job again
    to_follow: list[str] = field(default_factory=list)  # the libraries' modules with a long loop that was out of reach
    to_run_whole: tuple[str, int] | None = None  # the cut loop whose missing results may have made the script fail

    # Only for the files of `--json`, `--html` and `--snapshot`
    report: dict[str, Any] = field(default_factory=dict)  # as `Report.to_dict` gives it
    held_back: dict[str, list[str] | bool] | None = None
    seconds: float = 0.0
    finished: str = ""
    snapshot: dict[str, Any] | None = None

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Outcome":
        """Undo `dataclasses.asdict`."""
        records: dict[str, Any] = {
            "memory": Memory(**values["memory"]),
            "survey": Survey(**values["survey"]),
            "checked": Checked(**values["checked"]),
        }
        return cls(**values | records)

    def ended_early(self, reason: str) -> "Outcome":
        """Return an unfinished outcome with the reason why the rest of its script was not reached."""
        *others, rest = self.unreached
        return replace(self, unreached=[*others, f"{rest}, {reason}"])

    @property
    def not_seen(self) -> list[str]:
        """Return all that leaves the verdict open."""
        if self.rests_on_guesses:
            return [*self.unreached, ", or ".join(self.guesses)]
        return self.unreached

    @property
    def text(self) -> str:
        """Return the report for stdout."""
        if self.status == "failed" or not self.account:
            return ""
        lines = [*self.verdict_lines(), account_text(self.account)]
        lines += [wrapped(caveat, "  ") for caveat in self.caveats()]
        return "\n".join(lines) + "\n"

    def to_json(self) -> dict[str, Any]:
        """Return what `--json` writes."""
        memory = dict(self.report["memory"])
        memory["notes"] = [*memory["notes"], *self.caveats()]
        if self.memory.least is not None:
            memory["least_bytes"] = self.memory.least
        return {
            "format": _JSON_FORMAT,
            **self.report,
            "status": self.status,
            "checked": asdict(self.checked),
            "memory": memory,
            "message": self.message,
            "not_seen": self.not_seen,
            "seconds": self.seconds,
            "finished": self.finished,
            "held_back": self.held_back,
        }

    def verdict_lines(self) -> list[str]:
        """Return the verdict, and any warning about the host."""
        if self.rests_on_guesses:
            verdict = self._verdict_between_guesses()
        elif self.status == "incomplete":
            peak = format_bytes(self.memory.tensors)
            verdict = f"Incomplete: what was seen needs {peak} of tensors. Not seen: {'; '.join(self.unreached)}."
        else:
            verdict = self.verdict
        return [verdict, self.host_warning] if self.host_warning else [verdict]

    def _verdict_between_guesses(self) -> str:
        most = format_bytes(self.memory.total)
        doubt = f"by {', or '.join(self.guesses)}. At the most, it does not fit."
        if self.memory.least is None:
            return f"Incomplete: it needs up to {most}, {doubt} The plan for the least did not finish."
        return f"Incomplete: it needs from {format_bytes(self.memory.least)} to {most}, {doubt}"

    def caveats(self) -> list[str]:
        """Name what was not reached by a plan that passed its limit, as its verdict does not."""
        if self.unreached and (self.status == "over_budget" or self.rests_on_guesses):
            return [f"Not seen, so it may need more: {'; '.join(self.unreached)}."]
        return []
