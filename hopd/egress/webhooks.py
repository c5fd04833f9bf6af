"""Posts to a user's URL, under the same guards as a box's connections. Redirects are not followed."""

import base64
import ssl
from dataclasses import dataclass
from urllib.parse import quote, unquote, urlsplit

import anyio
import h11
from anyio.streams.tls import TLSStream

from hopd.egress.dialer import Dialer
from hopd.egress.http import Headers, HttpPeer
from hopd.egress.policy import as_address, normal_host
from hopd.egress.streams import Peekable
from hopd.egress.tls import client_context
from hopd.errors import RefusedError, UnavailableError, UsageError

_POST_TIMEOUT = 30
_MAX_URL_LENGTH = 2000
_RETRYABLE_STATUSES = (408, 425, 429)


@dataclass(frozen=True)
class Target:
    secure: bool
    host: str
    port: int
    path: str
    login: str

    @classmethod
    def parse(cls, url: str) -> "Target":
        try:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or parts.port == 0 or len(url) > _MAX_URL_LENGTH:
                raise ValueError
            secure, path = parts.scheme == "https", (parts.path or "/") + f"?{parts.query}" * bool(parts.query)
            return cls(
                secure,
                normal_host(parts.hostname or ""),
                parts.port or (443 if secure else 80),
                quote(path, safe="%/?=&:@!$'()*+,;"),
                "" if parts.username is None else f"{unquote(parts.username)}:{unquote(parts.password or '')}",
            )
        except ValueError:
            raise UsageError("that is not a web address", "give one such as https://ntfy.sh/YOUR-TOPIC") from None

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == (443 if self.secure else 80) else f"{host}:{self.port}"


class WebhookSender:
    def __init__(self, dialer: Dialer, extra_authorities: str = "") -> None:
        self._dialer = dialer
        self._client_tls = client_context(extra_authorities)

    async def check(self, target: Target) -> None:
        """Refuses now what `post` would refuse later. It dials nothing."""
        literal = as_address(target.host)
        self._dialer.permitted(target.host, [literal] if literal else await self._dialer.resolve(target.host))

    async def post(self, target: Target, headers: Headers, body: bytes) -> None:
        """Raises UnavailableError if it is worth trying again, and RefusedError if it is not."""
        try:
            with anyio.fail_after(_POST_TIMEOUT):
                status = await self._exchange(target, headers, body)
        except ssl.SSLCertVerificationError as error:
            raise UnavailableError(f"its certificate did not verify: {error.verify_message}") from None
        except (OSError, h11.ProtocolError, anyio.BrokenResourceError, anyio.EndOfStream):
            raise UnavailableError("it did not answer") from None
        if status // 100 != 2:
            raise (UnavailableError if status >= 500 or status in _RETRYABLE_STATUSES else RefusedError)(
                f"it answered {status}"
            )

    async def _exchange(self, target: Target, headers: Headers, body: bytes) -> int:
        route = await self._dialer.dial(target.host, target.port)
        try:
            stream, path = route.stream, target.path
            if target.secure:
                stream = Peekable(
                    await TLSStream.wrap(
                        stream, hostname=target.host, ssl_context=self._client_tls, standard_compatible=False
                    )
                )
            elif route.proxy_headers is not None:
                path, headers = f"http://{target.authority}{path}", [*headers, *route.proxy_headers]
            headers = [(b"Host", target.authority.encode()), (b"Content-Length", b"%d" % len(body)), *headers]
            if target.login:
                headers.append((b"Authorization", b"Basic " + base64.b64encode(target.login.encode())))
            server = HttpPeer(stream, h11.CLIENT)
            for event in (h11.Request(method="POST", target=path, headers=headers), h11.Data(body), h11.EndOfMessage()):
                await server.send(event)
            while isinstance(reply := await server.next_event(), h11.InformationalResponse):
                pass
            if not isinstance(reply, h11.Response):
                raise ConnectionResetError
            return reply.status_code
        finally:
            await anyio.aclose_forcefully(route.stream)
