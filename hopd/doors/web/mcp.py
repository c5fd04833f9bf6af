"""Serves MCP over HTTP, to holders of a bearer token."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.requests import HTTPConnection
from starlette.types import Receive, Scope, Send

from hopd.api.fields import Door
from hopd.api.vocabulary import State
from hopd.core.concurrency import until
from hopd.core.errors import HopdError
from hopd.doors.mcp.server import Context, box_server, fleet_server
from hopd.doors.mcp.stdio import MAX_MESSAGE
from hopd.doors.operations import Call
from hopd.doors.operations.account import BOX_MCP_PATH, FLEET_MCP_PATH
from hopd.doors.web import gate
from hopd.doors.web.replies import SandboxUnavailableError, json_error
from hopd.fleet.accounts.api_tokens import digest
from hopd.fleet.fleet import Fleet


class McpDoor:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._managers = {
            path: StreamableHTTPSessionManager(server(self._identify), max_request_body_size=MAX_MESSAGE)
            for path, server in ((FLEET_MCP_PATH, fleet_server), (BOX_MCP_PATH, box_server))
        }

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._managers[FLEET_MCP_PATH].run(), self._managers[BOX_MCP_PATH].run():
            yield

    def serves(self, scope: Scope) -> bool:
        return scope["type"] == "http" and scope["path"].rstrip("/") in self._managers

    async def _caller(self, scope: Scope) -> Call:
        who = await gate.token_holder(self._fleet, HTTPConnection(scope))
        is_for_one_box = who.scope.box_id is not None
        if is_for_one_box != (scope["path"].rstrip("/") == BOX_MCP_PATH):
            raise gate.bad_token()
        return Call(self._fleet, who, Door.MCP)

    async def _identify(self, context: Context) -> Call:
        return await self._caller(context.request.scope)  # type: ignore[union-attr]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            gate.check_origin_if_any(HTTPConnection(scope), self._fleet.info.public_url)
            call = await self._caller(scope)
            box_id = call.who.scope.box_id
            if box_id and (await call.find(box_id)).state is State.ARCHIVED:
                raise SandboxUnavailableError("this box is archived", "attach another")
        except HopdError as error:
            return await json_error(error)(scope, receive, send)
        # With this, the library lets only the token that opened a session use it.
        hashed = digest(gate.read_token(HTTPConnection(scope)))
        scope["user"] = AuthenticatedUser(AccessToken(token=hashed, client_id=hashed, scopes=[]))
        async with until(partial(gate.revoked, self._fleet, call.who, partial(self._caller, scope))):
            await self._managers[scope["path"].rstrip("/")].handle_request(scope, receive, send)
        return None
