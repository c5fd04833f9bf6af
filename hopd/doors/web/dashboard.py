"""The dashboard's routes. A GET changes nothing, and a POST must come from one of its own pages."""

from collections.abc import Awaitable, Callable
from functools import partial
from urllib.parse import urlsplit

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.staticfiles import StaticFiles

from hopd.doors.web import actions, apps, contents, gate, live, monitoring, pages
from hopd.doors.web.live import Page, Visit
from hopd.doors.web.replies import GUARDS, STATIC, UnknownError, error_reply, render
from hopd.errors import HopdError, NotFoundError
from hopd.fleet.accounts.audit import subject_of
from hopd.fleet.fleet import Fleet

Action = Callable[[Visit, actions.Form], Awaitable[str]]
Content = Callable[[Visit], Awaitable[Response]]

PAGES: dict[str, Page] = {
    "/": pages.fleet,
    "/asks/{ask}": pages.ask,
    "/boxes/{box}": pages.box,
    "/boxes/{box}/diff": pages.diff,
    "/surfaces": pages.surfaces,
    "/surfaces/{surface}": pages.surface,
}
CONTENTS: dict[str, Content] = {
    "/boxes/{box}/patch": contents.patch,
    "/surfaces/{surface}/content": contents.surface,
    "/apps/{app}": apps.hand_over,
}
ACTIONS: dict[str, Action] = {
    "/asks/{ask}/answer": actions.answer,
    "/boxes/{box}/sessions": actions.start_session,
    "/boxes/{box}/stop": actions.stop,
    "/sessions/{session}/turns": actions.send_turn,
    "/surfaces/{surface}/events": actions.add_event,
}


def _go_to(fleet: Fleet, path: str) -> Response:
    return RedirectResponse(urlsplit(fleet.info.public_url).path + path, 303, GUARDS)


async def _show(fleet: Fleet, page: Page, request: Request) -> Response:
    user = await gate.visitor(fleet, request)
    view = await page(Visit(fleet, user, request))
    return render(fleet.info.public_url, view.template, user=user, regions=view.items(), **view.values)


async def _serve(fleet: Fleet, content: Content, request: Request) -> Response:
    return await content(Visit(fleet, await gate.visitor(fleet, request), request))


async def _act(fleet: Fleet, action: Action, request: Request) -> Response:
    visit = Visit(fleet, await gate.visitor(fleet, request), request)
    name, subject = action.__name__.replace("_", " "), subject_of(request.path_params)
    async with fleet.audit.recording(visit.who, "web", name, subject, read_only=action is actions.add_event):
        gate.check_origin(request, fleet.info.public_url)
        path = await action(visit, await actions.read_form(request))
    return (
        JSONResponse({}, headers=GUARDS) if request.headers.get("accept") == "application/json" else _go_to(fleet, path)
    )


async def _log_in(fleet: Fleet, request: Request) -> Response:
    link = request.path_params["link"]
    if request.method != "POST":
        return render(fleet.info.public_url, "login", name=(await fleet.auth.with_link(link)).name)
    gate.check_origin(request, fleet.info.public_url)
    user, cookie = await fleet.auth.redeem_link(link)
    fleet.audit.note(user, "web", "log in", "")
    gate.set_cookie(fleet, response := _go_to(fleet, "/"), gate.LOGIN_COOKIE, cookie)
    return response


async def _log_out(fleet: Fleet, request: Request) -> Response:
    gate.check_origin(request, fleet.info.public_url)
    await fleet.auth.end_cookie(gate.read_cookie(fleet, request, gate.LOGIN_COOKIE))
    gate.set_cookie(fleet, response := _go_to(fleet, "/"), gate.LOGIN_COOKIE, "")
    return response


async def _explain(fleet: Fleet, request: Request, error: Exception) -> Response:
    if not isinstance(error, HopdError):
        error = NotFoundError("there is nothing at this path", "the dashboard is at /, and MCP is at /mcp")
    template = "welcome" if isinstance(error, UnknownError) else "error"
    user = await fleet.auth.with_cookie(gate.read_cookie(fleet, request, gate.LOGIN_COOKIE))
    return error_reply(fleet.info.public_url, request, error, template, user=user)


def dashboard(fleet: Fleet) -> Starlette:
    routes: list[BaseRoute] = [
        *(Route(path, partial(_show, fleet, page)) for path, page in PAGES.items()),
        *(WebSocketRoute(path, partial(live.follow, fleet, page)) for path, page in PAGES.items()),
        *(Route(path, partial(_serve, fleet, content)) for path, content in CONTENTS.items()),
        *(Route(path, partial(_act, fleet, action), methods=["POST"]) for path, action in ACTIONS.items()),
        Route("/healthz", partial(monitoring.health, fleet)),
        Route("/metrics", partial(monitoring.metrics, fleet)),
        Route("/login/{link}", partial(_log_in, fleet), methods=["GET", "POST"]),
        Route("/logout", partial(_log_out, fleet), methods=["POST"]),
        Route("/static/{name}", partial(_static, StaticFiles(directory=STATIC))),
    ]
    app = Starlette(
        routes=routes, exception_handlers=dict.fromkeys((HopdError, HTTPException), partial(_explain, fleet))
    )
    app.router.redirect_slashes = False
    return app


async def _static(files: StaticFiles, request: Request) -> Response:
    if request.path_params["name"] not in {path.name for path in STATIC.iterdir()}:
        raise HTTPException(404)
    return await files.get_response(request.path_params["name"], request.scope)
