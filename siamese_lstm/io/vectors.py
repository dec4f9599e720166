"""Word vectors on disk: converted once into a flat file, of which only a batch's rows are ever read."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from oomkit.data.ids import lookup_exactly, vocabulary
from oomkit.data.text import open_bytes
from oomkit.runs.folder import FORMAT, check_format
from oomkit.support.cache import cached_folder
from oomkit.support.console import progress_bar
from oomkit.support.messages import InputError
from oomkit.support.unchanged import UnchangedFile
from siamese_lstm.io.formats import Block, Layout, read_blocks

if TYPE_CHECKING:  # SciPy is slow to import, and a model without pretrained vectors has no use for it
    from scipy.sparse import csr_array

_META = "meta.json"
_WORDS = "words.parquet"
_VALUES = "vectors.f32"
_MAX_SPELLED = 1000  # characters of a token that give n-grams: each n-gram is a row to read


@contextmanager
def _reading(path: Path) -> Iterator[Path]:
    """Turn a failure to read a converted file into an `InputError` that names it."""
    try:
        yield path
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError, pa.ArrowException) as error:
        raise InputError(
            f"{path} is missing or damaged ({' '.join(str(error).split())}). "
            "Delete its folder if that is in the cache, or else restore it."
        ) from None


def ngram_buckets(word: str, min_n: int, max_n: int, buckets: int) -> list[int]:
    """Return where fastText keeps the word's n-grams, counted from the row after its last word."""
    if not word:
        return []
    marked = f"<{word[:_MAX_SPELLED]}>"
    rows = []
    for start in range(len(marked)):
        value = 2166136261  # FNV-1a, over bytes that fastText takes as signed
        for length, character in enumerate(marked[start : start + max_n], 1):
            for byte in character.encode():
                signed = byte | 0xFFFFFF00 if byte > 127 else byte
                value = ((value ^ signed) * 16777619) & 0xFFFFFFFF
            is_lone_bracket = length == 1 and start in (0, len(marked) - 1)
            if length >= min_n and not is_lone_bracket:
                rows.append(value % buckets)
    return rows


class WordVectors:
    """A table of word vectors that stays on disk. Use `WordVectors.open` for a file in one of the usual formats.

    Args:
        folder: where the converted table is.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.file = folder / _VALUES
        with _reading(folder / _META) as path:
            meta = json.loads(path.read_bytes())
            check_format(meta, path)
            self.words = meta["words"]
            self.dim = meta["dim"]
            self.digest = meta["digest"]
            self.layout = Layout(**meta["layout"])
            sizes = self.words, self.dim - 1, self.layout.buckets, self.layout.min_n, self.layout.max_n
            if any(type(size) is not int or size < 0 for size in sizes) or not isinstance(self.digest, str):
                raise ValueError("a value is out of range")
        self.rows = self.words + self.layout.buckets
        with _reading(self.file):
            size = self.file.stat().st_size
            if size != 4 * self.rows * self.dim:
                raise ValueError(f"it has {size:,} bytes, and {_META} declares {4 * self.rows * self.dim:,}")
            self._values = UnchangedFile(self.file)
        with _reading(folder / _WORDS) as path:
            count = pq.read_metadata(path).num_rows
            if count != self.words:
                raise ValueError(f"it has {count:,} words, and {_META} declares {self.words:,}")
            self._words = UnchangedFile(path)

    @classmethod
    def open(cls, path: str | PathLike[str], encoding: str | None = None) -> "WordVectors":
        """Convert the file, unless the cache has it as it is now."""
        path = Path(path).resolve()
        with open_bytes(path):  # for its messages about a file that cannot be read
            stat = path.stat()
        version = stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, encoding
        return cls.cached(str(path), version, lambda layout: read_blocks(path, encoding, layout))

    @classmethod
    def cached(cls, source: str, version: object, read: Callable[[Layout], Iterator[Block]]) -> "WordVectors":
        """Convert the blocks that `read` yields, unless the cache has this version of the source."""
        return cls(cached_folder("vectors", source, version, partial(_convert, source, read)))

    def find(self, words: pa.Array) -> tuple["csr_array", np.ndarray]:
        """Return [words, rows], whose product with the table gives the words' vectors; and which words it lists.

        A word is looked up as it is, then in lower case. A fastText model adds its n-grams, as fastText does.
        """
        from scipy.sparse import csr_array

        lower = pc.utf8_lower(words)
        wanted = vocabulary(words, lower)
        found = self._first_rows(wanted)
        as_spelled = found[lookup_exactly(words, wanted)]
        in_lower_case = found[lookup_exactly(lower, wanted)]
        own = np.where(as_spelled < self.words, as_spelled, in_lower_case)
        listed = own < self.words
        rows = csr_array((np.ones(listed.sum()), (np.flatnonzero(listed), own[listed])), shape=(len(words), self.rows))
        if self.layout.buckets and self.layout.max_n:
            is_lowered = listed & (as_spelled != own)
            rows = rows + self._ngram_rows(pc.if_else(pa.array(is_lowered), lower, words).to_pylist())
        counts = np.maximum(rows.sum(axis=1), 1)  # a word's vector is the mean of its rows
        return rows.multiply(1 / counts[:, None]).tocsr().astype(np.float32), listed

    def _first_rows(self, wanted: pa.Array) -> np.ndarray:
        """Return the first row of each of these distinct words, or `self.words` for one that the table lacks."""
        found = np.full(len(wanted), self.words)
        start = 0
        for block in self.word_blocks():
            matches = lookup_exactly(block, wanted)
            is_wanted = matches >= 0
            np.minimum.at(found, matches[is_wanted], start + np.flatnonzero(is_wanted))
            start += len(block)
        return found

    def _ngram_rows(self, words: list[str]) -> "csr_array":
        """Return [words, rows], with a 1 for each n-gram of each word."""
        from scipy.sparse import csr_array

        ngrams = [ngram_buckets(word, self.layout.min_n, self.layout.max_n, self.layout.buckets) for word in words]
        offsets = np.cumsum([0, *map(len, ngrams)])
        ids = self.words + np.fromiter((row for word in ngrams for row in word), np.int64)
        return csr_array((np.ones(len(ids)), ids, offsets), shape=(len(words), self.rows))

    def word_blocks(self) -> Iterator[pa.Array]:
        """Yield the table's words in order, a block at a time."""
        with _reading(self._words.path), self._words.reading() as path:
            count = 0
            for batch in pq.ParquetFile(path, page_checksum_verification=True).iter_batches(2**19):
                count += len(batch)
                yield batch.column("word")
            if count != self.words:
                raise ValueError(f"{count:,} of its {self.words:,} words can be read")

    def read(self, rows: "csr_array") -> np.ndarray:
        """Return the vectors of some rows of `find`'s result."""
        from scipy.sparse import csr_array

        needed, columns = np.unique(rows.indices, return_inverse=True)
        with _reading(self.file):
            values = self._values.read_rows(needed.tolist(), 4 * self.dim).view("<f4")
            if not np.isfinite(values).all():
                raise ValueError("a value is not finite")
        return csr_array((rows.data, columns, rows.indptr), shape=(rows.shape[0], len(needed))) @ values

    def __getitem__(self, words: list[str]) -> np.ndarray:
        """Return [words, dim], with zeros for an unknown word."""
        rows, _ = self.find(pa.array(words, pa.string()))
        return self.read(rows)


def _convert(source: str, read: Callable[[Layout], Iterator[Block]], folder: Path) -> None:
    """Write the blocks that `read` yields into a new folder, as words, values and a description."""
    layout = Layout()
    digest = hashlib.sha256()
    schema = pa.schema([("word", pa.string())])
    words = rows = dim = 0
    folder.mkdir()
    with (
        (folder / _VALUES).open("wb") as file,
        pq.ParquetWriter(folder / _WORDS, schema, write_page_checksum=True) as names,
        progress_bar() as bar,
    ):
        task = bar.add_task("converting vectors", total=None)
        for block, values in read(layout):
            names.write_table(pa.table([block], schema=schema))
            content = values.astype("<f4").tobytes()
            file.write(content)
            digest.update("\0".join(block).encode() + content)
            words += len(block)
            rows += len(values)
            dim = values.shape[1]
            bar.update(task, total=layout.rows, completed=rows, description=f"converting vectors: {rows:,}")
        file.flush()
        os.fsync(file.fileno())
    if not rows or layout.rows not in (None, rows):
        raise InputError(f"{source} has {rows:,} vectors, but declares {layout.rows or 0:,}. Correct its first line.")
    meta = {"format": FORMAT, "words": words, "dim": dim, "digest": digest.hexdigest(), "layout": vars(layout)}
    (folder / _META).write_text(json.dumps(meta))
