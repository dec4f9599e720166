"""Opening a text file however it was saved: gzipped or not, with any BOM and any line ending."""

import codecs
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import IO, cast

from oomkit.support.messages import InputError, reading_key
from oomkit.support.units import MiB, format_bytes

MAX_LINE = 16 * MiB
MAX_PACKING = 200  # real data packs 3 to 20 times
UNPACKED_FREELY = 128 * MiB
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_WIDE_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)
_BLOCK = 4 * MiB
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")  # what surrogateescape makes of a byte that cannot be decoded
_CUT_CHARACTER = re.compile("(?<=\\S)[\udcc2-\udcf4][\udc80-\udcbf]{0,2}(?=[ \t])")
_GZIP_SAMPLE = 32 * MiB
_first_block_only = ContextVar("first_block_only", default=False)


def extension(path: Path) -> str:
    """Return the extension that tells the format: `.csv` for `Clicks.CSV.gz`."""
    file, _ = split_sheet(path)
    return Path(file.name.lower().removesuffix(".gz")).suffix


def split_sheet(path: Path) -> tuple[Path, str | None]:
    """Split `book.xlsx#Edges` into the workbook and the name of a sheet. Any other path names no sheet."""
    name, _, sheet = path.name.partition("#")
    if sheet and name.lower().endswith(WORKBOOKS):
        return path.with_name(name), sheet
    return path, None


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Yield the file's bytes, unzipped if need be. Failures to read it become an `InputError`."""
    file_path, _ = split_sheet(path)
    try:
        with file_path.open("rb") as file:
            if file.peek(2).startswith(b"\x1f\x8b"):
                _check_gzip(file.name, os.fstat(file.fileno()).st_mtime_ns)
                yield cast(IO[bytes], gzip.GzipFile(fileobj=file))
            else:
                yield file
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path; it is taken from {Path.cwd()}.") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Name a file in it.") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy or download it again.") from None
    except (PermissionError, NotADirectoryError) as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


@lru_cache
def _check_gzip(name: str, modified: int) -> None:
    """Unpack and discard the start of a gzip file, before a reader can fill the memory with it.

    The time when it was `modified` is part of the cache's key, so that a changed file is checked again.
    """
    with Path(name).open("rb") as file, gzip.GzipFile(fileobj=file) as stream:
        while file.tell() < _GZIP_SAMPLE and stream.read(_BLOCK):
            check_packing(name, file.tell(), stream.tell())


def check_packing(path: object, packed: int, unpacked: int) -> None:
    """Refuse a file that unpacks to far more than any data does."""
    if unpacked > max(UNPACKED_FREELY, MAX_PACKING * packed):
        raise InputError(
            f"{path} unpacks to over {MAX_PACKING} times its size, and past {format_bytes(UNPACKED_FREELY)}. "
            "If it really holds data, give that unpacked."
        )


@contextmanager
def first_block_only() -> Iterator[None]:
    """Let text files end after their first 4 MiB, which are enough to try a setting on."""
    token = _first_block_only.set(True)
    try:
        yield
    finally:
        _first_block_only.reset(token)


def text_blocks(path: Path, encoding: str | None = None, cut_words: bool = False) -> Iterator[str]:
    """Yield the file in blocks of whole lines, each ending in `\\n`. A BOM, or plain UTF-8, overrules `encoding`.

    With `cut_words`, a word may end in a part of a character, which becomes U+FFFD.
    """
    with open_bytes(path) as file:
        head = file.read(MiB)
        if head.startswith(b"PK\x03\x04"):
            raise InputError(f"{path} is a zip archive. Unpack it.")
        if not head.startswith(_WIDE_BOMS):
            head += file.readline(MAX_LINE)  # UTF-8 that ends inside a character would pass for the code page
        encoding = _encoding_of(head, encoding or "utf-8")
        file.seek(0)
        line = 1
        try:
            stream = io.TextIOWrapper(file, encoding, errors="surrogateescape")
            while block := _read_whole_lines(stream, path, line):
                if cut_words and _ESCAPED_BYTE.search(block):
                    block = _CUT_CHARACTER.sub("\ufffd", block)
                _check_characters(block, path, line, encoding)
                line += block.count("\n")
                yield block if block.endswith("\n") else block + "\n"
                if _first_block_only.get():
                    return
        except LookupError:
            key = reading_key("encoding")
            raise InputError(f"{key}={encoding} is no known encoding. Try cp1252, cp1251 or utf-16.") from None
        except UnicodeError as error:
            raise InputError(f"{path} is not valid {encoding} ({error}). Save it again as UTF-8.") from None


def _encoding_of(head: bytes, named: str) -> str:
    """Return the encoding of a file's first lines. One is `named` for all of a run's files, and some may differ."""
    if head.isascii():
        return named
    from charset_normalizer import from_bytes

    match = from_bytes(head, cp_isolation=["utf_8", "utf_16", "utf_32", named], threshold=1).best()
    return match.encoding.replace("utf_8", "utf-8-sig") if match else named


def _read_whole_lines(stream: IO[str], path: Path, first_line: int) -> str:
    """Read a block and the rest of its last line, which alone can be too long."""
    block = stream.read(_BLOCK)
    rest = stream.readline(MAX_LINE + 1)
    last_line = block[block.rfind("\n") + 1 :] + rest.removesuffix("\n")
    if len(last_line.encode(errors="replace")) > MAX_LINE:
        line = first_line + block.count("\n")
        raise InputError(f"{path}, line {line}: longer than {format_bytes(MAX_LINE)}. Is this a text file?")
    return block + rest


def _check_characters(block: str, path: Path, first_line: int, encoding: str) -> None:
    """Refuse a zero byte, or a byte that the encoding does not have, by its line."""
    undecoded = None if block.isascii() else _ESCAPED_BYTE.search(block)
    key = reading_key("encoding")
    trial = {}
    if "\0" in block:
        position = block.index("\0")
        problem = f"holds a zero byte, so it is binary, or UTF-16 without a BOM. For that, set {key}=utf-16-le"
    elif undecoded:
        position = undecoded.start()
        problem = (
            f"is not {encoding.removesuffix('-sig')}. Save the file as UTF-8, or name its code page, such as "
            f"{key}=cp1252 (Western) or {key}=cp1251 (Cyrillic)"
        )
        trial["encoding"] = "latin-1"  # which has every byte
    else:
        return
    line = first_line + block.count("\n", 0, position)
    raise InputError(f"{path}, line {line}: the text {problem}.").passed_by(**trial)


def text_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, stripped, with its number."""
    number = 0
    for block in text_blocks(path, encoding):
        for line in block[:-1].split("\n"):  # not splitlines(), which also breaks at U+2028 and U+0085
            number += 1
            if stripped := line.strip():
                yield number, stripped
