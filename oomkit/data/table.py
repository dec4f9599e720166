"""A table that has been read. Every cell is text, and becomes an id, a number, a flag or a time only on request."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NoReturn, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oomkit.data.columns import Role
from oomkit.data.damage import Damaged, leave_out
from oomkit.data.plausible import check_thousands
from oomkit.data.refusals import Ambiguous, Implausible
from oomkit.data.settings import Settings
from oomkit.data.times import dates_among, iso_times, readings
from oomkit.support.messages import InputError, examples, log, quoted

T = TypeVar("T")
_DATE = Role("date", "day")
_MAX_NAMED = 50
_NUMBER = r"^[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?$"
_TRUE, _FALSE = r"^(1([.,]0+)?(e\+?0+)?|true|yes|y|t)$", r"^(0([.,]0+)?(e\+?0+)?|false|no|n|f)$"


@dataclass
class Table:
    """The columns that were asked for, by role."""

    source: str
    columns: dict[str, pa.Array]
    lines: np.ndarray  # [rows], for messages
    spare: dict[str, pa.ChunkedArray]  # the other columns, by name or position
    reading: Settings
    unit: str = "line"
    has_header: bool = False
    labels: dict[str, str] = field(default_factory=dict)  # the name or position of each role's column
    set_aside: list[str] = field(default_factory=list)  # columns that hold no text, or that the user has ruled out
    is_file: bool = True
    order: list[str] = field(default_factory=list)  # the names or positions of all columns

    @property
    def headers(self) -> dict[str, str]:
        """Return the header of each role's column, if the table has one."""
        return self.labels if self.has_header else {}

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, role: str) -> bool:
        return role in self.columns

    def where(self, row: int) -> str:
        return f"{self.source}, {self.unit} {self.lines[row]}"

    def assign(self, role: str, label: str) -> None:
        """Give a role the spare column of this name or position."""
        self.columns[role], self.labels[role] = self.spare.pop(label).cast(pa.large_string()).combine_chunks(), label

    def release(self, role: str) -> None:
        """Put a role's column back among the spare ones, as the first."""
        if role in self:
            self.spare = {self.labels.pop(role): pa.chunked_array([self.columns.pop(role)])} | self.spare

    def adopt(self, role: Role) -> bool:
        """Give a role the spare column that has its name, and return whether it has a column now."""
        if role.name not in self and (position := role.find(names := list(self.spare))) is not None:
            self.assign(role.name, names[position])
        return role.name in self

    def claim(self, role: str, column: str | int, setting: str | None) -> None:
        """Give a role the column of this name or position, which must exist if its `setting` is named."""
        by_case = [label for label in self.order if label.casefold() == str(column).casefold()]
        label = self.order[column] if isinstance(column, int) and 0 <= column < len(self.order) else str(column)
        label = by_case[0] if label not in self.order and len(by_case) == 1 else label
        owner = next((other for other, own in self.labels.items() if own == label), None)
        if label in self.order and owner not in list(self.labels)[:2]:
            if owner and (
                self.reading.columns or self.has_header or owner == "rating"
            ):  # a rating may be the weight too
                self.columns[role], self.labels[role] = self.columns[owner], label
                return
            self.release(owner or "")
            self.assign(role, label)
        elif setting and owner:
            raise InputError(
                f"{self.source}: {setting} names the column of the {owner}. Set data.columns to the others."
            )
        elif setting:
            raise InputError(f"{self.source} has no column {quoted(column)} for {setting}: {examples(self.order, 12)}.")

    def weights(self, role: str) -> np.ndarray:
        """Return a column of numbers that are not negative."""
        values = self.numbers(role, "It is the column of data.weights.")
        if (values < 0).any():
            self.refuse(role, values < 0, "must not be negative.")
        return values

    def drop_ignored(self) -> None:
        """Set aside the spare columns that `data.ignore` names."""
        for name in map(str, self.reading.ignore or ()):
            if self.spare.pop(name, None) is not None:
                self.set_aside.append(name)

    def join_date(self, role: str) -> None:
        """Complete times of day with their dates, if those have a column of their own."""
        if re.match(r"\d?\d:\d\d", self.columns[role][0].as_py()) and self.adopt(_DATE):
            parts = self.columns.pop("date"), self.columns[role], pa.scalar(" ", pa.large_string())
            self.columns[role] = pc.binary_join_element_wise(*parts)

    def announce(self, more: str = "") -> None:
        """Say which column of a file has which role, and which have none. `more` tells of further roles."""
        if not self.is_file:
            return
        named = quoted if self.has_header else "column {}".format
        used = ", ".join([*(f"{role} = {named(label)}" for role, label in self.labels.items()), *filter(None, [more])])
        unused = examples([*self.spare, *self.set_aside], _MAX_NAMED)
        rows = f"{len(self):,} rows" + ("" if self.has_header else ", no header")
        log.info("%s: %s; %s%s.", self.source, rows, used, unused and f"; not used: {unused}")

    def filter(self, keep: np.ndarray) -> "Table":
        columns, spare = ({name: c.filter(keep) for name, c in part.items()} for part in (self.columns, self.spare))
        return replace(self, columns=columns, spare=spare, lines=self.lines[keep])

    def convert(self, function: "Callable[[Table], T]") -> T:
        """Return `function(self)`. With `skip_bad`, the rows that it refuses are left out, and it is called again."""
        try:
            return function(self)
        except Damaged as error:
            leave_out(str(error), self.lines[error.rows].tolist(), len(self), self.reading.skip_bad)
            return self.filter(~error.rows).convert(function)

    def refuse(self, role: str, bad: np.ndarray, requirement: str) -> NoReturn:
        """Raise for the first row that `bad` marks."""
        row = int(np.argmax(bad))
        value = self.columns[role][row].as_py()
        raise Damaged(f"{self.where(row)}: the {role} is {quoted(value) if value else 'empty'}, but {requirement}", bad)

    def ids(self, role: str) -> pa.Array:
        """Return the column as text, with no cell empty."""
        if (empty := _mask(pc.equal(self.columns[role], ""))).any():
            self.refuse(role, empty, "every row needs one. Fill it in, or remove the row.")
        return self.columns[role]

    def is_flag(self, role: str) -> bool:
        column = self.columns[role]  # its first cells settle nearly every column that is none
        return all(_matches(cells, f"{_TRUE}|{_FALSE}").all() for cells in (column[:100], column))

    def flags(self, role: str, cure: str) -> np.ndarray:
        """Return a column of 0/1, true/false or yes/no as booleans."""
        true = _matches(self.columns[role], _TRUE)
        if (bad := ~true & ~_matches(self.columns[role], _FALSE)).any():
            self.refuse(role, bad, f"must be 0 or 1. {cure}")
        return true

    def numbers(self, role: str, cure: str) -> np.ndarray:
        """Return a column of finite numbers, written with a decimal point or a decimal comma."""
        column = pc.replace_substring(self.columns[role], "−", "-")
        if (bad := ~_matches(column, _NUMBER)).any():
            self.refuse(role, bad, f"must be a number. {cure}")
        commas = _matches(column, ",")
        grouped = _matches(column, r"^[-+]?[1-9]\d{0,2},\d{3}$")
        if commas.any() and (_matches(column, r"\.").any() or (grouped == commas).all()):
            raise InputError(
                f"{self.where(row := int(commas.argmax()))}: the {role} is {quoted(column[row])}, but its comma could "
                "mark decimals or thousands. Write the numbers as 1234.5."
            )
        if self.reading.checks_plausibility:
            check_thousands(column, f"{self.source}: the {role}")
        values = pc.replace_substring(column, ",", ".").cast(pa.float64()).to_numpy()
        if (bad := np.abs(values) > np.finfo(np.float32).max).any():
            self.refuse(role, bad, f"must fit a 32-bit float. {cure}")
        return values

    def times(self, role: str) -> np.ndarray:
        """Return numbers that order the column's times, which are numbers themselves, or dates in a usual spelling."""
        cells, pattern = self.ids(role), self.reading.time_format
        if not pattern and (exact := iso_times(cells)) is not None:
            return exact
        if not pattern and _matches(cells[:100], _NUMBER).mean() > 0.5:
            numbers = self.numbers(role, "Write all times in one way.")
            if self.reading.checks_plausibility and (patterns := dates_among(cells, numbers)):
                cures = {f"For {_in_words(one)}": {"time_format": one} for one in patterns}
                raise Implausible(
                    f"{self.source}: times such as {quoted(cells[0])} may be dates, and no numbers.", cures
                )
            return numbers
        (_, seconds), *others = (found := readings(cells, pattern)).items()
        if (bad := np.isnan(seconds)).any():
            wanted = f"is not of the form {pattern}" if pattern else "is no number or date in a usual spelling"
            self.refuse(role, bad, f"that {wanted}. Set data.time_format to its pattern, such as %d/%m/%Y %H:%M.")
        order = np.argsort(seconds, kind="stable")
        if any((np.diff(other[order]) < 0).any() for _, other in others):
            mark = next(iter(re.findall(r"[-/.]", cells[0].as_py())), " ")
            cures = {f"For {_in_words(one)}": {"time_format": one.replace(" ", mark)} for one in found}
            raise Ambiguous(f"{self.source}: dates such as {quoted(cells[0])} can be read in several ways.", cures)
        return seconds

    def check_first_row(self) -> None:
        """Refuse a first row that may say how many ids and rows follow, as many graph and rating files begin."""
        first = [column[0].as_py() for column in (*self.columns.values(), *self.spare.values())]
        unnamed = self.reading.header is None and not self.has_header
        if not (unnamed and len(self) >= 8 and all(map(str.isdecimal, first)) and str(len(self) - 1) in first[1:]):
            return
        one, two = (column[1:] for column in list(self.columns.values())[:2])
        if int(first[0]) >= len(pc.unique(one)) and int(first[1]) >= len(pc.unique(two)):
            cures = {"If so": {"header": True}, "If it is data": {"header": False}}
            raise Ambiguous(f"{self.where(0)} may count the ids and the rows.", cures)


def _in_words(pattern: str) -> str:
    return ", ".join({"d": "day", "y": "year"}.get(code.lower(), "month") for code in re.findall(r"%(\w)", pattern))


def _mask(flags: pa.Array) -> np.ndarray:
    return flags.to_numpy(zero_copy_only=False)


def _matches(column: pa.Array, pattern: str) -> np.ndarray:
    return _mask(pc.match_substring_regex(column, pattern, ignore_case=True))
