"""MCP on the two streams of an SSH session."""

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, cast

from mcp.server.stdio import stdio_server

from hopd.api.fields import Door
from hopd.core.errors import UsageError
from hopd.core.limits import json_excess
from hopd.doors.mcp.server import fleet_server
from hopd.doors.operations import Call
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.fleet import Fleet

MAX_MESSAGE = 8 * 1024 * 1024


@dataclass
class _Output:
    send: Callable[[bytes], Awaitable[None]]

    async def write(self, text: str) -> None:
        await self.send(text.encode(errors="replace"))

    async def flush(self) -> None:
        pass


async def serve_stdio(
    fleet: Fleet, who: Principal, read: Callable[[], Awaitable[bytes]], write: Callable[[bytes], Awaitable[None]]
) -> None:
    held = bytearray()
    excess = ""

    async def lines() -> AsyncIterator[str]:
        nonlocal excess
        while len(held) <= MAX_MESSAGE and (data := await read()):
            held.extend(data)
            if b"\n" in data:
                *whole, held[:] = held.split(b"\n")
                for line in filter(bytearray.strip, whole):
                    if excess := json_excess(bytes(line)):
                        return
                    yield line.decode(errors="replace")

    async def identify(_: object) -> Call:
        return Call(fleet, await fleet.auth.reauthenticate(who), Door.MCP)

    server = fleet_server(identify)
    async with stdio_server(cast(Any, lines()), cast(Any, _Output(write))) as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())
    if len(held) > MAX_MESSAGE:
        raise UsageError("an MCP message is at most 8 MiB", "send less")
    if excess:
        raise UsageError(f"an MCP message was refused: {excess}", "send less")
