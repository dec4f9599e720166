"""Logs of clicks, ratings or events, and lists of ids."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oomkit.data.columns import Role
from oomkit.data.formats import Format, recognise
from oomkit.data.lists import read_lists, suggesting_adjacency
from oomkit.data.plausible import rows_without_id
from oomkit.data.reader import ReadOptions, Source
from oomkit.data.refusals import Implausible, Undecided, with_all_refusals
from oomkit.data.table import Table
from oomkit.support.messages import InputError, examples, log, quoted
from recsys_dssm.io.roles import (
    CLICK,
    EVENT,
    IF_LISTS,
    RATING,
    TIME,
    assign_by_header,
    assign_by_values,
    share_matching,
)
from recsys_dssm.io.times import NO_TIMES, TimeColumn, end_with_times, ends_with_times, find_times, read_times

USER = Role("user", "uid customer visitor member reader reviewer session")
ITEM = Role(
    "item", "iid product article movie book track song doc sku isbn asin video business place location game artist"
)
_ITEM_OR_KEYWORD = replace(ITEM, aliases=f"{ITEM.aliases} keyword")  # in a search log, the keyword is the item
_SEVERAL_IDS = r"^\[.*,.*\]$|^[a-z]*\d+([ ,;|]+[a-z]*\d+){2,}$"


class Log(NamedTuple):
    """The rows of a log of clicks."""

    users: pa.Array
    items: pa.Array
    clicked: np.ndarray
    times: np.ndarray | None = None  # seconds, if they were dates
    weights: np.ndarray | None = None
    time_column: TimeColumn = NO_TIMES

    def filter(self, keep: np.ndarray) -> "Log":
        times = None if self.times is None else self.times[keep]
        weights = None if self.weights is None else self.weights[keep]
        return Log(
            self.users.filter(keep), self.items.filter(keep), self.clicked[keep], times, weights, self.time_column
        )


@dataclass(frozen=True)
class LogReader:
    """Reads a log of clicks, ratings or events.

    Args:
        reading: the settings for reading files.
        min_rating: the lowest rating that counts as a click.
        events: the events that count as clicks. If it is empty, every row does.
        weights: the name or position of the column of weights.
        timed: whether the times are needed. They are then the last of any columns that the settings name.
        takes_times: whether times are read if the log has them.
        strict: whether the file must have the columns that these settings ask for, as the training file must.
            Another may hold plain clicks, whatever they say.
        trained_times: the training file's column of times, or that of an earlier run.
    """

    reading: ReadOptions
    min_rating: float | None = None
    events: Sequence[object] | None = None
    weights: str | int | None = None
    timed: bool = False
    strict: bool = False
    takes_times: bool = False
    trained_times: TimeColumn = NO_TIMES

    def for_further_file(self, reading: ReadOptions, trained_times: TimeColumn, takes_times: bool) -> "LogReader":
        """Return the reader of a test or a history that is like this training file, under the settings of `reading`.

        It may lack the times. It may also be a plain table of clicks, without the training file's columns.
        """
        further = replace(self, timed=False, strict=False, takes_times=takes_times, trained_times=trained_times)
        columns = self.reading.columns
        if reading.columns in (None, columns):
            ends_with_time = self.timed or trained_times.is_chosen
            if columns and ends_with_time and len(columns) > 2 + len(further._needed):
                columns = columns[:-1]
            reading = reading._replace(columns=None, trained_columns=columns)
        return replace(further, reading=reading._replace(time_format=None))  # `trained_times` has that

    @property
    def _has_threshold(self) -> bool:
        return self.min_rating not in (None, -math.inf)

    @property
    def _needed(self) -> list[Role]:
        """Return the roles that the settings ask for, besides the user and the item."""
        roles = []
        if self._has_threshold:
            roles.append(RATING)
        if self.events:
            roles.append(EVENT)
        if self.timed:
            roles.append(TIME)
        return roles

    def __call__(self, source: Source) -> Log:
        return with_all_refusals(lambda reading: self._under(reading)._read(source), self.reading)

    def _under(self, reading: ReadOptions) -> "LogReader":
        """Return this reader with other settings. For a choice that those take as settled, every row is a click."""
        any_row: dict[str, Any] = {"events": [], "min_rating": -math.inf}
        return replace(self, reading=reading, **{key: any_row[key] for key in reading.settled})

    def _read(self, source: Source) -> Log:
        if not isinstance(source, str | PathLike):
            return self._without_missing_ids(self._read_table(source), "the input")
        # A run on lists may be tested on a table, whose ending then tells.
        table_endings = (".parquet",) if self.strict else (".csv", ".parquet", ".jsonl", ".json")
        formats = [Format("table", self._read_table, table_endings), Format("adjacency", self._read_lists)]
        file_format = recognise(Path(str(source)), formats, self.reading.layout or "table")
        return self._without_missing_ids(file_format.read(source), source)

    def _without_missing_ids(self, rows: Log, name: object) -> Log:
        """Leave out the rows whose user or item is a word for "missing", or refuse them."""
        if not self.reading.checks_plausibility:
            return rows
        missing = rows_without_id(rows.users, "user", name, self.reading.skip_bad)
        missing |= rows_without_id(rows.items, "item", name, self.reading.skip_bad)
        return rows.filter(~missing) if missing.any() else rows

    def _read_lists(self, source: Source) -> Log:
        if self._needed and self.strict:
            raise InputError(f"data.layout=adjacency has no {self._needed[0].name} column. Unset what asks for one.")
        if self.weights is not None and self.strict:
            raise InputError("data.layout=adjacency has no column of weights. Unset data.weights.")
        _, users, items = read_lists(Path(str(source)), self.reading)
        return Log(users, items, np.ones(len(users), dtype=bool))

    def _read_table(self, source: Source) -> Log:
        with suggesting_adjacency(IF_LISTS):
            table = self.reading.table(source, self._roles(), quiet=True)
        has_further_choice = len(self.reading.columns or ()) > 2 + len(self._needed)
        is_time_chosen = self.timed or (has_further_choice and ends_with_times(table))
        if is_time_chosen and not self.timed:
            end_with_times(table, self._needed)
        self._claim_weights(table)
        if not table.reading.columns:
            if table.has_header:
                assign_by_header(table, events_are_set=self.events is not None)
            else:
                assign_by_values(table, self._needed, self.timed or self.takes_times)
        self._adopt_needed(table)
        if self.reading.checks_plausibility and share_matching(table.columns["item"], _SEVERAL_IDS) > 0.5:
            problem = f"{table.source}: items such as {quoted(table.columns['item'][0])} seem to be lists of items."
            raise Implausible(problem, {IF_LISTS: {"layout": "adjacency"}})
        if self.timed:
            table.join_date("time")
        elif self.takes_times:
            find_times(table, self.trained_times)
        else:
            table.release("time")
        table.announce()
        entries = self._with_wanted_events(table).convert(self._to_log)
        return entries._replace(time_column=entries.time_column._replace(is_chosen=is_time_chosen))

    def _roles(self) -> list[Role]:
        """Return the roles in the order of `data.columns`, which may name the click before those that are needed."""
        needed = self._needed
        chosen = self.reading.columns or self.reading.trained_columns or ()
        if needed and len(chosen) <= 2 + len(needed):
            return [USER, _ITEM_OR_KEYWORD, *needed]
        if not self.timed and len(chosen) > 3 + len(needed):
            return [USER, _ITEM_OR_KEYWORD, CLICK, *needed, TIME]
        return [USER, _ITEM_OR_KEYWORD, CLICK, *needed]

    def _claim_weights(self, table: Table) -> None:
        if self.weights is None:
            return
        if self.strict:
            table.claim("weight", self.weights, "data.weights")
            return
        # In another file a position says nothing beside a header, and a name needs one.
        is_position = isinstance(self.weights, int)
        if not table.has_header:
            table.claim("weight", self.weights if is_position else 2, None)
        elif not is_position:
            table.claim("weight", self.weights, None)

    def _adopt_needed(self, table: Table) -> None:
        for role in self._needed:
            table.adopt(role)
            if self.strict and role.name not in table:
                names = ",".join(wanted.name for wanted in (USER, ITEM, *self._needed))
                raise InputError(f"{table.source} has no {role.name} column. Set data.columns=[{names}].")

    def _with_wanted_events(self, table: Table) -> Table:
        if self.events is None:
            _check_one_kind_of_event(table)
        elif self.events and "event" in table:
            return _only_events(table, self.events)
        return table

    def _to_log(self, table: Table) -> Log:
        """Work out which rows are clicks, from their 0/1 column, their ratings and their weights."""
        cure = "If that column is not the click, set data.columns=[user,item], by name or position ([0,1])."
        if self.strict and self.reading.columns and not self.timed:
            cure += " If the last of them is the time, set data.split=time."
        clicked = table.flags("click", cure) if "click" in table else np.ones(len(table), dtype=bool)
        if self.min_rating is None:
            self._check_one_rating(table)
        elif self._has_threshold and "rating" in table:
            cure = f"No rating reaches data.min_rating={self.min_rating}."
            is_liked = table.numbers("rating", "It is compared with data.min_rating.") >= self.min_rating
            clicked = clicked & is_liked
            log.info("%s: %s rows are rated too low. They count as seen.", table.source, f"{np.sum(~clicked):,}")
        weights = None
        if "weight" in table:
            weights = table.weights("weight")
            clicked = clicked & (weights > 0)
        if not clicked.any():
            raise InputError(f"{table.source}: no row is a click. {cure}")

        users = table.ids("user")
        items = table.ids("item")
        if "time" not in table:
            return Log(users, items, clicked, None, weights)
        times, column = self._read_times(table)
        return Log(users, items, clicked, times, weights, column)

    def _read_times(self, table: Table) -> tuple[np.ndarray, TimeColumn]:
        try:
            return read_times(table, self.trained_times)
        except InputError as error:
            if self.strict and not self.timed:
                cure = " To do without the times, set data.times=false."
                error.args = (f"{error}{cure}",)
            raise

    def _check_one_rating(self, table: Table) -> None:
        """Refuse ratings that differ, since only the user knows which of them are clicks."""
        ratings = _differing_values(table, "rating")
        if ratings is None:
            return
        lowest = "-inf" if share_matching(table.columns["rating"], r"^-\d") else "0"
        message = (
            f"{table.source} has the ratings {ratings}, and a low one may be a dislike. Set data.min_rating to "
            f"the lowest that counts as a click, or to {lowest} if all do."
        )
        if not self.strict:
            message += " For a run without that setting, give a file of clicks alone."
        raise Undecided(message, "min_rating")


def _check_one_kind_of_event(table: Table) -> None:
    if kinds := _differing_values(table, "event"):
        raise Undecided(
            f"{table.source} has the events {kinds}. Name the clicks in data.events=[a,b], or set data.events=[] "
            "if every row is one.",
            "events",
        )


def _differing_values(table: Table, role: str) -> str | None:
    """List a column's values for a message, if it has several and no other column says which rows are clicks."""
    if role not in table or "click" in table:
        return None
    values = pc.unique(table.columns[role])
    return examples(values.sort()) if len(values) > 1 else None


def _only_events(table: Table, events: Sequence[object]) -> Table:
    """Keep the rows of these events, in any letter case."""
    kinds = pc.utf8_lower(table.columns["event"])
    wanted = [str(event).lower() for event in events]
    present = pc.unique(kinds).to_pylist()
    keep = pc.is_in(kinds, pa.array(wanted, kinds.type)).to_numpy(zero_copy_only=False)
    if absent := [event for event in wanted if event not in present]:
        message = f"{table.source} has no event {examples(absent)}. Its events are {examples(present, 20)}."
        if not keep.any():
            raise InputError(f"{message} Correct data.events.")
        log.warning("%s", message)
    log.info("%s: dropping %s rows of other events.", table.source, f"{np.sum(~keep):,}")
    return table.filter(keep)


def read_ids(source: Source, role: Role, reading: ReadOptions, known: pa.Array) -> pa.Array:
    """Return the users, or the items, to predict for. A column that is named as the other kind is refused."""
    table = reading.table(source, [role], known)
    ids = table.convert(lambda table: table.ids(role.name))
    other = ITEM if role is USER else USER
    top = table.headers.get(role.name, ids[0].as_py())  # the header, which may have been taken for an id
    if not reading.columns and other.matches(top) and not pc.any(pc.equal(known, top)).as_py():
        cure = "For items like these, add similar=true." if other is ITEM else "For users, drop similar=true."
        raise InputError(f"{table.source} lists {other.name}s ({quoted(top)}), but {role.name}s are needed. {cure}")
    return ids
