"""Suspending, waking, restarting and moving boxes."""

from typing import Annotated

from cyclopts import Parameter

from hopd.core.errors import UsageError
from hopd.doors.cli.caller import AlwaysOn, BoxName, Caller, DeleteAfter, Json, Ttl, app
from hopd.fleet.boxes.options import Lifetime
from hopd.store.records import State


@app.command
async def suspend(box: BoxName, /, *, json: Json = False, caller: Caller) -> None:
    """Put a box to sleep, with its memory on disk"""
    found = await caller.find(box)
    await caller.fleet.boxes.suspend(caller.who, found)
    loss = "" if caller.fleet.info.keeps_memory else "; its disk is kept, and its processes have ended"
    await caller.show_box(json, found, f"{found.name} is {'off' if found.state is State.OFF else f'suspended{loss}'}")


@app.command
async def resume(box: BoxName, /, *, json: Json = False, caller: Caller) -> None:
    """Wake a box, as a login would"""
    found = await caller.find(box)
    await caller.fleet.boxes.resume(caller.who, found, caller.tell)
    await caller.show_box(json, found, f"{found.name} is running")


@app.command
async def restart(box: BoxName, /, *, json: Json = False, caller: Caller) -> None:
    """End a box's processes, and boot it from its disk"""
    found = await caller.find(box)
    caller.tell(f"restarting {found.name}")
    await caller.fleet.boxes.restart(caller.who, found)
    await caller.show_box(json, found, f"{found.name} is running")


@app.command
async def move(
    box: BoxName,
    node: Annotated[str, Parameter(help="A node's name, as ps shows them.")],
    /,
    *,
    json: Json = False,
    caller: Caller,
) -> None:
    """Take a box and its disk to another node"""
    found = await caller.find(box)
    await caller.fleet.boxes.move(caller.who, found, node, caller.tell)
    await caller.show_box(json, found, f"{found.name} is on {node}")


@app.command
async def extend(
    box: BoxName,
    /,
    *,
    ttl: Ttl = None,
    always_on: AlwaysOn = False,
    delete_after: DeleteAfter = None,
    json: Json = False,
    caller: Caller,
) -> None:
    """Set a box's deadlines anew, counting from now"""
    lifetime = Lifetime.parse(ttl, delete_after, always_on)
    if lifetime == Lifetime():
        raise UsageError("extend needs a new deadline", "give --ttl D, --always-on or --delete-after D")
    found = await caller.find(box)
    await caller.fleet.boxes.extend(caller.who, found, lifetime)
    await caller.show_box(json, found, f"{found.name} {lifetime.in_words()}")
