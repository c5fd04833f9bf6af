"""Handles the operations on forks, snapshots and images."""

from typing import Any

from hopd.api import copies
from hopd.api.boxes import BoxView
from hopd.api.fields import Door, Removed
from hopd.doors.operations.call import Call, handler
from hopd.fleet.images.service import NewImage
from hopd.fleet.views.models import view_snapshot


@handler
async def fork(call: Call, request: copies.Fork) -> list[BoxView]:
    forks = await call.fleet.snapshots.fork(call.who, request.box, request.names, call.tell)
    return await call.fleet.reports.view(call.who, forks)


@handler
async def save_snapshot(call: Call, request: copies.SaveSnapshot) -> copies.SnapshotView:
    box = await call.find(request.box)
    return view_snapshot(await call.fleet.snapshots.save(call.who, box, request.name, call.tell))


@handler
async def list_snapshots(call: Call, request: copies.ListSnapshots) -> list[copies.SnapshotView]:
    return [view_snapshot(snapshot) for snapshot in await call.fleet.snapshots.all(call.who)]


@handler
async def remove_snapshot(call: Call, request: copies.RemoveSnapshot) -> Removed:
    await call.fleet.snapshots.remove(call.who, request.name)
    return Removed(removed=[request.name.lower()])


@handler
async def list_images(call: Call, request: copies.ListImages) -> list[copies.OwnImage | copies.BuiltInImage]:
    return [_view_image(facts) for facts in call.fleet.images.all(call.who)]


def _view_image(facts: dict[str, Any]) -> copies.OwnImage | copies.BuiltInImage:
    return copies.OwnImage(**facts) if "shared" in facts else copies.BuiltInImage(**facts)


@handler
async def pull_image(call: Call, request: copies.PullImage) -> copies.OwnImage:
    image = NewImage(request.name, request.agent_cli, request.shared)
    return copies.OwnImage(**await call.fleet.images.pull(call.who, image, request.reference, call.tell))


@handler
async def build_image(call: Call, request: copies.BuildImage) -> copies.OwnImage:
    image = NewImage(request.name, request.agent_cli, request.shared)
    facts = await call.fleet.images.build(
        call.who, image, request.file, request.repo, request.ref, call.read, call.tell
    )
    return copies.OwnImage(**facts)


@handler
async def save_image(call: Call, request: copies.SaveImage) -> copies.OwnImage:
    box = await call.find(request.box)
    image = NewImage(request.name, request.agent_cli)
    return copies.OwnImage(**await call.fleet.images.save(call.who, box, image, call.tell))


@handler
async def remove_image(call: Call, request: copies.RemoveImage) -> Removed:
    await call.fleet.images.remove(call.who, request.name, may_be_shared=call.door is not Door.MCP)
    return Removed(removed=[request.name.lower()])
