"""Compiling the user's files with a hook in each loop. Line numbers stay as they are, and no file is changed."""

import ast
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from itertools import repeat
from types import CodeType
from typing import Any

HOOKS = "__oomkit_loops__"  # a builtin, while a check runs


class NoHooks:
    """What the rewritten code calls, doing nothing."""

    def over(self, iterable: Iterable[Any], line: int) -> Iterable[Any]:
        return iterable

    def turns(self, bounds: Any, line: int) -> Iterable[None]:
        return repeat(None)

    def due(self, value: Any, *where: Any) -> Any:
        return value


def _is_pure(node: ast.expr) -> bool:
    """Whether a hook may evaluate it once more."""
    return not any(isinstance(part, ast.Call | ast.NamedExpr) for part in ast.walk(node))


def compile_with_hooks(source: bytes, path: str) -> CodeType:
    tree = _Hooks().visit(ast.parse(source, path))
    return compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True)


def _call(method: str, like: ast.AST, *arguments: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(HOOKS, ast.Load()), method, ast.Load())
    return ast.copy_location(ast.Call(function, list(arguments), []), like)


class _Hooks(ast.NodeTransformer):
    def __init__(self) -> None:
        self.loop_line = 0  # of the innermost loop around the node

    def _visit_loop(self, node: ast.For | ast.While) -> None:
        outer, self.loop_line = self.loop_line, node.lineno
        self.generic_visit(node)
        self.loop_line = outer

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        """A compiler such as Numba could not call the hooks."""
        compiled = any(word in ast.unparse(mark) for mark in node.decorator_list for word in ("jit", "vectorize"))
        return node if compiled else self.generic_visit(node)

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.AST:
        """A script that swallows a refused write may go on to skip its training."""
        self.generic_visit(node)
        [call] = ast.parse("__import__('oomkit.check.sandbox.held', fromlist=['caught']).caught()").body
        for part in ast.walk(call):
            ast.copy_location(part, node.body[0])
        node.body.insert(0, call)
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        self._visit_loop(node)
        line, outer = ast.Constant(node.lineno), node.iter
        match outer:
            case ast.Call(ast.Name("enumerate" | "zip"), [first, *_]) if not isinstance(first, ast.Starred):
                outer.args[0] = _call("over", outer, first, line)  # inside, where the length is known
            case _:
                node.iter = _call("over", outer, outer, line)
        return node

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        if not node.is_async:
            node.iter = _call("over", node.iter, node.iter, ast.Constant(node.iter.lineno))
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        """`while test:` becomes a `for` over turns, which `while a < b` lets us count."""
        self._visit_loop(node)
        if node.orelse:
            return node
        test = node.test
        stop = ast.If(ast.UnaryOp(ast.Not(), test), [ast.Break()], [])
        left: ast.expr = ast.Constant(None)
        if isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Lt | ast.LtE):
            sides = test.comparators[0], test.left
            if all(map(_is_pure, sides)):
                left = ast.Tuple(list(sides), ast.Load())
        turns = _call("turns", node, left, ast.Constant(node.lineno))
        loop = ast.For(ast.Name("__oomkit_turn__", ast.Store()), turns, [ast.copy_location(stop, test), *node.body], [])
        return ast.copy_location(loop, node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        """`step % every == 0` guards what a short run would never reach, such as validation."""
        self.generic_visit(node)
        match node:
            case ast.Compare(ast.BinOp(_, ast.Mod(), every), [ast.Eq() | ast.NotEq() as test]) if self.loop_line:
                when, period = ast.Constant(isinstance(test, ast.Eq)), every if _is_pure(every) else ast.Constant(None)
                return _call("due", node, node, when, period, ast.Constant(self.loop_line), ast.Constant(node.lineno))
        return node


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:  # neither from nor into a cached .pyc
        return compile_with_hooks(self.get_data(self.path), self.path)


class Importer(MetaPathFinder):
    """Gives the script's own modules the same hooks."""

    def __init__(self, is_users: Callable[[str, str], bool]) -> None:
        self.is_users = is_users

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if fullname in sys.builtin_module_names or fullname.partition(".")[0] == "oomkit":
            return None
        spec = PathFinder.find_spec(fullname, path)
        if not spec or not isinstance(spec.loader, SourceFileLoader) or not spec.origin:
            return None
        if not self.is_users(spec.origin, fullname):
            return None
        spec.loader = _Loader(fullname, spec.origin)
        return spec
