"""Commands that the daemon itself runs in a box, and whose output it keeps within bounds."""

from contextlib import suppress
from dataclasses import dataclass

import anyio

from box_guest.protocol.streams import Link, LinkLostError, Stream, StreamClosedError
from box_guest.protocol.wire import Kind
from hopd.core.concurrency import task_group
from hopd.core.errors import UnavailableError
from hopd.fleet.machines.manager import Machines
from hopd.store.records import Box

TIMED_OUT = 124
_OUTPUT_KEPT, _ERRORS_KEPT = 1024 * 1024, 4000


@dataclass
class Captured:
    output: bytearray
    errors: str = ""
    status: int = TIMED_OUT
    cut: bool = False
    """There was more output than the limit."""


async def capture(
    machines: Machines,
    box: Box,
    argv: list[str],
    env: dict[str, str] | None = None,
    *,
    stdin: bytes = b"",
    timeout: float | None = None,
    limit: int = _OUTPUT_KEPT,
    repeatable: bool = False,
) -> Captured:
    """At the timeout the command's process group is killed. A `repeatable` command is run again if the link is lost."""
    while True:
        try:
            return await capture_on(await machines.link(box), argv, env, stdin=stdin, timeout=timeout, limit=limit)
        except LinkLostError:
            if not repeatable:
                raise UnavailableError(f"the link to {box.name} was lost", "run it again") from None


async def capture_on(
    link: Link,
    argv: list[str],
    env: dict[str, str] | None = None,
    *,
    stdin: bytes = b"",
    timeout: float | None = None,
    limit: int = _OUTPUT_KEPT,
) -> Captured:
    """Raises LinkLostError."""
    captured = Captured(bytearray())
    with await link.open({"op": "command", "argv": argv, "env": env or {}}) as stream:
        with anyio.move_on_after(timeout):
            await _collect(stream, stdin, limit, captured)
        stream.note({"signal": "KILL"})
    return captured


async def _collect(stream: Stream, stdin: bytes, limit: int, captured: Captured) -> None:
    async def feed() -> None:
        with suppress(StreamClosedError):
            await stream.write(stdin)
            stream.write_eof()

    async with task_group() as group:
        group.start_soon(feed)
        while (piece := await stream.read_any())[1]:
            if piece[0] is Kind.ERRORS:
                captured.errors = (captured.errors + piece[1].decode(errors="replace"))[-_ERRORS_KEPT:]
            else:
                captured.cut |= len(captured.output) + len(piece[1]) > limit
                captured.output += piece[1][: limit - len(captured.output)]
        ending = await stream.result()
        captured.status = status if isinstance(status := ending.get("exit"), int) else 255
        group.cancel_scope.cancel()


async def pipe(
    machines: Machines, source: Box, sending: list[str], target: Box, receiving: list[str], *, timeout: float
) -> bool:
    """Gives one box's command the output of another's, as it comes. Returns whether both succeeded."""
    links = await machines.link(source), await machines.link(target)
    with (
        suppress(StreamClosedError),
        anyio.move_on_after(timeout),
        await links[0].open({"op": "command", "argv": sending, "env": {}}) as sender,
        await links[1].open({"op": "command", "argv": receiving, "env": {}}) as receiver,
    ):
        sender.write_eof()
        while (piece := await sender.read_any())[1]:
            if piece[0] is not Kind.ERRORS:
                await receiver.write(piece[1])
        receiver.write_eof()
        while (await receiver.read_any())[1]:
            pass
        return (await sender.result()).get("exit") == (await receiver.result()).get("exit") == 0
    return False
