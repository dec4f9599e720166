"""The second barrier: with seccomp (Linux 5.5), some system calls of a plan's processes wait for the parent's word.

It settles what Landlock cannot express. `guards.py` has the rules, and this file the mechanism.
"""

import os
import platform
import re
import select
import struct
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from ctypes import addressof, create_string_buffer
from functools import cache
from typing import NamedTuple

from oomkit.check.child.sandbox.libc import libc

# The numbers of the system calls, for each kind of processor.
_X86_64 = {
    "seccomp": 317,
    "connect": 42,
    "open": 2,
    "openat": 257,
    "creat": 85,
    "truncate": 76,
    "unlink": 87,
    "unlinkat": 263,
    "rmdir": 84,
    "rename": 82,
    "renameat": 264,
    "renameat2": 316,
    "mkdir": 83,
    "mkdirat": 258,
}
_AARCH64 = {
    "seccomp": 277,
    "connect": 203,
    "openat": 56,
    "truncate": 45,
    "unlinkat": 35,
    "renameat": 38,
    "renameat2": 276,
    "mkdirat": 34,
}
_NUMBERS = {"x86_64": _X86_64, "aarch64": _AARCH64}.get(platform.machine(), {})
_FLAGS_ARGUMENT = {"open": 1, "openat": 2}  # these wait only if they are to write

# Installing a filter
_PR_SET_NO_NEW_PRIVS = 38
_SET_MODE_FILTER = 1
_NEW_LISTENER = 1 << 3

# Its instructions, in BPF. Each is a code, the jumps if true and if false, and an operand.
_LOAD_WORD = 0x20
_JUMP_IF_EQUAL = 0x15
_JUMP_IF_SET = 0x45
_RETURN = 0x06
_ASK = (_RETURN, 0, 0, 0x7FC00000)
_ALLOW = (_RETURN, 0, 0, 0x7FFF0000)

# Answering a call
_RECEIVE = 0xC0502100
_SEND = 0xC0182101
_CONTINUE = 1
_NOTIFICATION = struct.Struct("=QIIiIQ6Q")  # id, thread, flags, syscall, architecture, address, six arguments


class Call(NamedTuple):
    """A system call that is waiting."""

    name: str
    thread: int
    arguments: list[int]

    def read(self, argument: int, length: int) -> bytes:
        """Return the memory that an argument points to."""
        with open(f"/proc/{self.thread}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), length, self.arguments[argument])


@cache
def is_available() -> bool:
    """Tell whether this system lets a process have its calls answered by another."""
    release = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    if sys.platform != "linux" or not _NUMBERS or release < (5, 5):
        return False
    with suppress(OSError), ThreadPoolExecutor(1) as thread:  # a filter binds its thread for good
        os.close(thread.submit(_install_filter).result())
        return True
    return False


def start_watched(
    start: Callable[[], subprocess.Popen[bytes]], error_of: Callable[[Call], int]
) -> subprocess.Popen[bytes]:
    """Start a process whose calls, and those of its descendants, fail with `error_of(call)` unless that is 0."""
    listener: Future[int] = Future()
    started: Future[subprocess.Popen[bytes]] = Future()
    ended = threading.Event()

    def launch() -> None:
        try:
            listener.set_result(_install_filter())
            started.set_result(start())
        except OSError as error:
            awaited = started if listener.done() else listener
            awaited.set_exception(error)
        ended.wait()  # the process is killed when the thread that started it ends

    def has_ended() -> bool:
        if not started.done():
            return False
        return started.exception() is not None or started.result().returncode is not None

    def watch(descriptor: int) -> None:
        while not has_ended():
            if select.select([descriptor], [], [], 0.1)[0]:
                with suppress(OSError):  # the caller was killed or interrupted meanwhile
                    _answer(descriptor, error_of)
        os.close(descriptor)
        ended.set()

    threading.Thread(target=launch, daemon=True).start()
    threading.Thread(target=watch, args=[listener.result()], daemon=True).start()
    return started.result()


def _install_filter() -> int:
    """Bind the calling thread and what it starts. Return the descriptor on which their calls arrive."""
    steps = [(_LOAD_WORD, 0, 0, 0)]
    for name in _NUMBERS.keys() - {"seccomp"}:
        then = [_ASK]
        if name in _FLAGS_ARGUMENT:
            writes = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
            flags_offset = 16 + 8 * _FLAGS_ARGUMENT[name]  # in a struct seccomp_data
            then = [(_LOAD_WORD, 0, 0, flags_offset), (_JUMP_IF_SET, 0, 1, writes), _ASK, _ALLOW]
        steps += [(_JUMP_IF_EQUAL, 0, len(then), _NUMBERS[name]), *then]
    steps.append(_ALLOW)
    code = create_string_buffer(b"".join(struct.pack("=HBBI", *step) for step in steps))
    libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    program = struct.pack("HP", len(steps), addressof(code))
    return libc("syscall", _NUMBERS["seccomp"], _SET_MODE_FILTER, _NEW_LISTENER, program)


def _answer(listener: int, error_of: Callable[[Call], int]) -> None:
    buffer = create_string_buffer(_NOTIFICATION.size)
    libc("ioctl", listener, _RECEIVE, addressof(buffer))
    identity, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer.raw)
    name = next(name for name, own in _NUMBERS.items() if own == number)
    error = error_of(Call(name, thread, arguments))
    flags = 0 if error else _CONTINUE
    libc("ioctl", listener, _SEND, struct.pack("=QqiI", identity, 0, -error, flags))
