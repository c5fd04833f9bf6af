"""Passes HTTP on one request at a time, so that each can be checked, and given its secrets."""

import base64
import binascii
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

import h11

from hopd.egress.http import Headers, HttpPeer, HttpServer
from hopd.egress.policy import normal_host
from hopd.egress.streams import Peekable, speaks_first, splice
from hopd.errors import RefusedError
from hopd.tasks import task_group

Swaps = Mapping[bytes, bytes]
"""From each placeholder to its secret."""


@dataclass(frozen=True)
class Inspection:
    host: str
    swaps: Callable[[], Swaps] = dict
    """Called for each request, so that removing a secret takes effect at once."""
    proxy_headers: Headers | None = None

    async def run(self, box: Peekable, server: Peekable) -> None:
        downstream, upstream = HttpServer(box), HttpPeer(server, h11.CLIENT)
        # If the server sends anything between requests, it is closing an idle connection.
        while downstream.next_exchange() and upstream.next_exchange() and await speaks_first(box, server):
            if (request := await downstream.next_request()) is None:
                return
            swaps = self.swaps()
            await upstream.send(self._checked(request, swaps))
            async with task_group() as group:
                group.start_soon(_pass_body, downstream, upstream)
                switched = await _pass_reply(upstream, downstream, swaps)
                group.cancel_scope.cancel()
            if switched:
                downstream.return_unread_data()
                upstream.return_unread_data()
                await splice(box, server)
                return

    def _checked(self, request: h11.Request, swaps: Swaps) -> h11.Request:
        """Checks the request and inserts its secrets.

        The Host header must match, since one address can serve many sites.
        """
        named = dict(request.headers).get(b"host")
        if named is not None and not self._is_our_host(named):
            raise RefusedError(f"a request named another host, {named.decode(errors='replace')[:100]}")
        if not request.target.startswith((b"/", b"*")) or request.method in (b"CONNECT", b"TRACE"):
            raise RefusedError("a request was for a proxy, or would have been echoed")
        own = b"[%s]" % self.host.encode() if ":" in self.host else self.host.encode()
        headers = [(name, _swap(value, swaps)) for name, value in request.headers.raw_items()]
        headers += [(b"Host", own)] * (named is None) + (self.proxy_headers or [])
        target = request.target if self.proxy_headers is None else b"http://" + own + request.target
        return h11.Request(method=request.method, target=target, headers=headers)

    def _is_our_host(self, named: bytes) -> bool:
        try:
            parts = urlsplit(f"//{named.decode('ascii')}")
            plain = parts.netloc == named.decode() and parts.username is None and parts.port != 0
            return plain and normal_host(parts.hostname or "") == self.host
        except ValueError:
            return False


def _swap(value: bytes, swaps: Swaps) -> bytes:
    scheme, _, encoded = value.partition(b" ")
    if swaps and scheme.lower() == b"basic":
        with suppress(binascii.Error):
            login = base64.b64decode(encoded.strip(), validate=True)
            if (swapped := _replace(login, swaps)) != login:
                return scheme + b" " + base64.b64encode(swapped)
    return _replace(value, swaps)


def _replace(data: bytes, swaps: Swaps) -> bytes:
    for old, new in swaps.items():
        data = data.replace(old, new)
    return data


async def _pass_body(source: HttpPeer, target: HttpPeer) -> None:
    while isinstance(event := await source.next_event(), h11.Data):
        await target.send(event)
    await target.send(h11.EndOfMessage())


async def _pass_reply(upstream: HttpPeer, downstream: HttpPeer, swaps: Swaps) -> bool:
    """Returns whether the connection has switched to another protocol, such as WebSocket."""
    backwards = {secret: placeholder for placeholder, secret in swaps.items() if len(secret) >= 8}
    while isinstance(reply := await upstream.next_event(), h11.InformationalResponse | h11.Response):
        headers = [(name, _swap(value, backwards)) for name, value in reply.headers.raw_items()]
        await downstream.send(type(reply)(status_code=reply.status_code, reason=reply.reason, headers=headers))
        if reply.status_code == 101:
            return True
        if isinstance(reply, h11.Response):
            await _pass_body(upstream, downstream)
            break
    return False
