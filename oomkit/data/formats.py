"""Telling a file's format for certain: by its own signature, by its ending, or by `data.layout`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from oomkit.data.text import extension, open_bytes
from oomkit.support.messages import InputError

Reader = TypeVar("Reader")
_HEAD_BYTES = 2**16  # in which a signature is looked for


@dataclass(frozen=True)
class Format(Generic[Reader]):
    """A file format that a case reads, and the signs by which it is recognised."""

    name: str  # what `data.layout` calls it
    read: Reader
    endings: tuple[str, ...] = ()
    signature: str | None = None  # a regular expression that the start of no other kind of file holds


def recognise(path: Path, formats: Sequence[Format[Reader]], layout: str) -> Format[Reader]:
    """Return the format that the file declares, or else that of its ending, or else the one named `layout`.

    A run's files share one `data.layout` and need not share a format, so the setting comes last.
    """
    head = head_of(path)
    for candidate in formats:
        if candidate.signature and re.search(candidate.signature, head, re.IGNORECASE | re.MULTILINE):
            return candidate
    for candidate in formats:
        if extension(path) in candidate.endings:
            return candidate
    for candidate in formats:
        if candidate.name == layout:
            return candidate
    names = ", ".join(candidate.name for candidate in formats)
    raise InputError(f"{layout} is no layout of this case. It has {names}.")


def head_of(path: Path) -> str:
    """Return the ASCII characters of a file's start, in whichever encoding it is."""
    with open_bytes(path) as file:
        head = file.read(_HEAD_BYTES)
    text = head.replace(b"\0", b"").decode("ascii", errors="ignore")
    return re.sub("\r\n?", "\n", text)


def root_element(name: str) -> str:
    """Return the signature of XML files with this root element."""
    comment_or_declaration = r"<(?:!--[\s\S]*?--|[?!][^>]*+)>"
    return rf"\A\s*+(?:{comment_or_declaration}\s*+)*+<(?:\w+:)?{name}[\s>]"
