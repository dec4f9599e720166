"""Logs of clicks, ratings or events, and lists of ids."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oomkit.data import Role, Table
from oomkit.data.formats import Format, recognise
from oomkit.data.lists import perhaps_lists, read_lists
from oomkit.data.plausible import rows_without_id
from oomkit.data.reader import ReadOptions, Source
from oomkit.data.refusals import Ambiguous, Cures, Implausible, Undecided, with_cures
from oomkit.support.messages import InputError, examples, log, quoted

USER = Role("user", "uid customer visitor member reader reviewer session")
ITEM = Role(
    "item", "iid product article movie book track song doc sku isbn asin video business place location game artist"
)
_CLICK = Role("click", "clicked is_click is_clicked label target", optional=True)
_OUTCOME = Role("click", "liked like purchased bought converted watched relevant feedback response interaction y")
_RATING = Role("rating", "book_rating stars overall score", optional=True)
_EVENT = Role("event", "event_type action action_type behavior behavior_type behaviour", optional=True)
_TIME = Role("time", "timestamp ts date datetime event_time unix_time created_at", optional=True)
_SEVERAL_IDS = r"^\[.*,.*\]$|^[a-z]*\d+([ ,;|]+[a-z]*\d+){2,}$"
_IF_LISTS = "If each line is a user and then their items"
_MAX_STARS, _EARLIEST_STAMP = 10, 1e8


class Log(NamedTuple):
    """The rows of a log of clicks."""

    users: pa.Array
    items: pa.Array
    clicked: np.ndarray
    times: np.ndarray | None = None
    weights: np.ndarray | None = None

    def filter(self, keep: np.ndarray) -> "Log":
        times, weights = (None if column is None else column[keep] for column in (self.times, self.weights))
        return Log(self.users.filter(keep), self.items.filter(keep), self.clicked[keep], times, weights)


@dataclass(frozen=True)
class LogReader:
    """Reads a log of clicks, ratings or events."""

    reading: ReadOptions
    min_rating: float | None = None
    events: Sequence[object] | None = None
    weights: str | int | None = None  # their column
    timed: bool = False
    strict: bool = False  # for the training file; another may hold plain clicks, whatever these settings say

    def for_further_file(self, reading: ReadOptions) -> "LogReader":
        """Return the reader of a test or a history that is like this training file, under the settings of `reading`.

        Its times are not needed. It may also be a plain table of clicks, without the training file's columns.
        """
        columns = self.reading.columns
        if reading.columns in (None, columns):
            if columns and self.timed and len(columns) >= 2 + len(self._needed):
                columns = columns[:-1]  # the time comes last
            reading = reading._replace(columns=None, trained_columns=columns)
        return replace(self, reading=reading, timed=False, strict=False)

    @property
    def _has_threshold(self) -> bool:
        return self.min_rating not in (None, -math.inf)

    def __call__(self, source: Source) -> Log:
        return with_cures(lambda reading: replace(self, reading=reading)._read(source), self.reading)

    def _read(self, source: Source) -> Log:
        # A run on lists may be tested on a table, whose ending then tells.
        is_file = isinstance(source, str | PathLike)
        formats = [replace(FORMATS[0], endings=(".parquet",)), FORMATS[1]] if self.strict else FORMATS
        read = (
            recognise(Path(str(source)), formats, self.reading.layout or "table").read if is_file else LogReader._table
        )
        found = read(self, source)
        if self.reading.checks_plausibility:
            name, skip_bad = source if is_file else "the input", self.reading.skip_bad
            missing = rows_without_id(found.users, "user", name, skip_bad) | rows_without_id(
                found.items, "item", name, skip_bad
            )
            found = found.filter(~missing) if missing.any() else found
        return found

    @property
    def _needed(self) -> list[Role]:
        wanted = {_RATING: self._has_threshold, _EVENT: bool(self.events), _TIME: self.timed}
        return [role for role in wanted if wanted[role]]

    def _lists(self, source: Source) -> Log:
        if self._needed and self.strict:
            raise InputError(f"data.layout=adjacency has no {self._needed[0].name} column. Unset what asks for one.")
        if self.weights is not None and self.strict:
            raise InputError("data.layout=adjacency has no column of weights. Unset data.weights.")
        _, users, items = read_lists(Path(str(source)), self.reading)
        return Log(users, items, np.ones(len(users), dtype=bool))

    def _table(self, source: Source) -> Log:
        # `data.columns` names those that the settings ask for, and may name the click before them.
        needed = self._needed
        has_click = not needed or len(self.reading.columns or self.reading.trained_columns or ()) > 2 + len(needed)
        item = replace(ITEM, aliases=f"{ITEM.aliases} keyword")  # in search logs
        with perhaps_lists(_IF_LISTS):
            table = self.reading.table(source, [USER, item, *[_CLICK] * has_click, *needed], quiet=True)
        if self.weights is not None and self.strict:
            table.claim("weight", self.weights, "data.weights")
        elif self.weights is not None and not (table.has_header and isinstance(self.weights, int)):
            # In another file a position says nothing beside a header, and a name needs one.
            by_name = table.has_header or isinstance(self.weights, int)
            table.claim("weight", self.weights if by_name else 2, None)
        if not table.reading.columns:
            (self._name_by_header if table.headers else self._name_by_values)(table)
        for role in needed:
            if not table.adopt(role) and self.strict:
                names = ",".join(role.name for role in (USER, ITEM, *needed))
                raise InputError(f"{table.source} has no {role.name} column. Set data.columns=[{names}].")
        if self.reading.checks_plausibility and share_matching(table.columns["item"], _SEVERAL_IDS) > 0.5:
            problem = f"{table.source}: items such as {quoted(table.columns['item'][0])} seem to be lists of items."
            raise Implausible(problem, {_IF_LISTS: {"layout": "adjacency"}})
        if self.timed:
            table.join_date("time")
        table.announce()
        return table.convert(self._log)

    def _name_by_header(self, table: Table) -> None:
        """Look among the columns that were not asked for. Some of them say that a row is no click."""
        others = replace(table, columns=dict(table.spare))
        flags = [name for name in others.columns if others.is_flag(name)]
        says_so = [name for name in flags if any(role.find([name]) is not None for role in (_CLICK, _OUTCOME, _RATING))]
        if "click" not in table and (found := flags if len(table.spare) == 1 else says_so):
            log.info(
                "%s: taking the 0/1 column %s as the click. If it is not, set data.columns.", table.source, found[0]
            )
            table.assign("click", found[0])
        elif "click" not in table and flags and self.events is None:
            raise Undecided(
                f"{table.source}: the 0/1 column {quoted(flags[0])} may say which rows are clicks. If so, add it to "
                "data.columns=[user,item]. If every row is a click, set data.events=[]."
            )
        table.adopt(_RATING)
        table.adopt(replace(_EVENT, aliases=f"{_EVENT.aliases} {_OUTCOME.aliases}"))

    def _name_by_values(self, table: Table) -> None:
        """Without a header, the third and fourth columns are told by what they hold."""
        cures: Cures = {
            _IF_LISTS: {"layout": "adjacency"},
            "If each row is a click, with the user and the item first": {"columns": [0, 1]},
        }
        table.check_first_row()
        if share_matching(table.columns["item"], r"^\d{4}-\d\d-\d\d|^-?\d+\.\d*[1-9]$") == 1:
            problem = (
                f"{table.source}: the second column holds no ids, but times or numbers. data.columns takes positions."
            )
            later = [*list(table.columns.values())[2:], *table.spare.values()]
            ids = [n for n, cells in enumerate(later, 2) if share_matching(cells, r"^\d{4}-\d\d-\d\d|\.\d+$") == 0]
            raise Ambiguous(problem, {f"If the item is in column {n}": {"columns": [0, n]} for n in ids})
        for role in [role for role in table.columns if role != "weight"][:1:-1]:
            table.release(role)
        for label, cells in list(table.spare.items()):
            position, column = int(label), cells.combine_chunks()
            numeric = share_matching(column, r"^-?\d+([.,]\d+)?$") > 0.5
            middle = np.nanmedian(values := _numbers_among(column)) if numeric else np.nan
            if position == 2 and replace(table, columns={"click": column}).is_flag("click"):
                role = "rating" if self._has_threshold else "click"
            elif middle > _EARLIEST_STAMP or share_matching(column, r"^\d+[-/.]\w+[-/.]\d+") > 0.5:
                role = "time"
            elif position > 2 and "click" in table:
                continue
            elif position == 2 and self.events:
                role = "event"
            elif position == 2 and numeric and (self._has_threshold or np.nanmax(values) <= _MAX_STARS):
                role = "rating"
            else:
                raise Ambiguous(f"{table.source} has no header that says what column {position} is.", cures)
            if role not in table and (role != "time" or self.timed):
                table.assign(role, label)
        if "rating" in table and len(pc.unique(table.columns["user"])) == len(table) > _MAX_STARS:
            raise Ambiguous(f"{table.source} has one line a user.", cures)

    def _log(self, table: Table) -> Log:
        if self.events and "event" in table:
            table = self._only_events(table)
        elif self.events is None and (kinds := _differing(table, "event")):
            raise Undecided(
                f"{table.source} has the events {kinds}. Name the clicks in data.events=[a,b], or set data.events=[] "
                "if every row is one."
            )
        cure = "If that column is not the click, set data.columns=[user,item], by name or position ([0,1])."
        clicked = table.flags("click", cure) if "click" in table else np.ones(len(table), dtype=bool)
        if self._has_threshold and "rating" in table:
            cure = f"No rating reaches data.min_rating={self.min_rating}."
            clicked = clicked & (table.numbers("rating", "It is compared with data.min_rating.") >= self.min_rating)
            log.info("%s: %s rows are rated too low. They count as seen.", table.source, f"{np.sum(~clicked):,}")
        elif self.min_rating is None and (ratings := _differing(table, "rating")):
            every = "-inf" if share_matching(table.columns["rating"], r"^-\d") else "0"
            raise Undecided(
                f"{table.source} has the ratings {ratings}, and a low one may be a dislike. Set data.min_rating to "
                f"the lowest that counts as a click, or to {every} if all do."
                + " For a run without that setting, give a file of clicks alone."
                * (not self.strict)
            )
        weights = table.weights("weight") if "weight" in table else None
        clicked = clicked if weights is None else clicked & (weights > 0)
        if not clicked.any():
            raise InputError(f"{table.source}: no row is a click. {cure}")
        return Log(table.ids("user"), table.ids("item"), clicked, table.times("time") if self.timed else None, weights)

    def _only_events(self, table: Table) -> Table:
        kinds = pc.utf8_lower(table.columns["event"])
        wanted, present = [str(event).lower() for event in self.events or ()], pc.unique(kinds).to_pylist()
        keep = pc.is_in(kinds, pa.array(wanted, kinds.type)).to_numpy(zero_copy_only=False)
        if absent := [event for event in wanted if event not in present]:
            message = f"{table.source} has no event {examples(absent)}. Its events are {examples(present, 20)}."
            if not keep.any():
                raise InputError(f"{message} Correct data.events.")
            log.warning("%s", message)
        log.info("%s: dropping %s rows of other events.", table.source, f"{np.sum(~keep):,}")
        return table.filter(keep)


FORMATS = [Format("table", LogReader._table, (".csv", ".parquet", ".jsonl")), Format("adjacency", LogReader._lists)]


def _differing(table: Table, role: str) -> str | None:
    """List a column's values, if it has several and no other column says which rows are clicks."""
    if role not in table or "click" in table or len(values := pc.unique(table.columns[role])) < 2:
        return None
    return examples(values.sort())


def share_matching(column: pa.Array, pattern: str) -> float:
    """Return the share of the first cells that match. They are enough to tell what a column holds."""
    return float(pc.mean(pc.match_substring_regex(column[:10_000], pattern, ignore_case=True)).as_py())


def _numbers_among(column: pa.Array) -> np.ndarray:
    cells = pc.replace_substring(column[:10_000], ",", ".")
    return cells.filter(pc.match_substring_regex(cells, r"^-?\d+(\.\d+)?$")).cast(pa.float64()).to_numpy()


def read_ids(source: Source, role: Role, reading: ReadOptions, known: pa.Array) -> pa.Array:
    """Return the users, or the items, to predict for. A column that is named as the other kind is refused."""
    table, other = reading.table(source, [role], known), ITEM if role is USER else USER
    ids = table.convert(lambda table: table.ids(role.name))
    top = table.headers.get(role.name, ids[0].as_py())
    if not reading.columns and other.find([top]) is not None and not pc.any(pc.equal(known, top)).as_py():
        cure = "For items like these, add similar=true." if other is ITEM else "For users, drop similar=true."
        raise InputError(f"{table.source} lists {other.name}s ({quoted(top)}), but {role.name}s are needed. {cure}")
    return ids
