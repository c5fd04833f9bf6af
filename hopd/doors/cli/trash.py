"""Removing boxes, and the trash that they go to."""

import time
from typing import Annotated

from cyclopts import Parameter

from box_guest.protocol.durations import duration_in_words, format_duration
from hopd.core.sizes import format_size
from hopd.doors import rendering
from hopd.doors.cli.caller import Caller, Json, Labels, app
from hopd.doors.usage import make_app


@app.command
async def rm(
    *box: Annotated[str, Parameter(help="Names or ids.")],
    label: Labels = None,
    purge: Annotated[bool, Parameter(help="Delete them for good, at once.", show_default=False)] = False,
    json: Json = False,
    caller: Caller,
) -> None:
    """Stop boxes, and move them to the trash"""
    boxes = await caller.select("rm", box, label)
    await (caller.fleet.trash.purge if purge else caller.fleet.trash.put)(caller.who, boxes)
    names = [it.name for it in boxes]
    if label:
        caller.subject.extend(names)
    await caller.show(json, {"removed": names}, "".join(f"removed {name}\n" for name in names))
    kept_for = caller.fleet.trash.kept_for(caller.who)
    if kept_for and not (purge or json) and any(it.ready for it in boxes):
        them, name = ("it", names[0]) if len(names) == 1 else ("them", "NAME")
        caller.tell(f"the trash keeps {them} for {duration_in_words(kept_for)}; to undo this: trash restore {name}")


trash = make_app("trash", "Keeps removed boxes for some days.")
app.command(trash)


@trash.command
async def ls(*, json: Json = False, caller: Caller) -> None:
    """List the boxes that can be restored"""
    boxes = await caller.fleet.trash.contents(caller.who)
    rows = (
        (
            box.name,
            box.id,
            box.image,
            format_size(box.bytes),
            f"{rendering.age(box.removed_at)} ago",
            f"in {format_duration(max(0, box.purge_at - time.time()))}",
        )
        for box in boxes
    )
    await caller.show(json, boxes, rendering.table(("NAME", "ID", "IMAGE", "SIZE", "REMOVED", "DELETED"), rows))


@trash.command
async def restore(
    box: Annotated[str, Parameter(help="An id, or a name, which means the box that was removed last.")],
    /,
    *,
    new_name: Annotated[str | None, Parameter(name="--as", help="Give it this name instead of its own.")] = None,
    json: Json = False,
    caller: Caller,
) -> None:
    """Bring a box back, with its disk and work"""
    restored = await caller.fleet.trash.restore(caller.who, box, new_name)
    await caller.show_box(json, restored, f"restored {restored.name}")


@trash.command
async def empty(
    *box: Annotated[str, Parameter(help="Only these, by name or id.")], json: Json = False, caller: Caller
) -> None:
    """Delete the boxes in the trash for good"""
    names = await caller.fleet.trash.empty(caller.who, list(box))
    told = "".join(f"deleted {name}\n" for name in names) or "the trash is empty\n"
    await caller.show(json, {"purged": names}, told)
