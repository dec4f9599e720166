"""docs/keys.md: every key of the configs, with its default and the comment beside it."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from oomkit.support.resources import CONFIGS, shipped_cases

_NO_SETTINGS = {"defaults", "hydra", "help", "needs", "paths", "limits", "about", "tuned_gains", "cures", "bugs"}
_NO_SETTINGS |= {"fine_tuning", "inherits", "extras"}
_HEAD = """# Keys

This page is written from the files in [configs/](../configs). A case's keys add to those of `train`, or change their
defaults. `--cfg` prints the values that a command would use.
"""


def _rows(node: yaml.MappingNode, lines: list[str], prefix: str = "") -> Iterator[str]:
    for name, value in node.value:
        key = prefix + name.value
        if key in _NO_SETTINGS or name.value.startswith("_"):
            continue
        if isinstance(value, yaml.MappingNode) and value.value:
            yield from _rows(value, lines, f"{key}.")
        elif not str(default := yaml.safe_load(yaml.serialize(value))).startswith("${hydra"):
            comment = re.match(r"\s+# (.*)", lines[value.end_mark.line][value.end_mark.column :])
            shown = default if isinstance(default, str) else json.dumps(default)
            yield f"| `{key}` | `{shown}` | {comment[1] if comment else ''} |"


def _section(title: str, path: Path) -> str:
    text = path.read_text()
    root: Any = yaml.compose(text)
    rows = _rows(root, text.splitlines())
    return "\n".join([f"\n## {title}\n", "| key | default | meaning |", "|---|---|---|", *rows, ""])


def page() -> str:
    files = {"train": CONFIGS / "train.yaml"} | {f"train case={name}": path for name, path in shipped_cases().items()}
    files |= {name: CONFIGS / f"{name}.yaml" for name in ("predict", "evaluate", "export")}
    return _HEAD + "".join(_section(f"`{title}`", path) for title, path in files.items())
