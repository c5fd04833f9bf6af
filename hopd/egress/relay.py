"""Carries a box's TCP connections to the hosts that its policy admits."""

import ssl
from contextlib import suppress
from functools import partial
from typing import Protocol

import anyio
import h11
from anyio.streams.tls import TLSStream

from box_guest.streams import Stream
from hopd.egress import sniffing
from hopd.egress.authority import Authority
from hopd.egress.dialer import Dialer, Route
from hopd.egress.inspection import Inspection, Swaps
from hopd.egress.policy import Policy, as_address, normal_host
from hopd.egress.streams import BoxStream, Peekable, speaks_first, splice
from hopd.egress.tls import client_context
from hopd.errors import RefusedError, UnavailableError
from hopd.tasks import until

_MOST_PIECES = 32
_WEB_PORTS = (80, 443)
_GOODBYE_PATIENCE = 1
_HANDSHAKE_PATIENCE = 60
# What a box has sent is still delivered after it closes, but not for ever.
_LINGER = 30


class Traveller(Protocol):
    """The box that is connecting."""

    async def admit(self, host: str) -> Policy:
        """The policy that admits the host, perhaps after asking the owner. Raises RefusedError."""

    async def revoked(self, host: str, admitted_by: Policy) -> None:
        """Returns when a change of policy means that the connection must end."""

    async def record(self, host: str, port: int, failure: RefusedError | UnavailableError | None) -> None: ...

    def swaps(self, host: str) -> Swaps: ...


class Relay:
    def __init__(self, dialer: Dialer, authority: Authority, extra_authorities: str = "") -> None:
        self._dialer = dialer
        self._authority = authority
        self._verifying = client_context(extra_authorities)
        self._verifying.set_alpn_protocols(["http/1.1"])

    async def serve(self, stream: Stream, asked: str, port: int, traveller: Traveller) -> None:
        """Raises a HopdError if the connection should be reset."""
        try:
            host = normal_host(asked)
        except ValueError as error:
            raise RefusedError(str(error)) from None
        try:
            await self._carry(stream, host, port, traveller)
        except (RefusedError, UnavailableError) as error:
            await traveller.record(host, port, error)
            raise
        except (OSError, h11.ProtocolError, anyio.BrokenResourceError, anyio.EndOfStream):
            raise UnavailableError("the connection broke") from None

    async def _carry(self, stream: Stream, host: str, port: int, traveller: Traveller) -> None:
        if literal := as_address(host):  # Nobody should be asked about an address that would be refused anyway.
            self._dialer.permitted(host, [literal])
        policy = None
        async with until(stream.closed.wait):
            # Not even resolved before this, since a look-up carries data out too.
            policy = await traveller.admit(host)
        if policy is None:
            return

        async def abandoned() -> None:
            await stream.closed.wait()
            await anyio.sleep(_LINGER)

        async with until(partial(traveller.revoked, host, policy)):
            async with until(abandoned):
                route = await self._dialer.dial(host, port)
                try:
                    await traveller.record(host, port, None)
                    await self._join(Peekable(BoxStream(stream)), route, host, port, policy, traveller)
                finally:
                    await anyio.aclose_forcefully(route.stream)
            return
        raise RefusedError("cut off by a change of policy")

    async def _join(
        self, box: Peekable, route: Route, host: str, port: int, policy: Policy, traveller: Traveller
    ) -> None:
        server, guarded = route.stream, policy.mode != "open"
        if route.proxy_headers is not None:
            return await Inspection(host, proxy_headers=route.proxy_headers).run(box, server)
        if not guarded and not traveller.swaps(host):
            return await splice(box, server)
        opening = await _opening(box, server, port)
        if opening.protocol == "tls":
            if guarded and not _names(opening.server_name, host):
                raise RefusedError(f"its TLS named another host, {(opening.server_name or 'none')[:100]}")
            if traveller.swaps(host):
                return await self._open_tls(box, server, host, traveller)
        elif guarded and opening.protocol == "http":
            return await Inspection(host).run(box, server)
        elif guarded and opening.protocol == "other" and port in _WEB_PORTS and box.ahead:
            raise RefusedError("it spoke neither TLS nor HTTP on a web port")
        return await splice(box, server)

    async def _open_tls(self, box: Peekable, server: Peekable, host: str, traveller: Traveller) -> None:
        with anyio.fail_after(_HANDSHAKE_PATIENCE):
            try:
                far = await TLSStream.wrap(
                    server, hostname=host, ssl_context=self._verifying, standard_compatible=False
                )
            except ssl.SSLCertVerificationError as error:
                raise RefusedError(f"its certificate did not verify: {error.verify_message}") from None
            context = self._authority.context(host)
            near = await TLSStream.wrap(box, server_side=True, ssl_context=context, standard_compatible=False)
        await Inspection(host, partial(traveller.swaps, host)).run(Peekable(near), Peekable(far))
        # A clean end of TLS, without which a reply that has no length would look cut short.
        with anyio.move_on_after(_GOODBYE_PATIENCE), suppress(OSError, anyio.EndOfStream, anyio.BrokenResourceError):
            await near.unwrap()


def _names(server_name: str | None, host: str) -> bool:
    try:
        return normal_host(server_name) == host if server_name else as_address(host) is not None
    except ValueError:
        return False


async def _opening(box: Peekable, server: Peekable, port: int) -> sniffing.Opening:
    """A server that speaks first, as SMTP's does, is neither TLS nor HTTP, and has no name to check."""
    if not await speaks_first(box, server) and port not in _WEB_PORTS:
        return sniffing.Opening("other")
    with anyio.move_on_after(_HANDSHAKE_PATIENCE), suppress(ValueError):
        for _ in range(_MOST_PIECES):
            if opening := sniffing.sniff(box.ahead):
                return opening
            if len(box.ahead) > sniffing.MOST:
                break
            if not await box.peek_more():
                return sniffing.Opening("other")
    raise RefusedError("its first bytes were malformed, or never ended")
