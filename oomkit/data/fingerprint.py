"""A digest of what a run has read, by which a resumed run notices changed data."""

import hashlib
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa

Content: TypeAlias = np.ndarray | pa.Array | Sequence[str]
_TEXTS_PER_BLOCK = 65_536


class Fingerprint:
    """A SHA-256 of arrays and texts, taken a block at a time. Stored runs depend on its exact value."""

    def __init__(self) -> None:
        self._digest = hashlib.sha256()

    def add(self, content: Content) -> None:
        if isinstance(content, np.ndarray):
            self._digest.update(np.ascontiguousarray(content).data)
            return
        for start in range(0, len(content), _TEXTS_PER_BLOCK):
            texts = content[start : start + _TEXTS_PER_BLOCK]
            if isinstance(texts, pa.Array):
                texts = texts.to_pylist()
            self._digest.update("\0".join(texts).encode())

    def __str__(self) -> str:
        return self._digest.hexdigest()
