"""Routes E2B's requests."""

from functools import partial

from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from hopd.doors.e2b import API_PATH, control, files, rpc
from hopd.doors.e2b.envd import Endpoint, health
from hopd.fleet.fleet import Fleet

_ANY_METHOD = ["GET", "POST", "PUT", "PATCH", "DELETE"]


class E2bDoor:
    def __init__(self, fleet: Fleet) -> None:
        envd = [
            Route("/health", Endpoint(fleet, health), methods=["GET"]),
            Route("/files", Endpoint(fleet, files.download, signed_for="read"), methods=["GET"]),
            Route("/files", Endpoint(fleet, files.upload, signed_for="write"), methods=["POST"]),
            *(Route(path, Endpoint(fleet, rpc.serve, rpc.send_error), methods=["POST"]) for path in rpc.PATHS),
        ]
        self.routes = [
            *envd,
            *(
                Route(API_PATH + path, partial(control.serve, fleet, handler), methods=[method])
                for (method, path), handler in control.ROUTES.items()
            ),
            Route(API_PATH + "/{rest:path}", partial(control.serve, fleet, control.unsupported), methods=_ANY_METHOD),
        ]
        self._envd_paths = {route.path for route in envd}
        self._router = Router(self.routes, redirect_slashes=False)

    def serves(self, scope: Scope) -> bool:
        """Returns whether a request is for E2B's API."""
        return scope["type"] == "http" and (
            scope["path"] in self._envd_paths or scope["path"].startswith(f"{API_PATH}/")
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._router(scope, receive, send)
