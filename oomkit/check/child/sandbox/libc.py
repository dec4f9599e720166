"""System calls that Python has no name for."""

import ctypes
import os


def libc(name: str, *arguments: int | str | bytes | None) -> int:
    """Call a function of the C library, and raise `OSError` if it fails."""
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    result: int = function(*map(_for_c, arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def _for_c(argument: int | str | bytes | None) -> ctypes.c_long | bytes | None:
    if argument is None:
        return None
    if isinstance(argument, int):
        return ctypes.c_long(argument)
    return os.fsencode(argument)
