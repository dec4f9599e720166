"""The line of the user's code that keeps a tensor.

The garbage collector says what holds the tensor, and under which names. The source says which line adds to that.
"""

import ast
import gc
import inspect
import linecache
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from oomkit.memory.internals import base_of, tree_leaves
from oomkit.memory.records.operators import is_wrapper
from oomkit.memory.records.sites import Site

_MAX_LEVELS = 5  # enough for a tensor in a dict in a list in an attribute of a variable
_CONTAINERS = list, tuple, dict, set, deque
_MAGIC = re.compile(r"(?m)^( *)(%%?[a-z]|![^=]).*")  # a line that only a notebook can run
_ADDS = {"append", "appendleft", "extend", "add", "insert", "put", "push", "update", "setdefault", "store"}


class Keeper(NamedTuple):
    """What holds on to some tensors."""

    site: Site | None
    is_view: bool = False  # they are small views, which keep much larger storages alive
    iterations_left: int | None = None  # until a buffer with a limit is full


def find_keeper(
    is_kept: Callable[[Tensor], bool], made_at: Site, files: Iterable[str], limits: Mapping[int, int]
) -> Keeper:
    """`is_kept` tells the tensors that one iteration has left behind. `limits` are containers' lengths, by id."""
    level = {id(thing): thing for thing in gc.get_objects() if issubclass(type(thing), Tensor) and is_kept(thing)}
    is_view = _are_small_views(level.values())
    names, left = _names_of_holders(level, limits)
    if left is None:
        left = _room_for_arrays(is_kept, limits)
    candidates = [
        (-len(shared), min(map(names.index, shared)), file != made_at.file, abs(line - made_at.line), Site(file, line))
        for file in (files if names else ())
        for line, receiver in _additions(file)
        if (shared := receiver.intersection(names))
    ]
    return Keeper(min(candidates)[-1] if candidates else None, is_view, left)


def _are_small_views(tensors: Iterable[Tensor]) -> bool:
    dense = [tensor for tensor in tensors if tensor.layout is torch.strided and not is_wrapper(tensor)]
    bases = {id(base_of(tensor)) for tensor in dense if base_of(tensor) is not tensor}  # which their views keep alive
    views = [tensor for tensor in dense if id(tensor) not in bases]  # in inference mode a view does not know its base
    sizes = [view.untyped_storage().nbytes() for view in views]
    return bool(views) and 4 * sum(view.nbytes for view in views) <= max(sizes)


def _names_of_holders(level: dict[int, Any], limits: Mapping[int, int]) -> tuple[list[str], int | None]:
    """Return the variables, attributes and keys that lead to these objects, nearest first, and any buffer's room."""
    left = None
    seen, names, variables = {id(level)}, list[str](), list(_local_variables())
    for _ in range(_MAX_LEVELS):
        names += [name for name, value in variables if value in level]
        holders: dict[int, object] = {}
        seen |= {*level, id(holders)}
        for holder in gc.get_referrers(*level.values()) if level else ():
            fields = _fields(holder)
            limit = _limit_of(holder, limits)
            if (
                limit
                and issubclass(type(holder), _CONTAINERS)
                and (added := sum(id(entry) in level for entry in fields.values() or holder))
            ):
                left = max(limit - len(holder), 0) // added
            names += [name for name, value in fields.items() if type(name) is str and id(value) in level]
            is_namespace = "__builtins__" in fields or issubclass(type(holder), ModuleType)
            if id(holder) not in seen and not is_namespace and (fields or issubclass(type(holder), _CONTAINERS)):
                holders[id(holder)] = holder
        level.clear()
        level = holders
    return [name for name in names if name != "self"], left


def _room_for_arrays(is_kept: Callable[[Tensor], bool], limits: Mapping[int, int]) -> int | None:
    """Return the room in a buffer that holds the tensors as NumPy arrays, through which the collector cannot see."""

    def is_array_of_kept(leaf: Any) -> bool:
        while type(leaf) is np.ndarray:
            leaf = leaf.base
        return issubclass(type(leaf), Tensor) and is_kept(leaf)

    for buffer in gc.get_objects():
        limit = _limit_of(buffer, limits) if type(buffer) in (list, deque) else None
        if limit and (added := sum(any(map(is_array_of_kept, tree_leaves(entry))) for entry in list(buffer))):
            return max(limit - len(buffer), 0) // added
    return None


def _limit_of(holder: Any, limits: Mapping[int, int]) -> int | None:
    return limits.get(id(holder), holder.maxlen if type(holder) is deque else None)


def _fields(holder: Any) -> dict[Any, Any]:
    if issubclass(type(holder), dict):  # isinstance would run the code of lazy objects
        return holder
    return vars(holder) if type(holder).__dictoffset__ else {}


def _local_variables() -> Iterator[tuple[str, int]]:
    """Name the running functions' variables by their values' ids. The collector does not look into those."""
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED and frame.f_globals is not globals():
            variables = frame.f_locals
            yield from [(name, id(value)) for name, value in variables.items()]
            if type(variables) is dict and not frame.f_trace:  # before Python 3.13 a copy, which keeps them alive
                variables.clear()


def _additions(file: str) -> Iterator[tuple[int, set[str]]]:
    """Yield the lines that may add to something, each with the names in what it adds to."""
    try:
        tree = ast.parse(_MAGIC.sub(r"\1pass", "".join(linecache.getlines(file))))
    except SyntaxError:
        return
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Attribute(value=receiver, attr=method), args=[_, *_]) if method in _ADDS:
                yield node.lineno, _names_in(receiver)
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=[_, *_]):  # as a metric is called
                yield node.lineno, {name}
            case ast.AugAssign(target=receiver) | ast.Assign(targets=[ast.Subscript() as receiver]):
                yield node.lineno, _names_in(receiver)
            case ast.Assign(targets=[ast.Attribute(value=ast.Name(id="ctx"), attr=name)]):
                yield node.lineno, {name}
            case ast.Assign(targets=[receiver], value=value):
                yield node.lineno, _names_in(receiver) & _names_in(value)


def _names_in(expression: ast.AST) -> set[str]:
    parts = (getattr(node, field, None) for node in ast.walk(expression) for field in ("id", "attr", "value"))
    return {part for part in parts if type(part) is str}
