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
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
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
    """Find what holds the tensors that one iteration has left behind, and the line that puts them there.

    Args:
        is_kept: Recognises those tensors.
        made_at: The line that makes them.
        files: The user's source files.
        limits: The length to which the program trims a container, by the container's id.
    """
    tensors = {id(thing): thing for thing in gc.get_objects() if issubclass(type(thing), Tensor) and is_kept(thing)}
    is_view = _are_small_views(tensors.values())
    names, iterations_left = _names_of_holders(tensors, limits)
    if iterations_left is None:
        iterations_left = _room_for_arrays(is_kept, limits)
    return Keeper(_line_that_adds_to(names, files, made_at), is_view, iterations_left)


def _line_that_adds_to(names: list[str], files: Iterable[str], made_at: Site) -> Site | None:
    """Return the line that adds to most of these names. Ties go to the earlier name, then the line nearer `made_at`."""
    if not names:
        return None
    candidates = []
    for file in files:
        for line, receiver in _additions(file):
            if shared := receiver.intersection(names):
                earliest_name = min(map(names.index, shared))
                distance = file != made_at.file, abs(line - made_at.line)
                candidates.append((-len(shared), earliest_name, distance, Site(file, line)))
    return min(candidates)[-1] if candidates else None


def _are_small_views(tensors: Iterable[Tensor]) -> bool:
    """Tell whether these tensors together cover at most a quarter of the largest storage that they keep alive."""
    dense = [tensor for tensor in tensors if tensor.layout is torch.strided and not is_wrapper(tensor)]
    bases = {id(base_of(tensor)) for tensor in dense if base_of(tensor) is not tensor}  # which their views keep alive
    views = [tensor for tensor in dense if id(tensor) not in bases]  # in inference mode a view does not know its base
    sizes = [view.untyped_storage().nbytes() for view in views]
    return bool(views) and 4 * sum(view.nbytes for view in views) <= max(sizes)


def _names_of_holders(level: dict[int, Any], limits: Mapping[int, int]) -> tuple[list[str], int | None]:
    """Return the variables, attributes and keys that lead to these objects, nearest first, and any buffer's room.

    It walks outwards through their referrers, a level at a time. `level` has the objects by their ids, and is emptied.
    """
    names: list[str] = []
    iterations_left = None
    seen = {id(level)}  # the search's own dicts refer to the objects too
    variables = list(_local_variables())
    for _ in range(_MAX_LEVELS):
        if not level:
            break
        names += [name for name, value_id in variables if value_id in level]
        holders: dict[int, object] = {}
        seen |= {*level, id(holders)}
        for holder in gc.get_referrers(*level.values()):
            fields = _fields(holder)
            room = _room_in(holder, level, limits)
            if room is not None:
                iterations_left = room
            names += _keys_of(fields, level)
            if id(holder) not in seen and _may_be_named(holder, fields):
                holders[id(holder)] = holder
        level.clear()
        level = holders
    return [name for name in names if name != "self"], iterations_left


def _keys_of(fields: dict[Any, Any], ids: Container[int]) -> list[str]:
    return [name for name, value in fields.items() if type(name) is str and id(value) in ids]


def _may_be_named(holder: Any, fields: dict[Any, Any]) -> bool:
    """Tell whether a holder is a container or an object, whose own name is worth finding. A namespace's is not."""
    if "__builtins__" in fields or issubclass(type(holder), ModuleType):
        return False
    return bool(fields) or issubclass(type(holder), _CONTAINERS)


def _room_in(holder: Any, added_ids: Container[int], limits: Mapping[int, int]) -> int | None:
    """Return how many more iterations fit in a container with a limit, given the objects that one has added."""
    limit = _limit_of(holder, limits)
    if not limit or not issubclass(type(holder), _CONTAINERS):
        return None
    entries = _fields(holder).values() or holder
    added = sum(id(entry) in added_ids for entry in entries)
    if not added:
        return None
    return max(limit - len(holder), 0) // added


def _room_for_arrays(is_kept: Callable[[Tensor], bool], limits: Mapping[int, int]) -> int | None:
    """Return the room in a buffer that holds the tensors as NumPy arrays, through which the collector cannot see."""

    def is_array_of_kept(leaf: Any) -> bool:
        while type(leaf) is np.ndarray:
            leaf = leaf.base
        return issubclass(type(leaf), Tensor) and is_kept(leaf)

    for buffer in gc.get_objects():
        if type(buffer) not in (list, deque):
            continue
        limit = _limit_of(buffer, limits)
        if not limit:
            continue
        added = sum(any(map(is_array_of_kept, tree_leaves(entry))) for entry in list(buffer))
        if added:
            return max(limit - len(buffer), 0) // added
    return None


def _limit_of(holder: Any, limits: Mapping[int, int]) -> int | None:
    if id(holder) in limits:
        return limits[id(holder)]
    return holder.maxlen if type(holder) is deque else None


def _fields(holder: Any) -> dict[Any, Any]:
    """Return the entries of a dict, or the attributes of an object."""
    if issubclass(type(holder), dict):  # isinstance would run the code of lazy objects
        return holder
    return vars(holder) if type(holder).__dictoffset__ else {}


def _local_variables() -> Iterator[tuple[str, int]]:
    """Yield the name and the value's id of each running function's variables. The collector does not see those."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
        if is_function and frame.f_globals is not globals():
            variables = frame.f_locals
            yield from [(name, id(value)) for name, value in variables.items()]
            if type(variables) is dict and not frame.f_trace:  # before Python 3.13 a copy, which keeps them alive
                variables.clear()
        frame = frame.f_back


def _additions(file: str) -> Iterator[tuple[int, set[str]]]:
    """Yield the lines that may add to something, each with the names in what it adds to."""
    source = "".join(linecache.getlines(file))
    try:
        tree = ast.parse(_MAGIC.sub(r"\1pass", source))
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
    """Return the variables, attributes and string keys in an expression."""
    parts = (getattr(node, field, None) for node in ast.walk(expression) for field in ("id", "attr", "value"))
    return {part for part in parts if type(part) is str}
