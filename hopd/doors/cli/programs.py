"""Ways in for programs: MCP, E2B's API, and the tokens for them."""

import secrets
import time
from json import dumps
from shlex import quote
from typing import Annotated

import anyio
from cyclopts import Parameter

from box_guest.protocol.durations import duration_in_words, format_duration
from hopd.core.errors import UsageError
from hopd.doors import rendering
from hopd.doors.cli.caller import BoxName, Caller, Json, app
from hopd.doors.e2b import API_PATH
from hopd.doors.mcp import attached
from hopd.doors.mcp.stdio import serve_stdio
from hopd.doors.usage import make_app
from hopd.fleet.accounts.api_tokens import TokenLimits
from hopd.fleet.base.clock import iso_time
from hopd.fleet.base.durations import seconds
from hopd.fleet.boxes.options import parse_labels
from hopd.store.records import Token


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


token = make_app("token", "Issues tokens for MCP over HTTP, and for E2B's API.")
app.command(token)

TokenLabels = Annotated[list[str] | None, Parameter(help="Only the boxes with this KEY=VALUE, which new ones get.")]
TokenWorkspace = Annotated[
    str | None, Parameter(name=["--workspace", "-w"], help="Only this workspace. With --label, by default, default.")
]
ReadOnly = Annotated[bool, Parameter(help="For looking only.", show_default=False)]
TokenTtl = Annotated[str | None, Parameter(help="End it after this long.")]


def _limits(label: list[str] | None, workspace: str | None, read_only: bool, ttl: str | None) -> TokenLimits:
    return TokenLimits(workspace, parse_labels(label or ()), read_only, seconds(ttl, "--ttl"))


@app.command(name="e2b")
async def e2b(
    *,
    label: TokenLabels = None,
    workspace: TokenWorkspace = None,
    read_only: ReadOnly = False,
    ttl: TokenTtl = None,
    json: Json = False,
    caller: Caller,
) -> None:
    """Print the variables that point E2B's SDKs here"""
    name, url, limits = (
        f"e2b-{secrets.token_hex(3)}",
        caller.fleet.info.public_url,
        _limits(label, workspace, read_only, ttl),
    )
    key = await caller.fleet.tokens.issue(caller.who, name, limits=limits, for_e2b=True)
    caller.subject.append(name)
    variables = {"E2B_API_URL": url + API_PATH, "E2B_SANDBOX_URL": url, "E2B_API_KEY": key}
    await caller.show(json, variables, "".join(f"export {it}={quote(value)}\n" for it, value in variables.items()))
    if not json:
        caller.tell(f"the key is shown only now; to revoke it: token rm {name}")


@token.command
async def new(
    name: str,
    /,
    *,
    label: TokenLabels = None,
    workspace: TokenWorkspace = None,
    read_only: ReadOnly = False,
    ttl: TokenTtl = None,
    json: Json = False,
    caller: Caller,
) -> None:
    """Make a token for MCP over HTTP"""
    value = await caller.fleet.tokens.issue(
        caller.who, name, limits=(limits := _limits(label, workspace, read_only, ttl))
    )
    url = f"{caller.fleet.info.public_url}/mcp"
    await caller.show(json, {"name": name.lower(), "token": value, "url": url}, f"{value}\n")
    if not json:
        end = f"; it ends in {duration_in_words(limits.ttl)}" if limits.ttl else ""
        caller.tell(f"it is shown only now; send it as a bearer token to {url}{end}")


@token.command
async def ls(*, json: Json = False, caller: Caller) -> None:
    """List your tokens"""
    found = await caller.fleet.tokens.all(caller.who)
    rows = ((it.name, rendering.age(it.created_at), _reach(it)) for it in found)
    views = [
        {"name": it.name, "box": it.box_id, "created_at": iso_time(it.created_at)}
        | it.model_dump(include={"workspace", "labels", "read_only"})
        | {"expires_at": it.expires_at and iso_time(it.expires_at)}
        for it in found
    ]
    await caller.show(json, views, rendering.table(("NAME", "AGE", "OPENS"), rows))


def _reach(it: Token) -> str:
    place = it.box_id or (f"the workspace {it.workspace}" if it.workspace else "the fleet")
    end = [f"for {format_duration(it.expires_at - time.time())} more"] if it.expires_at else []
    return ", ".join([place, *map("=".join, it.labels.items()), *["read-only"] * it.read_only, *end])


@token.command
async def rm(name: str, /, *, json: Json = False, caller: Caller) -> None:
    """Revoke a token"""
    await caller.fleet.tokens.revoke(caller.who, name)
    await caller.show(json, {"removed": [name.lower()]}, f"revoked {name.lower()}\n")
