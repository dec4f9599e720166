"""One file from a case's standalone.py and the definitions that it takes from our packages.

So an exported script prepares its input with the very source that `predict` runs, and we keep no second copy of it.
Only `from MODULE import NAME` is followed, and two modules must not use one name for different things.
"""

import ast
import inspect
import sys
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType


def self_contained(script: ModuleType) -> str:
    """Return the script's source, with the definitions that it imports from our packages written out in it."""
    source = inspect.getsource(script)
    tree = ast.parse(source)
    bundle = _Bundle(script.__name__)
    bundle.take(script.__name__, _names(tree))

    docstring, *body = tree.body
    last_import_line = max(node.end_lineno or 0 for node in body if isinstance(node, ast.Import | ast.ImportFrom))
    own_code = "\n".join(source.split("\n")[last_import_line:]).lstrip()
    standard = {line for line in bundle.imports if _is_from_standard_library(line)}
    head = "\n\n".join([_text(docstring, source), _import_block(standard), _import_block(bundle.imports - standard)])
    return "\n\n\n".join([head, *bundle.borrowed, own_code])


class _Bundle:
    """Collects what a script needs: imports of other packages, and the source of our own definitions."""

    def __init__(self, script: str) -> None:
        self.script = script
        self.ours = {"oomkit", script.partition(".")[0]}
        self.imports: set[str] = set()
        self.borrowed: list[str] = []  # each after those that it uses
        self._seen: set[tuple[str, int]] = set()  # statements, by their module and line

    def take(self, module: str, names: set[str]) -> None:
        """Collect whatever binds these names in a module, and all that it uses in turn."""
        imported = import_module(module)
        source = inspect.getsource(imported)
        is_package = hasattr(imported, "__path__")
        for statement in _statements(source, is_package):
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self._take_import(statement, names)
            elif _defined(statement) & names and (module, statement.lineno) not in self._seen:
                self._seen.add((module, statement.lineno))
                self.take(module, _names(statement))
                if module != self.script:  # its own statements come last, and whole
                    self.borrowed.append(_text(statement, source))

    def _take_import(self, statement: ast.Import | ast.ImportFrom, names: set[str]) -> None:
        wanted = [alias for alias in statement.names if (alias.asname or alias.name) in names]
        if isinstance(statement, ast.Import):
            self.imports.update(f"import {ast.unparse(alias)}" for alias in wanted)
            return
        origin = statement.module or ""
        if origin.partition(".")[0] not in self.ours:
            self.imports.update(f"from {origin} import {ast.unparse(alias)}" for alias in wanted)
        elif wanted:
            self.take(origin, {alias.name for alias in wanted})


def _statements(source: str, is_package: bool) -> Iterator[ast.stmt]:
    """Yield a module's statements. A lazy package lists the imports of its names under `if TYPE_CHECKING:`."""
    for statement in ast.parse(source).body:
        if is_package and isinstance(statement, ast.If) and ast.unparse(statement.test) == "TYPE_CHECKING":
            yield from statement.body
        else:
            yield statement


def _is_from_standard_library(import_line: str) -> bool:
    module = import_line.split()[1]
    return module.partition(".")[0] in sys.stdlib_module_names


def _import_block(lines: set[str]) -> str:
    """Sort import lines as isort does, with `import` before `from`."""
    return "\n".join(sorted(lines, key=lambda line: (line.startswith("from"), line)))


def _names(node: ast.AST) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}


def _defined(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    return _names(statement.targets[0]) if isinstance(statement, ast.Assign) else set()


def _text(statement: ast.stmt, source: str) -> str:
    """Return a definition's source, with its decorators and comments."""
    first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
    return "\n".join(source.split("\n")[first - 1 : statement.end_lineno])
