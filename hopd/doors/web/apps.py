"""The gate in front of each exposed port.

A browser's login belongs to the dashboard's host, and must never come here. So a visitor is sent there, and comes back
with a pass for this one app, which becomes a cookie of the app's host.
"""

import math
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from urllib.parse import urlencode

import anyio
from starlette.requests import HTTPConnection
from starlette.responses import RedirectResponse, Response
from starlette.types import Message, Receive, Scope, Send

from box_guest.protocol.streams import Stream
from hopd.core.concurrency import until
from hopd.core.errors import HopdError, RefusedError, TimedOutError, UnavailableError
from hopd.doors.web import gate, proxy
from hopd.doors.web.live import Visit
from hopd.doors.web.replies import (
    GUARDS,
    BadGatewayError,
    ForbiddenError,
    SandboxUnavailableError,
    UnknownError,
    error_reply,
    wants_a_page,
)
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.boxes.ports import NotListeningError, sandbox_in
from hopd.fleet.fleet import Fleet
from hopd.store.records import Box

_ENTRANCE = "/.hopd/enter"
_TICKET_LIFE = 60
_PATIENCE, _PATIENCE_ON_A_RETRY = 20, 300
_slow: set[str] = set()
"""The labels of the apps whose latest visit timed out."""
_UNTRACED = {"Referrer-Policy": "no-referrer", "Cache-Control": "no-store"}


async def hand_over(visit: Visit) -> Response:
    """On the dashboard's host."""
    fleet, label = visit.fleet, visit["app"]
    await fleet.ports.find(visit.who, label)
    ticket = fleet.auth.make_pass(gate.read_cookie(fleet, visit.request, gate.LOGIN_COOKIE), label, _TICKET_LIFE)
    query = urlencode({"ticket": ticket, "next": visit.text("next")})
    return RedirectResponse(f"{fleet.info.app_urls.url(label)}{_ENTRANCE}?{query}", 302, GUARDS | _UNTRACED)


async def _enter(fleet: Fleet, label: str, request: HTTPConnection) -> Response:
    ticket, path = (request.query_params.get(name, "") for name in ("ticket", "next"))
    if (who := await fleet.auth.with_pass(ticket, label)) is None:
        raise RefusedError("this way in has expired", "open the app's own address again")
    await fleet.ports.find(who, label)
    response = RedirectResponse(f"{fleet.info.app_urls.url(label)}/{path.removeprefix('/')}", 302, _UNTRACED)
    gate.set_cookie(fleet, response, gate.APP_COOKIE, fleet.auth.extend_pass(ticket, label))
    return response


async def _admit(fleet: Fleet, label: str, request: HTTPConnection) -> tuple[Principal, Box, int]:
    headers = request.headers
    if "service-worker" in headers:  # A service worker would see every later visit, with its ticket.
        raise ForbiddenError("an exposed app cannot install a service worker", "turn it off while the app is exposed")
    if (name := sandbox_in(label)) and (key := headers.get(gate.TRAFFIC_HEADER)):
        if (bearer := await fleet.sandbox_keys.holder(name, "traffic", key)) is None:
            raise gate.bad_token()
        return bearer, *await fleet.ports.find(bearer, label)
    if gate.read_token(request):
        holder = await gate.token_holder(fleet, request)
        return holder, *await fleet.ports.find(holder, label)
    who = await fleet.auth.with_pass(gate.read_cookie(fleet, request, gate.APP_COOKIE), label)
    if who is None:
        raise UnknownError("this app is for its owner alone", "log in to the dashboard, or send a token from token new")
    # Apps may be one site to a browser, which then sends this one's cookie with another's requests.
    if "origin" in headers and headers.get("sec-fetch-site") != "same-origin":
        gate.check_origin(request, fleet.info.app_urls.url(label))
    elif headers.get("sec-fetch-site") in ("same-site", "cross-site") and headers.get("sec-fetch-dest") != "document":
        raise ForbiddenError("this request came from another page", "open the app by its own address")
    return who, *await fleet.ports.find(who, label)


async def serve(fleet: Fleet, label: str, scope: Scope, receive: Receive, send: Send) -> None:
    request, box = HTTPConnection(scope), None
    is_visit = scope.get("method") == "GET" and wants_a_page(request) and not gate.read_token(request)
    try:
        if scope["path"] != _ENTRANCE:
            who, box, port = await _admit(fleet, label, request)
            return await _Passage(fleet, label, who, box, port, is_visit).carry(request, receive, send)
        reply = await _enter(fleet, label, request)
    except HopdError as error:
        box_url = box and f"{fleet.info.public_url}/boxes/{box.id}"
        reply = error_reply(fleet.info, request, error, "app_error", box=box, box_url=box_url)
        if isinstance(error, UnknownError) and is_visit:
            query = urlencode({"next": proxy.target_of(scope)})
            reply = RedirectResponse(f"{fleet.info.public_url}/apps/{label}?{query}", 302, _UNTRACED)
    return await reply(scope, receive, send)


@dataclass
class _Passage:
    """One admitted request's way to the box's server. Only a person's visit has a time limit."""

    _fleet: Fleet
    _label: str
    _who: Principal
    _box: Box
    _port: int
    _is_visit: bool

    async def carry(self, request: HTTPConnection, receive: Receive, send: Send) -> None:
        fleet, label = self._fleet, self._label
        revoked = partial(gate.revoked, fleet, self._who, partial(_admit, fleet, label, request))
        unexposed = partial(fleet.ports.wait_until_unexposed, self._who, self._box, label)
        patience, waiting = _PATIENCE_ON_A_RETRY if label in _slow else _PATIENCE, anyio.CancelScope()

        async def connect() -> Stream:
            stream = await self._connect(stack)
            waiting.deadline = anyio.current_time() + patience if self._is_visit else math.inf
            return stream

        async def send_in_time(message: Message) -> None:
            waiting.deadline = math.inf
            if self._is_visit:
                _slow.discard(label)
            await send(message)

        async with until(revoked), until(unexposed):
            with waiting:
                async with AsyncExitStack() as stack:
                    url = fleet.info.app_urls.url(label)
                    await proxy.carry(connect, url, self._port, request.scope, receive, send_in_time)
        if waiting.cancelled_caught:
            _slow.add(label)
            raise TimedOutError(
                f"the server on port {self._port} of {self._box.name} has not answered in {patience} seconds",
                f"try again, which waits {_PATIENCE_ON_A_RETRY // 60} minutes, or restart the server",
            )

    async def _connect(self, stack: AsyncExitStack) -> Stream:
        try:
            return await stack.enter_async_context(self._fleet.ports.connect(self._who, self._box, self._port))
        except NotListeningError as error:
            raise BadGatewayError(error.message, error.hint) from None
        except (RefusedError, UnavailableError) as error:
            raise SandboxUnavailableError(error.message, error.hint) from None
