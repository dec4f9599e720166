"""`oomkit check`: run a script under the tracer, and report."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from oomkit.check.entry import Program, find_program
from oomkit.check.job import Job
from oomkit.check.sandbox import process
from oomkit.files import write_text
from oomkit.signals import Interrupted

_EXIT = {"ok": 0, "failed": 2, "over_budget": 3, "incomplete": 5}


def check(
    script: Path | str,
    arguments: Sequence[str],
    budget: int | None,
    measure: bool,
    to_json: Path | None,
    to_html: Path | None,
    *,
    module: bool = False,
    gpu: str | None = None,
    nproc: int = 1,
) -> int:
    job = Job(str(script), list(arguments), budget, bool(to_html), module, gpu, nproc)
    program = find_program(job)
    if measure:
        from oomkit.check.run import run

        outcome = run(**asdict(job))
    else:
        try:
            outcome = process.call("oomkit.check.run:run", asdict(job), _folders_at_stake(program))
        except Interrupted as interrupt:
            return 128 + interrupt.signal_number
    print(outcome["errors"], end="", file=sys.stderr)
    print(outcome["text"], end="")
    if to_json:
        write_text(to_json, json.dumps(outcome["json"], indent=2) + "\n")
    if to_html:
        write_text(to_html, outcome["html"])
    return _EXIT[outcome["json"]["status"]]


def _folders_at_stake(program: Program) -> list[Path]:
    named = filter(os.path.isdir, (word.rpartition("=")[2] for word in program.arguments))
    return [Path.cwd(), program.folder, *map(Path, named)]
