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
from hopd.doors.web.headers import away_from_localhost
from hopd.doors.web.live import Visit
from hopd.doors.web.replies import (
    GUARDS,
    BadGatewayError,
    ForbiddenError,
    NotAuthenticatedError,
    SandboxUnavailableError,
    error_reply,
    wants_a_page,
)
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.boxes.ports import NotListeningError, sandbox_in
from hopd.fleet.fleet import Fleet
from hopd.store.records import Box

_ENTRANCE = "/.hopd/enter"
_TICKET_LIFE = 60
# How many seconds a person's visit waits for the app's server to answer.
_PATIENCE = 20
_PATIENCE_ON_A_RETRY = 300
_slow_apps: set[str] = set()
"""The labels of the apps whose latest visit timed out."""
_UNTRACED = {"Referrer-Policy": "no-referrer", "Cache-Control": "no-store"}


async def hand_over(visit: Visit) -> Response:
    """Sends a logged-in visitor from the dashboard's host to the app's, with a short-lived ticket for that app."""
    fleet = visit.fleet
    label = visit["app"]
    await fleet.ports.find(visit.who, label)
    login = gate.read_cookie(fleet, visit.request, gate.LOGIN_COOKIE)
    ticket = fleet.auth.make_pass(login, label, _TICKET_LIFE)
    query = urlencode({"ticket": ticket, "next": visit.text("next")})
    return RedirectResponse(f"{fleet.info.app_urls.url(label)}{_ENTRANCE}?{query}", 302, GUARDS | _UNTRACED)


async def _enter(fleet: Fleet, label: str, request: HTTPConnection) -> Response:
    """Exchanges a ticket for a cookie of the app's host, and redirects to the path that the visitor first asked for."""
    ticket = request.query_params.get("ticket", "")
    path = request.query_params.get("next", "")
    who = await fleet.auth.with_pass(ticket, label)
    if who is None:
        raise RefusedError("this link to the app has expired", "open the app's own address again")
    await fleet.ports.find(who, label)
    response = RedirectResponse(f"{fleet.info.app_urls.url(label)}/{path.removeprefix('/')}", 302, _UNTRACED)
    gate.set_cookie(fleet, response, gate.APP_COOKIE, fleet.auth.extend_pass(ticket, label))
    return response


async def _admit(fleet: Fleet, label: str, request: HTTPConnection) -> tuple[Principal, Box, int]:
    """Checks the request's traffic key, token or cookie. Returns who is asking, and the app's box and port."""
    headers = request.headers
    if "service-worker" in headers:  # A service worker would see every later visit, with its ticket.
        raise ForbiddenError("an exposed app cannot install a service worker", "turn it off while the app is exposed")
    sandbox_name = sandbox_in(label)
    traffic_key = headers.get(gate.TRAFFIC_HEADER)
    if sandbox_name and traffic_key:
        bearer = await fleet.sandbox_keys.holder(sandbox_name, "traffic", traffic_key)
        if bearer is None:
            raise gate.bad_token()
        return bearer, *await fleet.ports.find(bearer, label)
    if gate.read_token(request):
        holder = await gate.token_holder(fleet, request)
        return holder, *await fleet.ports.find(holder, label)
    who = await fleet.auth.with_pass(gate.read_cookie(fleet, request, gate.APP_COOKIE), label)
    if who is None:
        raise NotAuthenticatedError(
            "this app is for its owner alone", "log in to the dashboard, or send a token from token new"
        )
    # A browser may take all apps for one site, and then sends this app's cookie with requests from another app's page.
    if "origin" in headers and headers.get("sec-fetch-site") != "same-origin":
        gate.check_origin(request, fleet.info.app_urls.url(label))
    elif headers.get("sec-fetch-site") in ("same-site", "cross-site") and headers.get("sec-fetch-dest") != "document":
        raise ForbiddenError("this request came from another page", "open the app by its own address")
    return who, *await fleet.ports.find(who, label)


async def serve(fleet: Fleet, label: str, scope: Scope, receive: Receive, send: Send) -> None:
    """Serves one request to an app's host. A person who is not logged in is sent to the dashboard for a ticket."""
    request = HTTPConnection(scope)
    box = None
    is_visit = scope.get("method") == "GET" and wants_a_page(request) and not gate.read_token(request)
    try:
        if scope["path"] != _ENTRANCE:
            who, box, port = await _admit(fleet, label, request)
            return await _Passage(fleet, label, who, box, port, is_visit).carry(request, receive, send)
        reply = await _enter(fleet, label, request)
    except HopdError as error:
        box_url = f"{fleet.info.public_url}/boxes/{box.id}" if box else None
        reply = error_reply(fleet.info, request, error, "app_error", box=box, box_url=box_url)
        if isinstance(error, NotAuthenticatedError) and is_visit:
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
        """Proxies the request until it is over, its credential is revoked or the port is no longer exposed."""
        fleet = self._fleet
        label = self._label
        revoked = partial(gate.revoked, fleet, self._who, partial(_admit, fleet, label, request))
        unexposed = partial(fleet.ports.wait_until_unexposed, self._who, self._box, label)
        patience = _PATIENCE_ON_A_RETRY if label in _slow_apps else _PATIENCE
        # The time limit runs from when the server is reached until it starts to answer.
        waiting = anyio.CancelScope()

        async def connect() -> Stream:
            stream = await self._connect(stack)
            waiting.deadline = anyio.current_time() + patience if self._is_visit else math.inf
            return stream

        async def send_in_time(message: Message) -> None:
            waiting.deadline = math.inf
            if self._is_visit:
                _slow_apps.discard(label)
            if b"location" in dict(message.get("headers", ())):
                urls = await fleet.ports.urls(self._who, self._box) | {self._port: fleet.info.app_urls.url(label)}
                message["headers"] = away_from_localhost(message["headers"], urls)
            await send(message)

        async with until(revoked), until(unexposed):
            with waiting:
                async with AsyncExitStack() as stack:
                    url = fleet.info.app_urls.url(label)
                    await proxy.carry(connect, url, self._port, request.scope, receive, send_in_time)
        if waiting.cancelled_caught:
            _slow_apps.add(label)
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
