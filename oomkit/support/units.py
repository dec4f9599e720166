"""Byte counts as people write them."""

import re

from oomkit.support.messages import InputError, quoted

KiB, MiB, GiB, TiB = 2**10, 2**20, 2**30, 2**40
_UNITS = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12, "kib": KiB, "mib": MiB, "gib": GiB, "tib": TiB}


def parse_bytes(size: str | int) -> int:
    """Return `11GiB`, `8 GB` or `500MiB` as bytes. An int is taken as bytes already."""
    if type(size) is int and size > 0:
        return size
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]+)\s*", str(size).lower())
    if match and match[2] in _UNITS:
        count = int(float(match[1]) * _UNITS[match[2]])
        if count >= 1:
            return count
    raise InputError(f"{quoted(size)} is no memory budget. Give a number and a unit, such as 11GiB, 8GB or 500MiB.")


def format_bytes(count: float) -> str:
    for name, unit in (("TiB", TiB), ("GiB", GiB), ("MiB", MiB), ("KiB", KiB)):
        if count >= unit:
            return f"{count / unit:.0f} {name}" if count >= 100 * unit else f"{count / unit:.3g} {name}"
    return f"{count:.0f} B"
