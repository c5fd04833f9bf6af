"""One box as an MCP server, for an agent that lives elsewhere."""

import json
import secrets
from typing import Annotated, Any

from pydantic import Field

from hopd.core.errors import HopdError
from hopd.doors.mcp.paging import MAX_TEXT, start_that_fits
from hopd.doors.mcp.toolbox import Caller, Effect, Toolbox
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.fleet import Fleet
from hopd.link.results import reported_failure
from hopd.store.records import Box

PATH = "/mcp/box"
Timeout = Annotated[float, Field(ge=0, lt=1e9, description="Seconds, after which exit_code is 124. 0 waits for ever.")]
_FILE_TIMEOUT = 300
_CUT = "\n[cut: the rest does not fit a page]"

TOOLS = Toolbox()


async def attach(fleet: Fleet, who: Principal, box: Box) -> dict[str, Any]:
    name = f"{box.name[:30]}-{secrets.token_hex(3)}"
    token = await fleet.tokens.issue(who, name, box)
    return {
        "provider": "hopd",
        "sandboxId": box.id,
        "mcpUrl": fleet.info.public_url + PATH,
        "token": token,
        "tokenName": name,
        "authHeaders": {"Authorization": f"Bearer {token}"},
        "allowOrigin": fleet.info.public_url,
    }


async def run_command(caller: Caller, reference: str, command: str, timeout: float) -> dict[str, object]:
    # The command comes on stdin, so that it may be of any length.
    argv = ["bash", "-c", 'exec 2>&1; script=$(cat); eval "$script" </dev/null']
    done = await caller.fleet.boxes.execute(
        caller.who, await caller.find(reference), argv, command.encode(errors="replace"), timeout or None, MAX_TEXT
    )
    shown = start_that_fits(output := done.output.decode(errors="replace"))
    is_cut = done.cut or shown != output
    return {"output": shown + _CUT * is_cut, "exit_code": done.status, "truncated": is_cut}


async def _files(caller: Caller, tool: str, *, uploads: bool = False, **request: object) -> str:
    box, stdin = await caller.find(caller.who.scope.box_id or ""), json.dumps({"tool": tool, **request}).encode()
    argv = ["box-guest", "files"]
    done = await caller.fleet.boxes.execute(caller.who, box, argv, stdin, _FILE_TIMEOUT, MAX_TEXT, uploads=uploads)
    if done.status != 0:
        if failure := reported_failure(done.errors.strip().rpartition("\n")[2]):
            raise HopdError(failure.message, failure.hint)
        raise HopdError(done.errors.strip() or f"{tool} exited {done.status}")
    return done.output.decode(errors="replace") + _CUT * done.cut


@TOOLS.tool(Effect.MAY_DESTROY, from_boxes=True)
async def execute(caller: Caller, command: str, timeout: Timeout = 1800) -> object:
    """Runs a bash command in the box, from the home folder. Returns its output, stderr included, and its exit code."""
    return await run_command(caller, caller.who.scope.box_id or "", command, timeout)


@TOOLS.tool(Effect.READS, from_boxes=True)
async def ls(caller: Caller, path: str = ".") -> str:
    """Lists a folder. The names of folders end in a slash."""
    return await _files(caller, "ls", path=path)


@TOOLS.tool(Effect.READS, from_boxes=True)
async def read_file(
    caller: Caller, path: str, offset: Annotated[int, Field(ge=0)] = 0, limit: Annotated[int, Field(gt=0)] = 2000
) -> str:
    """Reads up to `limit` lines of a text file, after skipping `offset` lines. Each is shown with its number."""
    return await _files(caller, "read_file", path=path, offset=offset, limit=limit)


@TOOLS.tool(Effect.MAY_DESTROY)
async def write_file(caller: Caller, path: str, content: str) -> str:
    """Writes a new file, and makes its folders. It refuses a file that exists: use edit_file for that."""
    return await _files(caller, "write_file", uploads=True, path=path, content=content)


@TOOLS.tool(Effect.MAY_DESTROY)
async def edit_file(
    caller: Caller,
    path: str,
    old_string: Annotated[str, Field(min_length=1)],
    new_string: str,
    replace_all: bool = False,
) -> str:
    """Replaces exact text in a file. Unless `replace_all` is set, it must occur exactly once."""
    change = {"old_string": old_string, "new_string": new_string, "replace_all": replace_all}
    return await _files(caller, "edit_file", uploads=True, path=path, **change)


@TOOLS.tool(Effect.READS, from_boxes=True)
async def glob(caller: Caller, pattern: str) -> str:
    """Finds paths by a pattern such as **/*.py."""
    return await _files(caller, "glob", pattern=pattern)


@TOOLS.tool(Effect.READS, from_boxes=True)
async def grep(caller: Caller, pattern: str, path: str = ".") -> str:
    """Finds the lines that match an extended regular expression, in a file or below a folder."""
    return await _files(caller, "grep", pattern=pattern, path=path)
