"""Finding, in a program's source, the buffers that it trims by hand, and the length to which it does."""

import ast

_REMOVES = {"pop", "popleft", "popitem", "remove", "clear"}
_ADDS = {"append", "appendleft", "extend", "insert"}


def limit_in(statement: ast.stmt) -> tuple[ast.expr, ast.expr] | None:
    """Return the expressions for the buffer and its limit, if this statement keeps one to the other."""
    match statement:
        case ast.If(test, body, other) | ast.While(test, body, other):
            return _limit_in_test(test, body, other)
        case ast.Delete([ast.Subscript(buffer, ast.Slice(None, ast.UnaryOp(ast.USub(), limit), None))]):
            return buffer, limit
        case ast.Assign([target], ast.Subscript(_, ast.Slice(ast.UnaryOp(ast.USub(), limit), None, None))):
            buffer = target.value if isinstance(target, ast.Subscript) else target
            return buffer, limit
    return None


def _limit_in_test(test: ast.expr, body: list[ast.stmt], other: list[ast.stmt]) -> tuple[ast.expr, ast.expr] | None:
    match test:
        case ast.Compare(ast.Call(ast.Name("len"), [buffer]), [ast.Gt() | ast.GtE() | ast.Eq()], [limit]):
            is_trimmed = _calls(body, buffer, _REMOVES) or _replaces(body, buffer)
            return (buffer, limit) if is_trimmed else None
        case ast.Compare(ast.Call(ast.Name("len"), [buffer]), [ast.Lt() | ast.LtE()], [limit]):
            stops_adding = _calls(body, buffer, _ADDS) and not _calls(other, buffer, _ADDS)
            return (buffer, limit) if stops_adding else None
    return None


def _calls(statements: list[ast.stmt], buffer: ast.expr, methods: set[str]) -> bool:
    parts = (part for statement in statements for part in ast.walk(statement))
    return any(
        isinstance(part, ast.Attribute) and part.attr in methods and ast.unparse(part.value) == ast.unparse(buffer)
        for part in parts
    )


def _replaces(statements: list[ast.stmt], buffer: ast.expr) -> bool:
    """Tell whether they assign to the buffer or to its entries, or delete some."""
    parts = (part for statement in statements for part in ast.walk(statement))
    targets = (target for part in parts if isinstance(part, ast.Assign | ast.Delete) for target in part.targets)
    changed = (target.value if isinstance(target, ast.Subscript) else target for target in targets)
    return ast.unparse(buffer) in map(ast.unparse, changed)
