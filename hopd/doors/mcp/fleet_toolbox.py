"""The fleet's toolbox, and the arguments that its tools share."""

from typing import Annotated

from pydantic import Field

from hopd.doors.mcp.toolbox import Caller, Toolbox
from hopd.fleet.boxes.options import parse_labels
from hopd.fleet.tasks.task_options import pairs_of
from hopd.store.records import Box

TOOLS = Toolbox()

BoxName = Annotated[str, Field(description="A box's name or id.")]
BoxNames = Annotated[
    str | Annotated[list[str], Field(min_length=1, max_length=100)], Field(description="One box, or a list.")
]
Duration = Annotated[str | float | None, Field(description="Seconds, or text such as 10m or 1h30m.")]
Egress = Annotated[str | None, Field(description="What it may reach: open, none, ask, or hosts with commas.")]
Labels = Annotated[dict[str, str] | None, Field(description="In place of names: the boxes that have all of these.")]
TaskFileText = Annotated[str, Field(description="The TOML itself.")]
Image = Annotated[str | None, Field(description="base, claude-code, codex, docker, or one of your user's own.")]
Size = Annotated[str | None, Field(description="small, medium or large.")]
Spawn = Annotated[int, Field(description="How many boxes of its own it may have at once.")]
Cwd = Annotated[str | None, Field(description="By default, the one repository in the box's home, or else the home.")]
Tools = Annotated[list[str] | str | None, Field(description="Only these of the agent's tools, as Read or Bash(git *).")]
TrustRepo = Annotated[
    bool, Field(description="Also run the repository's hooks and MCP servers, if your user trusts it.")
]


async def select(caller: Caller, boxes: str | list[str] | None, labels: dict[str, str] | None) -> list[Box]:
    named = [boxes] if isinstance(boxes, str) else boxes or []
    return await caller.fleet.boxes.select(caller.who, named, parse_labels(pairs_of(labels)))
