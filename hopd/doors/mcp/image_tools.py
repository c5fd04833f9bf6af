"""The tools for a user's own images. Their docstrings are what a model reads."""

from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated

from pydantic import Field

from hopd.core.errors import HopdError
from hopd.doors.mcp.fleet_toolbox import TOOLS, BoxName
from hopd.doors.mcp.toolbox import Caller, Effect
from hopd.fleet.base.progress import Progress
from hopd.fleet.images.service import NewImage, no_input

AgentCli = Annotated[str | None, Field(description="claude-code, which is the default, or codex.")]


async def _with_its_output(work: Callable[[Progress], Awaitable[object]]) -> object:
    """A model sees no progress, so a failure brings the end of it."""
    lines = deque[str](maxlen=30)
    try:
        return await work(lambda news: lines.append(news[:300]))
    except HopdError as error:
        raise type(error)("\n".join([*lines, error.message]), error.hint) from None


@TOOLS.tool(Effect.MAY_DESTROY, from_boxes=True)
async def image_pull(caller: Caller, name: str, reference: str, agent_cli: AgentCli = None) -> object:
    """Makes an image for boxes from one in an OCI registry, such as python:3.13. hopbox://images lists them."""
    return await _with_its_output(partial(caller.fleet.images.pull, caller.who, NewImage(name, agent_cli), reference))


@TOOLS.tool(Effect.MAY_DESTROY, from_boxes=True)
async def image_build(
    caller: Caller,
    name: str,
    repo: Annotated[str, Field(description="A URL, or a repository in /wrk.")],
    ref: str | None = None,
    file: Annotated[str | None, Field(description="By default, its devcontainer.json or Dockerfile.")] = None,
    agent_cli: AgentCli = None,
) -> object:
    """Builds an image for boxes from a repository."""
    new = NewImage(name, agent_cli)
    return await _with_its_output(partial(caller.fleet.images.build, caller.who, new, file, repo, ref, no_input))


@TOOLS.tool(Effect.MAY_DESTROY, from_boxes=True)
async def image_save(caller: Caller, box: BoxName, name: str, agent_cli: AgentCli = None) -> object:
    """Makes an image of a box's disk, for new boxes in the same workspace."""
    found, new = await caller.find(box), NewImage(name, agent_cli)
    return await _with_its_output(partial(caller.fleet.images.save, caller.who, found, new))


@TOOLS.tool(Effect.MAY_DESTROY)
async def image_rm(caller: Caller, name: str) -> object:
    """Removes one of your user's own images. Its boxes go on."""
    await caller.fleet.images.remove(caller.who, name, may_be_shared=False)
    return {"removed": [name.lower()]}
