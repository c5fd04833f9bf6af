"""One box as an MCP server, for an agent that lives elsewhere. The requests' docstrings are what that agent reads."""

import json
from typing import Annotated

from pydantic import ConfigDict, Field

from hopd.api import boxes
from hopd.api.fields import Request
from hopd.api.operation import Effect
from hopd.core.errors import HopdError
from hopd.doors.mcp import adapters
from hopd.doors.mcp.paging import MAX_TEXT, marked_if_cut
from hopd.doors.mcp.toolbox import Toolbox
from hopd.doors.operations import Call
from hopd.link.results import reported_failure

_FILE_TIMEOUT = 300

TOOLS = Toolbox()


class _ToolRequest(Request):
    # A file's content is limited only by the size of an MCP message.
    model_config = ConfigDict(str_max_length=None)


async def _use_files(call: Call, tool: str, request: _ToolRequest, *, uploads: bool = False) -> str:
    """Has `box-guest files` carry out one of the file tools, and returns what it printed."""
    box = await call.find(call.who.scope.box_id or "")
    stdin = json.dumps({"tool": tool, **request.model_dump()}).encode()
    argv = ["box-guest", "files"]
    done = await call.fleet.boxes.execute(call.who, box, argv, stdin, _FILE_TIMEOUT, MAX_TEXT, uploads=uploads)
    if done.status != 0:
        last_line = done.errors.strip().rpartition("\n")[2]
        if failure := reported_failure(last_line):
            raise HopdError(failure.message, failure.hint)
        raise HopdError(done.errors.strip() or f"{tool} exited {done.status}")
    return marked_if_cut(done.output.decode(errors="replace"), done.is_truncated)


class Execute(boxes.BashCommand):
    """Runs a bash command in the box, from the home folder. Returns its output, stderr included, and its exit code."""


@TOOLS.tool(Effect.MAY_DESTROY, quotes_boxes=True)
async def execute(call: Call, request: Execute) -> object:
    return await adapters.execute(call, boxes.Execute(box=call.who.scope.box_id or "", **dict(request)))


class ListFolder(_ToolRequest):
    """Lists a folder. The names of folders end in a slash."""

    path: str = "."


@TOOLS.tool(Effect.READS, quotes_boxes=True)
async def ls(call: Call, request: ListFolder) -> str:
    return await _use_files(call, "ls", request)


class ReadFile(_ToolRequest):
    """Reads up to `limit` lines of a text file, after skipping `offset` lines. Each is shown with its number."""

    path: str
    offset: Annotated[int, Field(ge=0)] = 0
    limit: Annotated[int, Field(gt=0)] = 2000


@TOOLS.tool(Effect.READS, quotes_boxes=True)
async def read_file(call: Call, request: ReadFile) -> str:
    return await _use_files(call, "read_file", request)


class WriteFile(_ToolRequest):
    """Writes a new file, and makes its folders. It refuses a file that exists: use edit_file for that."""

    path: str
    content: str


@TOOLS.tool(Effect.MAY_DESTROY)
async def write_file(call: Call, request: WriteFile) -> str:
    return await _use_files(call, "write_file", request, uploads=True)


class EditFile(_ToolRequest):
    """Replaces exact text in a file. Unless `replace_all` is set, it must occur exactly once."""

    path: str
    old_string: Annotated[str, Field(min_length=1)]
    new_string: str
    replace_all: bool = False


@TOOLS.tool(Effect.MAY_DESTROY)
async def edit_file(call: Call, request: EditFile) -> str:
    return await _use_files(call, "edit_file", request, uploads=True)


class Glob(_ToolRequest):
    """Finds paths by a pattern such as **/*.py."""

    pattern: str


@TOOLS.tool(Effect.READS, quotes_boxes=True)
async def glob(call: Call, request: Glob) -> str:
    return await _use_files(call, "glob", request)


class Grep(_ToolRequest):
    """Finds the lines that match an extended regular expression, in a file or below a folder."""

    pattern: str
    path: str = "."


@TOOLS.tool(Effect.READS, quotes_boxes=True)
async def grep(call: Call, request: Grep) -> str:
    return await _use_files(call, "grep", request)
