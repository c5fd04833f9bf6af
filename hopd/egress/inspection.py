"""Passes HTTP on one request at a time, so that each can be checked, and given its secrets."""

import base64
import binascii
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import quote, unquote_to_bytes, urlsplit

import h11

from box_guest.protocol import REGISTRY_USER
from hopd.core.concurrency import task_group
from hopd.core.errors import RefusedError
from hopd.egress.git_requests import Pushable, kind_of, read_push, without_new_logins
from hopd.egress.http import Headers, HttpPeer, HttpServer
from hopd.egress.policy import normal_host
from hopd.egress.streams import Peekable, speaks_first, splice

Swaps = Mapping[bytes, bytes]
"""Maps each placeholder to its secret."""
QuerySwaps = Mapping[tuple[bytes, bytes], bytes]
"""Maps a URL parameter's name, and the placeholder that is its whole value, to the secret."""

_MAX_LFS_REPLY = 16 * 1024 * 1024
_SHORTEST_SCRUBBED_SECRET = 8
_GIT_USER = b"x-access-token"
"""The user name to send with a token. GitHub wants this one, and most other forges take any."""
_OTHER_GIT_USERS = {"bitbucket.org": b"x-token-auth"}


async def _any_of_hopds(_placeholder: bytes) -> Pushable:
    return Pushable()


@dataclass(frozen=True)
class Inspection:
    """Relays the HTTP requests of one connection, all of which must be for `host`."""

    host: str
    swaps: Callable[[], Swaps] = dict
    """Returns the host's secrets. It is called for each request, so that removing a secret takes effect at once."""
    git_swaps: Callable[[], Swaps] = dict
    """Returns the secrets that only git's and LFS's requests get."""
    query_swaps: Callable[[], QuerySwaps] = dict
    """Returns the secrets that go in a parameter of the URL."""
    pushable: Callable[[bytes], Awaitable[Pushable]] = _any_of_hopds
    """Returns the branches that may be moved with the git-only secret that has this placeholder."""
    proxy_headers: Headers | None = None
    """The headers to add to each request if the server is the operator's proxy, or else None."""
    port: int = 80
    """The port that such a proxy is to connect to."""

    async def run(self, box: Peekable, server: Peekable) -> None:
        downstream = HttpServer(box)
        upstream = HttpPeer(server, h11.CLIENT)
        # If the server sends anything between requests, it is closing an idle connection.
        while downstream.next_exchange() and upstream.next_exchange() and await speaks_first(box, server):
            request = await downstream.next_request()
            if request is None:
                return
            if await self._exchange(request, downstream, upstream):
                downstream.return_unread_data()
                upstream.return_unread_data()
                await splice(box, server)
                return

    async def _exchange(self, request: h11.Request, downstream: HttpServer, upstream: HttpPeer) -> bool:
        """Relays one request and its reply. Returns whether the connection has switched to another protocol."""
        swaps = self.swaps()
        git_swaps = self.git_swaps()
        kind = kind_of(request) if swaps or git_swaps else None
        headers = self._checked(request, swaps)
        box_authorization = dict(request.headers).get(b"authorization")
        body_start = b""

        git_login = _git_login(box_authorization, git_swaps, self.host) if kind else None
        if git_login:
            placeholder, login = git_login
            headers = [*_without(headers, b"authorization", b"expect"), (b"Authorization", _basic(login))]
            # If the reply repeats the password or the whole header, the box gets the placeholder's form of it.
            password = login.partition(b":")[2]
            swaps = {**swaps, placeholder: password}
            box_authorization = _basic(b"%s:%s" % (_GIT_USER, placeholder))
            if kind == "push":
                body_start = await _check_push(request, downstream, await self.pushable(placeholder))
                if body_start == b"":
                    return False
        if kind == "lfs batch":
            headers = _without(headers, b"accept-encoding")

        query_swaps = {key: quote(secret, safe="").encode() for key, secret in self.query_swaps().items()}
        reply_swaps = _swaps_for_reply(headers, box_authorization, swaps, query_swaps)
        target = _swap_in_query(request.target, query_swaps)
        if self.proxy_headers is not None:
            target = b"http://" + self._host_in_url + target
        await upstream.send(h11.Request(method=request.method, target=target, headers=headers))
        if body_start:
            await upstream.send(h11.Data(data=body_start))

        def scrub(body: bytes) -> bytes:
            # An LFS server may answer with the very header that it was sent, for the client to send again.
            body = _replace(body, reply_swaps)
            return without_new_logins(body, self.host, box_authorization) if git_login and box_authorization else body

        async with task_group() as group:
            group.start_soon(_pass_body, downstream, upstream)
            switched = await _pass_reply(upstream, downstream, reply_swaps, scrub if kind == "lfs batch" else None)
            group.cancel_scope.cancel()
        return switched

    @property
    def _host_in_url(self) -> bytes:
        name = f"[{self.host}]" if ":" in self.host else self.host
        return (name if self.port == 80 else f"{name}:{self.port}").encode()

    def _checked(self, request: h11.Request, swaps: Swaps) -> Headers:
        """Checks the request, and returns its headers with their secrets.

        The Host header must match, since one address can serve many sites.
        """
        host_header = dict(request.headers).get(b"host")
        if host_header is not None and not self._is_our_host(host_header):
            raise RefusedError(f"a request named another host, {host_header.decode(errors='replace')[:100]}")
        if not request.target.startswith((b"/", b"*")) or request.method in (b"CONNECT", b"TRACE"):
            raise RefusedError("a request was for a proxy, or would have been echoed")
        headers = [(name, _swap(value, swaps)) for name, value in request.headers.raw_items()]
        if host_header is None:
            headers.append((b"Host", self._host_in_url))
        return headers + (self.proxy_headers or [])

    def _is_our_host(self, host_header: bytes) -> bool:
        try:
            parts = urlsplit(f"//{host_header.decode('ascii')}")
            is_only_host_and_port = parts.netloc == host_header.decode() and parts.username is None and parts.port != 0
            return is_only_host_and_port and normal_host(parts.hostname or "") == self.host
        except ValueError:
            return False


def _swaps_for_reply(
    sent_headers: Headers, box_authorization: bytes | None, swaps: Swaps, query_swaps: QuerySwaps
) -> Swaps:
    """Returns the replacements that turn a request's secrets back into placeholders, should the reply repeat them."""
    reply_swaps = {}
    sent_authorization = next((value for name, value in sent_headers if name.lower() == b"authorization"), None)
    if sent_authorization and box_authorization and sent_authorization != box_authorization:
        reply_swaps[sent_authorization] = box_authorization
    for placeholder, secret in swaps.items():
        if len(secret) >= _SHORTEST_SCRUBBED_SECRET:
            reply_swaps[secret] = placeholder
    for (_, placeholder), secret in query_swaps.items():
        if len(secret) >= _SHORTEST_SCRUBBED_SECRET:
            reply_swaps[secret] = placeholder
    return reply_swaps


def _git_login(authorization: bytes | None, git_swaps: Swaps, host: str) -> tuple[bytes, bytes] | None:
    """Picks the git-only secret for a request, and returns its placeholder and the USER:PASSWORD to send.

    A request gets a secret if its Authorization header has that secret's placeholder, or if it has no such header.
    """
    for placeholder, secret in git_swaps.items():
        if authorization is None or _has_placeholder(authorization, placeholder):
            login = secret if b":" in secret else b"%s:%s" % (_OTHER_GIT_USERS.get(host, _GIT_USER), secret)
            return placeholder, login
    return None


def _has_placeholder(header_value: bytes, placeholder: bytes) -> bool:
    """Returns whether the placeholder is in the value, as it is or inside a Basic login."""
    return _swap(header_value, {placeholder: b""}) != header_value


async def _check_push(request: h11.Request, downstream: HttpServer, pushable: Pushable) -> bytes:
    """Checks a push's ref updates. Returns the part of the body that it read, or b"" if it has sent a refusal."""
    body = downstream.body()
    try:
        push = await read_push(request, body, pushable)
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
    """Makes the replacements in a header's value. A Basic login is decoded first, and encoded again afterwards."""
    scheme, _, encoded = value.partition(b" ")
    if swaps and scheme.lower() == b"basic":
        with suppress(binascii.Error):
            login = base64.b64decode(encoded.strip(), validate=True)
            swapped = _replace(login, swaps)
            if swapped != login:
                user, _, secret = swapped.partition(b":")
                if user in (REGISTRY_USER.encode(), _GIT_USER, *_OTHER_GIT_USERS.values()) and b":" in secret:
                    swapped = secret  # The secret is a whole USER:PASSWORD, so it replaces the user's name too.
                return scheme + b" " + base64.b64encode(swapped)
    return _replace(value, swaps)


def _swap_in_query(target: bytes, swaps: QuerySwaps) -> bytes:
    path, mark, query = target.partition(b"?")
    parameters = []
    for parameter in query.split(b"&"):
        name, equals, value = parameter.partition(b"=")
        parameters.append(name + equals + swaps.get((unquote_to_bytes(name), value), value))
    return path + mark + b"&".join(parameters)


def _replace(data: bytes, swaps: Swaps) -> bytes:
    for old, new in swaps.items():
        data = data.replace(old, new)
    return data


async def _pass_body(source: HttpPeer, target: HttpPeer) -> None:
    while isinstance(event := await source.next_event(), h11.Data):
        await target.send(event)
    await target.send(h11.EndOfMessage())


async def _pass_reply(
    upstream: HttpPeer, downstream: HttpServer, reply_swaps: Swaps, scrub: Callable[[bytes], bytes] | None
) -> bool:
    """Relays one reply. Returns whether the connection has switched to another protocol, such as WebSocket."""
    while isinstance(reply := await upstream.next_event(), h11.InformationalResponse | h11.Response):
        headers = [(name, _swap(value, reply_swaps)) for name, value in reply.headers.raw_items()]
        if reply.http_version < b"1.1":
            # The box is sent HTTP/1.1, in which it would take the connection to be open for its next request.
            headers = [*_without(headers, b"connection", b"keep-alive"), (b"Connection", b"close")]
        if scrub and isinstance(reply, h11.Response):
            body = scrub(await _whole_body(upstream))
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
