"""Telling which column of a table plays which role."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from oomkit.data.damage import NoTable
from oomkit.support.messages import InputError, examples, quoted

Columns = Sequence[str | int]
PANDAS_INDEX = "", "Unnamed: 0", "__index_level_0__"  # the headers that pandas gives its row numbers


@dataclass(frozen=True)
class Role:
    """A column that a case wants, with the headers that it usually goes by.

    Args:
        name: what the case and its messages call the column. It is also the first header to be looked for.
        aliases: its other usual headers, separated by spaces, the likeliest first. Letter case, punctuation and a
            closing `id` do not count.
        optional: whether a table may lack it.
        prose: whether its cells are sentences, which have spaces and may start with #.
        expected: whether a table with a column to spare must have it, although it is optional.
        listed: whether a cell may be a list of texts.
    """

    name: str
    aliases: str = ""
    optional: bool = False
    prose: bool = False
    expected: bool = False
    listed: bool = False

    def find(self, header: Sequence[str]) -> int | None:
        """Return the position of this role's column in a header, or None if no name there fits."""
        names = [normalised(name) for name in header]
        for alias in map(normalised, [self.name, *self.aliases.split()]):
            for spelling in (alias, alias + "id"):
                if spelling in names:
                    return names.index(spelling)
        return None

    def matches(self, *names: str) -> bool:
        """Tell whether any of these column names is a usual one for this role."""
        return self.find(names) is not None


class Unassigned(InputError):
    """Raised for a header that does not name every role. It has each role's position, or None, and the spare ones."""

    def __init__(self, message: str, found: Mapping[str, int | None] | None = None, spare: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.found = found or {}
        self.spare = spare


def normalised(name: str) -> str:
    """Return a column's name in lower case, without punctuation, and without a closing type as in `user:token`."""
    return re.sub(r"(?<=\w):[a-z_]{3,}$|[\W_]", "", name.casefold())


def required_roles(roles: Sequence[Role]) -> list[Role]:
    return [role for role in roles if not role.optional]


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
    """Return the position of each role's column: as the user chose it, or else by the header, or else by order.

    `where` names the table in messages, and `key` is the setting that `chosen` came from.
    """
    if chosen:
        return _assign_as_chosen(roles, header, width, chosen, where, key)
    required = required_roles(roles)
    if width > len(required):
        required += [role for role in roles if role.expected]
    if width < len(required):
        raise NoTable(
            f"{where}: found {width} column(s), but need {_names(required)}. "
            "Separate them with commas, tabs, semicolons, | or spaces."
        )
    if header is None:
        return {role.name: position for position, role in enumerate(roles[:width])}
    return _assign_by_header(roles, required, header, where, key)


def _names(roles: Sequence[Role]) -> str:
    return ", ".join(role.name for role in roles)


def _assign_as_chosen(
    roles: Sequence[Role], header: list[str] | None, width: int, chosen: Columns, where: str, key: str
) -> dict[str, int]:
    required = required_roles(roles)
    if not len(required) <= len(chosen) <= len(roles):
        order = ", ".join(f"{role.name} (optional)" if role.optional else role.name for role in roles)
        raise InputError(f"{key} has {len(chosen)} entries, but names these columns in order: {order}.")
    positions = [_position(column, header or [], width, where, key) for column in chosen]
    if len(set(positions)) < len(positions):
        raise InputError(f"{key} names a column of {where} twice. Each of {_names(required)} needs its own.")
    return {role.name: position for role, position in zip(roles, positions, strict=False)}


def _position(column: str | int, header: list[str], width: int, where: str, key: str) -> int:
    """Return the position of a column that the user gave by position or by name. An exact name goes first."""
    if isinstance(column, int):
        if not 0 <= column < width:
            raise InputError(f"{where} has the columns 0 to {width - 1}, but {key} asks for column {column}.")
        return column
    matches = [position for position, name in enumerate(header) if name == column]
    if not matches:
        matches = [position for position, name in enumerate(header) if normalised(name) == normalised(str(column))]
    if len(matches) != 1:
        raise InputError(
            f"{where} has {'several columns' if matches else 'no column'} named {quoted(column)}; its columns are "
            f"{examples(header, 12) or 'unnamed'}. Correct {key}, or give 0-based positions."
        )
    return matches[0]


def _assign_by_header(
    roles: Sequence[Role], required: list[Role], header: list[str], where: str, key: str
) -> dict[str, int]:
    cure = _how_to_choose(roles, required, key)
    found = _find_by_name(roles, header, where, cure)
    missing = [role.name for role in required if role.name not in found]
    spare = [position for position, name in enumerate(header) if name and position not in found.values()]
    # Order settles what names leave open, if there is no choice or only the first column is wanted.
    has_no_choice = len(spare) == len(missing)
    wants_first_only = len(required) == 1 and len(spare) > 0
    if missing and not has_no_choice and not wants_first_only:
        problem = (
            f"{where}: cannot tell which of the columns {examples(header, 12)} is the {' and the '.join(missing)}."
        )
        raise Unassigned(f"{problem} {cure}", {role.name: found.get(role.name) for role in required}, spare)
    found.update(zip(missing, spare, strict=False))
    return {role.name: found[role.name] for role in roles if role.name in found}


def _how_to_choose(roles: Sequence[Role], required: list[Role], key: str) -> str:
    wanted = _names(required).replace(" ", "")
    further = "".join(f", and then the {role.name} if there is one" for role in roles if role not in required)
    return f"Set {key}=[{wanted}] with their names or 0-based positions{further}."


def _find_by_name(roles: Sequence[Role], header: list[str], where: str, cure: str) -> dict[str, int]:
    """Return the positions of the roles that the header names, and refuse a name that it has twice."""
    names = [normalised(name) for name in header]
    found = {}
    for role in roles:
        position = role.find(header)
        if position is None:
            continue
        if names.count(names[position]) > 1:
            raise InputError(f"{where}: two columns are named {quoted(header[position])}. {cure}")
        found[role.name] = position
    return found


def columns_as_trained(trained: Columns, roles: Sequence[Role], top_rows: list[list[str]]) -> Columns | None:
    """Return those of the training file's columns that a further file has, if they are enough for the roles.

    `top_rows` are the rows among which its header would be. Positions give way to a header that says otherwise.
    """
    names = {normalised(cell) for row in top_rows for cell in row}
    width = len(top_rows[0])

    def is_present(column: str | int) -> bool:
        return column < width if isinstance(column, int) else normalised(column) in names

    present = list(takewhile(is_present, trained[: len(roles)]))
    required = required_roles(roles)
    by_header = [role.find(top_rows[0]) for role in required]
    header_names_all = None not in by_header
    if len(present) < len(required):
        needed = trained[: len(required)]
        # A file with some of them is of that form and lacks the rest. It is to be refused, and not read by order.
        has_some = any(isinstance(column, str) and is_present(column) for column in needed)
        return needed if has_some and not header_names_all else None
    are_positions = all(isinstance(column, int) for column in present)
    if header_names_all and are_positions and by_header != present[: len(by_header)]:
        return None
    return present
