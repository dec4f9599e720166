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
_OF_OPTIMIZERS = {
    "lr": "the highest learning rate",
    "eps": "what keeps the step's divisor from 0",
    "weight_decay": "how fast the weights shrink, in proportion to the learning rate",
    "foreach": "step all weights at once, which takes a temporary as large as they are",
    "fused": "step them in one kernel, with no temporary",
}
_OPTIMIZED = {"sparse": "for the tables: ", "dense": "for the other weights: "}
_HEAD = """# Keys

This page is written from the files in [configs/](../configs). A case's keys add to those of `train`, or change their
defaults, and a recipe's do the same to its case's. `--cfg` prints the values that a command would use.
"""
_GENERATED = """
## `data.generated`

`size=` sets these, the sizes of the data that a run without `data.train` makes up.

| case | keys |
|---|---|
| `recsys_dssm` | how many `users`, `items` and `clicks` |
| `latent_space` | how many `nodes`, and their mean `degree` |
| `siamese_lstm` | how many `pairs` and `words`, the vectors' `dim`, and the tokens of the `longest` text |
| `ocr_crnn` | how many lines for `train` and `val`, how many `symbols`, the `longest` text, and the images' `width` |
| `cluster_lstm` | the `count` of sequences, their `steps`, `features` and `classes`, and whether they are `ragged` |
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


def _section(title: str, path: Path, above: dict[str, str]) -> str:
    """Return a file's table. A key without a comment means what it does in the files `above`."""
    lines = [f"\n## `{title}`\n", "| key | default | meaning |", "|---|---|---|"]
    for key, default, comment in _read(path):
        lines.append(f"| `{key}` | `{default}` | {comment or above.get(key) or _of_an_optimizer(key)} |")
    return "\n".join([*lines, ""])


def _of_an_optimizer(key: str) -> str:
    section, *path = key.split(".")
    return _OPTIMIZED.get(path[0], "") + _OF_OPTIMIZERS[path[-1]] if section == "optimizer" else ""


def _comments(path: Path) -> dict[str, str]:
    return {key: comment for key, _, comment in _read(path) if comment}


def page() -> str:
    shared = _comments(CONFIGS / "train.yaml")
    sections = [_section("train", CONFIGS / "train.yaml", {})]
    for case, path in shipped_cases().items():
        sections.append(_section(f"train case={case}", path, shared))
        for recipe in sorted((CONFIGS / "recipe" / case).glob("[!_]*.yaml")):
            if recipe.stem != "reference":  # which is the case's own file
                sections.append(_section(f"case={case} recipe={recipe.stem}", recipe, shared | _comments(path)))
    sections += [_section(name, CONFIGS / f"{name}.yaml", {}) for name in ("predict", "evaluate", "export")]
    return _HEAD + "".join(sections) + _GENERATED
