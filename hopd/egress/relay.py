"""Carries a box's TCP connections to the hosts that its policy admits."""

import ssl
from contextlib import suppress
from functools import partial
from typing import Protocol

import anyio
import h11
from anyio.streams.tls import TLSStream

from box_guest.protocol.requests import RecordKind
from box_guest.protocol.streams import Stream
from hopd.core.concurrency import until
from hopd.core.errors import RefusedError, UnavailableError
from hopd.egress import sniffing
from hopd.egress.authority import Authority
from hopd.egress.dialer import Dialer, Route
from hopd.egress.git_requests import Pushable
from hopd.egress.inspection import Inspection, QuerySwaps, Swaps
from hopd.egress.lookups import host_of, look_up
from hopd.egress.policy import Policy, as_address, normal_host
from hopd.egress.proxies import Scheme
from hopd.egress.streams import BoxStream, Peekable, speaks_first, splice
from hopd.egress.tls import client_context

_MAX_SNIFF_READS = 32
_WEB_PORTS = (80, 443)
_TLS_PORT = 443
_DNS_PORT = 53
_SPEAKS_WITHIN = 1
"""A client that is silent for this many seconds is taken to wait for its server, as SMTP's does."""
_TLS_SHUTDOWN_TIMEOUT = 1
_HANDSHAKE_TIMEOUT = 60
# How long data that a box has already sent may take to be delivered after the box closes the stream.
_LINGER_TIMEOUT = 30


class RelayClient(Protocol):
    """What the relay needs from the fleet, for the box that is connecting."""

    async def admit(self, host: str) -> Policy:
        """Returns the policy that admits the host, perhaps after asking the owner. Raises RefusedError otherwise."""

    async def revoked(self, host: str, admitted_by: Policy) -> None:
        """Returns when a change of policy means that the connection must end."""

    async def record(self, host: str, port: int, failure: RefusedError | UnavailableError | None) -> None:
        """Records that the box has contacted the host, or why it could not."""

    def swaps(self, host: str, *, git_only: bool = False, port: int = 443) -> Swaps: ...

    def query_swaps(self, host: str) -> QuerySwaps: ...

    async def pushable(self, placeholder: bytes) -> Pushable:
        """Returns the branches that the box may move with the git-only secret that has this placeholder."""

    async def may_have_to_ask(self) -> bool:
        """Returns whether `admit` might wait for the owner's answer."""


class Relay:
    def __init__(self, dialer: Dialer, authority: Authority, extra_authorities: str = "") -> None:
        self._dialer = dialer
        self._authority = authority
        self._client_tls = client_context(extra_authorities)
        self._client_tls.set_alpn_protocols(["http/1.1"])

    async def look_up(self, name: str, kind: RecordKind, client: RelayClient) -> list[bytes] | None:
        """Looks up DNS records for a box. Returns None if the name is refused or does not exist.

        A query can leak data, so the policy must admit its host, as for a connection.
        """
        try:
            host = host_of(name)
            await client.admit(host)
        except RefusedError:
            return None
        await client.record(host, _DNS_PORT, None)
        return await look_up(name, kind, self._dialer.is_private)

    async def serve(
        self, stream: Stream, requested_host: str, port: int, client: RelayClient, confirm: bool = False
    ) -> None:
        """Connects a box's stream to a host, and relays it. Raises a HopdError if the connection should be reset.

        With `confirm`, the box waits for a message before it lets its client connect, and refuses it if none comes.
        """
        try:
            host = normal_host(requested_host)
        except ValueError as error:
            raise RefusedError(str(error)) from None
        try:
            await self._connect(stream, host, port, client, confirm)
        except (RefusedError, UnavailableError) as error:
            await client.record(host, port, error)
            raise
        except (OSError, h11.ProtocolError, anyio.BrokenResourceError, anyio.EndOfStream):
            raise UnavailableError("the connection broke") from None

    async def _connect(self, stream: Stream, host: str, port: int, client: RelayClient, confirm: bool) -> None:
        if literal := as_address(host):  # Refuse a private address now, rather than ask the owner about it first.
            self._dialer.permitted(host, [literal])
        if confirm and await client.may_have_to_ask():
            # Confirm at once, because the program in the box would give up connecting before the owner answered.
            await stream.send({})
            confirm = False
        policy = None
        async with until(stream.closed.wait):
            # The host is not resolved until it is admitted, since a DNS query can leak data too.
            policy = await client.admit(host)
        if policy is None:
            return

        async def abandoned() -> None:
            await stream.closed.wait()
            await anyio.sleep(_LINGER_TIMEOUT)

        async with until(partial(client.revoked, host, policy)):
            async with until(abandoned):
                box = Peekable(BoxStream(stream))
                scheme: Scheme = "https"
                if port != _TLS_PORT and self._dialer.may_use_a_proxy(host, port):
                    # Which proxy to use, and how, depends on what the box is about to say.
                    if confirm:
                        await stream.send({})
                        confirm = False
                    scheme = await _scheme_of(box, port)
                route = await self._dialer.dial(host, port, scheme)
                try:
                    await client.record(host, port, None)
                    if confirm:
                        await stream.send({})
                    await self._forward(box, route, host, port, policy, client)
                finally:
                    await anyio.aclose_forcefully(route.stream)
            return
        raise RefusedError("cut off by a change of policy")

    async def _forward(
        self, box: Peekable, route: Route, host: str, port: int, policy: Policy, client: RelayClient
    ) -> None:
        """Relays an open connection, looking inside it only as far as the policy and the host's secrets require."""
        server = route.stream
        restricted = policy.mode != "open"
        if route.proxy_headers is not None:
            return await Inspection(host, proxy_headers=route.proxy_headers, port=port).run(box, server)
        has_secrets = client.swaps(host) or client.swaps(host, git_only=True, port=port)
        if not restricted and not has_secrets:
            return await splice(box, server)
        opening = await _sniff_protocol(box, server, port)
        if opening.protocol == "tls":
            if restricted and not _sni_matches(opening.server_name, host):
                raise RefusedError(
                    f"the box's TLS handshake named another host, {(opening.server_name or 'none')[:100]}"
                )
            if has_secrets:
                return await self._intercept_tls(box, server, host, port, client)
        elif restricted and opening.protocol == "http":
            return await Inspection(host).run(box, server)
        elif restricted and opening.protocol == "other" and port in _WEB_PORTS and box.ahead:
            raise RefusedError("the box spoke neither TLS nor HTTP on a web port")
        return await splice(box, server)

    async def _intercept_tls(self, box: Peekable, server: Peekable, host: str, port: int, client: RelayClient) -> None:
        """Opens one TLS connection to the host and another to the box, so that requests can be given their secrets."""
        with anyio.fail_after(_HANDSHAKE_TIMEOUT):
            try:
                upstream = await TLSStream.wrap(
                    server, hostname=host, ssl_context=self._client_tls, standard_compatible=False
                )
            except ssl.SSLCertVerificationError as error:
                raise RefusedError(f"the host's certificate did not verify: {error.verify_message}") from None
            context = self._authority.context(host)
            downstream = await TLSStream.wrap(box, server_side=True, ssl_context=context, standard_compatible=False)
        inspection = Inspection(
            host,
            partial(client.swaps, host),
            partial(client.swaps, host, git_only=True, port=port),
            partial(client.query_swaps, host),
            client.pushable,
        )
        await inspection.run(Peekable(downstream), Peekable(upstream))
        # Send TLS close_notify. Without it, a reply that has no Content-Length would look truncated.
        with (
            anyio.move_on_after(_TLS_SHUTDOWN_TIMEOUT),
            suppress(OSError, anyio.EndOfStream, anyio.BrokenResourceError),
        ):
            await downstream.unwrap()


def _sni_matches(server_name: str | None, host: str) -> bool:
    """Returns whether a TLS hello names the host. A hello with no name passes only if the host is an IP address."""
    try:
        if server_name:
            return normal_host(server_name) == host
        return as_address(host) is not None
    except ValueError:
        return False


async def _scheme_of(box: Peekable, port: int) -> Scheme:
    """Peeks at the box's first bytes, and returns "http" if they begin a plain HTTP request."""
    with anyio.move_on_after(_SPEAKS_WITHIN), suppress(ValueError):
        while len(box.ahead) <= sniffing.MAX_BYTES and await box.peek_more():
            if opening := sniffing.sniff(box.ahead):
                return "http" if opening.protocol == "http" else "https"
    return "http" if port in _WEB_PORTS else "https"


async def _sniff_protocol(box: Peekable, server: Peekable, port: int) -> sniffing.Opening:
    """Peeks at the box's first bytes, and returns the protocol that they begin.

    A server that speaks first, as SMTP's does, is neither TLS nor HTTP, and has no name to check.
    """
    if not await speaks_first(box, server) and port not in _WEB_PORTS:
        return sniffing.Opening("other")
    with anyio.move_on_after(_HANDSHAKE_TIMEOUT), suppress(ValueError):
        for _ in range(_MAX_SNIFF_READS):
            if opening := sniffing.sniff(box.ahead):
                return opening
            if len(box.ahead) > sniffing.MAX_BYTES:
                break
            if not await box.peek_more():
                return sniffing.Opening("other")
    raise RefusedError("the first bytes that the box sent were malformed, or never ended")
