"""The third column of a table of pairs: grades, 0/1, named classes, or the negatives of triplets."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow.compute as pc

from oomkit.data.columns import Role
from oomkit.data.reader import ReadOptions
from oomkit.data.refusals import Undecided
from oomkit.data.table import Table
from oomkit.support.messages import InputError, examples, log, quoted

Scores = Mapping[Any, float]  # by label, which YAML may have made a text, a number or a boolean

_GRADE = Role("score", "similarity similarity_score relatedness relatedness_score quality")
NEGATIVE = Role("negative", "neg negatives hard_neg hard_negative hard_negatives negative_text negative_passage")
LABEL = Role("label", f"score {_GRADE.aliases} is_duplicate target y gold_label negative {NEGATIVE.aliases}")

SAMPLE_ROWS = 1000
BY_COLUMNS = "set data.columns=[text_a,text_b,label] with their names or positions"
_BY_SCORES = "say how alike each is, as in data.label_scores={entailment:1,neutral:0.5,contradiction:0}"
_STRAY_SHARE = 0.02  # of labels beside the two usual ones, up to which they look like slips


def holds_negatives(table: Table, reading: ReadOptions) -> bool:
    """Tell whether the third column holds texts that are unlike the anchors, by its header or else by its cells."""
    header = table.headers.get("label", "")
    if LABEL.matches(header) or (table.has_header and not reading.columns):
        return NEGATIVE.matches(header)
    cells = table.columns["label"][:SAMPLE_ROWS]
    is_varied = len(pc.unique(cells)) > len(cells) / 4
    has_several_words = pc.match_substring_regex(cells, r"\pL \pL")
    return is_varied and pc.mean(has_several_words).as_py() > 0.5


def scored_labels(table: Table, scores: Scores) -> np.ndarray:
    """Return the score of each row's label, or NaN where `data.label_scores` has none."""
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
    return labels


def _spelling(label: object) -> str:
    """Return one spelling for `1` and `1.0`, and one for `Yes` and for the `True` that YAML makes of it."""
    text = str(label).strip().casefold()
    with suppress(ValueError):
        return f"{float(text):g}"
    return {"true": "yes", "false": "no"}.get(text, text)


def numeric_labels(table: Table, allowed: np.ndarray | None) -> np.ndarray:
    """Return the labels as numbers. `allowed` are the two labels of training, if it has only two."""
    names = pc.unique(table.columns["label"][:SAMPLE_ROWS]).to_pylist()
    by_scores = _BY_SCORES
    if len(names) < 7:
        blanks = ",".join(f"{name}:?" for name in names)
        by_scores = f"say how alike each is in data.label_scores={{{blanks}}}"
    cure = f"If the labels are classes, {by_scores}. If that column is not the label, {BY_COLUMNS}."
    labels = table.flags("label", cure).astype(float) if table.is_flag("label") else table.numbers("label", cure)
    if allowed is not None:
        is_new = ~np.isin(labels, allowed)
        if is_new.any():
            requirement = f"the training labels are {allowed[0]:g} and {allowed[1]:g}. Use the same here."
            table.refuse("label", is_new, requirement)
    return labels


def check_labels(table: Table, labels: np.ndarray, reading: ReadOptions, is_train: bool, are_grades: bool) -> None:
    """Refuse numbers that are unlikely to grade likeness. The user says that they `are_grades` by `label_scores={}`."""
    header = table.headers.get("label", "")
    values = np.unique(labels)
    are_whole = not (values % 1).any()
    may_be_codes = is_train and are_whole and not are_grades and not _GRADE.matches(header)
    is_guessed = not reading.columns and not LABEL.matches(header)  # the column was taken for its place alone

    if reading.checks_plausibility and is_train and table.has_header and is_guessed:
        _check_unknown_header(table, may_be_categories=may_be_codes and len(values) > 3)
    if not are_grades:
        _check_no_strays(table, labels)
    if may_be_codes:
        _check_not_classes(table, values)
    if may_be_codes and is_guessed:
        _check_not_ids(table, values)


def _check_unknown_header(table: Table, may_be_categories: bool) -> None:
    header = table.headers["label"]
    named = f"data.columns=[{','.join(table.headers.values())}]"
    if re.search(r"(?i)dist|diff|dissim|unlike", header):
        raise InputError(
            f"{table.source}: {quoted(header)} may fall as texts get more alike. If so, "
            f"set {named} data.higher_is_alike=false."
        )
    if may_be_categories:
        raise InputError(f"{table.source}: {quoted(header)} may be no grade of likeness. If it is one, set {named}.")


def _check_no_strays(table: Table, labels: np.ndarray) -> None:
    """Refuse a few other labels beside the two usual ones, unless one is lower than both."""
    values, counts = np.unique(labels, return_counts=True)
    usual = np.sort(values[np.argsort(counts)[-2:]])
    is_stray = ~np.isin(labels, usual)
    if 0 < is_stray.mean() <= _STRAY_SHARE and values[0] >= usual[0]:
        others = f"all except {is_stray.sum()} are {usual[0]:g} or {usual[1]:g}"
        table.refuse("label", is_stray, f"{others}. Mend it, or set data.label_scores={{}} if these are grades.")


def _check_not_classes(table: Table, values: np.ndarray) -> None:
    """Ask about three whole numbers, as NLI sets have them."""
    classes = values[values >= 0]  # -1 often marks a row without a label
    if len(classes) <= 3 <= len(values):
        blanks = ",".join(f"{value:g}:?" for value in values)
        raise Undecided(
            f"{table.source}: the labels may be classes, such as entailment, neutral and contradiction, or grades. "
            f"Say how alike each is in data.label_scores={{{blanks}}}, leaving out any whose rows are to be dropped.",
            "label_scores",
        )


def _check_not_ids(table: Table, values: np.ndarray) -> None:
    """Refuse whole numbers that all differ, or that are too large for grades, as ids and years are."""
    all_differ = len(values) == len(table) > 10
    if all_differ or values[-1] > 100:
        raise InputError(f"{table.source}: the third column may be no label. Please {BY_COLUMNS}, or without label.")
