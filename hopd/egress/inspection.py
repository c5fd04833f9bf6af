"""Passes HTTP on one request at a time, so that each can be checked, and given its secrets."""

import base64
import binascii
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import quote, unquote_to_bytes, urlsplit

import h11

from box_guest.protocol import REGISTRY_USER
from hopd.core.concurrency import task_group
from hopd.core.errors import RefusedError
from hopd.egress.git_requests import kind_of, read_push
from hopd.egress.http import Headers, HttpPeer, HttpServer
from hopd.egress.policy import normal_host
from hopd.egress.streams import Peekable, speaks_first, splice

Swaps = Mapping[bytes, bytes]
"""From each placeholder to its secret."""
QuerySwaps = Mapping[tuple[bytes, bytes], bytes]
"""From a URL's parameter, and the placeholder that is its whole value, to the secret."""

_MAX_LFS_REPLY = 16 * 1024 * 1024
_GIT_USER = b"x-access-token"
"""GitHub wants this name with a token. Other forges take any."""


@dataclass(frozen=True)
class Inspection:
    host: str
    swaps: Callable[[], Swaps] = dict
    """Called for each request, so that removing a secret takes effect at once."""
    git_swaps: Callable[[], Swaps] = dict
    """The secrets that only git's and LFS's requests get."""
    query_swaps: Callable[[], QuerySwaps] = dict
    proxy_headers: Headers | None = None

    async def run(self, box: Peekable, server: Peekable) -> None:
        downstream, upstream = HttpServer(box), HttpPeer(server, h11.CLIENT)
        # If the server sends anything between requests, it is closing an idle connection.
        while downstream.next_exchange() and upstream.next_exchange() and await speaks_first(box, server):
            if (request := await downstream.next_request()) is None:
                return
            if await self._exchange(request, downstream, upstream):
                downstream.return_unread_data()
                upstream.return_unread_data()
                await splice(box, server)
                return

    async def _exchange(self, request: h11.Request, downstream: HttpServer, upstream: HttpPeer) -> bool:
        """Returns whether the connection has switched to another protocol."""
        swaps, git_swaps, body_start = self.swaps(), self.git_swaps(), b""
        kind = kind_of(request) if swaps or git_swaps else None
        headers, offered = self._checked(request, swaps), dict(request.headers).get(b"authorization")
        if kind and (login := _git_login(offered, git_swaps)):
            headers = [*_without(headers, b"authorization", b"expect"), (b"Authorization", _basic(login[1]))]
            swaps, offered = {**swaps, login[0]: login[1].partition(b":")[2]}, _basic(b"%s:%s" % (_GIT_USER, login[0]))
            if kind == "push" and (body_start := await _check_push(request, downstream)) == b"":
                return False
        if kind == "lfs batch":
            headers = _without(headers, b"accept-encoding")
        sent = next((value for name, value in headers if name.lower() == b"authorization"), None)
        backwards = {sent: offered} if sent and offered and sent != offered else {}
        backwards |= {secret: placeholder for placeholder, secret in swaps.items() if len(secret) >= 8}
        in_queries = {key: quote(secret, safe="").encode() for key, secret in self.query_swaps().items()}
        backwards |= {secret: placeholder for (_, placeholder), secret in in_queries.items() if len(secret) >= 8}
        target = _swap_in_query(request.target, in_queries)
        target = target if self.proxy_headers is None else b"http://" + self._own_name + target
        await upstream.send(h11.Request(method=request.method, target=target, headers=headers))
        if body_start:
            await upstream.send(h11.Data(data=body_start))
        async with task_group() as group:
            group.start_soon(_pass_body, downstream, upstream)
            switched = await _pass_reply(upstream, downstream, backwards, scrub_body=kind == "lfs batch")
            group.cancel_scope.cancel()
        return switched

    @property
    def _own_name(self) -> bytes:
        return b"[%s]" % self.host.encode() if ":" in self.host else self.host.encode()

    def _checked(self, request: h11.Request, swaps: Swaps) -> Headers:
        """Checks the request, and returns its headers with their secrets.

        The Host header must match, since one address can serve many sites.
        """
        named = dict(request.headers).get(b"host")
        if named is not None and not self._is_our_host(named):
            raise RefusedError(f"a request named another host, {named.decode(errors='replace')[:100]}")
        if not request.target.startswith((b"/", b"*")) or request.method in (b"CONNECT", b"TRACE"):
            raise RefusedError("a request was for a proxy, or would have been echoed")
        headers = [(name, _swap(value, swaps)) for name, value in request.headers.raw_items()]
        return headers + [(b"Host", self._own_name)] * (named is None) + (self.proxy_headers or [])

    def _is_our_host(self, named: bytes) -> bool:
        try:
            parts = urlsplit(f"//{named.decode('ascii')}")
            plain = parts.netloc == named.decode() and parts.username is None and parts.port != 0
            return plain and normal_host(parts.hostname or "") == self.host
        except ValueError:
            return False


def _git_login(offered: bytes | None, git_swaps: Swaps) -> tuple[bytes, bytes] | None:
    """The placeholder and the USER:PASSWORD for a request that has that placeholder, or no login of its own."""
    for placeholder, secret in git_swaps.items():
        if offered is None or _swap(offered, {placeholder: b""}) != offered:
            return placeholder, secret if b":" in secret else b"%s:%s" % (_GIT_USER, secret)
    return None


async def _check_push(request: h11.Request, downstream: HttpServer) -> bytes:
    """Returns what it has read of the body, or nothing if it has refused the push."""
    body = downstream.body()
    try:
        push = await read_push(request, body)
        if push.refusal:
            async for _ in body:
                pass
    except ValueError as error:
        raise RefusedError(f"a push could not be checked: {error}") from None
    finally:
        await body.aclose()
    if not push.refusal:
        return push.start
    await downstream.reply(200, [(b"content-type", b"application/x-git-receive-pack-result")], push.report())
    return b""


def _basic(login: bytes) -> bytes:
    return b"Basic " + base64.b64encode(login)


def _without(headers: Headers, *names: bytes) -> Headers:
    return [header for header in headers if header[0].lower() not in names]


def _swap(value: bytes, swaps: Swaps) -> bytes:
    scheme, _, encoded = value.partition(b" ")
    if swaps and scheme.lower() == b"basic":
        with suppress(binascii.Error):
            login = base64.b64decode(encoded.strip(), validate=True)
            if (swapped := _replace(login, swaps)) != login:
                user, _, secret = swapped.partition(b":")
                swapped = secret if user == REGISTRY_USER.encode() and b":" in secret else swapped
                return scheme + b" " + base64.b64encode(swapped)
    return _replace(value, swaps)


def _swap_in_query(target: bytes, swaps: QuerySwaps) -> bytes:
    path, mark, query = target.partition(b"?")
    pairs = (pair.partition(b"=") for pair in query.split(b"&"))
    return path + mark + b"&".join(key + sign + swaps.get((unquote_to_bytes(key), it), it) for key, sign, it in pairs)


def _replace(data: bytes, swaps: Swaps) -> bytes:
    for old, new in swaps.items():
        data = data.replace(old, new)
    return data


async def _pass_body(source: HttpPeer, target: HttpPeer) -> None:
    while isinstance(event := await source.next_event(), h11.Data):
        await target.send(event)
    await target.send(h11.EndOfMessage())


async def _pass_reply(upstream: HttpPeer, downstream: HttpServer, backwards: Swaps, *, scrub_body: bool) -> bool:
    """Returns whether the connection has switched to another protocol, such as WebSocket."""
    while isinstance(reply := await upstream.next_event(), h11.InformationalResponse | h11.Response):
        headers = [(name, _swap(value, backwards)) for name, value in reply.headers.raw_items()]
        if scrub_body and isinstance(reply, h11.Response):
            # An LFS server may answer with the very header that it was sent, for the client to send again.
            body = _replace(await _whole_body(upstream), backwards)
            await downstream.reply(reply.status_code, _without(headers, b"content-length", b"transfer-encoding"), body)
            break
        await downstream.send(type(reply)(status_code=reply.status_code, reason=reply.reason, headers=headers))
        if reply.status_code == 101:
            return True
        if isinstance(reply, h11.Response):
            await _pass_body(upstream, downstream)
            break
    return False


async def _whole_body(source: HttpPeer) -> bytes:
    body = bytearray()
    while isinstance(event := await source.next_event(), h11.Data):
        body += event.data
        if len(body) > _MAX_LFS_REPLY:
            raise RefusedError("the reply to an LFS request was over 16 MiB")
    return bytes(body)
