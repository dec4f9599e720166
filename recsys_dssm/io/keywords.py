"""Tables of the keywords of items or users."""

import pyarrow as pa
import pyarrow.compute as pc

from oomkit.data import Role, Table
from oomkit.data.columns import Columns
from oomkit.data.reader import ReadOptions, Source
from oomkit.support.messages import InputError
from recsys_dssm.io.roles import share_matching

_KEYWORD = Role("keyword", "keywords tag tags word term genre genres category categories class")


def read_keywords(
    path: Source, owner: Role, reading: ReadOptions, columns: Columns | None, separator: str | None
) -> tuple[pa.Array, pa.Array]:
    """Return pairs of an id and a keyword, from a row for each, or from a row for each id with its keywords joined."""
    roles = [Role("id", f"{owner.name} {owner.aliases}"), _KEYWORD]
    own_reading = ReadOptions(columns, reading.encoding, prefix="data.keyword_", skip_bad=reading.skip_bad)
    table = own_reading.table(path, roles)
    if not table.has_header and not columns:
        _check_second_column_is_keywords(table)
    ids, cells = table.convert(lambda table: (table.ids("id"), table.columns["keyword"]))
    if separator is None:
        if table.headers.get("keyword", "").endswith(":token_seq"):  # RecBole's
            separator = " "
        else:
            _check_not_joined(ids, cells, table.source)
    if separator:
        ids, cells = _split_joined(ids, cells, separator)
    is_filled = pc.not_equal(cells, "")
    if not pc.any(is_filled).as_py():
        raise InputError(f"{table.source} has no keyword in any row. See data.keyword_columns.")
    return ids.filter(is_filled), cells.filter(is_filled)


def _check_second_column_is_keywords(table: Table) -> None:
    """Refuse a table with further columns that may be the keywords. One more of numbers, such as weights, is none."""
    spare = list(table.spare.values())
    if not spare:
        return
    if len(spare) > 1 or share_matching(spare[0], r"^[\d.]+$") < 1:
        raise InputError(
            f"{table.source} has no header that names the keywords. Set data.keyword_columns=[0,2], or the like."
        )


def _check_not_joined(ids: pa.Array, cells: pa.Array, source: str) -> None:
    """Refuse cells that may each join several keywords, until the user says whether they do."""
    shares = {mark: share_matching(cells, f"[{mark}]") for mark in "|;,"}
    mark = max(shares, key=lambda mark: shares[mark])
    one_row_each = len(pc.unique(ids)) == len(ids)
    if shares[mark] > 0.2 or (shares[mark] > 0 and one_row_each):
        raise InputError(
            f'{source}: keywords hold "{mark}". If that joins several, set "data.keyword_separator={mark}". '
            "If it is part of them, set data.keyword_separator= to nothing."
        )


def _split_joined(ids: pa.Array, cells: pa.Array, separator: str) -> tuple[pa.Array, pa.Array]:
    """Return an id and a keyword for each keyword of each cell. A cell may be a list as Python prints it."""
    without_brackets = pc.replace_substring_regex(cells, r"^\[(.*)\]$", r"\1")
    lists = pc.split_pattern(without_brackets, separator)
    keywords = pc.utf8_trim_whitespace(lists.flatten())
    without_quotes = pc.replace_substring_regex(keywords, r"""^['"](.*)['"]$""", r"\1")
    return ids.take(pc.list_parent_indices(lists)), without_quotes
