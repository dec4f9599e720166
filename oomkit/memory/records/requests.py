"""The plain record of a program's requests for device memory, in the order in which it made them."""

from typing import NamedTuple

from oomkit.memory.records.sites import Site


class Request(NamedTuple):
    """A request for memory that the allocator would get."""

    key: int
    bytes: int
    phase: str = ""
    site: Site | None = None  # None for a kernel's workspace


class Free(NamedTuple):
    """The release of an earlier request."""

    key: int


class Unknown(NamedTuple):
    """At this moment a kernel may ask for this much more. Whether it does is decided inside a closed library."""

    bytes: int
    optional: bool = False  # on a full card it makes do with less


class EmptyCache(NamedTuple):
    """`torch.cuda.empty_cache()`."""


Event = Request | Free | Unknown | EmptyCache
