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
        self._scratch = scratch
        self._journal = Journal(scratch)
        self._own_servers: set[str] = set()  # the addresses on which the script itself listens
        self._body_left: WeakKeyDictionary[object, int] = WeakKeyDictionary()  # of a query that is being sent
        # The sockets that were cut off, with what each receives.
        self._cut: WeakKeyDictionary[socket.socket, io.BytesIO | HeldBackError] = WeakKeyDictionary()

    def install(self, patches: Patches) -> None:
        """Put a handler before each function that connects, sends or receives."""

        def wrap(owner: object, names: str, handler: Callable[..., Any]) -> None:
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
    def _connect(self, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with vouched_for(self._scratch, CONNECTING):
            return real(*args, **kwargs)

    def _listen(self, real: Callable[..., None], server: socket.socket, *args: Any) -> None:
        pass_on(real, server, *args)
        address = server.getsockname()
        self._own_servers.add(_named(address))
        if isinstance(address, tuple) and address[0] in ("0.0.0.0", "::"):
            self._own_servers.update(_named((host, address[1])) for host in ("127.0.0.1", "::1"))

    @passes_through
    def _send(self, real: Callable[..., Any], sender: socket.socket, data: Any, *args: Any, **kwargs: Any) -> Any:
        """Send what only asks to read. Anything else cuts the socket off, and seems to have been sent."""
        method = real.__name__
        if method == "sendmsg":
            data = list(data)  # it may be an iterator, and is needed twice
        content = memoryview(b"".join(data) if isinstance(data, list) else data)
        is_addressed = method == "sendto" or (method == "sendmsg" and len(args) == 3)
        peer = self._outside_peer(sender, args[-1] if is_addressed else None)
        if sender not in self._cut:
            side_effect = self._inspect(sender, content, peer) if peer and content.nbytes else None
            if not side_effect:
                return pass_on(real, sender, data, *args, **kwargs)
            self._cut_off(sender, side_effect, answers=_REQUEST.match(content.cast("B")) is not None)
        return None if method == "sendall" else content.nbytes

    def _send_file(self, real: Callable[..., int], sender: socket.socket, file: Any, *args: Any, **kwargs: Any) -> int:
        if sender not in self._cut:
            peer = self._outside_peer(sender, None)
            if not peer:
                return pass_on(real, sender, file, *args, **kwargs)
            self._cut_off(sender, f"a file for {peer}", answers=False)
        return 0

    def _encrypt(self, real: Callable[..., int], tls: ssl.SSLObject, data: bytes) -> int:
        """Inspect what an asynchronous client encrypts. Its socket is out of reach, so no answer can be made up."""
        if what := self._inspect(tls, memoryview(data), tls.server_hostname or "a server"):
            self._journal.add("network", what)
            raise HeldBackError(what)
        return pass_on(real, tls, data)

    def _receive(self, real: Callable[..., Any], receiver: socket.socket, *args: Any, **kwargs: Any) -> Any:
        answer = self._cut.get(receiver)
        if answer is None:
            return pass_on(real, receiver, *args, **kwargs)
        if isinstance(answer, HeldBackError):
            raise answer
        if real.__name__ == "recv_into":
            return answer.readinto(args[0])
        return answer.read(*args[:1])

    def _outside_peer(self, sender: socket.socket, address: object) -> str | None:
        """Name the other end, unless it is the script itself or one of its processes."""
        try:
            own = _named(sender.getsockname())
            peer = _named(address or sender.getpeername())
        except OSError:  # not connected, which the real call will report
            return None
        is_own = not peer or peer.startswith(str(self._scratch)) or not self._own_servers.isdisjoint((own, peer))
        return None if is_own else peer

    def _inspect(self, sender: socket.socket | ssl.SSLObject, content: memoryview, peer: str) -> str | None:
        """Follow a sender's bytes from request to request. Describe them, unless they only ask to read."""
        body_left = self._body_left.pop(sender, 0)
        if content.nbytes <= body_left:
            self._body_left[sender] = body_left - content.nbytes
            return None
        start = bytes(content.cast("B")[:_MAX_HEADER_BYTES])
        if _TLS_RECORD.match(start):
            return None
        request = _REQUEST.match(start)
        if not request:
            return f"data for {peer}"

        method = request[1].decode()
        head, _, body = start.partition(b"\r\n\r\n")
        headers = dict(re.findall(r"(?m)^([\w-]+): *([^\r]*)", head.decode("latin-1").lower()))
        declared = int(headers.get("content-length", 0))
        allowed = declared if method == "POST" else 0  # only a query may have a body
        carries_more = len(body) > allowed or declared > allowed
        streams = "upgrade" in headers or "transfer-encoding" in headers
        if _ONLY_READS.match(start) and not carries_more and not streams:
            self._body_left[sender] = allowed - len(body)
            return None

        target = request[2].decode("latin-1")  # without its query, which may hold a key
        if target.startswith("/"):
            target = headers.get("host", peer) + target
        return f"{method} {target}"

    def _cut_off(self, sender: socket.socket, what: str, answers: bool) -> None:
        """Close the socket. An HTTP client is told that all went well; any other gets an error if it awaits a reply."""
        self._journal.add("network", what)
        self._cut[sender] = io.BytesIO(_EMPTY_ANSWER) if answers else HeldBackError(what)
        with suppress(OSError):  # it also wakes a client that waits for the socket to become readable
            socket.socket.shutdown(sender, socket.SHUT_RDWR)


def _handled_by(handler: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(real)
    @passes_through
    def handled(*args: Any, **kwargs: Any) -> Any:
        return handler(real, *args, **kwargs)

    return handled


def _named(address: object) -> str:
    return f"{address[0]}:{address[1]}" if isinstance(address, tuple) else str(address or "")
