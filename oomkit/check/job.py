"""What to check, and against what. It travels to the plan's process as JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Job:
    """A script to check, with its arguments, its budget and the changes to apply."""

    script: str  # the path of a script or a notebook; with `module`, a module's name
    arguments: Sequence[str] = ()
    budget: int | None = None
    html: bool = False
    module: bool = False  # as `python -m`
    gpu: str | None = None
    nproc: int = 1  # the processes of a torchrun job
    changes: Sequence[str] = ()  # by name, applied from outside
    unused_graphs: Mapping[str, tuple[str, int]] = field(
        default_factory=dict
    )  # where `no_grad` goes, as a survey found
    survey: bool = False  # whether to look for the places of all the other changes too
    lowest: bool = False  # whether what a plan has to guess takes the extreme of least memory, and not of most
    allow_side_effects: bool = False
    replaced: Sequence[str] = ()  # the existing files that the reports would replace, unless the script reads them
