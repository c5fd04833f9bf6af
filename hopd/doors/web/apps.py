"""The gate in front of each exposed port.

A browser's login belongs to the dashboard's host, and must never come here. So a visitor is sent there, and comes back
with a pass for this one app, which becomes a cookie of the app's host.
"""

from contextlib import AsyncExitStack
from functools import partial
from urllib.parse import urlencode

from starlette.requests import HTTPConnection
from starlette.responses import RedirectResponse, Response
from starlette.types import Receive, Scope, Send

from box_guest.streams import Stream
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
from hopd.errors import HopdError, RefusedError, UnavailableError
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.boxes.ports import NotListeningError, sandbox_in
from hopd.fleet.fleet import Fleet
from hopd.store.records import Box
from hopd.tasks import until

_ENTRANCE = "/.hopd/enter"
_TICKET_LIFE = 60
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
    request = HTTPConnection(scope)
    try:
        if scope["path"] != _ENTRANCE:
            return await _pass_on(fleet, label, request, receive, send)
        reply = await _enter(fleet, label, request)
    except HopdError as error:
        reply = error_reply(fleet.info.public_url, request, error, "bare")
        is_visit = scope.get("method") == "GET" and wants_a_page(request) and not gate.read_token(request)
        if isinstance(error, UnknownError) and is_visit:
            query = urlencode({"next": proxy.target_of(scope)})
            reply = RedirectResponse(f"{fleet.info.public_url}/apps/{label}?{query}", 302, _UNTRACED)
    return await reply(scope, receive, send)


async def _pass_on(fleet: Fleet, label: str, request: HTTPConnection, receive: Receive, send: Send) -> None:
    admit = partial(_admit, fleet, label, request)
    who, box, port = await admit()
    revoked, unexposed = (
        partial(gate.revoked, fleet, who, admit),
        partial(fleet.ports.wait_until_unexposed, who, box, label),
    )
    async with until(revoked), until(unexposed), AsyncExitStack() as stack:

        async def connect() -> Stream:
            try:
                return await stack.enter_async_context(fleet.ports.connect(who, box, port))
            except NotListeningError as error:
                raise BadGatewayError(error.message, error.hint) from None
            except (RefusedError, UnavailableError) as error:
                raise SandboxUnavailableError(error.message, error.hint) from None

        await proxy.carry(connect, fleet.info.app_urls.url(label), port, request.scope, receive, send)
