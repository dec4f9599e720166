"""Packages that offer names without importing them, so that one light module can be used without its heavy siblings."""

import ast
import inspect
import sys
from importlib import import_module
from typing import Any


def import_listed(package: str, name: str) -> Any:
    """Import a name on its first use, from the module that the package's `if TYPE_CHECKING:` block takes it from."""
    source = inspect.getsource(sys.modules[package])
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]:
            value = getattr(import_module(str(node.module)), name)
            setattr(sys.modules[package], name, value)
            return value
    raise AttributeError(f"module {package!r} has no attribute {name!r}")
