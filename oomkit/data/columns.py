"""Telling a header from data, and which column plays which role."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import pyarrow as pa
import pyarrow.compute as pc

from oomkit.data.damage import NoTable
from oomkit.support.messages import InputError, examples, quoted

Columns = Sequence[str | int]
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)
_TOTAL = re.compile(r"((grand )?totals?|gesamt|summe|итого|всего):?", re.IGNORECASE)


@dataclass(frozen=True)
class Role:
    """A column that a case wants, with the headers that it usually goes by (the likeliest first)."""

    name: str
    aliases: str = ""  # separated by spaces; case, punctuation and a closing `id` do not count
    optional: bool = False
    prose: bool = False  # whether its cells are sentences, which have spaces and may start with #
    expected: bool = False  # of an optional one: a table with a column to spare must have it
    listed: bool = False  # whether a cell may be a list of texts

    def find(self, header: Sequence[str]) -> int | None:
        keys = [_key(name) for name in header]
        for alias in map(_key, [self.name, *self.aliases.split()]):
            for key in (alias, alias + "id"):
                if key in keys:
                    return keys.index(key)
        return None


def _key(name: str) -> str:
    return re.sub(r"(?<=\w):[a-z_]{3,}$|[\W_]", "", name.casefold())  # a header may end in a type, as `user:token`


def has_header(columns: list[pa.ChunkedArray], roles: Sequence[Role], chosen: Columns | None) -> bool:
    first = [column[0].as_py() for column in columns]
    if chosen and any(isinstance(name, str) for name in chosen):
        return True
    named = [role.find(first) is not None for role in roles if not role.optional]
    if all(named) or (first[1:] and first == ["", *map(str, range(len(first) - 1))]):  # the second is pandas' default
        return True
    if any(_NUMBER.fullmatch(cell) for cell in first):
        return False
    below = [column.slice(1, 1000).to_pylist() for column in columns]
    for cell, values in zip(first, below, strict=True):
        if values and all(_NUMBER.fullmatch(value) for value in values):
            return True
        if len(values) > 2 and not re.search(r"\d", cell) and all(re.fullmatch(r"\S*\d\S*", v) for v in values):
            return True  # `customer` above C17, C4, C9
    if len(below[0]) > 2 and " " not in "".join(first) and all(" " in value for values in below for value in values):
        return True  # single words above sentences
    # A user may be called `user`, but then is likely to appear again.
    return any(named) and not any(
        pc.any(pc.equal(column.slice(1), cell)).as_py() for cell, column in zip(first, columns, strict=True)
    )


def starts_with_numbered_pair(columns: list[pa.ChunkedArray]) -> bool:
    """`Person A` beside `Person B`, or `gene1` beside `gene2`, above values that are named in another way."""
    first, below = [column[0].as_py() for column in columns], [column[1:1000].to_pylist() for column in columns[:2]]
    one, two, *_ = *map(_key, first), ""
    if len(one) < 4 or one[:-1] != two[:-1] or {one[-1], two[-1]} not in ({*"ab"}, {*"12"}) or not one[:-1].isalpha():
        return False
    if not re.search(r"[\W_].$|[a-z][AB12]$", first[0]):  # `Jana` is a name, and `BRCA1` and `RELA` are symbols
        return False
    return bool(below[0]) and not any(_key(value).startswith(one[:-1]) for values in below for value in values)


def titles_above_header(columns: list[pa.ChunkedArray], roles: Sequence[Role], chosen: Columns | None) -> int:
    """Return how many rows stand above a header that names every column needed.

    `Clicks, March` looks like a row of two.
    """
    named = {_key(name) for name in chosen or () if isinstance(name, str)}
    needed = [role for role in roles if not role.optional]
    for number, row in enumerate(zip(*(column[:4].to_pylist() for column in columns), strict=True)):
        if named <= set(map(_key, row)) if named else all(role.find(row) is not None for role in needed):
            return number
        if any(map(_NUMBER.fullmatch, row[:1])):
            break
    return 0


def ends_in_totals(columns: list[pa.ChunkedArray]) -> bool:
    word, *rest = (column[-1].as_py() for column in columns)
    is_sum = bool(rest and _TOTAL.fullmatch(word)) and all(not cell or _NUMBER.fullmatch(cell) for cell in rest)
    return is_sum and pc.sum(pc.equal(columns[0], word)).as_py() == 1


def distinct_labels(header: list[str]) -> list[str]:
    """Return a name of its own for each column: the second `acc` is `acc#2`."""
    labels: dict[str, None] = {}
    seen: Counter[str] = Counter()
    for name in header:
        label = name
        while label in labels:
            seen[name] += 1
            label = f"{name}#{seen[name] + 1}"
        labels[label] = None
    return list(labels)


def assign(
    roles: Sequence[Role], header: list[str] | None, width: int, chosen: Columns | None, where: str, key: str
) -> dict[str, int]:
    """Return the position of each role's column. `key` is the setting that `chosen` came from."""
    required = [role for role in roles if not role.optional]
    if not chosen and width > len(required):
        required += [role for role in roles if role.expected]
    wanted = ", ".join(role.name for role in required)
    if chosen:
        if not len(required) <= len(chosen) <= len(roles):
            order = ", ".join(role.name + " (optional)" * role.optional for role in roles)
            raise InputError(f"{key} has {len(chosen)} entries, but names these columns in order: {order}.")
        positions = [_position(column, header, width, where, key) for column in chosen]
        if len(set(positions)) < len(positions):
            raise InputError(f"{key} names a column of {where} twice. Each of {wanted} needs its own.")
        return {role.name: position for role, position in zip(roles, positions, strict=False)}
    if width < len(required):
        raise NoTable(
            f"{where}: found {width} column(s), but need {wanted}. "
            "Separate them with commas, tabs, semicolons, | or spaces."
        )
    if header is None:
        return {role.name: position for position, role in enumerate(roles[:width])}

    further = "".join(f", and then any {role.name}" for role in roles if role not in required)
    cure = f"Set {key}=[{wanted.replace(' ', '')}] with their names or 0-based positions{further}."
    found = {role.name: position for role in roles if (position := role.find(header)) is not None}
    for position in found.values():
        if [_key(name) for name in header].count(_key(header[position])) > 1:
            raise InputError(f"{where}: two columns are named {quoted(header[position])}. {cure}")
    missing = [role.name for role in required if role.name not in found]
    spare = [position for position in range(width) if position not in found.values() and header[position]]
    # Order settles what names leave open, if there is no choice or only the first column is wanted.
    if missing and len(spare) != len(missing) and (len(required) > 1 or not spare):
        raise InputError(
            f"{where}: cannot tell which of the columns {examples(header, 12)} is the {' and the '.join(missing)}. "
            + cure
        )
    found |= dict(zip(missing, spare, strict=False))
    return {role.name: found[role.name] for role in roles if role.name in found}


def columns_as_trained(trained: Columns, roles: Sequence[Role], top_rows: list[list[str]]) -> Columns | None:
    """Return those of the training file's columns that a further file has, if they are enough for the roles.

    `top_rows` are the rows among which its header would be. Positions give way to a header that says otherwise.
    """
    names, width = {_key(cell) for row in top_rows for cell in row}, len(top_rows[0])

    def is_there(column: str | int) -> bool:
        return column < width if isinstance(column, int) else _key(column) in names

    columns = list(takewhile(is_there, trained[: len(roles)]))
    required = [role for role in roles if not role.optional]
    named = [role.find(top_rows[0]) for role in required]
    if len(columns) < len(required):
        needed = trained[: len(required)]
        # A file with some of them is of that form and lacks the rest. It is to be refused, and not read by order.
        is_incomplete = None in named and any(isinstance(column, str) and is_there(column) for column in needed)
        return needed if is_incomplete else None
    if None not in named and all(isinstance(column, int) for column in columns) and named != columns[: len(named)]:
        return None
    return columns


def _position(column: str | int, header: list[str] | None, width: int, where: str, key: str) -> int:
    if isinstance(column, int):
        if not 0 <= column < width:
            raise InputError(f"{where} has the columns 0 to {width - 1}, but {key} asks for column {column}.")
        return column
    names = header or []
    matches = [i for i, name in enumerate(names) if name == column]
    matches = matches or [i for i, name in enumerate(names) if _key(name) == _key(str(column))]
    if len(matches) != 1:
        raise InputError(
            f"{where} has {'several columns' if matches else 'no column'} named {quoted(column)}; its columns are "
            f"{examples(names, 12) or 'unnamed'}. Correct {key}, or give 0-based positions."
        )
    return matches[0]
