"""The barrier: with Landlock (Linux 5.13), a process gives up the right to write outside some folders."""

import os
import struct
import sys
from contextlib import suppress

from oomkit.check.child.sandbox.libc import libc

# System calls
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446

# Their options
_ASK_VERSION = 1
_PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38

# Rights
_WRITE_FILE = 1 << 1
_REMOVE_AND_MAKE = 0b111111111 << 4
_REFER = 1 << 13  # from version 2
_TRUNCATE = 1 << 14  # from version 3


def version() -> int:
    """Return the kernel's version of Landlock, or 0 where there is none."""
    if sys.platform == "linux":
        with suppress(OSError):
            return libc("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    return 0


def restrict(writable: list[str]) -> None:
    """Let the calling thread, and the threads and processes that it starts from now on, write only in these folders."""
    every = _WRITE_FILE | _REMOVE_AND_MAKE
    if version() >= 2:
        every |= _REFER
    if version() >= 3:
        every |= _TRUNCATE
    rules = dict.fromkeys(writable, every)
    rules |= dict.fromkeys(["/dev", "/proc", "/dev/stdout"], every & (_WRITE_FILE | _TRUNCATE))
    ruleset = libc("syscall", _CREATE_RULESET, struct.pack("=Q", every), 8, 0)
    for path, rights in rules.items():
        with suppress(OSError):  # it is missing, or a pipe
            handle = os.open(path, os.O_PATH)
            libc("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, handle), 0)
            os.close(handle)
    libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    libc("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
