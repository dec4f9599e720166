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
_OF_LIBRARIES = {"trainer": "as in Lightning's Trainer", "optimizer": "as in torch.optim"}
_HEAD = """# Keys

This page is written from the files in [configs/](../configs). A case's keys add to those of `train`, or change their
defaults. `--cfg` prints the values that a command would use.
"""


def _rows(node: yaml.MappingNode, lines: list[str], prefix: str = "") -> Iterator[tuple[str, str, str]]:
    """Yield each key with its default and its comment."""
    for name, value in node.value:
        key = prefix + name.value
        if key in _NO_SETTINGS or name.value.startswith("_"):
            continue
        if isinstance(value, yaml.MappingNode) and value.value:
            yield from _rows(value, lines, f"{key}.")
        elif not str(default := yaml.safe_load(yaml.serialize(value))).startswith("${hydra"):
            comment = re.match(r"\s+# (.*)", lines[value.end_mark.line][value.end_mark.column :])
            shown = default if isinstance(default, str) else json.dumps(default)
            yield key, shown, comment[1] if comment else ""


def _read(path: Path) -> list[tuple[str, str, str]]:
    text = path.read_text()
    root: Any = yaml.compose(text)
    return list(_rows(root, text.splitlines()))


def _section(title: str, path: Path) -> str:
    """Return a file's table. A key without a comment means what it does in train.yaml, or in its library."""
    shared = {key: comment for key, _, comment in _read(CONFIGS / "train.yaml")}
    lines = [f"\n## {title}\n", "| key | default | meaning |", "|---|---|---|"]
    for key, default, comment in _read(path):
        meaning = comment or shared.get(key) or _OF_LIBRARIES.get(key.partition(".")[0], "")
        lines.append(f"| `{key}` | `{default}` | {meaning} |")
    return "\n".join([*lines, ""])


def page() -> str:
    files = {"train": CONFIGS / "train.yaml"} | {f"train case={name}": path for name, path in shipped_cases().items()}
    files |= {name: CONFIGS / f"{name}.yaml" for name in ("predict", "evaluate", "export")}
    return _HEAD + "".join(_section(f"`{title}`", path) for title, path in files.items())
