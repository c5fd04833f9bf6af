"""Posts to a user's URL, under the same guards as a box's connections. Redirects are not followed."""

import json
import re
import ssl
import time
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from email.utils import parsedate_to_datetime
from urllib.parse import quote, unquote, urlsplit

import anyio
import httpx2

from box_guest.protocol.text import line
from hopd.core.errors import RefusedError, UnavailableError, UsageError
from hopd.egress.dialer import Dialer
from hopd.egress.guarded_http import GuardedTransport
from hopd.egress.policy import as_address, normal_host
from hopd.egress.tls import client_context

_POST_TIMEOUT = 30
_MAX_URL_LENGTH = 2000
_RETRYABLE_STATUSES = (408, 425, 429)
_MOST_READ = 4096
_LONGEST_REASON = 200


class TryLaterError(UnavailableError):
    """The service has said how long to wait before the next post."""

    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


@dataclass(frozen=True)
class Target:
    """A webhook's URL, checked and split into its parts."""

    secure: bool
    host: str
    port: int
    path: str
    """The path with its query, percent-encoded."""
    login: str
    """The URL's USER:PASSWORD, or empty if it has none."""

    @classmethod
    def parse(cls, url: str) -> "Target":
        try:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or parts.port == 0 or len(url) > _MAX_URL_LENGTH:
                raise ValueError
            secure = parts.scheme == "https"
            path = parts.path or "/"
            if parts.query:
                path += f"?{parts.query}"
            target = cls(
                secure=secure,
                host=normal_host(parts.hostname or ""),
                port=parts.port or (443 if secure else 80),
                path=quote(path, safe="%/?=&:@!$'()*+,;"),
                login="" if parts.username is None else f"{unquote(parts.username)}:{unquote(parts.password or '')}",
            )
            httpx2.Request("POST", target.url)  # A URL that httpx would refuse at each post is refused here.
        except (ValueError, httpx2.InvalidURL):
            raise UsageError("that is not a web address", "give one such as https://ntfy.sh/YOUR-TOPIC") from None
        return target

    @property
    def url(self) -> str:
        """The address to post to, without its login."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.secure else 'http'}://{host}:{self.port}{self.path}"

    def with_parameter(self, name: str, value: str) -> "Target":
        path = httpx2.URL(self.url).copy_set_param(name, value).raw_path.decode()
        return replace(self, path=path)


class WebhookSender:
    def __init__(self, dialer: Dialer, extra_authorities: str = "") -> None:
        self._dialer = dialer
        self._transport = GuardedTransport(dialer, client_context(extra_authorities))

    async def check(self, target: Target) -> None:
        """Raises RefusedError if `post` would refuse the target's address. It makes no connection."""
        literal = as_address(target.host)
        addresses = [literal] if literal else await self._dialer.resolve(target.host)
        self._dialer.permitted(target.host, addresses)

    async def post(self, target: Target, headers: dict[str, str], body: bytes) -> None:
        """Posts the body once. Raises UnavailableError if another try may succeed, and RefusedError if not."""
        request = httpx2.Request("POST", target.url, headers=httpx2.Headers(headers, encoding="utf-8"), content=body)
        if target.login:
            name, _, password = target.login.partition(":")
            request = next(httpx2.BasicAuth(name, password).auth_flow(request))
        try:
            with anyio.fail_after(_POST_TIMEOUT):
                # The request goes straight to the transport, because a client would log the URL, which is a secret.
                async with aclosing(await self._transport.handle_async_request(request)) as reply:
                    if reply.is_success:
                        return
                    reason = await _reason_in(reply)
        except ssl.SSLCertVerificationError as error:
            raise UnavailableError(f"the webhook's certificate did not verify: {error.verify_message}") from None
        except (OSError, httpx2.TransportError, anyio.BrokenResourceError, anyio.EndOfStream):
            raise UnavailableError("the webhook did not answer") from None
        message = f"the webhook answered {reply.status_code}"
        # A server's error page may quote the path, which is all that guards an ntfy topic.
        path = target.path.partition("?")[0]
        if reason and (path == "/" or path not in reason):
            message += f": {reason}"
        if not (reply.is_server_error or reply.status_code in _RETRYABLE_STATUSES):
            raise RefusedError(message)
        raise TryLaterError(message, _seconds_to_wait(reply.headers.get("Retry-After", "")))


async def _reason_in(reply: httpx2.Response) -> str:
    """Returns the service's own reason for an error. ntfy and Discord give it in JSON, and Slack as plain text."""
    start = b""
    with suppress(httpx2.TransportError):
        async with aclosing(reply.aiter_raw(_MOST_READ)) as chunks:
            start = await anext(chunks, b"")
    content_type = reply.headers.get("Content-Type", "")
    if "html" in content_type:
        return ""
    reason = start.decode(errors="replace")
    if "json" in content_type:
        with suppress(ValueError, RecursionError, AttributeError):
            fields = json.loads(start)
            reason = str(fields.get("error") or fields.get("message") or reason)
    return line(" ".join(reason.split()), _LONGEST_REASON)


def _seconds_to_wait(retry_after: str) -> float:
    """Reads a Retry-After header, which is a number of seconds or a date. Returns 0 for anything else."""
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", retry_after):
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return 0
