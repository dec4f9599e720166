"""Users' ids are text and stay in Arrow arrays. An id's number is its position in a vocabulary.

pandas turns a column of whole numbers into floats as soon as one is missing, so one file has `16317.0` where the next
has `16317`. An id that is not known as it is spelled is therefore sought in its other spelling too.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_WHOLE_NUMBER = r"^(-?\d+)(\.0+)?$"


def vocabulary(*columns: pa.Array | None) -> pa.Array:
    """Return the distinct ids in order of appearance, so that those of the first column keep their numbers."""
    known = pa.array([], pa.large_string())
    for column in columns:
        if column is None or not len(column):
            continue
        ids = pc.unique(getattr(column, "dictionary", column).cast(pa.large_string()))
        known = pa.concat_arrays([known, ids.filter(lookup(ids, known) < 0)]) if len(known) else ids
    return known


def lookup(ids: pa.Array, known: pa.Array) -> np.ndarray:
    """Return each id's number, or -1 if it is not known. A long column is quickest once it is dictionary-encoded."""
    if isinstance(ids, pa.DictionaryArray):
        return lookup(ids.dictionary, known)[ids.indices.to_numpy()]
    numbers = lookup_exactly(ids, known)
    missing = np.flatnonzero(numbers < 0)
    unknown = ids.take(missing).cast(known.type)
    if pc.any(pc.match_substring_regex(unknown, _WHOLE_NUMBER)).as_py():
        numbers[missing] = lookup_exactly(_without_decimals(unknown), _without_decimals(known))
    return numbers


def lookup_exactly(texts: pa.Array, known: pa.Array) -> np.ndarray:
    """Return each text's position among the known ones, or -1."""
    return np.array(pc.index_in(texts.cast(known.type), known).fill_null(-1))


def _without_decimals(ids: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(ids, _WHOLE_NUMBER, r"\1")


def numbered(prefix: str, count: int) -> pa.Array:
    """Ids for generated data: `u0`, `u1` and so on."""
    return pc.binary_join_element_wise(prefix, pa.array(np.arange(count)).cast(pa.string()), "").cast(pa.large_string())
