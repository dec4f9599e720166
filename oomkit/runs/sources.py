"""What a dotted name stands for, read from the source files. Nothing is imported, so none of their code runs."""

import ast
from collections.abc import Iterator
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple


class Definition(NamedTuple):
    """A class or function, as its source defines it."""

    module: ModuleSpec
    node: ast.ClassDef | ast.FunctionDef

    @property
    def name(self) -> str:
        return f"{self.module.name}.{self.node.name}"

    def lineage(self) -> dict[str, "Definition"]:
        """Return a class and all its bases, by their full names. A function has none."""
        found: dict[str, Definition] = {}
        waiting = [self]
        while waiting:
            module, node = definition = waiting.pop(0)
            if isinstance(node, ast.ClassDef) and definition.name not in found:
                found[definition.name] = definition
                bases = (ast.unparse(base).partition("[")[0] for base in node.bases)
                waiting += filter(None, (_look_up(module, base.split("."), set()) for base in bases))
        return found

    def member(self, name: str) -> "Definition | None":
        """Return a member of a class, such as a class method, whether its own or inherited."""
        for module, owner in self.lineage().values():
            for node in owner.body:
                if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
                    return Definition(module, node)
        return None


def define(name: str, seen: set[str] | None = None) -> Definition | None:
    """Return the class or function of this name, through any re-exports. None if no source file shows one."""
    seen = set() if seen is None else seen
    modules = [] if name in seen else modules_of(name)
    if not modules:
        return None
    seen.add(name)
    parts = name.split(".")[len(modules) :]
    return _look_up(modules[-1], parts, seen) if parts else None


def modules_of(name: str) -> list[ModuleSpec]:
    """Return the packages, and then the module, that importing this name would run."""
    package, *parts = name.split(".")
    outermost = find_package(package)
    if not outermost:
        return []
    modules = [outermost]
    for part in parts[:-1]:
        inner = PathFinder.find_spec(part, list(modules[-1].submodule_search_locations or ()))
        if not inner:
            break
        inner.name = f"{modules[-1].name}.{part}"
        modules.append(inner)
    return modules


def find_package(name: str) -> ModuleSpec | None:
    return find_spec(name) if name.isidentifier() and name != "__main__" else None


def _look_up(module: ModuleSpec, parts: list[str], seen: set[str]) -> Definition | None:
    first, *attributes = parts
    for node in reversed(_statements(module.origin)):  # the last binding of a name is the one that holds
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == first:
            found: Definition | None = Definition(module, node)
            for attribute in attributes:
                found = found and found.member(attribute)
            return found
        for origin in _origins(node, first, module):
            if found := define(".".join([origin, *attributes]), seen):
                return found
    return None


def _origins(node: ast.AST, name: str, module: ModuleSpec) -> Iterator[str]:
    """Yield where an import or an alias takes this name from, if it may bind it."""
    match node:
        case ast.Import(aliases):
            yield from (alias.name for alias in aliases if alias.asname == name)
            yield from (name for alias in aliases if not alias.asname and alias.name.partition(".")[0] == name)
        case ast.ImportFrom(source, aliases, level):
            parents = (module.parent or "").split(".")
            source = ".".join(filter(None, [*parents[: len(parents) + 1 - level if level else 0], source]))
            yield from (f"{source}.{alias.name}" for alias in aliases if (alias.asname or alias.name) == name)
            yield from (f"{source}.{name}" for alias in aliases if alias.name == "*")
        case ast.Assign([ast.Name(target)], ast.Name() | ast.Attribute() as value) if target == name:
            yield f"{module.name}.{ast.unparse(value)}"


def _statements(file: str | None) -> list[ast.AST]:
    """Return the statements that run when the file is imported, inside `if` and `try` too."""
    if not file or not file.endswith(".py"):
        return []
    return _outline(Path(file).read_bytes())


@lru_cache(maxsize=64)
def _outline(source: bytes) -> list[ast.AST]:
    """Parse a file, and drop the bodies of its functions. With those, torch's files would take megabytes each."""
    statements = list(_flatten(ast.parse(source)))
    for statement in statements:
        members: list[Any] = statement.body if isinstance(statement, ast.ClassDef) else [statement]
        for node in members:
            if isinstance(node, ast.FunctionDef):
                node.body = []
    return statements


def _flatten(parent: ast.AST) -> Iterator[ast.AST]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.If | ast.Try | ast.ExceptHandler):
            yield from _flatten(node)
        else:
            yield node
