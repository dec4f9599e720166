"""In the script's process: applying a job's changes, and handing back what a search needs to know."""

from typing import Any

from oomkit.check.entry import Program
from oomkit.check.job import Job
from oomkit.check.patching import Patches
from oomkit.memory.report import Report


class Changes:
    def __init__(self, job: Job, program: Program) -> None:
        self.job, self.program = job, program

    def install(self, patches: Patches) -> None:
        """Call it last, just before the program starts."""

    def notes(self) -> list[str]:
        return []

    def survey(self, report: Report) -> dict[str, Any]:
        return {}
