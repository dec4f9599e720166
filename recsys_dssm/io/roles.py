"""Which column of a log is the click, the rating, the event or the time, where the user has not said."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oomkit.data.columns import Role
from oomkit.data.refusals import Ambiguous, Cures, Undecided
from oomkit.data.table import Table, are_flags
from oomkit.support.messages import log, quoted

CLICK = Role("click", "clicked is_click is_clicked label target", optional=True)
RATING = Role("rating", "book_rating stars overall score", optional=True)
EVENT = Role("event", "event_type action action_type behavior behavior_type behaviour", optional=True)
_TIMES = (
    "timestamp ts date datetime event_time unix_time event_timestamp event_date unix_timestamp click_time "
    "invoice_date order_date order_time purchase_date transaction_date unix_review_time review_date t_dat created_at"
)
TIME = Role("time", _TIMES, optional=True)
_OUTCOME = Role("click", "liked like purchased bought converted watched relevant feedback response interaction y")

IF_LISTS = "If each line is a user and then their items"
_LISTS_OR_CLICKS: Cures = {
    IF_LISTS: {"layout": "adjacency"},
    "If each row is a click, with the user and the item first": {"columns": [0, 1]},
}
_MAX_STARS = 10
EARLIEST_STAMP = 1e8  # in Unix time
_SAMPLE_ROWS = 10_000


def assign_by_header(table: Table, events_are_set: bool) -> None:
    """Give roles to the columns that were not asked for, by their names. Some of them say that a row is no click."""
    if "click" not in table:
        _assign_click(table, events_are_set)
    table.adopt(RATING)
    table.adopt(replace(EVENT, aliases=f"{EVENT.aliases} {_OUTCOME.aliases}"))


def _assign_click(table: Table, events_are_set: bool) -> None:
    """Take a 0/1 column for the click, if it is the only spare column or is named like one. Ask about any other."""
    flags = [name for name, cells in table.spare.items() if are_flags(cells)]
    likely = [name for name in flags if len(table.spare) == 1 or _is_named_like_a_click(name)]
    if likely:
        log.info("%s: taking the 0/1 column %s as the click. If it is not, set data.columns.", table.source, likely[0])
        table.assign("click", likely[0])
    elif flags and not events_are_set:
        raise Undecided(
            f"{table.source}: the 0/1 column {quoted(flags[0])} may say which rows are clicks. If so, add it to "
            "data.columns=[user,item]. If every row is a click, set data.events=[].",
            "events",
        )


def _is_named_like_a_click(name: str) -> bool:
    return any(role.matches(name) for role in (CLICK, _OUTCOME, RATING))


def assign_by_values(table: Table, needed: list[Role], takes_times: bool) -> None:
    """Give roles to the columns after the item, in a table without a header, by what they hold.

    `needed` are the roles that the settings ask for. `takes_times` says whether times are of any use.
    """
    table.check_first_row()
    _check_items_are_ids(table)
    by_order = [role for role in table.columns if role not in ("user", "item", "weight")]
    for role in reversed(by_order):  # each comes back as the first of the spare columns
        table.release(role)
    for label, cells in list(table.spare.items()):
        found = _role_of(int(label), cells.combine_chunks(), table, needed)
        if found is None or (found is TIME and not takes_times):
            continue
        if found.name not in table:
            table.assign(found.name, label)
    if "rating" in table and len(table) > _MAX_STARS and len(pc.unique(table.columns["user"])) == len(table):
        raise Ambiguous(f"{table.source} has one line a user.", _LISTS_OR_CLICKS)


def _check_items_are_ids(table: Table) -> None:
    """Refuse dates or decimals in the second column, and suggest each later column that could hold the items."""
    if share_matching(table.columns["item"], r"^\d{4}-\d\d-\d\d|^-?\d+\.\d*[1-9]$") < 1:
        return
    later = [*list(table.columns.values())[2:], *table.spare.values()]
    cures = {}
    for position, cells in enumerate(later, start=2):
        if share_matching(cells, r"^\d{4}-\d\d-\d\d|\.\d+$") == 0:
            cures[f"If the item is in column {position}"] = {"columns": [0, position]}
    problem = f"{table.source}: the second column holds no ids, but times or numbers. data.columns takes positions."
    raise Ambiguous(problem, cures)


def _role_of(position: int, column: pa.Array, table: Table, needed: list[Role]) -> Role | None:
    """Return the role that a column's values suggest, or None if it can be left unused. Refuse it if neither holds."""
    is_third = position == 2
    if is_third and are_flags(column):
        return RATING if RATING in needed else CLICK
    if looks_like_times(column):
        return TIME
    numbers = _numbers_in(column)
    if position > 2 and "click" in table:
        return None
    if is_third and EVENT in needed:
        return EVENT
    if is_third and numbers is not None and (RATING in needed or numbers.max() <= _MAX_STARS):
        return RATING
    raise Ambiguous(f"{table.source} has no header that says what column {position} is.", _LISTS_OR_CLICKS)


def looks_like_times(column: pa.Array) -> bool:
    """Tell whether a column holds dates, or numbers as large as Unix times are."""
    numbers = _numbers_in(column)
    if numbers is not None and np.median(numbers) > EARLIEST_STAMP:
        return True
    return share_matching(column, r"^\d+[-/.]\w+[-/.]\d+") > 0.5


def _numbers_in(column: pa.Array) -> np.ndarray | None:
    """Return the numbers among the first cells, or None unless most of those cells are numbers."""
    cells = pc.replace_substring(column[:_SAMPLE_ROWS], ",", ".")
    numbers = cells.filter(pc.match_substring_regex(cells, r"^-?\d+(\.\d+)?$"))
    if len(numbers) <= len(cells) / 2:
        return None
    return numbers.cast(pa.float64()).to_numpy()


def share_matching(column: pa.Array, pattern: str) -> float:
    """Return the share of the first cells that match. They are enough to tell what a column holds."""
    matches = pc.match_substring_regex(column[:_SAMPLE_ROWS], pattern, ignore_case=True)
    return float(pc.mean(matches).as_py())
