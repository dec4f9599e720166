"""The list of traffic and child processes that a plan held back. It is a file, since several processes add to it."""

import json
import os
from pathlib import Path

FLAG_ADVICE = (
    "A plan only downloads, and holds back other traffic and the programs that it cannot confine. "
    "To let them through, with the plan's made-up values, add --allow-side-effects."
)


class HeldBackError(OSError):
    """What a script gets in place of an answer that cannot be made up."""

    def __init__(self, what: str) -> None:
        super().__init__(f"oomkit held back {what}, as --allow-side-effects was not given")


class Journal:
    """A list of what was held back, which several processes append to."""

    def __init__(self, scratch: Path) -> None:
        self._path = scratch / "journal"

    def add(self, kind: str, text: str) -> None:
        printable = "".join(filter(str.isprintable, text[:200]))
        with self._path.open("ab") as file:
            file.write(json.dumps([kind, printable]).encode() + b"\n")

    def entries(self, kind: str) -> list[str]:
        """Return the texts of this kind, each once."""
        if not os.path.exists(self._path):
            return []
        entries = map(json.loads, self._path.read_bytes().splitlines())
        return list(dict.fromkeys(text for found, text in entries if found == kind))
