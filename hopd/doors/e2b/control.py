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
from hopd.doors.web.replies import NotAuthenticatedError, read_body
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.boxes.sandboxes import SandboxRequest, details, is_paused
from hopd.fleet.fleet import Fleet
from hopd.store.records import Box, Sandbox, Snapshot

MAX_BODY = 1024 * 1024
M = TypeVar("M", bound=BaseModel)
T = TypeVar("T", Box, Snapshot)
# For each part of E2B's API that hopd lacks, the hint that says what to use instead.
_ALTERNATIVES = {
    "templates": "a template is an image or a snapshot: make one with image build, image pull or create_snapshot",
    "volumes": "/wrk is a drive that all the boxes of a workspace share",
    "secrets": "use: ssh cli@HOST secret set NAME",
    "logs": "read a command's output from its handle, and an agent's with: ssh cli@HOST log BOX",
}


@dataclass
class Call:
    """One authenticated request to the control plane."""

    fleet: Fleet
    who: Principal
    request: Request
    subject: list[str]
    """The names of what the call acted on, for the audit log."""

    async def body(self, model: type[M]) -> M:
        data = await read_body(self.request, MAX_BODY, "a request")
        return model.model_validate_json(data or b"{}")

    def query(self, model: type[M]) -> M:
        """Parses the query string. The values of a repeated parameter are joined with commas."""
        parameters = self.request.query_params
        return model.model_validate({name: ",".join(parameters.getlist(name)) for name in parameters})

    async def sandbox(self) -> Box:
        """Finds the sandbox that the path names, and notes it for the audit log."""
        box = await self.fleet.sandboxes.find(self.who, self.request.path_params["sandbox"])
        self.subject.append(box.name)
        return box

    def view(self, box: Box) -> dict[str, Any]:
        return models.view_sandbox(box, self.fleet.info.app_urls.sandbox_domain)

    async def view_with_keys(self, box: Box) -> dict[str, Any]:
        """Returns the sandbox's JSON with its access tokens, and notes the sandbox for the audit log."""
        keys = await self.fleet.sandboxes.keys(self.who, box)
        self.subject.append(box.name)
        return self.view(box) | {"envdAccessToken": keys["envd"], "trafficAccessToken": keys["traffic"]}

    @property
    def template(self) -> str:
        return TypeAdapter(models.TemplateName).validate_python(self.request.path_params["template"])


Handler = Callable[[Call], Awaitable[Response]]


async def serve(fleet: Fleet, handler: Handler, request: Request) -> Response:
    """Checks the API key and runs the handler. The audit log names the action after the handler's function."""
    try:
        who = await fleet.auth.with_token(request.headers.get("x-api-key", ""))
        if who is None or who.scope.box_id:
            raise NotAuthenticatedError("the API key is missing, revoked or expired", "make one with: ssh cli@HOST e2b")
        call = Call(fleet, who, request, [])
        action = handler.__name__.replace("_", " ")
        async with fleet.audit.recording(who, "e2b", action, call.subject, read_only=request.method == "GET"):
            try:
                return await handler(call)
            except ValidationError as failure:
                fault = failure.errors()[0]
                field_name = ".".join(map(str, fault["loc"]))
                raise UsageError(f"{field_name:.100}: {fault['msg']}", "correct it") from None
    except HopdError as error:
        return error_response(error)


async def create(call: Call) -> Response:
    body = await call.body(models.NewSandbox)
    body.refuse_unsupported()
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
    box = await call.fleet.sandboxes.create(call.who, request)
    return JSONResponse(await call.view_with_keys(box), 201)


def _page(items: Sequence[T], query: models.PageQuery, view: Callable[[T], object], *, newest_first: bool) -> Response:
    """Returns the page of `items` that the query asks for.

    The token for the next page is the position of this page's last item, so removing what was listed does not shift it.
    """

    def position(item: T) -> str:
        return f"{item.created_at:020.6f}{item.id}"

    remaining = sorted(items, key=position, reverse=newest_first)
    if token := query.next_token:
        if newest_first:
            remaining = [item for item in remaining if position(item) < token]
        else:
            remaining = [item for item in remaining if position(item) > token]
    page = remaining[: query.limit]
    headers = {"X-Next-Token": position(page[-1])} if len(remaining) > query.limit else {}
    return JSONResponse([view(item) for item in page], headers=headers)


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
    boxes = await _matching(call, call.query(models.SandboxQuery))
    return JSONResponse([call.view(box) for box in boxes if not is_paused(box)])


async def get_info(call: Call) -> Response:
    return JSONResponse(call.view(await call.sandbox()))


async def kill(call: Call) -> Response:
    await call.fleet.trash.kill_sandbox(call.who, await call.sandbox())
    return Response(status_code=204)


async def connect(call: Call) -> Response:
    box = await call.sandbox()
    body = await call.body(models.Connect)
    if body.size() not in (None, box.size):
        raise UsageError("hopd does not resize a sandbox", "make a new one of that size")
    resumed = await call.fleet.sandboxes.resume(call.who, box, body.timeout, from_disk=not body.memory)
    return JSONResponse(await call.view_with_keys(resumed), 201 if is_paused(box) else 200)


async def resume(call: Call) -> Response:
    """Connects on behalf of older SDKs, which take a conflict to mean that the sandbox was already running."""
    response = await connect(call)
    if response.status_code == 200:
        raise ConflictError("the sandbox is already running")
    return response


async def pause(call: Call) -> Response:
    box = await call.sandbox()
    body = await call.body(models.Pause)
    if not await call.fleet.sandboxes.pause(call.who, box, keep_memory=body.memory):
        raise ConflictError(f"{box.name} is already paused")
    return Response(status_code=204)


async def set_timeout(call: Call) -> Response:
    box = await call.sandbox()
    body = await call.body(models.Timeout)
    await call.fleet.sandboxes.set_timeout(call.who, box, body.timeout)
    return Response(status_code=204)


async def set_retention(call: Call) -> Response:
    box = await call.sandbox()
    body = await call.body(models.PausedRetention)
    await call.fleet.sandboxes.set_retention(call.who, box, body.paused_retention_seconds)
    return Response(status_code=204)


async def set_network(call: Call) -> Response:
    box = await call.sandbox()
    network = await call.body(models.Network)
    await call.fleet.sandboxes.set_network(call.who, box, network.policy(), network.shown())
    return Response(status_code=204)


async def get_metrics(call: Call) -> Response:
    box = await call.sandbox()
    query = call.query(models.MetricsQuery)
    samples = await call.fleet.sandboxes.metrics(call.who, box)
    end = math.inf if query.end is None else query.end
    in_range = [sample for sample in samples if query.start <= int(sample.at) <= end]
    return JSONResponse([models.view_sample(box, sample) for sample in in_range])


async def fork(call: Call) -> Response:
    box = await call.sandbox()
    body = await call.body(models.Fork)
    copies = await call.fleet.sandboxes.fork(call.who, box, body.count, body.timeout)
    return JSONResponse([{"sandbox": await call.view_with_keys(copy)} for copy in copies], 201)


async def create_snapshot(call: Call) -> Response:
    box = await call.sandbox()
    body = await call.body(models.NewSnapshot)
    if not body.memory and call.fleet.info.keeps_memory:
        raise UsageError("a snapshot here has the memory too", "for the disk alone: ssh cli@HOST image save BOX NAME")
    snapshot = await call.fleet.sandboxes.snapshot(call.who, box, body.name)
    return JSONResponse(models.view_snapshot(snapshot), 201)


async def list_snapshots(call: Call) -> Response:
    query = call.query(models.SnapshotQuery)
    matching = [
        snapshot
        for snapshot in await call.fleet.snapshots.all(call.who)
        if query.sandbox in (None, snapshot.box) and query.name in (None, snapshot.name)
    ]
    return _page(matching, query, models.view_snapshot, newest_first=True)


async def delete_snapshot(call: Call) -> Response:
    call.subject.append(call.template)
    await call.fleet.snapshots.remove(call.who, call.template)
    return Response(status_code=204)


async def find_template(call: Call) -> Response:
    await call.fleet.sandboxes.template(call.who, call.template)
    return JSONResponse({"templateID": call.template, "public": False})


async def unsupported(call: Call) -> Response:
    """Refuses any path that has no route, and names hopd's alternative if there is one."""
    segments = call.request.path_params["rest"].split("/")
    for feature, alternative in _ALTERNATIVES.items():
        if feature in segments:
            raise UnsupportedError(f"hopd does not support this part of E2B's {feature}", alternative)
    raise UnsupportedError("hopd does not support this part of E2B's API", "see its docs/e2b.md")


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
