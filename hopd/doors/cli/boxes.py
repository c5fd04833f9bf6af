"""Listing and removing boxes."""

from typing import Annotated

from cyclopts import Parameter

from hopd.doors import rendering
from hopd.doors.cli.caller import Caller, Json, app
from hopd.errors import UsageError
from hopd.fleet.names import DEFAULT_WORKSPACE

_WIDTH_WITHOUT_A_TERMINAL = 120


@app.command
async def ps(*, json: Json = False, caller: Caller) -> None:
    """List your boxes and what each is doing"""
    boxes = await caller.fleet.overview(caller.user)
    if json:
        return await caller.show(json, boxes, "")
    rows = (
        (
            box.name if box.workspace == DEFAULT_WORKSPACE else f"{box.name}.{box.workspace}",
            *(box.image, box.state, box.status, rendering.age(box.created_at)),
            (box.message or box.task or "")[:1000].replace("\n", " "),
        )
        for box in boxes
    )
    headings = ("NAME", "IMAGE", "STATE", "STATUS", "AGE", "MESSAGE")
    await caller.terminal.print(rendering.table(headings, rows, caller.terminal.width or _WIDTH_WITHOUT_A_TERMINAL))
    if not boxes:
        caller.terminal.complain("No boxes yet. Logging in makes one: ssh NAME@HOST\n")
    return None


@app.command
async def rm(*box: Annotated[str, Parameter(help="Names or ids.")], json: Json = False, caller: Caller) -> None:
    """Remove boxes, with their disks and transcripts"""
    if not box:
        raise UsageError("rm needs a box", "name one; ps lists them")
    # All are found first, so that one typo removes nothing.
    found = {it.id: it for it in [await caller.fleet.boxes.find(caller.user, reference) for reference in box]}
    for it in found.values():
        await caller.fleet.boxes.remove(it)
    names = [it.name for it in found.values()]
    await caller.show(json, {"removed": names}, "".join(f"removed {name}\n" for name in names))
