"""Users' own images."""

from typing import Annotated, Any

from cyclopts import Parameter

from hopd.core.errors import UsageError
from hopd.core.sizes import format_size
from hopd.doors import rendering
from hopd.doors.cli.caller import BoxName, Caller, Context, Json, app
from hopd.doors.usage import make_app
from hopd.fleet.images.service import NewImage

image = make_app("image", "Makes images of your own, for boxes to start from.")
app.command(image)
Name = Annotated[str, Parameter(help="The image's name. One of yours that has it is replaced.")]
AgentCli = Annotated[str | None, Parameter(help="Its agent: claude-code, which is the default, or codex.")]
Shared = Annotated[bool, Parameter(help="For every user. Admins only.", show_default=False)]


@app.command
async def images(*, json: Json = False, caller: Caller) -> None:
    """List the images that boxes are made from"""
    listing = caller.fleet.images.all(caller.who)
    await caller.show(json, listing, rendering.images_table(listing, caller.terminal.width))


@image.command
async def pull(
    name: Name,
    reference: Annotated[str, Parameter(help="Such as python:3.13, or ghcr.io/me/app:1.")],
    /,
    *,
    agent_cli: AgentCli = None,
    shared: Shared = False,
    json: Json = False,
    caller: Caller,
) -> None:
    """Make an image of one in an OCI registry"""
    made = await caller.fleet.images.pull(caller.who, NewImage(name, agent_cli, shared), reference, caller.tell)
    await _show(caller, json, made)


@image.command
async def build(
    name: Name,
    /,
    *,
    file: Annotated[str | None, Parameter(help="The Dockerfile or devcontainer.json, if not the usual one.")] = None,
    repo: Annotated[str | None, Parameter(help="Build from this URL, not from a tar on stdin.")] = None,
    ref: Annotated[str | None, Parameter(help="Its branch, tag or commit.")] = None,
    agent_cli: AgentCli = None,
    shared: Shared = False,
    json: Json = False,
    caller: Caller,
) -> None:
    """Build a Dockerfile or a devcontainer.json"""
    if caller.terminal.width and not repo:
        raise UsageError("image build reads a tar, which a terminal would garble", "run ssh without -t, or give --repo")
    new = NewImage(name, agent_cli, shared)
    await _show(
        caller,
        json,
        await caller.fleet.images.build(caller.who, new, file, repo, ref, caller.terminal.read, caller.tell),
    )


@image.command
async def save(box: BoxName, name: Name, /, *, agent_cli: AgentCli = None, json: Json = False, caller: Caller) -> None:
    """Make an image of a box's disk"""
    made = await caller.fleet.images.save(caller.who, await caller.find(box), NewImage(name, agent_cli), caller.tell)
    await _show(caller, json, made)


@image.command
async def rm(
    name: Annotated[str, Parameter(help="The image's name.")], /, *, json: Json = False, caller: Caller
) -> None:
    """Remove an image. Its boxes go on"""
    await caller.fleet.images.remove(caller.who, name)
    await caller.show(json, {"removed": [name.lower()]}, f"removed {name.lower()}\n")


async def _show(caller: Context, json: bool, made: dict[str, Any]) -> None:
    login = caller.address.ssh(f"NAME:{made['name']}")
    news = f"made the image {made['name']} ({format_size(made['size'])}); for a box of it: {login}"
    await caller.show(json, made, f"{news}\n")
