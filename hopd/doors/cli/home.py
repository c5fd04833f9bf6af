"""The files that each new box gets in its home folder."""

from hopd.core.errors import UsageError
from hopd.core.sizes import format_size
from hopd.doors import rendering
from hopd.doors.cli.caller import Caller, Json, Workspace, app
from hopd.doors.usage import make_app
from hopd.fleet.accounts.home_archive import MAX_SIZE
from hopd.fleet.views.models import view_home
from hopd.store.records import Home

home = make_app("home", "Lays your own files over the home of each new box.")
app.command(home)


@home.command(name="set")
async def set_(*, workspace: Workspace = None, json: Json = False, caller: Caller) -> None:
    """Give new boxes the files of a tar on stdin"""
    if caller.terminal.width:
        raise UsageError("home set reads a tar, which a terminal would garble", "run ssh without -t")
    stored = await caller.fleet.homes.set(caller.who, workspace, await caller.terminal.read_input("a tar", MAX_SIZE))
    boxes = f"each new box of the workspace {stored.workspace}" if stored.workspace else "each new box"
    await caller.show(json, view_home(stored), f"{boxes} gets {len(stored.files)} files: {_summary(stored)}\n")


@home.command
async def ls(*, json: Json = False, caller: Caller) -> None:
    """List the files that new boxes get"""
    found = await caller.fleet.homes.all(caller.who)
    rows = (
        (it.workspace or "(all)", len(it.files), format_size(it.size), rendering.age(it.updated_at), _summary(it))
        for it in found
    )
    table = rendering.table(("WORKSPACE", "FILES", "SIZE", "AGE", "HOLDS"), rows, caller.width, wrap=True)
    await caller.show(json, [view_home(it) for it in found], table)


@home.command
async def rm(*, workspace: Workspace = None, json: Json = False, caller: Caller) -> None:
    """Stop giving new boxes those files"""
    await caller.fleet.homes.remove(caller.who, workspace)
    await caller.show(json, {"removed": [workspace]}, "removed; the boxes that have the files keep them\n")


def _summary(stored: Home) -> str:
    """Its paths, to a depth of two."""
    paths = list(dict.fromkeys("/".join(path.split("/")[:2]) for path in stored.files))
    return " ".join(paths[:20]) + " …" * (len(paths) > 20)
