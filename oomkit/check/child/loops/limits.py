"""Finding, in a program's source, the buffers that it trims by hand, and the length to which it does."""

import ast
from typing import NamedTuple

_REMOVES = {"pop", "popleft", "popitem", "remove", "clear"}
_JOINS = {"cat", "concat", "concatenate", "stack", "vstack"}
_ADDS = {"append", "appendleft", "extend", "insert"}


class Limit(NamedTuple):
    """The expressions for a buffer and its greatest length."""

    buffer: ast.expr
    length: ast.expr
    flushes_at: int | None = None  # how far past that length it is, when it is used whole and emptied


def limit_in(statement: ast.stmt) -> Limit | None:
    """Return the limit to which this statement keeps a buffer, if it does."""
    match statement:
        case ast.If(test, body, other) | ast.While(test, body, other):
            return _limit_in_test(test, body, other)
        case ast.Delete([ast.Subscript(buffer, ast.Slice(None, ast.UnaryOp(ast.USub(), limit), None))]):
            return Limit(buffer, limit)
        case ast.Assign([target], ast.Subscript(_, ast.Slice(ast.UnaryOp(ast.USub(), limit), None, None))):
            buffer = target.value if isinstance(target, ast.Subscript) else target
            return Limit(buffer, limit)
    return None


def _limit_in_test(test: ast.expr, body: list[ast.stmt], other: list[ast.stmt]) -> Limit | None:
    match test:
        case ast.Compare(ast.Call(ast.Name("len"), [buffer]), [ast.Gt() | ast.GtE() | ast.Eq() as relation], [limit]):
            is_trimmed = _calls(body, buffer, _REMOVES) or _replaces(body, buffer)
            flushes_at = int(isinstance(relation, ast.Gt)) if _joins(body, buffer) else None
            return Limit(buffer, limit, flushes_at) if is_trimmed else None
        case ast.Compare(ast.Call(ast.Name("len"), [buffer]), [ast.Lt() | ast.LtE()], [limit]):
            stops_adding = _calls(body, buffer, _ADDS) and not _calls(other, buffer, _ADDS)
            return Limit(buffer, limit) if stops_adding else None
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


def _joins(statements: list[ast.stmt], buffer: ast.expr) -> bool:
    for part in (part for statement in statements for part in ast.walk(statement)):
        match part:
            case ast.Call(ast.Attribute(attr=name), [first, *_]) if name in _JOINS:
                if ast.unparse(first) == ast.unparse(buffer):
                    return True
    return False
