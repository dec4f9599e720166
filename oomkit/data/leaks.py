"""Recognising a sample and its copies, so that no score counts what a model was trained on.

A sample has one or more 64-bit keys. Each stands for something that its copies share, such as its pixels.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from scipy.sparse import csgraph, csr_array


def _no_keys() -> np.ndarray:
    return np.zeros(0, dtype=np.uint64)


@dataclass(frozen=True)
class SampleKeys:
    """The sorted keys of all the samples that a run and its ancestors have had."""

    known: np.ndarray = field(default_factory=_no_keys)  # in training or in validation
    held_out: np.ndarray = field(default_factory=_no_keys)  # those of them that the weights were never trained on
    are_complete: bool = False  # not so if any run of the line kept no record, as one that overrides `read` does

    def were_trained_on(self, keys: np.ndarray) -> np.ndarray:
        """Mark the samples of [samples, keys] that the weights have seen, themselves or in a copy."""
        return (among(keys, self.known) & ~among(keys, self.held_out)).any(axis=1)


def digests(contents: Iterable[str | bytes | memoryview]) -> np.ndarray:
    """Return a 64-bit hash of each content, as keys for `row_keys`. Stored runs depend on these exact values.

    Args:
        contents: texts or bytes. A text has the key of its UTF-8.
    """
    encoded = (content.encode(errors="surrogatepass") if isinstance(content, str) else content for content in contents)
    hashes = b"".join(hashlib.blake2b(content, digest_size=8).digest() for content in encoded)
    return np.frombuffer(hashes, "<u8")


def keys_of_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return a key for each pair of ids' numbers, which later runs keep. Stored runs depend on these exact values."""
    keys = first.astype(np.uint64)
    keys <<= np.uint64(32)
    keys |= second.astype(np.uint32)
    return keys


def distinct(keys: np.ndarray) -> np.ndarray:
    """Return the keys sorted, and each once. On millions this is several times as fast as np.unique's hashing."""
    keys = np.sort(keys, axis=None)
    is_first = np.ones(len(keys), dtype=bool)
    is_first[1:] = keys[1:] != keys[:-1]
    return keys[is_first]


def among(keys: np.ndarray, sorted_keys: np.ndarray) -> np.ndarray:
    """Mark the keys that are among the sorted ones."""
    if not len(sorted_keys):
        return np.zeros(keys.shape, dtype=bool)
    return sorted_keys.take(np.searchsorted(sorted_keys, keys), mode="clip") == keys


def shares_a_key(keys: np.ndarray, sorted_keys: np.ndarray) -> np.ndarray:
    """Mark the samples of [samples, keys] that have any of the sorted keys."""
    return np.asarray(among(keys, sorted_keys).any(axis=1))


def copy_groups(keys: np.ndarray) -> np.ndarray:
    """Number the samples of [samples, keys] in order of appearance, with one number for all that share a key."""
    count, width = keys.shape
    _, first, inverse = np.unique(keys.ravel(), return_index=True, return_inverse=True)
    # Each key links its sample to the first sample that has it.
    samples = np.arange(count).repeat(width)
    first_owners = first[inverse] // width
    links = csr_array((np.ones(keys.size, dtype=bool), (samples, first_owners)), shape=(count, count))
    _, groups = csgraph.connected_components(links, directed=False)
    return groups


def with_copies(marked: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Extend a mask that the keys gave to the copies of copies, which only samples of several keys can have."""
    if keys.shape[1] == 1 or not marked.any():
        return marked
    groups = copy_groups(keys)
    return np.isin(groups, groups[marked])
