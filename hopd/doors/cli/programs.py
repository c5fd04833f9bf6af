"""Ways in for programs: MCP, and the tokens for it."""

from json import dumps
from typing import Annotated

import anyio
from cyclopts import Parameter

from hopd.doors import rendering
from hopd.doors.cli.caller import BoxName, Caller, Json, app
from hopd.doors.mcp import attached
from hopd.doors.mcp.stdio import serve_stdio
from hopd.doors.usage import make_app
from hopd.errors import UsageError
from hopd.fleet.base.clock import iso_time


@app.command
async def mcp(*, caller: Caller) -> None:
    """Serve MCP on stdin and stdout"""
    if caller.terminal.width:
        raise UsageError("mcp is for a program, and needs no terminal", "run ssh without -t")
    await serve_stdio(caller.fleet, caller.who, caller.terminal.read, caller.terminal.write)


@app.command
async def attach(
    box: BoxName,
    /,
    *,
    keep_alive: Annotated[bool, Parameter(help="Stay, and hold the box awake.", show_default=False)] = False,
    json: Json = False,
    caller: Caller,
) -> None:
    """Give one box to an outside agent, over MCP"""
    found = await caller.find(box)
    async with caller.fleet.boxes.connect(caller.who, found, caller.tell):
        it = await attached.attach(caller.fleet, caller.who, found)
        block = {"mcpServers": {found.name: {"type": "http", "url": it["mcpUrl"], "headers": it["authHeaders"]}}}
        facts = rendering.fields({key: it[key] for key in ("sandboxId", "mcpUrl", "token", "tokenName")})
        await caller.show(json, it, f"{facts}\nFor .mcp.json:\n{dumps(block, indent=2)}\n")
        if keep_alive:
            await anyio.sleep_forever()


token = make_app("token", "Issues tokens for MCP over HTTP.")
app.command(token)


@token.command
async def new(name: str, /, *, json: Json = False, caller: Caller) -> None:
    """Make a token for MCP over HTTP"""
    value, url = await caller.fleet.tokens.issue(caller.who, name), f"{caller.fleet.info.public_url}/mcp"
    await caller.show(json, {"name": name.lower(), "token": value, "url": url}, f"{value}\n")
    if not json:
        caller.tell(f"it is shown only now; send it as a bearer token to {url}")


@token.command
async def ls(*, json: Json = False, caller: Caller) -> None:
    """List your tokens"""
    found = await caller.fleet.tokens.all(caller.who)
    rows = ((it.name, rendering.age(it.created_at), it.box_id or "the fleet") for it in found)
    views = [{"name": it.name, "box": it.box_id, "created_at": iso_time(it.created_at)} for it in found]
    await caller.show(json, views, rendering.table(("NAME", "AGE", "OPENS"), rows))


@token.command
async def rm(name: str, /, *, json: Json = False, caller: Caller) -> None:
    """Revoke a token"""
    await caller.fleet.tokens.revoke(caller.who, name)
    await caller.show(json, {"removed": [name.lower()]}, f"revoked {name.lower()}\n")
