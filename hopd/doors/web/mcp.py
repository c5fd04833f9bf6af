"""Serves MCP over HTTP, to holders of a bearer token."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.requests import HTTPConnection
from starlette.types import Receive, Scope, Send

from hopd.core.concurrency import until
from hopd.core.errors import HopdError
from hopd.doors.mcp import attached
from hopd.doors.mcp.server import Context, box_server, fleet_server
from hopd.doors.mcp.stdio import MAX_MESSAGE
from hopd.doors.mcp.toolbox import Caller
from hopd.doors.web import gate
from hopd.doors.web.replies import SandboxUnavailableError, json_error
from hopd.fleet.accounts.api_tokens import digest
from hopd.fleet.fleet import Fleet
from hopd.store.records import State


class McpDoor:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._managers = {
            path: StreamableHTTPSessionManager(server(self._identify), max_request_body_size=MAX_MESSAGE)
            for path, server in (("/mcp", fleet_server), (attached.PATH, box_server))
        }

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._managers["/mcp"].run(), self._managers[attached.PATH].run():
            yield

    def serves(self, scope: Scope) -> bool:
        return scope["type"] == "http" and scope["path"].rstrip("/") in self._managers

    async def _caller(self, scope: Scope) -> Caller:
        who = await gate.token_holder(self._fleet, HTTPConnection(scope))
        if (who.scope.box_id is not None) != (scope["path"].rstrip("/") == attached.PATH):
            raise gate.bad_token()
        return Caller(self._fleet, who)

    async def _identify(self, context: Context) -> Caller:
        return await self._caller(context.request.scope)  # type: ignore[union-attr]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            gate.check_origin_if_any(HTTPConnection(scope), self._fleet.info.public_url)
            caller = await self._caller(scope)
            if (box_id := caller.who.scope.box_id) and (await caller.find(box_id)).state is State.ARCHIVED:
                raise SandboxUnavailableError("this box is archived", "attach another")
        except HopdError as error:
            return await json_error(error)(scope, receive, send)
        # With this, the library lets only the token that opened a session use it.
        hashed = digest(gate.read_token(HTTPConnection(scope)))
        scope["user"] = AuthenticatedUser(AccessToken(token=hashed, client_id=hashed, scopes=[]))
        async with until(partial(gate.revoked, self._fleet, caller.who, partial(self._caller, scope))):
            await self._managers[scope["path"].rstrip("/")].handle_request(scope, receive, send)
        return None
