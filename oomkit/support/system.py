"""What the operating system says of memory. These are not tensor bytes."""

import ctypes
import os
import re
import sys
from contextlib import suppress
from datetime import datetime
from pathlib import Path


def _field(path: str, name: str) -> int:
    """Read a line such as `VmHWM:  1234 kB` or `inactive_file 1234`, in bytes."""
    match = re.search(rf"(?m)^{name}:?\s+(\d+)( kB)?", Path(path).read_text())
    if not match:
        raise OSError(f"{path} has no {name}")
    unit = 1024 if match[2] else 1
    return int(match[1]) * unit


def peak_rss() -> int:
    with suppress(OSError):
        return _field("/proc/self/status", "VmHWM")  # Linux's ru_maxrss starts at the parent process's peak
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    import psutil

    usage = psutil.Process().memory_info()
    return getattr(usage, "peak_wset", usage.rss)


def free_memory() -> int:
    """Return what this process can still take without swapping, or being killed in its container."""
    try:
        free = _field("/proc/meminfo", "MemAvailable")
    except OSError:
        import psutil

        return psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no cgroup, or a limit of "max"
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        used = int(Path("/sys/fs/cgroup/memory.current").read_text())
        reclaimable = _field("/sys/fs/cgroup/memory.stat", "inactive_file")
        free = min(free, limit - used + reclaimable)
    return free // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def total_memory() -> int:
    import psutil

    return psutil.virtual_memory().total


def release_freed_memory() -> None:
    """Hand back what reading has freed. The allocators would hold on to it, and it would count toward the peak RSS."""
    import pyarrow as pa

    pa.default_memory_pool().release_unused()
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, "malloc_trim"):  # glibc's
            libc.malloc_trim(0)


def time_of_day() -> str:
    """Return the local date and time, with the zone's offset, in ISO 8601."""
    return datetime.now().astimezone().isoformat(" ", "seconds")
