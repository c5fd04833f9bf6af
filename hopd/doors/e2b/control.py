"""The control plane: making, listing, pausing, copying and killing sandboxes."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import parse_qsl, unquote

from pydantic import BaseModel, TypeAdapter, ValidationError
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from hopd.core.errors import HopdError, UsageError
from hopd.doors.e2b import models
from hopd.doors.e2b.errors import ConflictError, UnsupportedError, error_response
from hopd.doors.web.replies import UnknownError, read_body
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.boxes.sandboxes import SandboxRequest, details, is_paused
from hopd.fleet.fleet import Fleet
from hopd.store.records import Box, Sandbox, Snapshot

MAX_BODY = 1024 * 1024
M = TypeVar("M", bound=BaseModel)
T = TypeVar("T", Box, Snapshot)
_OWN_WAYS = {
    "templates": "a template is an image or a snapshot: make one with image build, image pull or create_snapshot",
    "volumes": "/wrk is a drive that all the boxes of a workspace share",
    "secrets": "use: ssh cli@HOST secret set NAME",
    "logs": "read a command's output from its handle, and an agent's with: ssh cli@HOST log BOX",
}


@dataclass
class Call:
    fleet: Fleet
    who: Principal
    request: Request
    subject: list[str]
    """For the audit."""

    async def body(self, kind: type[M]) -> M:
        return kind.model_validate_json(await read_body(self.request, MAX_BODY, "a request") or b"{}")

    def query(self, kind: type[M]) -> M:
        given = self.request.query_params
        return kind.model_validate({name: ",".join(given.getlist(name)) for name in given})

    async def sandbox(self) -> Box:
        box = await self.fleet.sandboxes.find(self.who, self.request.path_params["sandbox"])
        self.subject.append(box.name)
        return box

    def view(self, box: Box) -> dict[str, Any]:
        return models.view_sandbox(box, self.fleet.info.app_urls.sandbox_domain)

    async def with_keys(self, box: Box) -> dict[str, Any]:
        keys = await self.fleet.sandboxes.keys(self.who, box)
        self.subject.append(box.name)
        return self.view(box) | {"envdAccessToken": keys["envd"], "trafficAccessToken": keys["traffic"]}

    @property
    def template(self) -> str:
        return TypeAdapter(models.TemplateName).validate_python(self.request.path_params["template"])


Handler = Callable[[Call], Awaitable[Response]]


async def serve(fleet: Fleet, handler: Handler, request: Request) -> Response:
    try:
        if (who := await fleet.auth.with_token(request.headers.get("x-api-key", ""))) is None or who.scope.box_id:
            raise UnknownError("the API key is missing, revoked or expired", "make one with: ssh cli@HOST e2b")
        call, action = Call(fleet, who, request, []), handler.__name__.replace("_", " ")
        async with fleet.audit.recording(who, "e2b", action, call.subject, read_only=request.method == "GET"):
            try:
                return await handler(call)
            except ValidationError as failure:
                fault = failure.errors()[0]
                raise UsageError(f"{'.'.join(map(str, fault['loc'])):.100}: {fault['msg']}", "correct it") from None
    except HopdError as error:
        return error_response(error)


async def create(call: Call) -> Response:
    (body := await call.body(models.NewSandbox)).refuse_unsupported()
    network = (body.network or models.Network()).model_copy(
        update={"allow_internet_access": body.allow_internet_access}
    )
    sandbox = Sandbox(
        **body.model_dump(include={"template", "timeout", "auto_pause", "auto_pause_memory"}),
        metadata=body.metadata or {},
        network=network.shown(),
        auto_resume=bool(body.auto_resume and body.auto_resume.enabled),
        retention=body.paused_retention_seconds,
    )
    key = call.request.headers.get("idempotency-key")
    request = SandboxRequest(sandbox, body.env_vars or {}, body.size(), network.policy(), key)
    return JSONResponse(await call.with_keys(await call.fleet.sandboxes.create(call.who, request)), 201)


def _page(found: Sequence[T], query: models.PageQuery, view: Callable[[T], object], *, newest_first: bool) -> Response:
    """A page's token is where it ends, so removing what was listed does not shift the next page."""

    def position(it: T) -> str:
        return f"{it.created_at:020.6f}{it.id}"

    rest = sorted(found, key=position, reverse=newest_first)
    if after := query.next_token:
        rest = [it for it in rest if (position(it) < after if newest_first else position(it) > after)]
    more = {"X-Next-Token": position(rest[query.limit - 1])} if len(rest) > query.limit else {}
    return JSONResponse([view(it) for it in rest[: query.limit]], headers=more)


async def _matching(call: Call, query: models.SandboxQuery) -> list[Box]:
    # The SDKs quote each key and value before they join them as a query.
    wanted = {unquote(key): unquote(value) for key, value in parse_qsl(query.metadata, keep_blank_values=True)}
    return [
        box
        for box in await call.fleet.sandboxes.all(call.who)
        if wanted.items() <= details(box).metadata.items()
        and models.state_of(box) in query.state.split(",")
        and query.template in (None, details(box).template)
        and (query.started_after is None or box.created_at >= query.started_after.timestamp())
    ]


async def list_all(call: Call) -> Response:
    query = call.query(models.SandboxQuery)
    return _page(await _matching(call, query), query, call.view, newest_first=query.order == "desc")


async def list_running(call: Call) -> Response:
    return JSONResponse(
        [call.view(it) for it in await _matching(call, call.query(models.SandboxQuery)) if not is_paused(it)]
    )


async def get_info(call: Call) -> Response:
    return JSONResponse(call.view(await call.sandbox()))


async def kill(call: Call) -> Response:
    await call.fleet.trash.kill_sandbox(call.who, await call.sandbox())
    return Response(status_code=204)


async def connect(call: Call) -> Response:
    box, body = await call.sandbox(), await call.body(models.Connect)
    if body.size() not in (None, box.size):
        raise UsageError("hopd does not resize a sandbox", "make a new one of that size")
    resumed = await call.fleet.sandboxes.resume(call.who, box, body.timeout, from_disk=not body.memory)
    return JSONResponse(await call.with_keys(resumed), 201 if is_paused(box) else 200)


async def resume(call: Call) -> Response:
    """For older SDKs, which take a conflict to mean that it was running."""
    if (response := await connect(call)).status_code == 200:
        raise ConflictError("the sandbox is already running")
    return response


async def pause(call: Call) -> Response:
    box, body = await call.sandbox(), await call.body(models.Pause)
    if not await call.fleet.sandboxes.pause(call.who, box, keep_memory=body.memory):
        raise ConflictError(f"{box.name} is already paused")
    return Response(status_code=204)


async def set_timeout(call: Call) -> Response:
    await call.fleet.sandboxes.set_timeout(call.who, await call.sandbox(), (await call.body(models.Timeout)).timeout)
    return Response(status_code=204)


async def set_retention(call: Call) -> Response:
    box, body = await call.sandbox(), await call.body(models.PausedRetention)
    await call.fleet.sandboxes.set_retention(call.who, box, body.paused_retention_seconds)
    return Response(status_code=204)


async def set_network(call: Call) -> Response:
    box, network = await call.sandbox(), await call.body(models.Network)
    await call.fleet.sandboxes.set_network(call.who, box, network.policy(), network.shown())
    return Response(status_code=204)


async def get_metrics(call: Call) -> Response:
    box, query = await call.sandbox(), call.query(models.MetricsQuery)
    samples = await call.fleet.sandboxes.metrics(call.who, box)
    end = math.inf if query.end is None else query.end
    return JSONResponse([models.view_sample(box, it) for it in samples if query.start <= int(it.at) <= end])


async def fork(call: Call) -> Response:
    box, body = await call.sandbox(), await call.body(models.Fork)
    copies = await call.fleet.sandboxes.fork(call.who, box, body.count, body.timeout)
    return JSONResponse([{"sandbox": await call.with_keys(it)} for it in copies], 201)


async def create_snapshot(call: Call) -> Response:
    box, body = await call.sandbox(), await call.body(models.NewSnapshot)
    if not body.memory and call.fleet.info.keeps_memory:
        raise UsageError("a snapshot here has the memory too", "for the disk alone: ssh cli@HOST image save BOX NAME")
    return JSONResponse(models.view_snapshot(await call.fleet.sandboxes.snapshot(call.who, box, body.name)), 201)


async def list_snapshots(call: Call) -> Response:
    query, everything = call.query(models.SnapshotQuery), await call.fleet.snapshots.all(call.who)
    found = [it for it in everything if query.sandbox in (None, it.box) and query.name in (None, it.name)]
    return _page(found, query, models.view_snapshot, newest_first=True)


async def delete_snapshot(call: Call) -> Response:
    call.subject.append(call.template)
    await call.fleet.snapshots.remove(call.who, call.template)
    return Response(status_code=204)


async def find_template(call: Call) -> Response:
    await call.fleet.sandboxes.template(call.who, call.template)
    return JSONResponse({"templateID": call.template, "public": False})


async def unsupported(call: Call) -> Response:
    parts = call.request.path_params["rest"].split("/")
    what = next((it for it in _OWN_WAYS if it in parts), None)
    raise UnsupportedError(
        f"hopd does not support this part of E2B's {what or 'API'}", _OWN_WAYS.get(what or "", "see its docs/e2b.md")
    )


_ONE = "/sandboxes/{sandbox}"
ROUTES: dict[tuple[str, str], Handler] = {
    ("POST", "/sandboxes"): create,
    ("POST", "/v2/sandboxes"): create,
    ("GET", "/sandboxes"): list_running,
    ("GET", "/v2/sandboxes"): list_all,
    ("GET", _ONE): get_info,
    ("DELETE", _ONE): kill,
    ("POST", f"{_ONE}/connect"): connect,
    ("POST", f"/v2{_ONE}/connect"): connect,
    ("POST", f"{_ONE}/resume"): resume,
    ("POST", f"{_ONE}/pause"): pause,
    ("POST", f"{_ONE}/timeout"): set_timeout,
    ("PUT", f"{_ONE}/paused-retention"): set_retention,
    ("PUT", f"{_ONE}/network"): set_network,
    ("GET", f"{_ONE}/metrics"): get_metrics,
    ("POST", f"{_ONE}/fork"): fork,
    ("POST", f"{_ONE}/snapshots"): create_snapshot,
    ("GET", "/snapshots"): list_snapshots,
    ("GET", "/templates/aliases/{template:path}"): find_template,
    ("DELETE", "/templates/{template}"): delete_snapshot,
}
