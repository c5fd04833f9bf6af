"""Serves MCP over HTTP, to holders of a bearer token. Nothing here is open without one."""

import logging
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import uvicorn
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from hopd.doors.mcp import attached
from hopd.doors.mcp.server import Context, box_server, fleet_server
from hopd.doors.mcp.stdio import MAX_MESSAGE
from hopd.doors.mcp.toolbox import Caller
from hopd.errors import HopdError, NotFoundError, RefusedError
from hopd.fleet.fleet import Fleet
from hopd.tasks import task_group, until

_BAD_TOKEN = ("the token is missing, revoked or not for this URL", "make one with: ssh cli@HOST token new NAME")
_REVOCATION_PAUSE = 0.5

# They would print what a client got wrong, and the streams that a shutdown cuts, as tracebacks.
for _name in ("mcp", "uvicorn", "sse_starlette"):
    logging.getLogger(_name).setLevel(logging.CRITICAL)


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """They are the daemon's."""
        yield


class _Door:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.managers = {
            path: StreamableHTTPSessionManager(server(self._identify), max_request_body_size=MAX_MESSAGE)
            for path, server in (("/mcp", fleet_server), (attached.PATH, box_server))
        }

    async def _caller(self, scope: Scope) -> tuple[Caller, str]:
        scheme, _, value = Headers(scope=scope).get("authorization", "").partition(" ")
        holder = await self._fleet.tokens.holder(value.strip()) if scheme.lower() == "bearer" else None
        if holder is None or (holder[1].box_id is not None) != (scope["path"].rstrip("/") == attached.PATH):
            raise RefusedError(*_BAD_TOKEN)
        return Caller(self._fleet, holder[0], holder[1].box_id), holder[1].digest

    async def _identify(self, context: Context) -> Caller:
        return (await self._caller(context.request.scope))[0]  # type: ignore[union-attr]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if (manager := self.managers.get(scope["path"].rstrip("/"))) is None:
                raise NotFoundError("there is nothing at this path", "MCP is at /mcp")
            _, digest = await self._caller(scope)
        except HopdError as error:
            status, headers = (404, {}) if isinstance(error, NotFoundError) else (401, {"WWW-Authenticate": "Bearer"})
            await JSONResponse({"error": error.as_json()}, status, headers)(scope, receive, send)
            return

        async def revoked() -> None:
            with suppress(HopdError):
                async for _ in self._fleet.changes.glances(_REVOCATION_PAUSE):
                    await self._caller(scope)

        # With this, the library lets only the token that opened a session use it.
        scope["user"] = AuthenticatedUser(AccessToken(token=digest, client_id=digest, scopes=[]))
        async with until(revoked):
            await manager.handle_request(scope, receive, send)


@asynccontextmanager
async def serve_http(fleet: Fleet, listener: socket.socket) -> AsyncIterator[None]:
    door = _Door(fleet)
    config = uvicorn.Config(
        door, lifespan="off", ws="none", log_config=None, server_header=False, timeout_graceful_shutdown=1
    )
    server = _Server(config)
    async with task_group() as group, door.managers["/mcp"].run(), door.managers[attached.PATH].run():
        group.start_soon(server.serve, [listener])
        try:
            yield
        finally:
            server.should_exit = True
