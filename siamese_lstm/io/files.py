"""Tables of labelled pairs, of alike pairs alone, and of triplets."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oomkit.data import Role, Table
from oomkit.data.damage import Damaged
from oomkit.data.ids import vocabulary
from oomkit.data.reader import ReadOptions, Source
from oomkit.data.records import NESTED
from oomkit.data.refusals import Implausible, Undecided, with_cures
from oomkit.support.messages import InputError, examples, log, quoted

_FIRST = "text1 sentence1 sentence_a sent1 s1 question1 q1 #1_string string1 premise left first anchor query question"
_SECOND = (
    "text2 sentence2 sentence_b sent2 s2 question2 q2 #2_string string2 hypothesis right second positive pos answer "
    "positives"
)
_ALONE = "text sentence passage document content body title headline"  # the headers of a single column of texts
TEXTS = [Role("text_a", _FIRST, prose=True), Role("text_b", _SECOND, prose=True)]
_GRADE = Role("score", "similarity similarity_score relatedness relatedness_score quality")
_NEGATIVE = Role("negative", "neg negatives hard_neg hard_negative hard_negatives negative_text negative_passage")
LABEL = Role("label", f"score {_GRADE.aliases} is_duplicate target y gold_label negative {_NEGATIVE.aliases}")

_MIN_IDS = 8  # rows, from which words with digits throughout are no chance
_STRAY_SHARE = 0.02  # of labels beside the two usual ones, up to which they look like slips
_BY_COLUMNS = "set data.columns=[text_a,text_b,label] with their names or positions"
_BY_SCORES = "say how alike each is, as in data.label_scores={entailment:1,neutral:0.5,contradiction:0}"


class Labelled(NamedTuple):
    """Pairs of texts, each with a number."""

    first: pa.Array
    second: pa.Array
    labels: np.ndarray

    def take(self, rows: np.ndarray) -> "Labelled":
        return Labelled(self.first.take(rows), self.second.take(rows), self.labels[rows])


class Ranked(NamedTuple):
    """Each anchor is more like its positive than like its negative, or than the other rows' texts."""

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
        rows, negatives = len(self.anchors), self.negatives
        if negatives is None:
            order = rng.permutation(rows)
            negatives = self.positives.take(np.roll(order, 1)[np.argsort(order)])
        both = pa.concat_arrays([self.anchors] * 2), pa.concat_arrays([self.positives, negatives])
        return Labelled(*both, np.repeat([1.0, 0.0], rows))


def read_pairs(
    source: Source, reading: ReadOptions, scores: Mapping[Any, float] | None, allowed: np.ndarray | None, is_train: bool
) -> Labelled | Ranked:
    """Read a table of pairs or triplets. `allowed` are the two labels of training, if it has only two."""
    return with_cures(lambda reading: _read_pairs(source, reading, scores, allowed, is_train), reading)


def _read_pairs(
    source: Source, reading: ReadOptions, scores: Mapping[Any, float] | None, allowed: np.ndarray | None, is_train: bool
) -> Labelled | Ranked:
    roles = [TEXTS[0], replace(TEXTS[1], listed=True), replace(LABEL, optional=True, expected=True, listed=True)]
    table = _simcse_order(reading.table(source, roles), reading)
    if not reading.columns:
        _check_texts(table)
    if any(pc.any(pc.starts_with(column, NESTED)).as_py() for column in table.columns.values()):
        return table.convert(_from_lists)
    for role in TEXTS:
        if len(empty := pc.indices_nonzero(pc.equal(table.columns[role.name], ""))):
            if len(empty) == len(table):
                raise InputError(f"{table.source}: the {role.name} is empty in every row. Please {_BY_COLUMNS}.")
            where = table.where(empty[0].as_py())
            log.warning("%s: the %s is empty, as in %d row(s) in all.", where, role.name, len(empty))
    if "label" not in table:
        log.info("%s has no labels, so each pair is taken to be alike.", table.source)
        return Ranked(table.columns["text_a"], table.columns["text_b"])
    if scores:
        return _scored(table, scores)
    if _third_is_text(table, reading):
        log.info("%s: each row is taken for an anchor, a text like it, and a text unlike it.", table.source)
        return table.convert(lambda table: Ranked(*map(table.ids, ("text_a", "text_b", "label"))))
    return table.convert(lambda table: _numbered(table, reading, allowed, is_train, scores is None))


def read_sides(source: Source, reading: ReadOptions) -> list[pa.Array]:
    """Return the two texts of each pair, whatever else the table has."""
    table = _simcse_order(reading.table(source, TEXTS), reading)
    return [table.columns[role.name] for role in TEXTS]


def read_texts(source: Source, reading: ReadOptions, setting: str | None = None) -> pa.Array:
    """Return the distinct texts of one or two columns, row by row.

    For a search, `setting` is the key that names the columns. Each must then be known to hold texts.
    """
    roles = [Role("text_a", f"{_FIRST} {_ALONE}", prose=True), Role("text_b", _SECOND, optional=True)]
    table = reading.table(source, roles)
    if not reading.columns and not table.headers and "text_b" in table and _holds_labels(table, roles[0]):
        del table.columns["text_a"]  # an id before each text
    if setting and not reading.columns and len(table.columns) + len(table.spare) > 1:
        named = [role for role in roles if role.find([table.headers.get(role.name, "")]) is not None]
        if not named or (len(named) > 1 and setting == "corpus_columns"):
            raise InputError(f"{table.source}: cannot tell which column holds the texts. Name it in {setting}=[...].")
        roles = named
    sides = [table.columns[role.name] for role in roles if role.name in table]
    row_by_row = np.arange(len(sides) * len(table)).reshape(len(sides), -1).T.ravel()
    return vocabulary(pa.concat_arrays(sides).take(row_by_row))


def _check_texts(table: Table) -> None:
    """Refuse labels and ids in the place of texts."""
    for role in TEXTS:
        column = f"{table.source}: the {role.name}, column {quoted(table.labels[role.name])},"
        if role.find([table.headers.get(role.name, "")]) is None and _holds_labels(table, role):
            raise InputError(f"{column} holds numbers or labels. Please {_BY_COLUMNS}.")
        cells = table.columns[role.name][:1000]
        share = pc.mean(pc.match_substring_regex(cells, r"^[!-~]*\d[!-~]*$")).as_py()
        says_text = re.match("(?i)text|sent", table.labels[role.name]) and not re.search(
            "(?i)id$", table.labels[role.name]
        )
        if table.reading.checks_plausibility and not says_text and len(cells) >= _MIN_IDS and share > 0.9:
            raise Implausible(f"{column} holds ids such as {quoted(cells[0])}, and no texts. Please {_BY_COLUMNS}.")


def _from_lists(table: Table) -> Ranked:
    """Make a row for each of an anchor's positives and negatives. The shorter of the two lists starts again."""
    lists = {
        role: [_listed(cell) for cell in table.columns[role].to_pylist()]
        for role in list(table.columns)
        if role != "text_a"
    }
    if "label" in lists and not any(lists["label"]):
        del lists["label"]
    header = [table.headers.get("label", "")]
    if "label" in lists and LABEL.find(header) is not None and _NEGATIVE.find(header) is None:
        raise InputError(f"{table.source} has lists beside labels. Give each labelled pair a row of its own.")
    for role, name in (("text_b", "positive"), ("label", "negative")):
        if (empty := np.array([not texts for texts in lists.get(role, ())])).any():
            raise Damaged(f"{table.where(int(empty.argmax()))}: there is no {name}, as the other rows have.", empty)
    counts = [max(map(len, row)) for row in zip(*lists.values(), strict=True)]
    sides = (
        [texts[n % len(texts)] for texts, count in zip(side, counts, strict=True) for n in range(count)]
        for side in lists.values()
    )
    log.info("%s: its lists make %s rows of an anchor and texts like or unlike it.", table.source, f"{sum(counts):,}")
    anchors = table.columns["text_a"].take(np.repeat(np.arange(len(table)), counts))
    return Ranked(anchors, *(pa.array(side, pa.large_string()) for side in sides))


def _listed(cell: str) -> list[str]:
    texts = json.loads(cell.removeprefix(NESTED)) if cell.startswith(NESTED) else [cell]
    return [text.strip().encode(errors="replace").decode() for text in texts if text.strip()]


def _simcse_order(table: Table, reading: ReadOptions) -> Table:
    """In `sent0, sent1`, sent1 is the second text."""
    if table.headers.get("text_b") == "sent0" and not reading.columns:
        table.columns["text_a"], table.columns["text_b"] = table.columns["text_b"], table.columns["text_a"]
    return table


def _holds_labels(table: Table, role: Role) -> bool:
    cells = table.columns[role.name][:1000]
    few_words = len(pc.unique(cells)) <= min(len(cells) / 8, 5) and not pc.any(pc.match_substring(cells, " ")).as_py()
    return few_words or pc.all(pc.match_substring_regex(cells, r"^-?[\d.,]+$")).as_py()


def _third_is_text(table: Table, reading: ReadOptions) -> bool:
    header = [table.headers.get("label", "")]
    if LABEL.find(header) is not None or (table.headers and not reading.columns):
        return _NEGATIVE.find(header) is not None
    cells = table.columns["label"][:1000]
    return len(pc.unique(cells)) > len(cells) / 4 and pc.mean(pc.match_substring_regex(cells, r"\pL \pL")).as_py() > 0.5


def _spelling(label: object) -> str:
    """Return one spelling for `1` and `1.0`, and one for `Yes` and for the `True` that YAML makes of it."""
    text = str(label).strip().casefold()
    with suppress(ValueError):
        return f"{float(text):g}"
    return {"true": "yes", "false": "no"}.get(text, text)


def _scored(table: Table, scores: Mapping[Any, float]) -> Labelled:
    if not all(type(score) in (int, float) and np.isfinite(score) for score in scores.values()):
        raise InputError(f"data.label_scores needs a number for each label: {_BY_SCORES}.")
    by_spelling = {_spelling(label): score for label, score in scores.items()}
    encoded = table.columns["label"].dictionary_encode()
    names = encoded.dictionary.to_pylist()
    values = np.array([by_spelling.get(_spelling(name), np.nan) for name in names])
    labels = values[encoded.indices.to_numpy()]
    if np.isnan(values).all():
        raise InputError(f"{table.source} has none of the labels of data.label_scores. Its own are {examples(names)}.")
    if dropped := np.isnan(labels).sum():
        others = examples(name for name, value in zip(names, values, strict=True) if np.isnan(value))
        log.warning("%s: dropping %d row(s) whose label has no score: %s", table.source, dropped, others)
    return Labelled(table.columns["text_a"], table.columns["text_b"], labels).take(np.flatnonzero(~np.isnan(labels)))


def _numbered(table: Table, reading: ReadOptions, allowed: np.ndarray | None, is_train: bool, doubts: bool) -> Labelled:
    """Take the labels as numbers. Unless `data.label_scores={}` has settled the `doubts`, refuse unlikely ones."""
    names = pc.unique(table.columns["label"][:1000]).to_pylist()
    by_scores = f"say how alike each is in data.label_scores={{{','.join(f'{name}:?' for name in names)}}}"
    by_scores = by_scores if len(names) < 7 else _BY_SCORES
    cure = f"If the labels are classes, {by_scores}. If that column is not the label, {_BY_COLUMNS}."
    labels = table.flags("label", cure).astype(float) if table.is_flag("label") else table.numbers("label", cure)
    if allowed is not None and (bad := ~np.isin(labels, allowed)).any():
        table.refuse("label", bad, f"the training labels are {allowed[0]:g} and {allowed[1]:g}. Use the same here.")
    values, counts = np.unique(labels, return_counts=True)
    usual = np.sort(values[np.argsort(counts)[-2:]])
    header = [table.headers.get("label", "")]
    whole = doubts and is_train and _GRADE.find(header) is None and not (values % 1).any()
    if (
        reading.checks_plausibility
        and is_train
        and table.has_header
        and not reading.columns
        and LABEL.find(header) is None
    ):
        named = f"data.columns=[{','.join(table.headers.values())}]"
        if re.search(r"(?i)dist|diff|dissim|unlike", header[0]):
            raise InputError(
                f"{table.source}: {quoted(header[0])} may fall as texts get more alike. If so, "
                f"set {named} data.higher_is_alike=false."
            )
        if whole and len(values) > 3:
            raise InputError(
                f"{table.source}: {quoted(header[0])} may be no grade of likeness. If it is one, set {named}."
            )
    if doubts and 0 < (stray := ~np.isin(labels, usual)).mean() <= _STRAY_SHARE and values[0] >= usual[0]:
        others = f"all except {stray.sum()} are {usual[0]:g} or {usual[1]:g}"
        table.refuse("label", stray, f"{others}. Mend it, or set data.label_scores={{}} if these are grades.")
    elif whole and len(values[values >= 0]) <= 3 <= len(values):  # -1 often marks a row without a label
        listed = ",".join(f"{value:g}:?" for value in values)
        raise Undecided(
            f"{table.source}: the labels may be classes, such as entailment, neutral and contradiction, or grades. "
            f"Say how alike each is in data.label_scores={{{listed}}}, leaving out any whose rows are to be dropped."
        )
    elif (
        whole
        and (len(values) == len(labels) > 10 or values[-1] > 100)
        and LABEL.find(header) is None
        and not reading.columns
    ):
        raise InputError(f"{table.source}: the third column may be no label. Please {_BY_COLUMNS}, or without label.")
    return Labelled(table.columns["text_a"], table.columns["text_b"], labels)
