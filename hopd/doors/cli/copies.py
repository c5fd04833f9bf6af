"""Forks and snapshots."""

from typing import Annotated

from cyclopts import Parameter

from hopd.doors import rendering
from hopd.doors.cli.caller import BoxName, Caller, Json, app
from hopd.doors.usage import make_app
from hopd.fleet.views import view_snapshot


@app.command
async def fork(
    box: BoxName, /, *name: Annotated[str, Parameter(help="One for each copy.")], json: Json = False, caller: Caller
) -> None:
    """Copy a running box, memory and disk"""
    made = await caller.fleet.copies.fork(caller.user, await caller.find(box), list(name), caller.say)
    views = await caller.fleet.reports.view([it.id for it in made])
    await caller.show(json, views, "".join(f"{it.name} is ready: ssh {it.name}@HOST\n" for it in made))


snapshot = make_app("snapshot", "Keeps copies of boxes, for new --snapshot.")
app.command(snapshot)


@snapshot.command
async def save(box: BoxName, name: str, /, *, json: Json = False, caller: Caller) -> None:
    """Keep a copy of a box as it is now"""
    saved = await caller.fleet.copies.save(caller.user, await caller.find(box), name, caller.say)
    await caller.show(
        json, view_snapshot(saved), f"saved {saved.name}; use it with: new NAME --snapshot {saved.name}\n"
    )


@snapshot.command
async def ls(*, json: Json = False, caller: Caller) -> None:
    """List your snapshots"""
    found = await caller.fleet.copies.of(caller.user)
    rows = ((it.name, it.box, it.workspace, it.image, it.size, rendering.age(it.created_at)) for it in found)
    listing = rendering.table(("NAME", "OF", "WORKSPACE", "IMAGE", "SIZE", "AGE"), rows)
    await caller.show(json, [view_snapshot(it) for it in found], listing)


@snapshot.command
async def rm(name: str, /, *, json: Json = False, caller: Caller) -> None:
    """Remove a snapshot; boxes made from it go on"""
    await caller.fleet.copies.remove(caller.user, name)
    await caller.show(json, {"removed": [name.lower()]}, f"removed {name.lower()}\n")
