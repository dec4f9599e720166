"""Streaming readers for files of word vectors: fastText text and binary, word2vec binary, and GloVe text."""

import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO

import numpy as np

from oomkit.data.text import open_bytes, text_blocks
from oomkit.support.messages import InputError, quoted

MAX_DIM = 16_384
_MAX_WORD = 10_000  # bytes, in a binary file
_FASTTEXT_MAGIC = struct.pack("<i", 793712314)
_VALUES_PER_BLOCK = 2**21
_WORDS_PER_BLOCK = 65_536
Block = tuple[list[str], np.ndarray]  # words, and [rows, dim] float32. Rows past the words are fastText's n-grams.


@dataclass
class Layout:
    """What a reader has learnt of its file so far."""

    rows: int | None = None  # if the file declares them
    buckets: int = 0  # the rows for fastText's n-grams
    min_n: int = 0  # the shortest and the longest n-gram
    max_n: int = 0


def read_blocks(path: Path, encoding: str | None, layout: Layout) -> Iterator[Block]:
    """Yield the vectors of a file in any of the formats, a block at a time, and fill in its `layout`."""
    with open_bytes(path) as file:
        head = file.read(4096)
        file.seek(0)
        header = re.match(rb" *(\d+) +(\d+) *\r?\n", head)
        if head.startswith(_FASTTEXT_MAGIC):
            yield from _fasttext(file, path, layout)
        elif header and _is_binary(head[header.end() :], int(header[2][:9])):
            file.seek(header.end())
            yield from _word2vec(file, path, layout, int(header[1][:18]), int(header[2][:9]))
        elif _is_old_fasttext(head):
            raise InputError(f"{path} looks like fastText's layout from before 2017. Use its .vec file instead.")
        else:
            yield from _text(path, encoding, layout)


def _is_old_fasttext(head: bytes) -> bool:
    """Tell whether a file starts with three small integers: the dimension, the window and the epochs."""
    if len(head) <= 48:
        return False
    dim, window, epochs = struct.unpack("<3I", head[:12])
    return 0 < dim < 2**16 and 0 < window < 2**16 and epochs < 2**16


def _is_binary(body: bytes, dim: int) -> bool:
    """Tell whether the first word is followed by bytes that no written number has."""
    values = body.lstrip().partition(b" ")[2][: 4 * dim]
    line = values.partition(b"\n")[0]
    if len(line) >= 2 * dim - 1:  # long enough for written numbers, and then the next word may hold any byte
        values = line
    return bool(re.search(rb"[\x00-\x08\x0e-\x1f\x80-\xff]", values))


def _check_dim(dim: int, path: Path) -> None:
    if not 0 < dim <= MAX_DIM:
        raise InputError(f"{path} has vectors of {dim} values, but 1 to {MAX_DIM:,} are read. Is it a vector file?")


def _text(path: Path, encoding: str | None, layout: Layout) -> Iterator[Block]:
    """Read a word and its numbers from each line. A first line may give the number of words and the dimension."""
    lines = _text_lines(path, encoding)
    first_number, first_line = next(lines, (1, ""))
    if header := re.fullmatch(r"(\d{1,18}) +(\d{1,9})", first_line, re.ASCII):
        layout.rows = int(header[1])
        dim = int(header[2])
    else:
        lines = chain([(first_number, first_line)], lines)
        dim = len(re.split(" +", first_line)) - 1
    _check_dim(dim, path)
    while block := list(islice(lines, _VALUES_PER_BLOCK // dim)):
        words, numbers = zip(*(_split(text, dim) for _, text in block), strict=True)
        values = _parse(numbers, dim)
        if values is None:
            first_bad = next(row for row, own in enumerate(numbers) if _parse([own], dim) is None)
            line, text = block[first_bad]
            raise InputError(f"{path}, line {line}: {quoted(text)} is not a word and {dim} numbers. Mend or remove it.")
        yield list(words), values


def _text_lines(path: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, with its number, and with spaces for its tabs."""
    blocks = text_blocks(path, encoding, cut_words=True)  # word2vec cuts a long word after so many bytes
    lines = chain.from_iterable(block[:-1].split("\n") for block in blocks)
    for number, line in enumerate(lines, 1):
        # Only ASCII blanks separate: a token may hold U+00A0 or U+2009, or be one.
        if text := line.replace("\t", " ").strip(" "):
            yield number, text


def _split(line: str, dim: int) -> tuple[str, str]:
    """Return the word, and its numbers as text. A line with too few or too many gets a `?`, which does not parse."""
    if line.count(" ") == dim:
        space = line.index(" ")
        return line[:space], line[space:]
    cells = re.split(" +", line)
    word = " ".join(cells[:-dim])  # GloVe has tokens with spaces, such as `. . .`
    has_extra_number = len(cells) > dim + 1 and re.fullmatch(r"-?\d+\.\d+(e[-+]?\d+)?", cells[-dim - 1])
    if not word or has_extra_number:
        return word, "?"
    return word, " ".join(cells[-dim:])


def _parse(numbers: Sequence[str], dim: int) -> np.ndarray | None:
    """Return [lines, dim], or None unless each line is `dim` finite numbers."""
    try:
        values = np.loadtxt(numbers, dtype=np.float32, comments=None, ndmin=2)
    except ValueError:
        return None
    return values if values.shape == (len(numbers), dim) and np.isfinite(values).all() else None


def _take(file: IO[bytes], size: int, path: Path) -> bytes:
    content = file.read(size)
    if len(content) < size:
        raise InputError(f"{path} ends before all that it declares. Copy or download it again.")
    return content


def _word(file: IO[bytes], end: bytes, path: Path) -> str:
    """Read a word, up to the byte that ends it."""
    word = bytearray()
    while (byte := _take(file, 1, path)) != end:
        word += byte
        if len(word) > _MAX_WORD:
            raise InputError(f"{path} has a word of over {_MAX_WORD:,} bytes, so it is damaged. Download it again.")
    return word.lstrip(b"\n").decode(errors="backslashreplace")  # word2vec cuts long words in mid-character


def _floats(content: bytes, dim: int, path: Path) -> np.ndarray:
    values = np.frombuffer(content, "<f4").reshape(-1, dim)
    if not np.isfinite(values).all():
        raise InputError(f"{path} holds values that are not finite, so it is damaged. Download it again.")
    return values


def _word2vec(file: IO[bytes], path: Path, layout: Layout, count: int, dim: int) -> Iterator[Block]:
    """Read word2vec's binary entries: a word, a space, and `dim` floats."""
    _check_dim(dim, path)
    layout.rows = count
    step = _VALUES_PER_BLOCK // max(dim, 32)
    for start in range(0, count, step):
        entries = [(_word(file, b" ", path), _take(file, 4 * dim, path)) for _ in range(min(step, count - start))]
        yield [word for word, _ in entries], _floats(b"".join(values for _, values in entries), dim, path)
    if file.read(64).strip():
        raise InputError(f"{path} goes on after the {count:,} vectors that it declares. Correct its first line.")


def _fasttext(file: IO[bytes], path: Path, layout: Layout) -> Iterator[Block]:
    """Read a fastText model: its settings, its dictionary, and then the rows of its words and of its n-grams."""
    _, version, dim, *_, model, layout.buckets, layout.min_n, layout.max_n, _, _ = _unpack(file, "<14id", path)
    entries, count, _, _, pruned = _unpack(file, "<3i2q", path)
    _check_dim(dim, path)
    if version == 11 and model == 3:  # supervised models of that version declare n-grams that they do not use
        layout.max_n = 0

    no_values = np.empty((0, dim), dtype=np.float32)
    for start in range(0, entries, _WORDS_PER_BLOCK):
        words = [_dictionary_entry(file, path) for _ in range(min(_WORDS_PER_BLOCK, entries - start))]
        yield words[: max(count - start, 0)], no_values  # the words come first, then a classifier's labels

    is_quantized = pruned > 0 or _unpack(file, "<?", path)[0]
    if is_quantized:
        raise InputError(f"{path} is a quantized fastText model. Use the full .bin file, or the .vec file.")
    rows, columns = _unpack(file, "<2q", path)
    layout.rows = rows
    in_range = 0 <= count <= entries and layout.buckets >= 0 and 0 <= layout.min_n <= 64 and 0 <= layout.max_n <= 64
    if not in_range or (rows, columns) != (count + layout.buckets, dim):
        raise InputError(f"{path} is a damaged fastText model: its sizes do not agree. Download it again.")
    step = _VALUES_PER_BLOCK // dim
    for start in range(0, rows, step):
        content = _take(file, 4 * dim * min(step, rows - start), path)
        yield [], _floats(content, dim, path)


def _dictionary_entry(file: IO[bytes], path: Path) -> str:
    word = _word(file, b"\0", path)
    _unpack(file, "<qb", path)  # its count, and whether it is a label
    return word


def _unpack(file: IO[bytes], fields: str, path: Path) -> tuple[int, ...]:
    return struct.unpack(fields, _take(file, struct.calcsize(fields), path))
