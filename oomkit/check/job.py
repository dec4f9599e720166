"""What to check, and against what. It travels to the plan's process as JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

DEFAULT_SECONDS = 300.0


@dataclass(frozen=True)
class Job:
    """A script to check, with its arguments, its budget and the changes to apply."""

    script: str  # the path of a script or a notebook; with `module`, a module's name
    arguments: Sequence[str] = ()
    budget: int | None = None
    ram: int | None = None  # a limit for the host's tensors
    max_seconds: float = DEFAULT_SECONDS  # for each plan
    module: bool = False  # as `python -m`
    gpu: str | None = None
    nproc: int | None = None  # the processes of a torchrun job
    changes: Sequence[str] = ()  # by name, applied from outside
    allow_side_effects: bool = False

    # What to hand back
    snapshot: bool = False
    show_output: bool = False  # whether the script's own output goes to the terminal
    survey: bool = False  # whether to look for the places of all the other changes too
    replaced: Sequence[str] = ()  # the existing files that the reports would replace, unless the script reads them

    # What earlier plans of the same script have found out
    unused_graphs: Mapping[str, tuple[str, int]] = field(default_factory=dict)  # where `no_grad` goes
    followed: Sequence[str] = ()  # the libraries' modules whose loops are cut as the script's are
    whole: Sequence[tuple[str, int]] = ()  # the loops whose every result the script needs
    lowest: bool = False  # whether a plan's guesses assume the least memory, and not the most

    def without_extras(self) -> "Job":
        """Return the job with no survey or snapshot, for a plan of which only the figures are wanted."""
        return replace(self, survey=False, snapshot=False)

    def argument_values(self) -> list[str]:
        """Return the script's arguments, each `--name=value` as its value. Any of them may be a path."""
        return [word.rpartition("=")[2] for word in self.arguments]
