"""The configs and the manual that ship with the package."""

from copy import deepcopy
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from oomkit.support.messages import InputError, shown_path

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has the configs and the manual inside the package, and a checkout beside it.
_HOME = _PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent
CONFIGS = _HOME / "configs"
_MAX_DEPTH = 50
_MAX_CHARACTERS = 1_000_000


class _BoundedLoader(yaml.SafeLoader):
    """Refuses a document that its aliases would blow up, before anything is built from it."""

    def construct_document(self, node: yaml.Node) -> Any:
        size = 0
        waiting = [(node, 0)]
        while waiting:
            part, depth = waiting.pop()
            size += len(part.value) + 1
            if depth > _MAX_DEPTH:
                raise RecursionError
            if size > _MAX_CHARACTERS:
                raise yaml.YAMLError(f"with its aliases written out, it has over {_MAX_CHARACTERS:,} characters.")
            if isinstance(part, yaml.CollectionNode):
                children = chain.from_iterable(part.value) if isinstance(part, yaml.MappingNode) else part.value
                waiting += [(child, depth + 1) for child in children]
        return super().construct_document(node)


@lru_cache(maxsize=32)  # a command reads the same few files many times, and PyYAML is slow
def _parsed(content: bytes) -> Any:
    return yaml.load(content, _BoundedLoader)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = deepcopy(_parsed(path.read_bytes()))
    except RecursionError:
        raise InputError(f"{path} is nested more than {_MAX_DEPTH} deep, or contains itself.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no settings.")
    return content


def shipped_cases() -> dict[str, Path]:
    """Return the config file of each case that comes with oomkit."""
    return {path.stem: path for path in sorted((CONFIGS / "case").glob("[!_]*.yaml"))}


def manual_page(name: str) -> str:
    """Return the path of a page of the manual, as it can be opened from the current folder."""
    return shown_path(_HOME / "docs" / f"{name}.md")


def pages_by_kind() -> dict[str, str]:
    """For each kind of finding, return the page of the case that shows its fix."""
    files = shipped_cases()
    return {kind: manual_page(name) for name, path in files.items() for kind in read_yaml(path).get("cures", [])}


def fixes_by_kind() -> dict[str, Path]:
    """For each kind of finding that only another algorithm cures, return the case's file that has one."""
    cases = {kind: Path(page).stem for kind, page in pages_by_kind().items() if kind != "activations"}
    return {kind: _PACKAGE.parent / case / "fix.py" for kind, case in cases.items()}
