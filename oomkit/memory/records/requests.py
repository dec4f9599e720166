"""The plain record of a program's requests for device memory, in the order in which it made them."""

from typing import NamedTuple

from oomkit.memory.records.sites import Site


class Request(NamedTuple):
    """A request to the device's allocator."""

    key: int
    bytes: int
    phase: str = ""
    site: Site | None = None  # None for a kernel's workspace


class Free(NamedTuple):
    """The release of an earlier request."""

    key: int


class Unknown(NamedTuple):
    """A workspace of up to this size, which a kernel may ask for. Whether it does is decided in a closed library."""

    bytes: int
    optional: bool = False  # on a full card it makes do with less


class EmptyCache(NamedTuple):
    """`torch.cuda.empty_cache()`."""


Event = Request | Free | Unknown | EmptyCache


def round_up(size: int, multiple: int) -> int:
    """Round a size up to a multiple, as allocators and kernels do to what they request."""
    return -(-size // multiple) * multiple
