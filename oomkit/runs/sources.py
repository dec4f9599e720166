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
            definition = waiting.pop(0)
            if not isinstance(definition.node, ast.ClassDef) or definition.name in found:
                continue
            found[definition.name] = definition
            for expression in definition.node.bases:
                name = ast.unparse(expression).partition("[")[0]  # without any type arguments
                if base := _look_up(definition.module, name.split("."), set()):
                    waiting.append(base)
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
    if seen is None:
        seen = set()
    if name in seen:  # imports that go round in a circle
        return None
    modules = modules_of(name)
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
            return _nested_member(Definition(module, node), attributes)
        for origin in _origins(node, first, module):
            if found := define(".".join([origin, *attributes]), seen):
                return found
    return None


def _nested_member(owner: Definition, names: list[str]) -> Definition | None:
    for name in names:
        member = owner.member(name)
        if member is None:
            return None
        owner = member
    return owner


def _origins(node: ast.AST, name: str, module: ModuleSpec) -> Iterator[str]:
    """Yield where an import or an alias takes this name from, if it may bind it."""
    match node:
        case ast.Import():
            yield from _origins_in_import(node, name)
        case ast.ImportFrom():
            yield from _origins_in_from_import(node, name, module)
        case ast.Assign([ast.Name(target)], ast.Name() | ast.Attribute() as value) if target == name:
            yield f"{module.name}.{ast.unparse(value)}"


def _origins_in_import(node: ast.Import, name: str) -> Iterator[str]:
    for alias in node.names:
        if alias.asname == name:
            yield alias.name
    for alias in node.names:
        if not alias.asname and alias.name.partition(".")[0] == name:  # `import a.b` binds a
            yield name


def _origins_in_from_import(node: ast.ImportFrom, name: str, module: ModuleSpec) -> Iterator[str]:
    source = _absolute_source(node, module)
    for alias in node.names:
        if alias.name == "*":
            yield f"{source}.{name}"
        elif (alias.asname or alias.name) == name:
            yield f"{source}.{alias.name}"


def _absolute_source(node: ast.ImportFrom, module: ModuleSpec) -> str:
    """Return the full name of the module after `from`, which may be written relative to `module`."""
    packages = []
    if node.level:
        packages = (module.parent or "").split(".")
        packages = packages[: len(packages) + 1 - node.level]
    return ".".join(part for part in (*packages, node.module) if part)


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
