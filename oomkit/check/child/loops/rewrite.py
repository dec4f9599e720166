"""Compiling a script's files with a hook in each loop. Line numbers stay as they are, and no file is changed.

With `hooks` for the `Hooks` of hooks.py, and without the arguments that only say where a call stands:

    for x in items:            for x in hooks.over(items):
    while a < b:               for _ in hooks.iterations((b, a)):
                                   if not a < b: break
    if step % 500 == 0:        if hooks.periodic(step % 500 == 0, True, 500):
    if epoch >= 10:            if hooks.threshold(epoch, "ge", 10):
    if epoch in (20, 40):      if hooks.milestone(epoch, (20, 40)):
    if converged: break        if hooks.breaks(converged): break
"""

import ast
import re
from collections.abc import Sequence
from types import CodeType, UnionType

from oomkit.check.child.loops.limits import limit_in, nodes_in

HOOKS = "__oomkit_loops__"  # a builtin, while a check runs
_COUNTS_ITERATIONS = re.compile(r"step|iter|epoch|batch_(idx|nb|num|i)|count|update", re.IGNORECASE)
_READS_A_CLOCK = re.compile(r"\b(time|perf_counter|monotonic|now)\(|elapsed")
_HARMLESS = re.compile(r"^(print|len|int|float|min|max|str|round|math\..*|time\..*)$|\b(log|writer)|\.(format|item)$")
_NUMPY_JOINS = "concatenate", "stack", "vstack"
_TESTS = {ast.Eq: "eq", ast.NotEq: "ne", ast.GtE: "ge", ast.Gt: "gt", ast.LtE: "le", ast.Lt: "lt"}
_REPORT_CAUGHT = "__import__('oomkit.check.child.sandbox.held', fromlist=['caught']).caught()"
_rewritten: set[str] = set()  # the files


def compile_with_hooks(
    source: bytes, path: str, result: str | None = None, flags: int = 0, is_users: bool = True
) -> CodeType:
    """Compile source with the hooks in its loops. The value of a last expression goes to the variable `result`."""
    _rewritten.add(path)
    tree = ast.parse(source, path)
    _Rewriter(is_users).visit(tree)
    last = tree.body[-1] if tree.body else None
    if result and isinstance(last, ast.Expr):
        tree.body[-1] = ast.copy_location(ast.Assign([ast.Name(result, ast.Store())], last.value), last)
    return compile(ast.fix_missing_locations(tree), path, "exec", flags, dont_inherit=True)


def has_hooks(code: CodeType) -> bool:
    return code.co_filename in _rewritten


class _Rewriter(ast.NodeTransformer):
    """Puts the calls of the hooks into a module's tree."""

    def __init__(self, is_users: bool) -> None:
        self.is_users = is_users
        self.loop: ast.For | ast.While | None = None  # the innermost around the node, within its function

    @property
    def loop_line(self) -> int:
        return self.loop.lineno if self.loop else 0

    def visit(self, node: ast.AST) -> ast.AST | list[ast.AST]:
        """Report a buffer's limit beside the statement that trims it."""
        report = _report_of_limit(node) if isinstance(node, ast.stmt) else None
        rewritten = super().visit(node)
        if report is None:
            return rewritten
        if isinstance(node, ast.Assign):  # which makes the buffer anew
            return [rewritten, report]
        return [report, rewritten]

    def _visit_within(self, node: ast.AST, loop: ast.For | ast.While | None) -> None:
        outer = self.loop
        self.loop = loop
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
        if self.is_users:
            [report] = ast.parse(_REPORT_CAUGHT).body
            _place_at(report, node.body[0])
            node.body.insert(0, report)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute) and node.func.attr in _NUMPY_JOINS:
            node.func = _hook("joins", node.func, node.func)
        return node

    # Loops

    def visit_For(self, node: ast.For) -> ast.AST:
        """Follow the loop. One that may be over a range also gets a handler, by which a probe leaves an iteration."""
        self._visit_within(node, node)
        if _contains(node.body, ast.Yield):  # a generator's loop is cut by the one that draws from it
            return node
        may_be_range = isinstance(node.iter, ast.Name) or "range(" in ast.unparse(node.iter)
        node.iter = _followed(node.iter, node.lineno, skips=may_be_range)
        results = [] if self.is_users else _lists_filled_by(node)
        if results:
            names = ast.Tuple([ast.Name(name, ast.Load()) for name in results], ast.Load())
            node.body.insert(0, ast.Expr(_hook("collects", node, names, node.lineno)))
        if may_be_range:  # try: BODY; except: if not hooks.ends_iteration(line): raise
            passes_on = ast.UnaryOp(ast.Not(), _hook("ends_iteration", node, node.lineno))
            handler = ast.ExceptHandler(None, None, [ast.If(passes_on, [ast.Raise()], [])])
            node.body = [ast.Try(node.body, [handler], [], [])]
        return node

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        if node.is_async:
            return node
        if isinstance(node.iter, ast.Call) and ast.unparse(node.iter.func) == "range":
            node.iter = _hook("each", node.iter, node.iter, node.iter.lineno)
        else:
            node.iter = _followed(node.iter, node.iter.lineno)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        """Turn `while test:` into a `for` over iterations, whose number `while a < b` lets us estimate."""
        self._visit_within(node, node)
        if node.orelse or _contains(node.body, ast.Yield):
            return node
        test = node.test
        stop = ast.If(ast.UnaryOp(ast.Not(), test), [ast.Break()], [])
        start: list[ast.stmt] = [ast.copy_location(stop, test)]
        bounds = _bounds_of(test)
        if bounds:
            start.append(ast.copy_location(ast.Expr(_hook("remaining", test, bounds, node.lineno)), test))
        iterations = _hook("iterations", node, bounds, node.lineno)
        loop = ast.For(ast.Name("__oomkit_iteration__", ast.Store()), iterations, [*start, *node.body], [])
        return ast.copy_location(loop, node)

    # Conditions

    def visit_If(self, node: ast.If) -> ast.AST:
        """Hook a test whose branch may take memory, or ends its loop."""
        branches = [*node.body, *node.orelse]
        jumps = _contains(branches, ast.Break | ast.Return | ast.Raise | ast.Continue)
        worth_forcing = not jumps and _may_take_memory(branches)
        stops = isinstance(node.body[-1], ast.Break)
        self.generic_visit(node)
        node.test = self._condition(node.test, worth_forcing, stops)
        if stops:
            is_bounded = isinstance(self.loop, ast.For)
            node.test = _hook("breaks", node.test, node.test, self.loop_line, is_bounded)
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        node.test = self._condition(node.test, worth_forcing=True, stops=False)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        """Wrap `step % n == 0`, so that a plan can force the branch once."""
        self.generic_visit(node)
        match node:
            case ast.Compare(ast.BinOp(counter, ast.Mod(), period), [ast.Eq() | ast.NotEq() as test]):
                return self._periodic(node, counter, period, when=isinstance(test, ast.Eq))
        return node

    def _condition(self, test: ast.expr, worth_forcing: bool, stops: bool) -> ast.expr:
        """Hook the parts of a test that guard what a short run would never reach, such as more layers to train."""
        match test:
            case ast.BoolOp(_, parts):
                test.values = [self._condition(part, worth_forcing, stops) for part in parts]
            case ast.UnaryOp(ast.Not(), operand):
                test.operand = self._condition(operand, worth_forcing, stops)
            case ast.BinOp(counter, ast.Mod(), period):
                return self._periodic(test, counter, period, when=False)
            case ast.Compare(left, [relation], [right]):
                return self._comparison(test, left, relation, right, worth_forcing, stops)
        return test

    def _comparison(
        self, test: ast.Compare, left: ast.expr, relation: ast.cmpop, right: ast.expr, worth_forcing: bool, stops: bool
    ) -> ast.expr:
        if worth_forcing and isinstance(relation, ast.Gt | ast.GtE) and _READS_A_CLOCK.search(ast.unparse(left)):
            return _hook("periodic", test, test, True, None, self.loop_line, test.lineno)
        if not (worth_forcing or stops) or not self._may_count_iterations(left):
            return test
        if worth_forcing and isinstance(relation, ast.In):
            return _hook("milestone", test, left, right, test.lineno, test.col_offset)
        if type(relation) in _TESTS and not _contains([left], ast.Call | ast.Mod):
            return _hook("threshold", test, left, _TESTS[type(relation)], right, stops, test.lineno, test.col_offset)
        return test

    def _periodic(self, test: ast.expr, counter: ast.expr, period: ast.expr, when: bool) -> ast.expr:
        if not self._may_count_iterations(counter):
            return test
        known_period = period if _is_pure(period) else None
        return _hook("periodic", test, test, when, known_period, self.loop_line, test.lineno)

    def _may_count_iterations(self, number: ast.expr) -> bool:
        return self.loop is not None or _COUNTS_ITERATIONS.search(ast.unparse(number)) is not None


def _hook(method: str, like: ast.AST, *arguments: ast.expr | int | str | None) -> ast.Call:
    """Build a call of a hook, at the place of the node that it is `like`. Plain values become constants."""
    function = ast.Attribute(ast.Name(HOOKS, ast.Load()), method, ast.Load())
    nodes = [argument if isinstance(argument, ast.expr) else ast.Constant(argument) for argument in arguments]
    return ast.copy_location(ast.Call(function, nodes, []), like)


def _followed(iterable: ast.expr, line: int, skips: bool = False) -> ast.expr:
    """Wrap a loop's iterable in the hook that follows it."""
    match iterable:
        case ast.Call(ast.Name("enumerate"), [first, *_]) if not isinstance(first, ast.Starred):
            iterable.args[0] = _followed(first, line, skips)  # inside, where the length is known
            return iterable
        case ast.Call(ast.Name("zip") as combine, parts, options):
            call = _hook("together", iterable, line, combine, *parts)
            call.keywords = options
            return call
    return _hook("over", iterable, iterable, line, skips)


def _report_of_limit(statement: ast.stmt) -> ast.stmt | None:
    """Build the call that reports a buffer's limit, if the statement keeps one to a limit."""
    limit = limit_in(statement)
    if not limit or not _is_pure(limit.buffer) or not _is_pure(limit.length):
        return None
    buffer = _read_only_copy(limit.buffer)
    length = _read_only_copy(limit.length)
    report = ast.Expr(_hook("trims", statement, buffer, length, limit.flushes_at, statement.lineno))
    _place_at(report, statement)
    return report


def _read_only_copy(expression: ast.expr) -> ast.expr:
    """Copy an expression through its source, so that the target of an assignment becomes a plain read."""
    return ast.parse(ast.unparse(expression), mode="eval").body


def _place_at(tree: ast.AST, like: ast.AST) -> None:
    for part in ast.walk(tree):
        ast.copy_location(part, like)


def _bounds_of(test: ast.expr) -> ast.Tuple | None:
    """Return `(b, a)` for the test `a < b`, if both can be evaluated again."""
    match test:
        case ast.Compare(counter, [ast.Lt() | ast.LtE(), *_], [end, *_]) if _is_pure(counter) and _is_pure(end):
            return ast.Tuple([end, counter], ast.Load())
    return None


def _is_pure(node: ast.expr) -> bool:
    """Tell whether a hook may evaluate this once more: it assigns nothing, and calls only `len` and `.size`."""
    calls = (part for part in ast.walk(node) if isinstance(part, ast.Call | ast.NamedExpr))
    return all(isinstance(call, ast.Call) and re.search(r"(^len|\.size)$", ast.unparse(call.func)) for call in calls)


def _contains(statements: Sequence[ast.AST], kinds: type | UnionType) -> bool:
    return any(isinstance(part, kinds) for part in nodes_in(statements))


def _may_take_memory(statements: Sequence[ast.stmt]) -> bool:
    """Tell whether a branch does more than log, or reckon with numbers."""
    for part in nodes_in(statements):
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
    assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    filled = []
    for statement in loop.body:
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append" | "extend"))) if name not in assigned:
                filled.append(name)
    return filled
