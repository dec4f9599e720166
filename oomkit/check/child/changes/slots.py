"""The kinds of place in which a program keeps state. Each can be read, compared with what was read, and written."""

from collections.abc import Collection
from contextlib import suppress
from types import CellType
from typing import Any, Protocol

import numpy as np
import torch

from oomkit.memory.internals import tree_leaves, untraced
from oomkit.memory.records.operators import is_wrapper


class Slot(Protocol):
    """A place that holds state."""

    def read(self) -> Any: ...

    def differs(self, content: Any) -> bool: ...

    def write(self, content: Any) -> None: ...


def _same(present: Collection[object], earlier: Collection[object]) -> bool:
    return len(present) == len(earlier) and all(map(_is_same_value, present, earlier))


def _is_same_value(a: object, b: object) -> bool:
    """Compare by identity, but numbers and texts by value."""
    if a is b:
        return True
    return type(a) is type(b) and type(a) in (int, float, str) and a == b


class Items:
    """The entries of a dict, a list, a set or a deque."""

    def __init__(self, container: Any) -> None:
        self._container = container

    def read(self) -> list[Any]:
        """Return the entries, or a dict's keys and then its values."""
        container = self._container
        return [*container.keys(), *container.values()] if isinstance(container, dict) else list(container)

    def differs(self, content: list[Any]) -> bool:
        return not _same(self.read(), content)

    def write(self, content: list[Any]) -> None:
        container = self._container
        if not self.differs(content) or any(map(_is_sharded, (*content, *self.read()))):
            return
        container.clear()
        if isinstance(container, dict):
            half = len(content) // 2
            for key, value in zip(content[:half], content[half:], strict=True):
                container[key] = value
        elif isinstance(container, set):
            container.update(content)
        else:
            container.extend(content)


def _is_sharded(value: Any) -> bool:
    """Tell whether this is a weight of FSDP's, which swaps those for whole ones itself, also around a second run."""
    return issubclass(type(value), torch.Tensor) and is_wrapper(value)


class Attributes:
    """Some attributes of an object, such as its `__slots__`."""

    def __init__(self, owner: Any, names: list[str]) -> None:
        self._owner = owner
        self._names = names

    def read(self) -> dict[str, Any]:
        return {name: getattr(self._owner, name) for name in self._names if hasattr(self._owner, name)}

    def differs(self, content: dict[str, Any]) -> bool:
        return not _same(self.read().values(), content.values())

    def write(self, content: dict[str, Any]) -> None:
        if self.differs(content):
            for name, value in content.items():
                self._set(name, value)

    def _set(self, name: str, value: object) -> None:
        setattr(self._owner, name, value)


class Variables(Attributes):
    """Some variables of a module, of a class or of a dict of globals. They are read past any descriptor."""

    def read(self) -> dict[str, Any]:
        namespace = self._namespace()
        return {name: namespace[name] for name in self._names if name in namespace}

    def _set(self, name: str, value: object) -> None:
        if isinstance(self._owner, type):  # whose namespace is read-only
            setattr(self._owner, name, value)
        else:
            self._namespace()[name] = value

    def _namespace(self) -> dict[str, Any]:
        return self._owner if isinstance(self._owner, dict) else vars(self._owner)


class Cell:
    """A variable of an enclosing function."""

    def __init__(self, cell: CellType) -> None:
        self._cell = cell

    def read(self) -> list[Any]:
        with suppress(ValueError):  # it has not been assigned yet
            return [self._cell.cell_contents]
        return []

    def differs(self, content: list[Any]) -> bool:
        return not _same(self.read(), content)

    def write(self, content: list[Any]) -> None:
        if content:
            self._cell.cell_contents = content[0]


class Values:
    """The values of a small tensor or array. A plan does not know a tensor's, so one never counts as changed."""

    def __init__(self, array: np.ndarray | torch.Tensor) -> None:
        self._array = array

    def read(self) -> np.ndarray | torch.Tensor:
        return self._array.copy() if isinstance(self._array, np.ndarray) else self._array.clone()

    def differs(self, content: Any) -> bool:
        return isinstance(self._array, np.ndarray) and content.tobytes() != self._array.tobytes()

    def write(self, content: Any) -> None:
        self._array[...] = content


class Generator:
    """The state of a source of random numbers: Python's, NumPy's or torch's."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def read(self) -> Any:
        if isinstance(self._source, np.random.Generator):
            return self._source.bit_generator.state
        with untraced():
            return self._source.getstate() if hasattr(self._source, "getstate") else self._source.get_state()

    def differs(self, content: Any) -> bool:
        with untraced():
            return _numbers(self.read()) != _numbers(content)

    def write(self, content: Any) -> None:
        if isinstance(self._source, np.random.Generator):
            self._source.bit_generator.state = content
        elif hasattr(self._source, "setstate"):
            self._source.setstate(content)
        else:
            self._source.set_state(content)


def _numbers(state: Any) -> list[Any]:
    return [part.tolist() if hasattr(part, "tolist") else part for part in tree_leaves(state)]
