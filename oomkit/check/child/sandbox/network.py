"""Python's sockets in a plan: a request to download is sent, and anything else is held back and listed.

The decision is made on the plain bytes that a socket is given, before any encryption, so it holds for every client.
"""

import io
import re
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from oomkit.check.child.sandbox.guards import CONNECTING, vouched_for
from oomkit.check.child.sandbox.journal import HeldBackError, Journal
from oomkit.support.patches import Patches, pass_on, passes_through

_REQUEST = re.compile(rb"([A-Z]+) ([^\s?]+)\S* HTTP/1\.[01]\r\n")
# CONNECT opens a proxy's tunnel. The Hugging Face Hub takes one of its queries as a POST.
_ONLY_READS = re.compile(rb"(GET|HEAD|OPTIONS|CONNECT) |POST \S*/api/\S+/paths-info/")
_TLS_RECORD = re.compile(rb"[\x14-\x17]\x03[\x00-\x04]")  # asyncio's, whose plain bytes `SSLObject.write` has seen
_EMPTY_ANSWER = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
_MAX_HEADER_BYTES = 2**16
_LOOKUPS = "getaddrinfo", "gethostbyname", "gethostbyname_ex", "gethostbyaddr", "getnameinfo"


class Network:
    """Stands between the script and its sockets."""

    def __init__(self, scratch: Path) -> None:
        self._scratch, self._journal = scratch, Journal(scratch)
        self._own_servers: set[Any] = set()  # the addresses on which the script itself listens
        self._body_left: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # of a query that is being sent
        self._cut: WeakKeyDictionary[Any, io.BytesIO | HeldBackError] = WeakKeyDictionary()  # with what each receives

    def install(self, patches: Patches) -> None:
        def wrap(owner: Any, names: str, handler: Callable[..., Any]) -> None:
            for name in names.split():
                if real := getattr(owner, name, None):  # Windows has no sendmsg
                    patches.set(owner, name, _handled_by(handler, real))

        wrap(socket, " ".join(_LOOKUPS), self._connect)
        wrap(socket.socket, "connect connect_ex", self._connect)
        wrap(socket.socket, "listen", self._listen)
        wrap(socket.socket, "send sendall sendto sendmsg", self._send)
        wrap(socket.socket, "sendfile", self._send_file)
        wrap(socket.socket, "recv recv_into", self._receive)
        wrap(ssl.SSLSocket, "send write", self._send)
        wrap(ssl.SSLSocket, "recv recv_into", self._receive)
        wrap(ssl.SSLObject, "write", self._encrypt)

    @passes_through
    def _connect(self, real: Any, *args: Any, **kwargs: Any) -> Any:
        with vouched_for(self._scratch, CONNECTING):
            return real(*args, **kwargs)

    def _listen(self, real: Any, server: socket.socket, *args: Any) -> None:
        pass_on(real, server, *args)
        address = server.getsockname()
        self._own_servers.add(_named(address))
        if isinstance(address, tuple) and address[0] in ("0.0.0.0", "::"):
            self._own_servers.update(_named((host, address[1])) for host in ("127.0.0.1", "::1"))

    @passes_through
    def _send(self, real: Any, sender: socket.socket, data: Any, *args: Any, **kwargs: Any) -> Any:
        data = list(data) if real.__name__ == "sendmsg" else data
        content = memoryview(b"".join(data)) if isinstance(data, list) else memoryview(data)
        addressed = real.__name__ == "sendto" or (real.__name__ == "sendmsg" and len(args) == 3)
        peer = self._stranger(sender, args[-1] if addressed else None)
        if sender not in self._cut:
            if not peer or not content.nbytes or not (what := self._side_effect(sender, content, peer)):
                return pass_on(real, sender, data, *args, **kwargs)
            self._cut_off(sender, what, answers=_REQUEST.match(content.cast("B")) is not None)
        return None if real.__name__ == "sendall" else content.nbytes

    def _send_file(self, real: Any, sender: socket.socket, file: Any, *args: Any, **kwargs: Any) -> int:
        if sender not in self._cut:
            if not (peer := self._stranger(sender, None)):
                return pass_on(real, sender, file, *args, **kwargs)
            self._cut_off(sender, f"a file for {peer}", answers=False)
        return 0

    def _encrypt(self, real: Any, tls: ssl.SSLObject, data: Any) -> int:
        """An asynchronous client's TLS is apart from its socket, so no answer can be made up for it."""
        if what := self._side_effect(tls, memoryview(data), tls.server_hostname or "a server"):
            self._journal.add("network", what)
            raise HeldBackError(what)
        return pass_on(real, tls, data)

    def _receive(self, real: Any, receiver: socket.socket, *args: Any, **kwargs: Any) -> Any:
        if (answer := self._cut.get(receiver)) is None:
            return pass_on(real, receiver, *args, **kwargs)
        if isinstance(answer, HeldBackError):
            raise answer
        return answer.readinto(args[0]) if real.__name__ == "recv_into" else answer.read(*args[:1])

    def _stranger(self, sender: socket.socket, address: Any) -> str | None:
        """Name the other end, unless it is the script itself or one of its processes."""
        try:
            own, peer = _named(sender.getsockname()), _named(address or sender.getpeername())
        except OSError:  # not connected, which the real call will report
            return None
        is_own = not peer or peer.startswith(str(self._scratch)) or not self._own_servers.isdisjoint((own, peer))
        return None if is_own else peer

    def _side_effect(self, sender: Any, content: memoryview, peer: str) -> str | None:
        """Describe these bytes, unless they only ask to read."""
        if content.nbytes <= (left := self._body_left.pop(sender, 0)):
            self._body_left[sender] = left - content.nbytes
            return None
        start = bytes(content.cast("B")[:_MAX_HEADER_BYTES])
        if _TLS_RECORD.match(start):
            return None
        if not (request := _REQUEST.match(start)):
            return f"data for {peer}"
        head, _, body = start.partition(b"\r\n\r\n")
        headers = dict(re.findall(r"(?m)^([\w-]+): *([^\r]*)", head.decode("latin-1").lower()))
        length = int(headers.get("content-length", 0)) if request[1] == b"POST" else 0
        carries_more = len(body) > length or int(headers.get("content-length", 0)) > length
        if _ONLY_READS.match(start) and not carries_more and not headers.keys() & {"upgrade", "transfer-encoding"}:
            self._body_left[sender] = length - len(body)
            return None
        method, path = request[1].decode(), request[2].decode("latin-1")  # without its query, which may hold a key
        return f"{method} {headers.get('host', peer) if path.startswith('/') else ''}{path}"

    def _cut_off(self, sender: socket.socket, what: str, answers: bool) -> None:
        """An HTTP client is told that all went well, with no content. Any other gets an error if it awaits a reply."""
        self._journal.add("network", what)
        self._cut[sender] = io.BytesIO(_EMPTY_ANSWER) if answers else HeldBackError(what)
        with suppress(OSError):  # it also wakes a client that waits for the socket to become readable
            socket.socket.shutdown(sender, socket.SHUT_RDWR)


def _handled_by(handler: Callable[..., Any], real: Any) -> Callable[..., Any]:
    @wraps(real)
    @passes_through
    def handled(*args: Any, **kwargs: Any) -> Any:
        return handler(real, *args, **kwargs)

    return handled


def _named(address: Any) -> str:
    return f"{address[0]}:{address[1]}" if isinstance(address, tuple) else str(address or "")
