"""Compiling a program's files with a hook in each loop. Line numbers stay as they are, and no file is changed."""

import ast
import re
import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType
from typing import Any

from oomkit.check.child.loops.limits import limit_in

HOOKS = "__oomkit_loops__"  # a builtin, while a check runs
_COUNTS_ITERATIONS = re.compile(r"step|iter|epoch|batch_(idx|nb|num|i)|count|update", re.IGNORECASE)
_READS_A_CLOCK = re.compile(r"\b(time|perf_counter|monotonic|now)\(|elapsed")
_HARMLESS = re.compile(r"^(print|len|int|float|min|max|str|round|math\..*|time\..*)$|\b(log|writer)|\.(format|item)$")
_NUMPY_JOINS = "concatenate", "stack", "vstack"
_TESTS = {ast.Eq: "eq", ast.NotEq: "ne", ast.GtE: "ge", ast.Gt: "gt", ast.LtE: "le", ast.Lt: "lt"}
# These have hooks from the start, which only spares a plan the second start that would find them.
_KNOWN_FOR_LOOPS = (
    *("diffusers.pipelines.", "ultralytics.engine.", "sentence_transformers.sentence_transformer.model"),
    *(f"stable_baselines3.{part}" for part in ("common.on_policy", "common.off_policy", "ppo.ppo")),
)
_rewritten: set[str] = set()  # the files


def _is_pure(node: ast.expr) -> bool:
    """Tell whether a hook may evaluate it once more."""
    calls = (part for part in ast.walk(node) if isinstance(part, ast.Call | ast.NamedExpr))
    return all(isinstance(call, ast.Call) and re.search(r"(^len|\.size)$", ast.unparse(call.func)) for call in calls)


def _holds(statements: Sequence[ast.AST], kinds: Any) -> bool:
    return any(isinstance(part, kinds) for statement in statements for part in ast.walk(statement))


def _may_take_memory(statements: Sequence[ast.stmt]) -> bool:
    """Tell whether a branch does more than log, or reckon with numbers."""
    for part in (part for statement in statements for part in ast.walk(statement)):
        match part:
            case ast.Call(function) if not _HARMLESS.search(ast.unparse(function)):
                return True
            case ast.Assign([ast.Name() | ast.Attribute()], value) if not isinstance(value, ast.BinOp):
                return True
            case ast.AugAssign(op=ast.Mult(), value=ast.Constant(int())):  # a size, where a rate is scaled by a float
                return True
    return False


def _lists_filled_by(loop: ast.For) -> list[str]:
    """Name the variables that each iteration adds to, and that were assigned before the loop."""
    names = (part for part in ast.walk(loop) if isinstance(part, ast.Name))
    assigned, filled = {name.id for name in names if isinstance(name.ctx, ast.Store)}, []
    for statement in loop.body:
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append" | "extend"))) if name not in assigned:
                filled.append(name)
    return filled


def has_hooks(code: CodeType) -> bool:
    return code.co_filename in _rewritten


def compile_with_hooks(
    source: bytes, path: str, result: str | None = None, flags: int = 0, is_users: bool = True
) -> CodeType:
    """Compile source with the hooks in its loops. The value of a last expression goes to the variable `result`."""
    _rewritten.add(path)
    tree = _Hooks(is_users).visit(ast.parse(source, path))
    if result and tree.body and isinstance(last := tree.body[-1], ast.Expr):
        tree.body[-1] = ast.copy_location(ast.Assign([ast.Name(result, ast.Store())], last.value), last)
    return compile(ast.fix_missing_locations(tree), path, "exec", flags, dont_inherit=True)


def _call(method: str, like: ast.AST, *arguments: ast.expr) -> ast.Call:
    function = ast.Attribute(ast.Name(HOOKS, ast.Load()), method, ast.Load())
    return ast.copy_location(ast.Call(function, list(arguments), []), like)


def _followed(iterable: ast.expr, line: int, skips: bool = False) -> ast.expr:
    match iterable:
        case ast.Call(ast.Name("enumerate"), [first, *_]) if not isinstance(first, ast.Starred):
            iterable.args[0] = _followed(first, line, skips)  # inside, where the length is known
            return iterable
        case ast.Call(ast.Name("zip") as combine, parts, options):
            call = _call("together", iterable, ast.Constant(line), combine, *parts)
            call.keywords = options
            return call
    return _call("over", iterable, iterable, ast.Constant(line), ast.Constant(skips))


class _Hooks(ast.NodeTransformer):
    def __init__(self, is_users: bool) -> None:
        self.is_users = is_users
        self.loop: ast.For | ast.While | None = None  # the innermost around the node, within its function

    @property
    def loop_line(self) -> int:
        return self.loop.lineno if self.loop else 0

    def visit(self, node: ast.AST) -> Any:
        """Report a buffer's limit beside the statement that trims it."""
        limit = limit_in(node) if isinstance(node, ast.stmt) else None
        if not limit or not all(map(_is_pure, limit[:2])):
            return super().visit(node)
        copies = [ast.parse(ast.unparse(part), mode="eval").body for part in limit[:2]]  # which only read
        report = ast.Expr(
            _call("trims", node, *copies, *map(ast.Constant, (limit.flushes_at, getattr(node, "lineno", 0))))
        )
        for part in ast.walk(report):
            ast.copy_location(part, node)
        return [super().visit(node), report] if isinstance(node, ast.Assign) else [report, super().visit(node)]

    def _visit_within(self, node: ast.AST, loop: ast.For | ast.While | None) -> None:
        outer, self.loop = self.loop, loop
        self.generic_visit(node)
        self.loop = outer

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        """Leave a compiled function alone, as Numba could not call the hooks."""
        compiled = any(word in ast.unparse(mark) for mark in node.decorator_list for word in ("jit", "vectorize"))
        if not compiled:
            self._visit_within(node, None)
        return node

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.AST:
        """Report each caught error: a script that swallows a refused write may go on to skip its training."""
        self.generic_visit(node)
        if not self.is_users:
            return node
        [call] = ast.parse("__import__('oomkit.check.child.sandbox.held', fromlist=['caught']).caught()").body
        for part in ast.walk(call):
            ast.copy_location(part, node.body[0])
        node.body.insert(0, call)
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        self._visit_within(node, node)
        if not _holds(node.body, ast.Yield):  # a generator's loop is cut by the one that draws from it
            skips = isinstance(node.iter, ast.Name) or "range(" in ast.unparse(node.iter)
            node.iter = _followed(node.iter, node.lineno, skips)
            if not self.is_users and (results := _lists_filled_by(node)):
                names = ast.Tuple([ast.Name(name, ast.Load()) for name in results], ast.Load())
                node.body.insert(0, ast.Expr(_call("collects", node, names, ast.Constant(node.lineno))))
            if skips:  # try: BODY; except: if not ends_turn(line): raise
                passes_on = ast.UnaryOp(ast.Not(), _call("ends_iteration", node, ast.Constant(node.lineno)))
                handler = ast.ExceptHandler(None, None, [ast.If(passes_on, [ast.Raise()], [])])
                node.body = [ast.Try(node.body, [handler], [], [])]
        return node

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        if not node.is_async:
            is_range = isinstance(node.iter, ast.Call) and ast.unparse(node.iter.func) == "range"
            line = node.iter.lineno
            node.iter = (
                _call("each", node.iter, node.iter, ast.Constant(line)) if is_range else _followed(node.iter, line)
            )
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute) and node.func.attr in _NUMPY_JOINS:
            node.func = _call("joins", node.func, node.func)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        """`while test:` becomes a `for` over iterations, which `while a < b` lets us count."""
        self._visit_within(node, node)
        if node.orelse or _holds(node.body, ast.Yield):
            return node
        test, line = node.test, ast.Constant(node.lineno)
        stop = ast.If(ast.UnaryOp(ast.Not(), test), [ast.Break()], [])
        start: list[ast.stmt] = [ast.copy_location(stop, test)]
        bounds: ast.expr = ast.Constant(None)
        if isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Lt | ast.LtE):
            sides = test.comparators[0], test.left
            if all(map(_is_pure, sides)):
                bounds = ast.Tuple(list(sides), ast.Load())
                start.append(ast.copy_location(ast.Expr(_call("remaining", test, bounds, line)), test))
        iterations = _call("iterations", node, bounds, line)
        loop = ast.For(ast.Name("__oomkit_iteration__", ast.Store()), iterations, [*start, *node.body], [])
        return ast.copy_location(loop, node)

    def visit_If(self, node: ast.If) -> ast.AST:
        ends = _holds([*node.body, *node.orelse], ast.Break | ast.Return | ast.Raise | ast.Continue)
        worth_forcing = not ends and _may_take_memory([*node.body, *node.orelse])
        stops = isinstance(node.body[-1], ast.Break)
        self.generic_visit(node)
        node.test = self._condition(node.test, worth_forcing, stops)
        if stops:
            where = ast.Constant(self.loop_line), ast.Constant(isinstance(self.loop, ast.For))
            node.test = _call("breaks", node.test, node.test, *where)
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        node.test = self._condition(node.test, worth_forcing=True, stops=False)
        return node

    def _condition(self, test: ast.expr, worth_forcing: bool, stops: bool) -> ast.expr:
        """`epoch >= 10` guards what a short run would never reach, such as more layers to train."""
        match test:
            case ast.BoolOp(_, parts):
                test.values = [self._condition(part, worth_forcing, stops) for part in parts]
            case ast.UnaryOp(ast.Not(), operand):
                test.operand = self._condition(operand, worth_forcing, stops)
            case ast.BinOp(counter, ast.Mod(), period):
                return self._periodic(test, counter, period, False)
            case ast.Compare(left, [ast.Gt() | ast.GtE()]) if worth_forcing and _READS_A_CLOCK.search(
                ast.unparse(left)
            ):
                return _call("periodic", test, test, *map(ast.Constant, (True, None, self.loop_line, test.lineno)))
            case ast.Compare(counter, [ast.In()], [milestones]) if worth_forcing and self._may_count_iterations(
                counter
            ):
                return _call("milestone", test, counter, milestones, *map(ast.Constant, (test.lineno, test.col_offset)))
            case ast.Compare(counter, [kind], [bound]) if type(kind) in _TESTS and (worth_forcing or stops):
                if self._may_count_iterations(counter) and not _holds([counter], ast.Call | ast.Mod):
                    where = map(ast.Constant, (stops, test.lineno, test.col_offset))
                    return _call("threshold", test, counter, ast.Constant(_TESTS[type(kind)]), bound, *where)
        return test

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        """Wrap `step % n == 0`, so that a plan can force the branch once."""
        self.generic_visit(node)
        match node:
            case ast.Compare(ast.BinOp(counter, ast.Mod(), period), [ast.Eq() | ast.NotEq() as test]):
                return self._periodic(node, counter, period, isinstance(test, ast.Eq))
        return node

    def _periodic(self, test: ast.expr, counter: ast.expr, period: ast.expr, when: bool) -> ast.expr:
        if not self._may_count_iterations(counter):
            return test
        known = period if _is_pure(period) else ast.Constant(None)
        return _call(
            "periodic", test, test, ast.Constant(when), known, *map(ast.Constant, (self.loop_line, test.lineno))
        )

    def _may_count_iterations(self, number: ast.expr) -> bool:
        return bool(self.loop_line or _COUNTS_ITERATIONS.search(ast.unparse(number)))


class _Loader(SourceFileLoader):
    is_users = True

    def get_code(self, fullname: str) -> CodeType:  # neither from nor into a cached .pyc
        return compile_with_hooks(self.get_data(self.path), self.path, is_users=self.is_users)


class Importer(MetaPathFinder):
    """Gives the same hooks to the script's own modules, and to the libraries' modules that are `followed`."""

    def __init__(self, is_users: Callable[[str, str], bool], followed: Sequence[str]) -> None:
        self.is_users, self.followed = is_users, followed

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if fullname in sys.builtin_module_names or fullname.partition(".")[0] == "oomkit":
            return None
        spec = PathFinder.find_spec(fullname, path)
        if not spec or not isinstance(spec.loader, SourceFileLoader) or not spec.origin:
            return None
        is_users = self.is_users(spec.origin, fullname)
        if not is_users and fullname not in self.followed and not fullname.startswith(_KNOWN_FOR_LOOPS):
            return None
        spec.loader = loader = _Loader(fullname, spec.origin)
        loader.is_users = is_users
        return spec
