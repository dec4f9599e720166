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
    """A module's place. It outlives the module, and learns its name only when a parent takes the module in."""

    name: str = ""
    parent: Node | None = None
    has_run: bool = False

    @property
    def path(self) -> Path:
        return (*self.parent.path, self.name) if self.parent else ()

    def is_within(self, other: Node) -> bool:
        return self is other or (self.parent is not None and self.parent.is_within(other))


class Modules:
    """Knows the name of each module, and which one is running."""

    def __init__(self) -> None:
        self.running: list[Node] = []  # outermost first
        self._nodes: dict[int, Node] = {}  # by id: a module may be half built, and answer no question about itself

    def node(self, module: nn.Module) -> Node:
        if (key := id(module)) not in self._nodes:
            self._nodes[key] = Node()
            weakref.finalize(module, self._nodes.pop, key)
        return self._nodes[key]

    def attach(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        """A shared module keeps its first place."""
        if child is not None and not (node := self.node(child)).parent and not self.node(parent).is_within(node):
            node.parent, node.name = self.node(parent), name

    def attach_all(self, model: nn.Module) -> None:
        """Record a model that was copied, loaded or made before the trace, and so was never seen being built."""
        for module in model.modules():
            for name, child in module.named_children():
                self.attach(module, name, child)


def holder(sizes: Mapping[Node | None, int]) -> str | None:
    """Return the innermost submodule that holds most of these bytes. Numbered siblings count together, as `*`."""
    paths = [(node.path, size) for node, size in sizes.items() if node]
    total, names = sum(size for _, size in paths), list[str]()
    while True:
        by_name: Counter[str] = Counter()
        for path, size in paths:
            by_name[_name_at(path, len(names))] += size
        name = next((name for name, size in by_name.items() if name and 2 * size > total), None)
        if name is None:
            return ".".join(names) if "".join(names).strip("*0123456789") else None
        paths = [(path, size) for path, size in paths if _name_at(path, len(names)) == name]
        numbers = {path[len(names)] for path, _ in paths}
        names.append(name if len(numbers) > 1 else numbers.pop())


def _name_at(path: Path, depth: int) -> str:
    if depth >= len(path):
        return ""
    return "*" if path[depth].isdigit() else path[depth]
