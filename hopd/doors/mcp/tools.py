"""The fleet's tools: one for each row of the table that names a tool, and the three that only MCP has."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field

from hopd.api.boxes import ShowBox
from hopd.api.fields import BoxName, Request, Text
from hopd.api.operation import Effect
from hopd.api.table import OPERATIONS
from hopd.api.tasks import TaskKey, TaskOptions
from hopd.doors import operations
from hopd.doors.mcp import resources
from hopd.doors.mcp.adapters import ADAPTERS
from hopd.doors.mcp.paging import brief
from hopd.doors.mcp.toolbox import Toolbox
from hopd.doors.operations import Call
from hopd.fleet.tasks.task_options import DelegationRequest, request_without_a_project

_MOST_ATTEMPTS = 20

TOOLS = Toolbox()
for _operation in OPERATIONS.values():
    if _operation.tool:
        TOOLS.offer(_operation, ADAPTERS.get(_operation.request))


class WantedBox(Request):
    key: TaskKey
    """Your own name for this piece of work."""
    task: Text | None = None
    """Without one, an empty box is made and kept."""
    agent: bool = False
    image: str | None = None
    keep: bool = False

    def as_request(self) -> DelegationRequest:
        image = self.image or ("claude-code" if self.agent else None)
        options = TaskOptions(agent=self.agent and bool(self.task), keep=self.keep or not self.task, image=image)
        return replace(request_without_a_project(options, self.task or "true"), key=self.key)


class FleetApply(Request):
    """Delegates many tasks. A key that was applied before starts nothing and gives its box, so it is safe to repeat."""

    boxes: Annotated[list[WantedBox], Field(max_length=100)]


@TOOLS.tool(Effect.ADDS, quotes_boxes=True)
async def fleet_apply(call: Call, request: FleetApply) -> object:
    """A key may come twice. Its first entry then makes the box, and the others find that box made."""
    first_of_each_key: dict[str, WantedBox] = {}
    for wanted in request.boxes:
        first_of_each_key.setdefault(wanted.key, wanted)
    requests = [wanted.as_request() for wanted in first_of_each_key.values()]
    accepted = await call.fleet.delegations.delegate(call.who, requests, call.tell)
    views = {view.key: view for view in await call.fleet.reports.applied(call.who, accepted)}
    call.subject.extend(view.name for view in views.values())
    applied = []
    for wanted in request.boxes:
        applied.append(brief(views[wanted.key], 200))
        views[wanted.key].created = False
    return applied


class ListAttempts(Request):
    """Lists the latest 20 attempts at a box's task, each with its prompt, result, cost, check and commit."""

    box: BoxName


@TOOLS.tool(Effect.READS, quotes_boxes=True)
async def box_attempts(call: Call, request: ListAttempts) -> object:
    detail = await operations.boxes.show(call, ShowBox(box=request.box))
    return brief(detail.attempts[-_MOST_ATTEMPTS:], 200)


class ReadResource(Request):
    """Reads hopbox://guide, hopbox://fleet, hopbox://asks, hopbox://home, hopbox://version, hopbox://box/BOX/log,
    hopbox://box/BOX/trace, hopbox://session/ID/events or hopbox://surface/NAME/events?box=BOX.

    For the last four, add ?from=N with the `next` of the page before.
    """

    uri: str


@TOOLS.tool(Effect.READS, quotes_boxes=True)
async def read_resource(call: Call, request: ReadResource) -> object:
    return await resources.read(call, request.uri)
