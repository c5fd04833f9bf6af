"""Connects to a host on a box's behalf. A name is resolved once, and only addresses that were checked are dialled."""

import base64
import socket
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from urllib.parse import SplitResult, unquote, urlsplit
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import anyio
import h11
from anyio.abc import ByteStream

from hopd.core.errors import RefusedError, UnavailableError, UsageError
from hopd.egress.addresses import PrivateAllowlist, is_public, own_addresses
from hopd.egress.http import Headers, HttpPeer
from hopd.egress.policy import IPAddress, as_address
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
    proxies: Mapping[str, str] = field(default_factory=dict)
    """The proxy's URL for each scheme, as urllib reads them from the environment."""
    resolve: Callable[[str], Awaitable[list[IPAddress]]] = resolve
    connect: Callable[[str, int], Awaitable[ByteStream]] = anyio.connect_tcp
    own_addresses: Callable[[], set[IPAddress]] = own_addresses

    def __post_init__(self) -> None:
        for scheme in ("http", "https"):
            try:
                proxy = self._proxy(scheme)
                usable = proxy is None or (proxy.scheme == "http" and proxy.hostname and proxy.port != 0)
            except ValueError:
                usable = False
            if not usable:
                name = f"{scheme.upper()}_PROXY"
                raise UsageError(f"boxes cannot use the proxy for {scheme}", f"set {name} to an http:// URL")

    def permitted(self, host: str, addresses: list[IPAddress]) -> list[IPAddress]:
        """Returns the addresses that a box may connect to. Raises RefusedError if there are some and none passes."""
        own = self.own_addresses()
        passed = [address for address in addresses if is_public(address, own) or self.allowlist.allows(host, address)]
        if addresses and not passed:
            raise RefusedError("not a public address", "the operator can allow it with --egress-allow-private")
        return passed

    async def dial(self, host: str, port: int) -> Route:
        """Connects to the host. Raises RefusedError if that is not allowed, and UnavailableError if it fails."""
        literal = as_address(host)
        resolved = [literal] if literal else await self.resolve(host)
        addresses = self.permitted(host, resolved)
        proxy = self._proxy("http" if port == 80 else "https")
        # A proxy resolves the name again, so use it only if every address of the name passed the check.
        all_passed = addresses == resolved
        is_single_label = "." not in host and ":" not in host
        if proxy and all_passed and not is_single_label and not self._bypasses(host, port):
            target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            return await self._dial_proxy(proxy, target, plain=port == 80)
        failure = "no such host"
        # IPv4 is tried first, because many hosts have an IPv6 address and no route for it.
        for address in sorted(addresses, key=lambda address: address.version)[:_MAX_ADDRESSES]:
            try:
                with anyio.fail_after(_CONNECT_TIMEOUT):
                    return Route(Peekable(await self.connect(str(address), port)))
            except OSError as error:
                failure = "no answer" if isinstance(error, TimeoutError) else "could not connect"
        raise UnavailableError(failure)

    def _proxy(self, scheme: str) -> SplitResult | None:
        url = self.proxies.get(scheme) or self.proxies.get("all")
        if not url:
            return None
        return urlsplit(url if "://" in url else f"http://{url}")

    def _bypasses(self, host: str, port: int) -> bool:
        """Returns whether NO_PROXY says to reach this host directly."""
        return bool(proxy_bypass_environment(f"{host}:{port}", self.proxies))

    async def _dial_proxy(self, proxy: SplitResult, target: str, plain: bool) -> Route:
        """Connects to the proxy. Unless the connection is for `plain` HTTP, also opens a tunnel to `target`."""
        login = f"{unquote(proxy.username or '')}:{unquote(proxy.password or '')}".encode()
        headers = [(b"proxy-authorization", b"Basic " + base64.b64encode(login))] if proxy.username else []
        try:
            with anyio.fail_after(_PROXY_TIMEOUT):
                stream = Peekable(await self.connect(proxy.hostname or "", proxy.port or 80))
                try:
                    return Route(stream, headers) if plain else await _tunnel(stream, target, headers)
                except BaseException:
                    await anyio.aclose_forcefully(stream)
                    raise
        except (OSError, h11.ProtocolError, anyio.BrokenResourceError):
            raise UnavailableError("the operator's proxy did not answer") from None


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
