"""results.json: every measured figure of the docs, by section, row and column."""

import json
from pathlib import Path
from typing import Any

from filelock import FileLock

FILE = Path(__file__).with_suffix(".json")


def stored() -> dict[str, dict[str, dict[str, Any]]]:
    gpu = FILE.with_name("gpu.json")  # which `make gpu` writes
    return json.loads(FILE.read_text()) | ({"gpu": json.loads(gpu.read_text())} if gpu.exists() else {})


def record(section: str, row: str, values: dict[str, Any]) -> None:
    with FileLock(FILE.with_suffix(".lock")):  # tests run side by side
        results = json.loads(FILE.read_text())
        results.setdefault(section, {}).setdefault(row, {}).update(values)
        FILE.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
