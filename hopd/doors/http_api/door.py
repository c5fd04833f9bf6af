"""Serves the HTTP API to holders of a bearer token."""

import json
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import anyio
import structlog
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import compile_path
from starlette.types import Receive, Scope, Send

from box_guest.protocol.text import line
from hopd.api import fields
from hopd.api.fields import Door, Failure, Problem
from hopd.core.concurrency import task_group, until
from hopd.core.errors import HopdError, NotFoundError, NotPermittedError, UnavailableError, UsageError, internal_error
from hopd.doors import rendering
from hopd.doors.http_api import openapi
from hopd.doors.http_api.routes import (
    DESCRIPTION_PATH,
    IDEMPOTENCY_HEADER,
    LONGEST_IDEMPOTENCY_KEY,
    NOTICE_HEADER,
    PREFIX,
    ROUTES,
    Route,
)
from hopd.doors.http_api.streams import EventStream
from hopd.doors.operations import Call, perform, read_json, read_request, reply_to
from hopd.doors.operations.reading import MAX_REQUEST
from hopd.doors.web import gate
from hopd.doors.web.replies import GUARDS, NotAuthenticatedError, read_body, status_of
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.fleet import Fleet

log = structlog.get_logger()

_MOST_NOTICES = 20
_LONGEST_NOTICE = 300
_PATTERNS = [(compile_path(PREFIX + route.path)[0], route) for route in ROUTES]


class WrongMethodError(UsageError):
    def __init__(self, methods: list[str]) -> None:
        super().__init__("this path does not take that method", f"use {' or '.join(methods)}")
        self.methods = methods


class ApiDoor:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.closing = anyio.Event()
        """Is set when the daemon is about to stop serving."""

    def serves(self, scope: Scope) -> bool:
        return scope["type"] == "http" and f"{scope['path']}/".startswith(f"{PREFIX}/")

    @cached_property
    def _description(self) -> str:
        return json.dumps(openapi.describe(self._fleet.info.public_url, self._fleet.info.version))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        stream = EventStream(send)
        try:
            response = await self._respond(request, stream)
        except HopdError as error:
            response = await _report(error, stream)
        except ClientDisconnect:
            return
        except Exception:
            log.exception("an operation failed", path=scope["path"])
            response = await _report(internal_error(), stream, status=500)
        if response:
            await response(scope, receive, send)

    async def _respond(self, request: Request, stream: EventStream) -> Response | None:
        """Returns the response, or None if it has been sent as a stream."""
        gate.check_origin_if_any(request, self._fleet.info.public_url)
        if (request.method, request.scope["path"]) == ("GET", DESCRIPTION_PATH):
            return Response(self._description, media_type="application/json", headers=GUARDS)
        route, path_values = _find_route(request)
        who = await self._token_holder(request)
        arguments = await _read_arguments(request, route, path_values)
        call = Call(self._fleet, who, Door.HTTP, idempotency_key=_idempotency_key(request, route))
        if route.operation.takes_a_tar:
            call = replace(call, read=partial(anext, request.stream(), b""))
        async with until(partial(gate.revoked, self._fleet, who, partial(self._token_holder, request))):
            if route.operation.always_streams or getattr(arguments, "follow", False):
                return await self._while_connected(request, partial(_send_as_events, call, arguments, stream))
            if route.operation.is_read_only:
                return await self._while_connected(request, partial(_reply_as_json, call, arguments, route))
            # A change is carried through, even if its client does not stay for the reply.
            return await _reply_as_json(call, arguments, route)
        raise gate.bad_token()

    async def _while_connected(
        self, request: Request, respond: Callable[[], Awaitable[Response | None]]
    ) -> Response | None:
        async def has_left() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass

        async with until(has_left):
            async with until(self.closing.wait):
                return await respond()
            raise UnavailableError("the daemon is stopping", "send the request again once it is back")
        raise ClientDisconnect

    async def _token_holder(self, request: Request) -> Principal:
        who = await gate.token_holder(self._fleet, request)
        if who.scope.box_id is not None:  # The token of `attach` opens only its box's MCP server.
            raise gate.bad_token()
        return who


def _find_route(request: Request) -> tuple[Route, dict[str, str]]:
    methods = []
    for pattern, route in _PATTERNS:
        if match := pattern.fullmatch(request.scope["path"]):
            if route.method == request.method:
                return route, match.groupdict()
            methods.append(route.method)
    if methods:
        raise WrongMethodError(methods)
    raise NotFoundError("the API has no such path", f"{DESCRIPTION_PATH} lists them")


async def _read_arguments(request: Request, route: Route, path_values: dict[str, str]) -> fields.Request:
    if route.takes_json:
        values = await _read_json_body(request)
    else:
        values = _read_query(request, route)
        has_a_body = request.headers.get("content-length", "0") != "0" or "transfer-encoding" in request.headers
        if has_a_body and not route.operation.takes_a_tar:
            raise UsageError(f"a {route.method} takes no body", "put its fields in the query")
    for key in path_values.keys() & values.keys():
        raise UsageError(f"{key} is given twice", "leave it to the path", field=key)
    if route.can_follow and "last-event-id" in request.headers:
        run, _, values["from"] = request.headers["last-event-id"].rpartition(".")
        if run and "attempt" not in values:
            values["run"] = run
    # A path or a query holds only text, so a number there has to be converted. JSON has types of its own.
    is_all_json = route.takes_json and bool(route.parameters)
    return read_request(route.operation.request, values | path_values, Door.HTTP, strict=is_all_json)


async def _read_json_body(request: Request) -> dict[str, Any]:
    """The body is JSON whatever its Content-Type says, since `curl -d` calls it a form."""
    for key in request.query_params:
        raise UsageError(f"a {request.method} takes no query", "put its fields in the JSON body", field=key[:60])
    body = await read_body(request, MAX_REQUEST, "a request")
    return read_json(body) if body.strip() else {}


def _read_query(request: Request, route: Route) -> dict[str, Any]:
    lists = {name for field in route.parameters if field.is_list for name in (field.key, field.field_name)}
    values: dict[str, Any] = {}
    for key, value in request.query_params.multi_items():
        if key in lists:
            values.setdefault(key, []).append(value)
        elif key in values:
            raise UsageError(f"{key[:60]} is given twice", "give it once", field=key[:60])
        else:
            values[key] = value
    return values


def _idempotency_key(request: Request, route: Route) -> str | None:
    key = request.headers.get(IDEMPOTENCY_HEADER)
    if key is None or route.method != "POST":
        return None
    if not route.takes_an_idempotency_key:
        # Ignoring the key would let the client believe that it can safely send this twice.
        raise UsageError(f"only POST {PREFIX}/tasks takes an {IDEMPOTENCY_HEADER}", "leave the header out")
    if not 0 < len(key) <= LONGEST_IDEMPOTENCY_KEY:
        raise UsageError(f"an {IDEMPOTENCY_HEADER} has 1 to {LONGEST_IDEMPOTENCY_KEY} characters", "use a UUID")
    return key


async def _reply_as_json(call: Call, arguments: fields.Request, route: Route) -> Response:
    notices = deque[str](maxlen=_MOST_NOTICES)
    try:
        reply = await reply_to(replace(call, tell=lambda news: notices.append(line(news, _LONGEST_NOTICE))), arguments)
    except HopdError as error:
        if route.operation.prints_progress and not error.detail:
            error.detail = "\n".join(notices)
        raise
    response = Response(rendering.as_json(reply), media_type="application/json", headers=GUARDS)
    for notice in notices:
        response.headers.append(NOTICE_HEADER, notice.strip().encode("ascii", "backslashreplace").decode())
    return response


async def _send_as_events(call: Call, arguments: fields.Request, stream: EventStream) -> None:
    async with task_group() as group:
        group.start_soon(stream.beat_forever)
        await perform(replace(call, send=stream.send_reply), arguments)
        group.cancel_scope.cancel()
    await stream.send_last("end", {})


def failure_of(error: HopdError) -> Failure:
    problem = Problem(
        code=error.code,
        message=error.message,
        hint=error.hint,
        field=error.field or None,
        cause=error.cause or None,
        detail=error.detail or None,
    )
    return Failure(error=problem)


async def _report(error: HopdError, stream: EventStream, status: int | None = None) -> Response | None:
    """Returns the response for an error. If a stream has begun, the error is sent as its last event instead."""
    if stream.has_begun:
        await stream.send_last("error", failure_of(error))
        return None
    headers = dict(GUARDS)
    if isinstance(error, NotAuthenticatedError):
        headers["WWW-Authenticate"] = "Bearer"
    if isinstance(error, WrongMethodError):
        headers["Allow"] = ", ".join(error.methods)
    body = rendering.as_json(failure_of(error))
    return Response(body, status or _status_of(error), headers, media_type="application/json")


def _status_of(error: HopdError) -> int:
    if isinstance(error, WrongMethodError):
        return 405
    if isinstance(error, NotPermittedError):
        return 403
    # Work that was tried and failed, such as a build, is no fault of the server's.
    return 422 if error.code == HopdError.code else status_of(error)
