"""Users' ids are text and stay in Arrow arrays. An id's number is its position in a vocabulary.

One id can come in two spellings. pandas turns a column of whole numbers into floats as soon as one is missing, so one
file has `16317.0` where the next has `16317`. And our own CSV files write `@bob` as `'@bob`, so that no spreadsheet
runs it. An id that is not known as it is spelled is therefore sought in its other spelling too.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_WHOLE_NUMBER = r"^(-?\d+)(\.0+)?$"
FORMULA_START = r"[=+\-@\t\r]"  # what makes a spreadsheet run a cell
_GUARDED = rf"^'({FORMULA_START})"


def vocabulary(*columns: pa.Array | None) -> pa.Array:
    """Return the distinct ids in order of appearance, so that those of the first column keep their numbers."""
    known = pa.array([], pa.large_string())
    for column in columns:
        if column is None or not len(column):
            continue
        ids = pc.unique(getattr(column, "dictionary", column).cast(pa.large_string()))
        if len(known):
            ids = pa.concat_arrays([known, ids.filter(lookup(ids, known) < 0)])
        known = ids
    return known


def lookup(ids: pa.Array, known: pa.Array) -> np.ndarray:
    """Return each id's number, or -1 if it is not known. A long column is quickest once it is dictionary-encoded."""
    if isinstance(ids, pa.DictionaryArray):
        return lookup(ids.dictionary, known)[ids.indices.to_numpy()]
    numbers = lookup_exactly(ids, known)
    missing = np.flatnonzero(numbers < 0)
    unknown = ids.take(missing).cast(known.type)
    if pc.any(pc.match_substring_regex(unknown, f"{_WHOLE_NUMBER}|{_GUARDED}")).as_py():
        numbers[missing] = lookup_exactly(_without_decimals(unguarded(unknown)), _without_decimals(known))
    return numbers


def unguarded(texts: pa.Array) -> pa.Array:
    """Take off the apostrophe that our CSV files put before a formula's first character."""
    return pc.replace_substring_regex(texts, _GUARDED, r"\1", max_replacements=1)


def as_meant(ids: pa.Array, known: pa.Array) -> pa.Array:
    """Return ids as an answer is to name them: without that apostrophe, unless the model knows them with it."""
    if not pc.any(pc.match_substring_regex(ids, _GUARDED)).as_py():
        return ids
    return pc.if_else(lookup_exactly(ids, known) >= 0, ids, unguarded(ids))


def lookup_exactly(texts: pa.Array, known: pa.Array) -> np.ndarray:
    """Return each text's position among the known ones, or -1."""
    return np.array(pc.index_in(texts.cast(known.type), known).fill_null(-1))


def _without_decimals(ids: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(ids, _WHOLE_NUMBER, r"\1")


def numbered(prefix: str, count: int) -> pa.Array:
    """Ids for generated data: `u0`, `u1` and so on."""
    return pc.binary_join_element_wise(prefix, pa.array(np.arange(count)).cast(pa.string()), "").cast(pa.large_string())
