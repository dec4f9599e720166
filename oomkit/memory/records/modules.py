"""Which submodule is running, and its path in the model, such as `bert.encoder.layer.3.attention`."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

Path = tuple[str, ...]


@dataclass(eq=False)
class Node:
    """A module's place in the model. It outlives the module, and gets its name when a parent registers the module."""

    name: str = ""
    parent: Node | None = None
    has_run: bool = False

    @property
    def path(self) -> Path:
        return (*self.parent.path, self.name) if self.parent else ()

    def is_within(self, other: Node) -> bool:
        return self is other or (self.parent is not None and self.parent.is_within(other))


class Modules:
    """Tracks the name of each module, and which ones are running."""

    def __init__(self) -> None:
        self.running: list[Node] = []  # outermost first
        self._nodes: dict[int, Node] = {}  # by id: a module may be half built, and answer no question about itself

    def node(self, module: nn.Module) -> Node:
        key = id(module)
        if key not in self._nodes:
            self._nodes[key] = Node()
            weakref.finalize(module, self._nodes.pop, key)
        return self._nodes[key]

    def attach(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        """Record a child under its parent. A shared module keeps its first place."""
        if child is None:
            return
        node = self.node(child)
        if node.parent is None and not self.node(parent).is_within(node):
            node.parent = self.node(parent)
            node.name = name

    def attach_all(self, model: nn.Module) -> None:
        """Record a model that was copied, loaded or made before the trace, and so was never seen being built."""
        for module in model.modules():
            for name, child in module.named_children():
                self.attach(module, name, child)


def dominant_module(sizes: Mapping[Node | None, int]) -> str | None:
    """Return the innermost submodule that holds most of these bytes. Numbered siblings count together, as `*`."""
    paths = [(node.path, size) for node, size in sizes.items() if node]
    total = sum(size for _, size in paths)
    names: list[str] = []
    while name := _majority_name(paths, len(names), total):
        depth = len(names)
        paths = [(path, size) for path, size in paths if _name_at(path, depth) == name]
        siblings = {path[depth] for path, _ in paths}
        names.append(name if len(siblings) > 1 else siblings.pop())
    has_words = any(name.strip("*0123456789") for name in names)  # a path such as `0.*` tells the reader nothing
    return ".".join(names) if has_words else None


def _majority_name(paths: list[tuple[Path, int]], depth: int, total: int) -> str | None:
    """Return the name at this depth under which more than half of the `total` bytes lie."""
    by_name: Counter[str] = Counter()
    for path, size in paths:
        by_name[_name_at(path, depth)] += size
    return next((name for name, size in by_name.items() if name and 2 * size > total), None)


def _name_at(path: Path, depth: int) -> str:
    if depth >= len(path):
        return ""
    return "*" if path[depth].isdigit() else path[depth]
