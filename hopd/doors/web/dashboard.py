"""The dashboard's routes. A GET changes nothing, and a POST must come from one of its own pages."""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from urllib.parse import quote, unquote, urlsplit

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.staticfiles import StaticFiles

from hopd.core.errors import HopdError, NotFoundError
from hopd.doors.web import actions, apps, contents, fleet_actions, gate, live, monitoring
from hopd.doors.web.forms import Form, Sends, key_of, read_form
from hopd.doors.web.live import Page, Visit
from hopd.doors.web.pages import account, changes, outputs, removal
from hopd.doors.web.pages import box as box_pages
from hopd.doors.web.pages import fleet as fleet_pages
from hopd.doors.web.pages import surfaces as surface_pages
from hopd.doors.web.proxy import target_of
from hopd.doors.web.replies import GUARDS, STATIC, NotAuthenticatedError, error_reply, render, status_of, wants_a_page
from hopd.doors.web.wording import for_a_page
from hopd.fleet.accounts.audit import subject_of
from hopd.fleet.fleet import Fleet

Action = Callable[[Visit, Form], Awaitable[str]]
Content = Callable[[Visit], Awaitable[Response]]

PAGES: dict[str, Page] = {
    "/": fleet_pages.first_page,
    "/new": fleet_pages.new_task,
    "/projects": account.projects,
    "/projects/{name}": account.project,
    "/schedules": account.schedules,
    "/schedules/{name}": account.schedule,
    "/spending": account.spending,
    "/trash": account.trash,
    "/asks/{ask}": fleet_pages.ask,
    "/batches/{batch}": fleet_pages.batch,
    "/batches/{batch}/removal": removal.of_a_batch,
    "/boxes/{box}": box_pages.talk,
    "/boxes/{box}/diff": changes.changes,
    "/boxes/{box}/outputs": outputs.listing,
    "/boxes/{box}/output": outputs.viewer,
    "/boxes/{box}/steps": box_pages.steps,
    "/boxes/{box}/trace": box_pages.trace,
    "/boxes/{box}/removal": removal.of_a_box,
    "/surfaces": surface_pages.listing,
    "/surfaces/{surface}": surface_pages.viewer,
}
CONTENTS: dict[str, Content] = {
    "/boxes/{box}/lines": changes.lines,
    "/boxes/{box}/output/content": outputs.content,
    "/boxes/{box}/output/download": outputs.download,
    "/boxes/{box}/conversation": contents.conversation,
    "/boxes/{box}/patch": contents.patch,
    "/surfaces/{surface}/content": contents.surface,
    "/apps/{app}": apps.hand_over,
}
ACTIONS: dict[str, Action] = {
    "/tasks": actions.delegate,
    "/merge": fleet_actions.merge,
    "/pull-requests": fleet_actions.open_pull_requests,
    "/projects/{name}/refresh": fleet_actions.refresh_project,
    "/schedules/{name}/run": fleet_actions.run_schedule,
    "/schedules/{name}/pause": fleet_actions.pause_schedule,
    "/schedules/{name}/resume": fleet_actions.resume_schedule,
    "/trash/undo": fleet_actions.undo_removal,
    "/trash/{trashed}/restore": fleet_actions.restore,
    "/trash/{trashed}/purge": fleet_actions.purge,
    "/asks/{ask}/answer": actions.answer,
    "/batches/{batch}/stop": fleet_actions.stop_batch,
    "/batches/{batch}/remove": fleet_actions.remove_batch,
    "/boxes/{box}/sessions": actions.start_session,
    "/boxes/{box}/follow-up": actions.follow_up,
    "/boxes/{box}/continue": actions.continue_run,
    "/boxes/{box}/say": actions.say,
    "/boxes/{box}/rewind": actions.rewind,
    "/boxes/{box}/retry": actions.retry,
    "/boxes/{box}/review": actions.review,
    "/boxes/{box}/stop": actions.stop,
    "/boxes/{box}/push": actions.push,
    "/boxes/{box}/fork": actions.fork,
    "/boxes/{box}/suspend": actions.suspend,
    "/boxes/{box}/resume": actions.resume,
    "/boxes/{box}/remove": fleet_actions.remove,
    "/sessions/{session}/turns": actions.send_turn,
    "/sessions/{session}/cancel": actions.cancel_turn,
    "/sessions/{session}/end": actions.end_session,
    "/surfaces/{surface}/events": actions.add_event,
    "/surfaces/{surface}/problems": actions.add_problem,
}
_TIME_TO_LOG_IN = 3600
# Matches a path on this host. A browser would take one that starts with // or /\ for another host.
_OWN_PATH = re.compile(r"/(?![/\\])[!-~]{0,2000}")


def _go_to(fleet: Fleet, path: str) -> Response:
    return RedirectResponse(urlsplit(fleet.info.public_url).path + path, 303, GUARDS)


async def _show(fleet: Fleet, page: Page, request: Request) -> Response:
    user = await gate.visitor(fleet, request)
    view = await page(Visit(fleet, user, request))
    return render(fleet.info, view.template, user=user, regions=view.items(), **view.values)


async def _serve(fleet: Fleet, content: Content, request: Request) -> Response:
    user = await gate.visitor(fleet, request)
    return await content(Visit(fleet, user, request))


async def _act(fleet: Fleet, sends: Sends, action: Action, request: Request) -> Response:
    """Runs a form's action, and says which page comes next: in JSON to the dashboard's script, or by a redirect."""
    user = await gate.visitor(fleet, request)
    visit = Visit(fleet, user, request, subject=subject_of(request.path_params))
    name = action.__name__.replace("_", " ")
    is_a_surfaces = action in (actions.add_event, actions.add_problem)
    async with fleet.audit.recording(visit.who, "web", name, visit.subject, read_only=is_a_surfaces):
        gate.check_origin(request, fleet.info.public_url)
        form = await read_form(request)
        path = await sends.once(visit.who.user_id, key_of(form), partial(action, visit, form))
    if request.headers.get("accept") == "application/json":
        return JSONResponse({"next": urlsplit(fleet.info.public_url).path + path}, headers=GUARDS)
    return _go_to(fleet, path)


async def _log_in(fleet: Fleet, request: Request) -> Response:
    link = request.path_params["link"]
    if request.method != "POST":
        holder = await fleet.auth.with_link(link)
        return render(fleet.info, "login", name=holder.name)
    gate.check_origin(request, fleet.info.public_url)
    user, cookie = await fleet.auth.redeem_link(link)
    fleet.audit.note(user, "web", "log in", "")
    wanted = unquote(gate.read_cookie(fleet, request, gate.NEXT_COOKIE))
    response = _onward(fleet, wanted if _OWN_PATH.fullmatch(wanted) else "/")
    gate.set_cookie(fleet, response, gate.LOGIN_COOKIE, cookie)
    if wanted:
        gate.set_cookie(fleet, response, gate.NEXT_COOKIE, "")
    return response


def _onward(fleet: Fleet, path: str) -> Response:
    """Leads on from the login's form. An app is on another host, where `form-action` lets no form's redirect go."""
    if not path.startswith("/apps/"):
        return _go_to(fleet, path)
    page = render(fleet.info, "onward", path=path)
    page.headers["Refresh"] = f"0; url={urlsplit(fleet.info.public_url).path}{path}"
    return page


async def _log_out(fleet: Fleet, request: Request) -> Response:
    gate.check_origin(request, fleet.info.public_url)
    await fleet.auth.end_cookie(gate.read_cookie(fleet, request, gate.LOGIN_COOKIE))
    response = _go_to(fleet, "/")
    gate.set_cookie(fleet, response, gate.LOGIN_COOKIE, "")
    return response


async def _explain(fleet: Fleet, request: Request, error: Exception) -> Response:
    """Turns an error into a reply. A visitor who must first log in gets a cookie that leads back to this page."""
    if not isinstance(error, HopdError):
        error = NotFoundError("there is nothing at this path; the dashboard is at /, and MCP is at /mcp")
    if request.headers.get("sec-fetch-dest") == "iframe":
        return contents.back_to_the_viewer(request, status_of(error))
    template = "welcome" if isinstance(error, NotAuthenticatedError) else "error"
    user = await fleet.auth.with_cookie(gate.read_cookie(fleet, request, gate.LOGIN_COOKIE))
    reply = error_reply(fleet.info, request, for_a_page(error, fleet.info.ssh), template, user=user)
    if template == "welcome" and request.method == "GET" and wants_a_page(request):
        gate.set_cookie(fleet, reply, gate.NEXT_COOKIE, quote(target_of(request.scope), safe=""), _TIME_TO_LOG_IN)
    return reply


def dashboard(fleet: Fleet) -> Starlette:
    sends = Sends()
    routes: list[BaseRoute] = [
        *(Route(path, partial(_show, fleet, page)) for path, page in PAGES.items()),
        *(WebSocketRoute(path, partial(live.follow, fleet, page)) for path, page in PAGES.items()),
        *(Route(path, partial(_serve, fleet, content)) for path, content in CONTENTS.items()),
        *(Route(path, partial(_act, fleet, sends, action), methods=["POST"]) for path, action in ACTIONS.items()),
        Route("/healthz", partial(monitoring.health, fleet)),
        Route("/metrics", partial(monitoring.metrics, fleet)),
        Route("/login/{link}", partial(_log_in, fleet), methods=["GET", "POST"]),
        Route("/logout", partial(_log_out, fleet), methods=["POST"]),
        Route("/static/{file}", partial(_static, StaticFiles(directory=STATIC))),
    ]
    app = Starlette(
        routes=routes, exception_handlers=dict.fromkeys((HopdError, HTTPException), partial(_explain, fleet))
    )
    app.router.redirect_slashes = False
    return app


async def _static(files: StaticFiles, request: Request) -> Response:
    if request.path_params["file"] not in {path.name for path in STATIC.iterdir()}:
        raise HTTPException(404)
    reply = await files.get_response(request.path_params["file"], request.scope)
    reply.headers["Cache-Control"] = "no-cache"  # Scripts import each other by names that an upgrade does not change.
    return reply
