"""`oomkit check`: run a script under the tracer, and report."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from oomkit.check.sandbox import process
from oomkit.files import write_text
from oomkit.signals import Interrupted

_EXIT = {"ok": 0, "failed": 2, "over_budget": 3, "incomplete": 5}


def check(
    script: Path,
    arguments: Sequence[str],
    budget: int | None,
    measure: bool,
    to_json: Path | None,
    to_html: Path | None,
) -> int:
    if measure:
        from oomkit.check.run import run

        outcome = run(str(script), arguments, budget, bool(to_html))
    else:
        job = {"script": str(script), "arguments": list(arguments), "budget": budget, "html": bool(to_html)}
        try:
            outcome = process.call("oomkit.check.run:run", job, _folders_at_stake(script, arguments))
        except Interrupted as interrupt:
            return 128 + interrupt.signal_number
    print(outcome["errors"], end="", file=sys.stderr)
    print(outcome["text"], end="")
    if to_json:
        write_text(to_json, json.dumps(outcome["json"], indent=2) + "\n")
    if to_html:
        write_text(to_html, outcome["html"])
    return _EXIT[outcome["json"]["status"]]


def _folders_at_stake(script: Path, arguments: Sequence[str]) -> list[Path]:
    named = filter(os.path.isdir, (word.rpartition("=")[2] for word in arguments))
    return [Path.cwd(), script.parent, *map(Path, named)]
