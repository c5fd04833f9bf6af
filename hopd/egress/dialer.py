"""Connects to a host on a box's behalf. A name is resolved once, and only addresses that were checked are dialled."""

import base64
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from urllib.parse import SplitResult, unquote

import anyio
import h11
from anyio.abc import ByteStream
from socksio import ProtocolError as SocksError
from socksio import socks5

from hopd.core.errors import RefusedError, UnavailableError
from hopd.egress.addresses import PrivateAllowlist, is_public, own_addresses
from hopd.egress.http import Headers, HttpPeer
from hopd.egress.policy import IPAddress, as_address
from hopd.egress.proxies import SCHEMES, Proxies, Scheme
from hopd.egress.streams import Peekable

_CONNECT_TIMEOUT = 10
_MAX_ADDRESSES = 4
_PROXY_TIMEOUT = 30


async def resolve(host: str) -> list[IPAddress]:
    """Returns the addresses of a host name, or an empty list if the name is unknown."""
    try:
        entries = await anyio.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError:
        return []
    addresses = []
    for *_, socket_address in entries:
        if address := as_address(socket_address[0]):
            addresses.append(address)
    return addresses


@dataclass(frozen=True)
class Route:
    """An open connection that leads to a host, directly or through the operator's proxy."""

    stream: Peekable
    proxy_headers: Headers | None = None
    """The headers to add to each request, if the stream leads to a proxy that expects plain HTTP requests.

    It is None if the stream leads to the host itself, or is a tunnel to it.
    """


@dataclass
class Dialer:
    allowlist: PrivateAllowlist
    proxies: Proxies = field(default_factory=lambda: Proxies({}))
    resolve: Callable[[str], Awaitable[list[IPAddress]]] = resolve
    connect: Callable[[str, int], Awaitable[ByteStream]] = anyio.connect_tcp
    own_addresses: Callable[[], set[IPAddress]] = own_addresses

    def permitted(self, host: str, addresses: list[IPAddress]) -> list[IPAddress]:
        """Returns the addresses that a box may connect to. Raises RefusedError if there are some and none passes."""
        own = self.own_addresses()
        passed = [address for address in addresses if is_public(address, own) or self.allowlist.allows(host, address)]
        if addresses and not passed:
            raise RefusedError("not a public address", "the operator can allow it with --egress-allow-private")
        return passed

    async def is_private(self, host: str) -> bool:
        """Returns whether the name has addresses, and a box may connect to none of them."""
        try:
            self.permitted(host, await self.resolve(host))
        except RefusedError:
            return True
        return False

    def may_use_a_proxy(self, host: str, port: int) -> bool:
        return any(self._proxy(scheme, host, port, []) for scheme in SCHEMES)

    async def dial(self, host: str, port: int, scheme: Scheme = "https") -> Route:
        """Connects to the host. Raises RefusedError if that is not allowed, and UnavailableError if it fails.

        `scheme` is "http" for plain HTTP, and "https" for all else.
        """
        literal = as_address(host)
        resolved = [literal] if literal else await self.resolve(host)
        addresses = self.permitted(host, resolved)
        proxy = self._proxy(scheme, host, port, resolved)
        # A proxy resolves the name again, so use it only if every address of the name passed the check.
        if proxy and addresses == resolved:
            return await self._dial_proxy(proxy, host, port, scheme)
        failure = "no such host"
        # IPv4 is tried first, because many hosts have an IPv6 address and no route for it.
        for address in sorted(addresses, key=lambda address: address.version)[:_MAX_ADDRESSES]:
            try:
                with anyio.fail_after(_CONNECT_TIMEOUT):
                    return Route(Peekable(await self.connect(str(address), port)))
            except OSError as error:
                failure = "no answer" if isinstance(error, TimeoutError) else "could not connect"
        raise UnavailableError(failure)

    def _proxy(self, scheme: Scheme, host: str, port: int, addresses: list[IPAddress]) -> SplitResult | None:
        """To a proxy, a short name or a loopback address would mean another host than it does here."""
        literal = as_address(host)
        is_local = literal.is_loopback if literal else "." not in host
        return None if is_local else self.proxies.choose(scheme, host, port, addresses)

    async def _dial_proxy(self, proxy: SplitResult, host: str, port: int, scheme: Scheme) -> Route:
        """Connects to the proxy. Unless that takes plain HTTP requests itself, also opens a tunnel to the host."""
        user = unquote(proxy.username or "").encode()
        password = unquote(proxy.password or "").encode()
        headers = [(b"proxy-authorization", b"Basic " + base64.b64encode(user + b":" + password))] if user else []
        try:
            with anyio.fail_after(_PROXY_TIMEOUT):
                stream = Peekable(await self.connect(proxy.hostname or "", proxy.port or 0))
                try:
                    if proxy.scheme == "socks5":
                        return await _socks_tunnel(stream, host, port, user, password)
                    if scheme == "http":
                        return Route(stream, headers)
                    return await _tunnel(stream, f"[{host}]:{port}" if ":" in host else f"{host}:{port}", headers)
                except BaseException:
                    await anyio.aclose_forcefully(stream)
                    raise
        except (OSError, h11.ProtocolError, SocksError, anyio.BrokenResourceError, anyio.EndOfStream):
            raise UnavailableError("the operator's proxy did not answer") from None


async def _socks_tunnel(stream: Peekable, host: str, port: int, user: bytes, password: bytes) -> Route:
    """Asks the SOCKS5 proxy at the other end of the stream for a connection to the host."""
    method = socks5.SOCKS5AuthMethod.USERNAME_PASSWORD if user else socks5.SOCKS5AuthMethod.NO_AUTH_REQUIRED
    await stream.send(socks5.SOCKS5AuthMethodsRequest([method]).dumps())
    is_let_in = socks5.SOCKS5AuthReply.loads(await _read_exactly(stream, 2)).method == method
    if is_let_in and user:
        await stream.send(socks5.SOCKS5UsernamePasswordRequest(user, password).dumps())
        is_let_in = socks5.SOCKS5UsernamePasswordReply.loads(await _read_exactly(stream, 2)).success
    if not is_let_in:
        raise UnavailableError("the operator's proxy refused the daemon's login")
    await stream.send(socks5.SOCKS5CommandRequest.from_address(socks5.SOCKS5Command.CONNECT, (host, port)).dumps())
    # The host's own first bytes may follow at once, so no more is read than the reply, whose length its start gives.
    start = await _read_exactly(stream, 5)
    address_left: dict[bytes, int] = {socks5.SOCKS5AType.IPV4_ADDRESS: 3, socks5.SOCKS5AType.IPV6_ADDRESS: 15}
    await _read_exactly(stream, address_left.get(start[3:4], start[4]) + 2)
    if start[1:2] != socks5.SOCKS5ReplyCode.SUCCEEDED:
        raise UnavailableError(f"the operator's proxy answered with the SOCKS error {start[1]}")
    return Route(stream)


async def _read_exactly(stream: Peekable, size: int) -> bytes:
    while len(stream.ahead) < size:
        if not await stream.peek_more():
            raise anyio.EndOfStream
    data, stream.ahead = stream.ahead[:size], stream.ahead[size:]
    return data


async def _tunnel(stream: Peekable, target: str, headers: Headers) -> Route:
    """Asks the proxy at the other end of the stream for a CONNECT tunnel to `target`."""
    proxy = HttpPeer(stream, h11.CLIENT)
    await proxy.send(h11.Request(method="CONNECT", target=target, headers=[(b"host", target.encode()), *headers]))
    await proxy.send(h11.EndOfMessage())
    reply = await proxy.next_event()
    if not isinstance(reply, h11.Response) or reply.status_code // 100 != 2:
        raise UnavailableError(f"the operator's proxy answered {getattr(reply, 'status_code', 'nothing')}")
    proxy.return_unread_data()
    return Route(stream)
