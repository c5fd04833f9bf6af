"""Forks and snapshots."""

from typing import Annotated

from cyclopts import Parameter

from hopd.doors import rendering
from hopd.doors.cli.caller import BoxName, Caller, Json, app
from hopd.doors.usage import make_app
from hopd.fleet.views.models import view_snapshot


@app.command
async def fork(
    box: BoxName, /, *name: Annotated[str, Parameter(help="One for each copy.")], json: Json = False, caller: Caller
) -> None:
    """Copy a running box, memory and disk"""
    made = await caller.fleet.snapshots.fork(caller.who, box, list(name), caller.tell)
    views = await caller.fleet.reports.view(caller.who, made)
    await caller.show(json, views, "".join(f"{it.name} is ready: {caller.address.ssh(it.name)}\n" for it in made))


snapshot = make_app("snapshot", "Keeps copies of boxes, for new --snapshot.")
app.command(snapshot)


@snapshot.command
async def save(box: BoxName, name: str, /, *, json: Json = False, caller: Caller) -> None:
    """Keep a copy of a box as it is now"""
    saved = await caller.fleet.snapshots.save(caller.who, await caller.find(box), name, caller.tell)
    await caller.show(
        json, view_snapshot(saved), f"saved {saved.name}; use it with: new NAME --snapshot {saved.name}\n"
    )


@snapshot.command
async def ls(*, json: Json = False, caller: Caller) -> None:
    """List your snapshots"""
    found = await caller.fleet.snapshots.all(caller.who)
    rows = ((it.name, it.box, it.workspace, it.image, it.size, rendering.age(it.created_at)) for it in found)
    listing = rendering.table(("NAME", "OF", "WORKSPACE", "IMAGE", "SIZE", "AGE"), rows)
    await caller.show(json, [view_snapshot(it) for it in found], listing)


@snapshot.command
async def rm(name: str, /, *, json: Json = False, caller: Caller) -> None:
    """Remove a snapshot; boxes made from it go on"""
    await caller.fleet.snapshots.remove(caller.who, name)
    await caller.show(json, {"removed": [name.lower()]}, f"removed {name.lower()}\n")
