"""Finding, in a program's source, the buffers that it trims by hand, and the length to which it does."""

import ast
from collections.abc import Iterable, Iterator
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
            # del buffer[:-limit]
            return Limit(buffer, limit)
        case ast.Assign([target], ast.Subscript(_, ast.Slice(ast.UnaryOp(ast.USub(), limit), None, None))):
            # buffer = buffer[-limit:], or buffer[:] = buffer[-limit:]
            buffer = target.value if isinstance(target, ast.Subscript) else target
            return Limit(buffer, limit)
    return None


def _limit_in_test(test: ast.expr, body: list[ast.stmt], other: list[ast.stmt]) -> Limit | None:
    """Read a limit from `if len(buffer) > limit` that trims it, or from `if len(buffer) < limit` that adds to it."""
    match test:
        case ast.Compare(ast.Call(ast.Name("len"), [buffer]), [ast.Gt() | ast.GtE() | ast.Eq() as relation], [limit]):
            if not _calls(body, buffer, _REMOVES) and not _replaces(body, buffer):
                return None
            if not _joins(body, buffer):
                return Limit(buffer, limit)
            return Limit(buffer, limit, flushes_at=1 if isinstance(relation, ast.Gt) else 0)
        case ast.Compare(ast.Call(ast.Name("len"), [buffer]), [ast.Lt() | ast.LtE()], [limit]):
            stops_adding = _calls(body, buffer, _ADDS) and not _calls(other, buffer, _ADDS)
            return Limit(buffer, limit) if stops_adding else None
    return None


def nodes_in(statements: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield these nodes and all below them."""
    for statement in statements:
        yield from ast.walk(statement)


def _calls(statements: list[ast.stmt], buffer: ast.expr, methods: set[str]) -> bool:
    """Tell whether the statements call one of these methods of the buffer."""
    return any(
        isinstance(part, ast.Attribute) and part.attr in methods and ast.unparse(part.value) == ast.unparse(buffer)
        for part in nodes_in(statements)
    )


def _replaces(statements: list[ast.stmt], buffer: ast.expr) -> bool:
    """Tell whether the statements assign to the buffer or to its entries, or delete some."""
    writes = (part for part in nodes_in(statements) if isinstance(part, ast.Assign | ast.Delete))
    targets = (target for write in writes for target in write.targets)
    changed = (target.value if isinstance(target, ast.Subscript) else target for target in targets)
    return ast.unparse(buffer) in map(ast.unparse, changed)


def _joins(statements: list[ast.stmt], buffer: ast.expr) -> bool:
    """Tell whether the statements join the buffer's entries, as by `torch.cat`."""
    for part in nodes_in(statements):
        match part:
            case ast.Call(ast.Attribute(attr=name), [first, *_]) if name in _JOINS:
                if ast.unparse(first) == ast.unparse(buffer):
                    return True
    return False
