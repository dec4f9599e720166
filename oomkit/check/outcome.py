"""What one run of a script under the tracer found. It travels from the plan's process as JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from markupsafe import escape

_JSON_FORMAT = 1
UNFINISHED = "where the plan was ended"  # only the parent process knows why, and puts that in its place


@dataclass(frozen=True)
class Survey:
    """What a search for remedies needs to know of a script."""

    how: dict[str, list[str]] = field(default_factory=dict)  # the edits, for each change that applies
    unused_graphs: Mapping[str, tuple[str, int]] = field(default_factory=dict)  # where `no_grad` would go
    refusals: dict[str, str] = field(default_factory=dict)  # why a change would not be exact
    moments: list[tuple[str, dict[str, int]]] = field(default_factory=list)  # a phase, and the bytes by owner
    like_a_case: bool = False  # whether the first finding is one that a case of ours cures
    accumulation: str | None = None  # the script's own setting for it, and where that stands
    samples_meet: bool = False  # whether the samples of a batch are compared, so that accumulation changes the loss


@dataclass(frozen=True)
class Outcome:
    """The verdict on a job, with the report behind it."""

    status: str  # "ok", "over_budget", "incomplete" or "failed"
    report: dict[str, Any]  # as `Report.to_dict` gives it
    survey: Survey = field(default_factory=Survey)
    message: str | None = None  # of a failure
    not_seen: list[str] = field(default_factory=list)
    held_back: dict[str, Any] | None = None
    seconds: float = 0.0
    text: str = ""  # for stdout
    errors: str = ""  # for stderr
    html: str = ""
    opened: list[str] = field(default_factory=list)  # those of the job's `replaced` that the script opened
    guesses: list[str] = field(default_factory=list)  # what the plan took at its worst before the budget was passed
    unfinished: bool = False  # whether the script was still running
    to_follow: list[str] = field(default_factory=list)  # the libraries' modules with a long loop that was out of reach
    to_run_whole: tuple[str, int] | None = None  # the cut loop whose missing results may have made the script fail
    snapshot: dict[str, Any] | None = None

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Outcome":
        return cls(survey=Survey(**values.pop("survey")), **values)

    def reworded(self, old: str, new: str) -> "Outcome":
        """Return the outcome with other words in its text, its page and its list of what was not seen."""
        return replace(
            self,
            text=self.text.replace(old, new),
            html=self.html.replace(escape(old), escape(new)),
            not_seen=[entry.replace(old, new) for entry in self.not_seen],
        )

    def to_json(self) -> dict[str, Any]:
        """Return what `--json` writes."""
        names = "status", "message", "not_seen", "seconds", "held_back"
        return {"format": _JSON_FORMAT} | self.report | {name: getattr(self, name) for name in names}
