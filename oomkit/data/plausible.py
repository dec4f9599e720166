"""Checks of what was read, whatever its format. `data.sanity_checks=false` turns them off."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oomkit.data.refusals import Implausible
from oomkit.support.messages import log, quoted

_MISSING_WORDS = "na n/a #n/a <na> nan null (null) none nil \\n undefined unknown missing anonymous guest ? - -1"
_MISSING = [*_MISSING_WORDS.split(), "(not set)"]
_SAMPLE = 50_000
# Such a word is no id like the others once it has this many rows, this share of all, and this many times the average.
_MIN_ROWS = 10
_MIN_SHARE = 0.01
_TIMES_AVERAGE = 3


def is_word_for_missing(ids: pa.Array) -> pa.Array:
    """Mark the ids such as `NA` and `null`."""
    # The array is built here, because building one from a list imports pandas.
    return pc.is_in(pc.utf8_lower(ids), pa.array(_MISSING, pa.large_string()))


def rows_without_id(ids: pa.Array, what: str, source: object, skip_bad: bool) -> np.ndarray:
    """Mark the rows whose id is a word for "missing" that holds much of the data. Without `skip_bad`, refuse them."""
    marked = np.zeros(len(ids), dtype=bool)
    sample = ids.take(np.arange(0, len(ids), len(ids) // _SAMPLE + 1))
    suspects = sample.filter(is_word_for_missing(sample))
    for entry in pc.value_counts(suspects).to_pylist():
        if entry["counts"] < max(_MIN_ROWS, _MIN_SHARE * len(sample)):
            continue
        word = entry["values"]
        rows = np.asarray(pc.equal(ids, word))
        other_ids = max(len(pc.unique(ids)) - 1, 1)
        if rows.sum() <= _TIMES_AVERAGE * np.sum(~rows) / other_ids:
            continue
        problem = (
            f"{source}: {rows.sum():,} rows have the {what} {quoted(word)}, which seems to stand for a "
            f"missing one, and would be learnt as one {what}."
        )
        if not skip_bad or rows.all():
            raise Implausible(problem, {"To leave those rows out": {"skip_bad": True}})
        log.warning("%s They are left out.", problem)
        marked |= rows
    return marked


def check_thousands(cells: pa.Array, where: str) -> None:
    """Refuse `1.200` beside `950`: whoever writes decimals to three places does not write whole numbers bare."""
    has_point = pc.match_substring(cells, ".")
    dotted = cells.filter(has_point)
    # The first cells settle nearly every column of true decimals.
    if not _all_look_grouped(dotted[:100]) or not _all_look_grouped(dotted):
        return
    # A writer that drops closing zeros may well put 2 beside 1.125, so then only three digits are suspect.
    keeps_zeros = pc.any(pc.ends_with(dotted, "0")).as_py()
    suspect = r"^[-+]?[1-9]\d{0,2}$" if keeps_zeros else r"^[-+]?[1-9]\d\d$"
    whole = cells.filter(pc.invert(has_point))
    beside = whole.filter(pc.match_substring_regex(whole, suspect))
    if len(beside):
        raise Implausible(
            f"{where} has {quoted(dotted[0])} beside {quoted(beside[0])}, so its points may mark thousands. Write the "
            "numbers as 1234.5."
        )


def _all_look_grouped(numbers: pa.Array) -> bool:
    """Tell whether there are numbers, and all are of the form 12.345."""
    return bool(pc.all(pc.match_substring_regex(numbers, r"^[-+]?[1-9]\d{0,2}\.\d{3}$")).as_py())
