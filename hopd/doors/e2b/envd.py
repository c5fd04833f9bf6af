"""The gate in front of each sandbox's envd: which sandbox a request is for, and whether its key opens that sandbox."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

import anyio
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from box_guest.protocol.streams import ProtocolError, Stream, StreamClosedError
from hopd.core.concurrency import until
from hopd.core.errors import HopdError, NotFoundError, UsageError
from hopd.core.limits import TokenBucket
from hopd.doors.e2b.errors import EnvdError
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.accounts.sandbox_keys import url_signature
from hopd.fleet.fleet import Fleet
from hopd.store.records import Box

_ENVD_PORT = "49983"
_REVOCATION_PAUSE = 0.5
# The SDKs look for these words, to tell a sandbox that is gone from one that is out of reach.
_GONE = "the sandbox was not found"
_CUT_OFF = "the link to the sandbox was lost: it was paused, or the sandbox was killed or reached its end of life"


@dataclass
class Exchange:
    """One request and its reply."""

    request: Request
    _send: Send
    has_begun: bool = False
    """Whether any of the reply has been sent."""

    async def send(self, message: Message) -> None:
        self.has_begun = True
        await self._send(message)

    async def reply(self, response: Response) -> None:
        await response(self.request.scope, self.request.receive, self.send)

    async def begin(self, headers: dict[str, str]) -> None:
        raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await self.send({"type": "http.response.start", "status": 200, "headers": raw})

    async def write(self, data: bytes, *, last: bool = False) -> None:
        await self.send({"type": "http.response.body", "body": data, "more_body": not last})

    async def client_left(self) -> None:
        """Returns when the client disconnects. Call this only once the request's body has been read."""
        while (await self.request.receive())["type"] != "http.disconnect":
            pass


@dataclass
class Target:
    """The sandbox that an admitted request is for, and who is asking."""

    fleet: Fleet
    who: Principal
    box: Box

    @asynccontextmanager
    async def call(self, method: str, user: str, timeout: float | None = None) -> AsyncIterator[Stream]:
        async with self.fleet.sandboxes.call(self.who, self.box, method, user, timeout) as stream:
            yield stream

    def audit(self, action: str) -> None:
        self.fleet.audit.note(self.who, "e2b", action, self.box.name)


async def _send_plain_error(exchange: Exchange, error: EnvdError) -> None:
    if not exchange.has_begun:  # Otherwise the reply is left unfinished, which its client sees.
        await exchange.reply(error.response())


@dataclass
class Endpoint:
    """The ASGI app of one of envd's routes. It admits a request, runs the handler, and reports any failure."""

    _fleet: Fleet
    _handler: Callable[[Target, Exchange], Awaitable[None]]
    _send_error: Callable[[Exchange, EnvdError], Awaitable[None]] = _send_plain_error
    signed_for: str | None = None
    """The operation that a signed URL must name, if one may be used here."""
    _bad_signatures: dict[str, TokenBucket] = field(default_factory=dict)
    """A rate limit for each address that has lately sent bad signatures."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(Request(scope, receive), send)
        try:
            who = await self._admit(exchange.request)
            box = await self._fleet.boxes.find(who, who.scope.box_id or "")
            target = Target(self._fleet, who, box)
            async with until(partial(self._revoked, who)):
                return await self._handler(target, exchange)
            raise EnvdError("unauthenticated", "the API key was revoked, or has expired")
        except EnvdError as error:
            failure = error
        except StreamClosedError:
            failure = EnvdError("unavailable", _CUT_OFF)
        except ProtocolError as error:
            failure = EnvdError("internal", f"the sandbox gave no proper answer: {error}")
        except NotFoundError as error:
            failure = EnvdError("unavailable", f"{_GONE}: {error.hint}")
        except HopdError as error:
            failure = EnvdError("invalid_argument" if isinstance(error, UsageError) else "unavailable", str(error))
        return await self._send_error(exchange, failure)

    async def _revoked(self, who: Principal) -> None:
        """Returns once the caller's API key has been revoked or has expired."""
        await anyio.sleep(_REVOCATION_PAUSE)  # Most calls are over by then, and are spared a second look.
        async for _ in self._fleet.auth.changes(who.user_id, _REVOCATION_PAUSE):
            if await self._fleet.auth.with_digest(who.token or "") is None:
                return

    async def _admit(self, request: Request) -> Principal:
        """Returns who holds the request's access token, or who signed its URL."""
        keys = self._fleet.sandbox_keys
        headers = request.headers
        if self.signed_for and "signature" in request.query_params:
            return await self._admit_signed(request, self.signed_for)
        if headers.get("e2b-sandbox-port", _ENVD_PORT) != _ENVD_PORT:
            raise EnvdError("unimplemented", "hopd serves a sandbox's ports at their own hosts, which get_host gives")
        name = headers.get("e2b-sandbox-id", "")
        if who := await keys.holder(name, "envd", headers.get("x-access-token", "")):
            return who
        if name and not await keys.is_a_sandbox(name):
            raise EnvdError("unavailable", _GONE)
        raise EnvdError("unauthenticated", "the access token is missing or revoked; connect to the sandbox again")

    async def _admit_signed(self, request: Request, operation: str) -> Principal:
        query = request.query_params
        expiry = query.get("signature_expiration", "")
        if expiry and not (expiry.isdecimal() and len(expiry) < 16):
            raise EnvdError("invalid_argument", "signature_expiration is not a time")
        if expiry and int(expiry) < time.time():
            raise EnvdError("unauthenticated", "signature is already expired")
        peer = request.client.host if request.client else ""
        # Bad signatures are limited because each is tried against every sandbox, and anyone can send one.
        allowance = self._bad_signatures.get(peer) or TokenBucket(5, 100)
        seconds_to_wait = allowance.spend(0)
        if seconds_to_wait:
            raise EnvdError("resource_exhausted", "too many bad signatures have been sent; try again in a moment")
        fields = {"path": query.get("path", ""), "user": query.get("username", ""), "expiry": expiry}
        sign = partial(url_signature, operation=operation, **fields)
        if who := await self._fleet.sandbox_keys.signer(query["signature"], sign):
            return who
        allowance.spend(1)
        # A full bucket is as good as a new one, so it need not be kept.
        self._bad_signatures = {
            address: bucket for address, bucket in self._bad_signatures.items() if not bucket.is_full
        }
        self._bad_signatures[peer] = allowance
        raise EnvdError("unauthenticated", "invalid signature")


async def health(target: Target, exchange: Exchange) -> None:
    await target.fleet.sandboxes.ensure_running(target.who, target.box)
    await exchange.reply(Response(status_code=204))
