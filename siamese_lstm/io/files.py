"""Tables of labelled pairs, of alike pairs alone, and of triplets."""

import json
import re
from dataclasses import replace
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oomkit.data import Role, Table
from oomkit.data.damage import Damaged
from oomkit.data.reader import ReadOptions, Source
from oomkit.data.records import NESTED
from oomkit.data.refusals import Implausible, with_all_refusals
from oomkit.support.messages import InputError, log, quoted
from siamese_lstm.io.labels import (
    BY_COLUMNS,
    LABEL,
    NEGATIVE,
    SAMPLE_ROWS,
    Scores,
    check_labels,
    holds_negatives,
    numeric_labels,
    scored_labels,
)

_FIRST = "text1 sentence1 sentence_a sent1 s1 question1 q1 #1_string string1 premise left first anchor query question"
_SECOND = (
    "text2 sentence2 sentence_b sent2 s2 question2 q2 #2_string string2 hypothesis right second positive pos answer "
    "positives"
)
TEXTS = [Role("text_a", _FIRST, prose=True), Role("text_b", _SECOND, prose=True)]
_PAIR_ROLES = [TEXTS[0], replace(TEXTS[1], listed=True), replace(LABEL, optional=True, expected=True, listed=True)]

_MIN_IDS = 8  # rows, from which words with digits throughout are no chance


class Labelled(NamedTuple):
    """Pairs of texts, each with a number."""

    first: pa.Array
    second: pa.Array
    labels: np.ndarray

    def take(self, rows: np.ndarray) -> "Labelled":
        return Labelled(self.first.take(rows), self.second.take(rows), self.labels[rows])


class Ranked(NamedTuple):
    """Alike pairs or triplets. An anchor is more like its positive than like its negative, or other rows' texts."""

    anchors: pa.Array
    positives: pa.Array
    negatives: pa.Array | None = None

    @property
    def sides(self) -> list[pa.Array]:
        return [side for side in self if side is not None]

    def take(self, rows: np.ndarray) -> "Ranked":
        return Ranked(*(side.take(rows) for side in self.sides))

    def as_pairs(self, rng: np.random.Generator) -> Labelled:
        """Return labelled pairs to score. Without negatives, each anchor also meets another row's positive."""
        rows = len(self.anchors)
        negatives = self.negatives
        if negatives is None:
            order = rng.permutation(rows)
            other_rows = np.roll(order, 1)[np.argsort(order)]  # each row's neighbour in one random cycle
            negatives = self.positives.take(other_rows)
        first = pa.concat_arrays([self.anchors, self.anchors])
        second = pa.concat_arrays([self.positives, negatives])
        return Labelled(first, second, np.repeat([1.0, 0.0], rows))


def read_pairs(
    source: Source, reading: ReadOptions, scores: Scores | None, allowed: np.ndarray | None, is_train: bool
) -> Labelled | Ranked:
    """Read a table of pairs or triplets. `allowed` are the two labels of training, if it has only two."""
    return with_all_refusals(lambda reading: _read_pairs(source, reading, scores, allowed, is_train), reading)


def _read_pairs(
    source: Source, reading: ReadOptions, scores: Scores | None, allowed: np.ndarray | None, is_train: bool
) -> Labelled | Ranked:
    if "label_scores" in reading.settled:
        scores = {}
    table = _read_table(source, _PAIR_ROLES, reading)
    if not reading.columns:
        _check_texts(table)
    if any(pc.any(pc.starts_with(column, NESTED)).as_py() for column in table.columns.values()):
        return table.convert(_from_lists)
    _report_empty_texts(table)
    if "label" not in table:
        log.info("%s has no labels, so each pair is taken to be alike.", table.source)
        return Ranked(table.columns["text_a"], table.columns["text_b"])
    if scores:
        pairs = Labelled(table.columns["text_a"], table.columns["text_b"], scored_labels(table, scores))
        return pairs.take(np.flatnonzero(~np.isnan(pairs.labels)))
    if holds_negatives(table, reading):
        log.info("%s: each row is taken for an anchor, a text like it, and a text unlike it.", table.source)
        return table.convert(lambda table: Ranked(table.ids("text_a"), table.ids("text_b"), table.ids("label")))

    def convert(table: Table) -> Labelled:
        labels = numeric_labels(table, allowed)
        check_labels(table, labels, reading, is_train, are_grades=scores is not None)
        return Labelled(table.columns["text_a"], table.columns["text_b"], labels)

    return table.convert(convert)


def read_sides(source: Source, reading: ReadOptions) -> list[pa.Array]:
    """Return the two texts of each pair, whatever else the table has."""
    table = _read_table(source, TEXTS, reading)
    return [table.columns[role.name] for role in TEXTS]


def has_usual_header(table: Table, role: Role) -> bool:
    return role.matches(table.headers.get(role.name, ""))


def _read_table(source: Source, roles: list[Role], reading: ReadOptions) -> Table:
    """Read a table of two texts. `sent1` is the first of them, but in SimCSE's `sent0, sent1` the second."""
    table = reading.table(source, roles)
    if table.headers.get("text_b") == "sent0" and not reading.columns:
        table.columns["text_a"], table.columns["text_b"] = table.columns["text_b"], table.columns["text_a"]
    return table


def _check_texts(table: Table) -> None:
    """Refuse labels and ids in the place of texts."""
    for role in TEXTS:
        name = table.labels[role.name]
        cells = table.columns[role.name]
        column = f"{table.source}: the {role.name}, column {quoted(name)},"
        if not has_usual_header(table, role) and holds_labels(cells):
            raise InputError(f"{column} holds numbers or labels. Please {BY_COLUMNS}.")
        is_named_as_text = re.match("(?i)text|sent", name) and not re.search("(?i)id$", name)
        if table.reading.checks_plausibility and not is_named_as_text and _holds_ids(cells):
            raise Implausible(f"{column} holds ids such as {quoted(cells[0])}, and no texts. Please {BY_COLUMNS}.")


def holds_labels(column: pa.Array) -> bool:
    """Tell whether a column holds numbers, or a few single words again and again."""
    cells = column[:SAMPLE_ROWS]
    has_few_values = len(pc.unique(cells)) <= min(len(cells) / 8, 5)
    has_spaces = pc.any(pc.match_substring(cells, " ")).as_py()
    are_numbers = pc.all(pc.match_substring_regex(cells, r"^-?[\d.,]+$")).as_py()
    return are_numbers or (has_few_values and not has_spaces)


def _holds_ids(column: pa.Array) -> bool:
    """Tell whether nearly every cell is one ASCII word with a digit."""
    cells = column[:SAMPLE_ROWS]
    is_id = pc.match_substring_regex(cells, r"^[!-~]*\d[!-~]*$")
    return len(cells) >= _MIN_IDS and pc.mean(is_id).as_py() > 0.9


def _report_empty_texts(table: Table) -> None:
    """Warn of empty texts, and refuse a column of nothing else."""
    for role in TEXTS:
        empty = pc.indices_nonzero(pc.equal(table.columns[role.name], ""))
        if len(empty) == len(table):
            raise InputError(f"{table.source}: the {role.name} is empty in every row. Please {BY_COLUMNS}.")
        if len(empty):
            where = table.where(empty[0].as_py())
            log.warning("%s: the %s is empty, as in %d row(s) in all.", where, role.name, len(empty))


def _from_lists(table: Table) -> Ranked:
    """Make a row for each of an anchor's positives and negatives. The shorter of the two lists starts again."""
    lists = {"positive": _lists_in(table.columns["text_b"])}
    negatives = _lists_in(table.columns["label"]) if "label" in table else []
    if any(negatives):
        header = table.headers.get("label", "")
        if LABEL.matches(header) and not NEGATIVE.matches(header):
            raise InputError(f"{table.source} has lists beside labels. Give each labelled pair a row of its own.")
        lists["negative"] = negatives
    for name, side in lists.items():
        is_empty = np.array([not texts for texts in side])
        if is_empty.any():
            where = table.where(int(is_empty.argmax()))
            raise Damaged(f"{where}: there is no {name}, as the other rows have.", is_empty)

    counts = [max(map(len, row)) for row in zip(*lists.values(), strict=True)]  # [anchors]
    log.info("%s: its lists make %s rows of an anchor and texts like or unlike it.", table.source, f"{sum(counts):,}")
    anchors = table.columns["text_a"].take(np.repeat(np.arange(len(table)), counts))
    return Ranked(anchors, *(_cycled(side, counts) for side in lists.values()))


def _lists_in(column: pa.Array) -> list[list[str]]:
    """Return the texts of each cell, which holds a list of them or a single one."""
    lists = []
    for cell in column.to_pylist():
        texts = json.loads(cell.removeprefix(NESTED)) if cell.startswith(NESTED) else [cell]
        # A JSON escape may be half of a character, which Arrow refuses.
        lists.append([text.strip().encode(errors="replace").decode() for text in texts if text.strip()])
    return lists


def _cycled(lists: list[list[str]], counts: list[int]) -> pa.Array:
    """Return the lists end to end, each repeated up to its count."""
    texts: list[str] = []
    for own, count in zip(lists, counts, strict=True):
        texts += islice(cycle(own), count)
    return pa.array(texts, pa.large_string())
