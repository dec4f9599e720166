"""Ids as a request gives them, and their numbers. Plain Python and NumPy, so that an exported model shares it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from oomkit.data.columns import PANDAS_INDEX, Role
from oomkit.data.ids import FORMULA_START
from oomkit.support.messages import InputError, examples
from recsys_dssm.io.files import ITEM

_AS_FLOAT = re.compile(r"(-?[0-9]+)\.0+")
_GUARDED = re.compile(rf"'({FORMULA_START}.*)", re.DOTALL)


class Numbers:
    """Finds ids' numbers one at a time. As in training, `16317.0` stands for `16317`, and `'@bob` for `@bob`."""

    def __init__(self, ids: Sequence[str]) -> None:
        self._numbers = {name: number for number, name in enumerate(ids)}
        for number, name in enumerate(ids):
            whole = name.endswith("0") and _AS_FLOAT.fullmatch(name)
            if whole:
                self._numbers.setdefault(whole[1], number)

    def find(self, name: str) -> int:
        """Return the id's number, or -1."""
        number = self._numbers.get(name)
        if number is not None:
            return number
        respelled = _AS_FLOAT.fullmatch(name) or _GUARDED.fullmatch(name)
        return self._numbers.get(respelled[1], -1) if respelled else -1

    def find_all(self, names: Iterable[str]) -> np.ndarray:
        return np.array([self.find(name) for name in names], dtype=np.int64)


def as_text(value: Any) -> str:
    """Spell an id as a file would. A missing one is empty."""
    if hasattr(value, "as_py"):  # Arrow's scalar
        value = value.as_py()
    if isinstance(value, float | np.floating):
        if np.isnan(value):
            return ""
        if value % 1 == 0:  # pandas turns a column of whole numbers into floats as soon as one is missing
            value = int(value)
    return "" if value is None else str(value).strip()


def item_names(given: Any, numbers: Numbers, option: str) -> list[str]:
    """Return the items of one id, of any sequence of ids or of rows, or of a frame."""
    if isinstance(given, Mapping):
        raise InputError(f"Give {option} as a list or a frame, and not as a dict.")
    index_names = getattr(getattr(given, "index", None), "names", ())
    if any(index_names):  # pandas' index may be where the ids are
        given = given.reset_index(allow_duplicates=True)
    if hasattr(given, "columns"):
        headers = getattr(given, "column_names", given.columns)  # Arrow's `columns` are the columns themselves
        return item_column({str(name): list(map(as_text, given[name])) for name in headers}, numbers, option)
    if hasattr(given, "tolist"):  # an array or a tensor
        given = given.tolist()
    if isinstance(given, str) or not (isinstance(given, Iterable) or hasattr(given, "__len__")):
        given = [given]
    values = list(given)
    if any(isinstance(row, Mapping | list | tuple | np.ndarray) for row in values):
        return item_column(_columns_of(values, option), numbers, option)
    return list(filter(None, map(as_text, values)))


def _columns_of(rows: list[Any], option: str) -> dict[str, list[str]]:
    """Return the columns of rows that are all dicts, or all tuples of one length."""
    if all(isinstance(row, Mapping) for row in rows):
        return {str(name): [as_text(row.get(name)) for row in rows] for name in rows[0]}
    if not all(isinstance(row, list | tuple | np.ndarray) and len(row) == len(rows[0]) for row in rows):
        raise InputError(f"The rows of {option} differ in length. Give a list of ids, or a frame.")
    return {str(place): list(map(as_text, cells)) for place, cells in enumerate(zip(*rows, strict=True))}


def item_column(columns: Mapping[str, Sequence[str]], numbers: Numbers, source: str) -> list[str]:
    """Return a table's items: the column that is named so, or else the only one that holds any known item."""
    headers = _likeliest_headers(list(columns))
    with_items = [name for name in headers if any(numbers.find(cell) >= 0 for cell in columns[name])]
    if len(with_items) > 1:
        raise InputError(
            f"{source}: the columns {examples(with_items)} all hold ids of items. "
            'Give the right one the header "item", or leave the others out.'
        )
    return list(filter(None, columns[(with_items or headers)[0]]))


def _likeliest_headers(headers: list[str]) -> list[str]:
    """Return those that say "item", or else those that say "id" or name a kind of item, or else all but row numbers."""
    own = [name for name in headers if Role(ITEM.name).matches(name)]
    usual = [name for name in headers if ITEM.matches(name) or name.casefold() == "id"]
    others = [name for name in headers if name not in (*PANDAS_INDEX, "index")]
    return own[:1] or usual or others or headers
