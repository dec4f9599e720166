"""Tables of single texts: queries, and the documents of a corpus with their other columns."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oomkit.data import Role, Table
from oomkit.data.columns import distinct_labels
from oomkit.data.ids import vocabulary
from oomkit.data.reader import ReadOptions, Source
from oomkit.data.records import NESTED
from oomkit.support.messages import InputError, examples
from siamese_lstm.io.files import TEXTS, has_usual_header, holds_labels

_ALONE = "text sentence passage document content body title headline"  # the headers of a single column of texts
_ROLES = [Role("text_a", f"{TEXTS[0].aliases} {_ALONE}", prose=True), Role("text_b", TEXTS[1].aliases, optional=True)]
FEATURE = re.compile(r"x\d+")  # a column of a vector, in CSV
_TAKEN = re.compile(r"text|rank|match|score|vector|x\d+")  # the headers of an answer's own columns


def read_texts(source: Source, reading: ReadOptions, setting: str | None, is_corpus: bool = False) -> pa.Table:
    """Return the distinct texts of one or two columns, row by row, as the column `text`.

    After a single one come the table's other columns. For a search, `setting` is the key that names the columns. Each
    must then be known to hold texts, and a corpus has only one.
    """
    table = reading.table(source, _ROLES, quiet=True)
    if not reading.columns:
        _release_other_columns(table, setting, is_corpus)
    sides = [table.columns[role.name] for role in _ROLES if role.name in table]
    if len(sides) == 1 and table.spare:
        replace(table, spare={}).announce(f"kept beside it: {examples(table.spare)}")
        return _with_other_columns(sides[0], table)
    table.announce()
    row_by_row = np.arange(len(sides) * len(table)).reshape(len(sides), -1).T.ravel()
    return pa.table({"text": vocabulary(pa.concat_arrays(sides).take(row_by_row))})


def _release_other_columns(table: Table, setting: str | None, is_corpus: bool) -> None:
    """Take its role from a column that has one by its place alone, where that seems to be an id or an address."""
    if not table.has_header and "text_b" in table and holds_labels(table.columns["text_a"]):
        table.release("text_a")  # an id before each text
        return
    if len(table.columns) + len(table.spare) == 1:
        return
    named = [role for role in _ROLES if has_usual_header(table, role)]
    is_unclear = not named and (setting or table.has_header)
    if is_unclear or (len(named) > 1 and setting and is_corpus):
        setting = setting or "columns"
        raise InputError(f"{table.source}: cannot tell which column holds the texts. Name it in {setting}=[...].")
    for role in _ROLES:
        if named and role not in named:
            table.release(role.name)


def _with_other_columns(texts: pa.Array, table: Table) -> pa.Table:
    """Return the distinct rows. Two documents of one text both stay if they differ in another column."""
    labels = [label for label in table.order if label in table.spare]
    if {"x0", "x1"} <= set(labels):  # an old index's vectors
        labels = [label for label in labels if not FEATURE.fullmatch(label)]
    names = [name_for(label, table.has_header) for label in labels]
    cells = [pc.replace_substring(table.spare[label], NESTED, "").cast(pa.large_string()) for label in labels]
    rows = pa.table([texts, *cells], distinct_labels(["text", *names]))
    return rows.group_by(rows.column_names, use_threads=False).aggregate([]).combine_chunks()


def name_for(label: str, is_header: bool = True) -> str:
    """Return the name under which a corpus's column comes back with a match."""
    if not is_header or not label:
        return f"column{label}"
    return f"corpus_{label}" if _TAKEN.fullmatch(label) else label
