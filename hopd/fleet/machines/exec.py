"""Commands that the daemon itself runs in a box, and whose output it keeps within bounds."""

from contextlib import suppress
from dataclasses import dataclass

import anyio

from box_guest.protocol.requests import LinkToBox, RunCommand
from box_guest.protocol.streams import LinkLostError, Stream, StreamClosedError
from box_guest.protocol.wire import Kind
from hopd.core.concurrency import task_group
from hopd.core.errors import UnavailableError
from hopd.fleet.machines.manager import Machines
from hopd.fleet.machines.running_machine import BoxDownError
from hopd.store.records import Box

TIMED_OUT = 124
_OUTPUT_KEPT = 1024 * 1024
_ERRORS_KEPT = 4000


@dataclass
class Captured:
    """What a command printed, and how it ended."""

    output: bytearray
    errors: str = ""
    """The end of the command's standard error."""
    status: int = TIMED_OUT
    is_truncated: bool = False
    """Whether there was more output than the limit."""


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
    """Runs a command in the box, once the box has a link, and returns its output.

    At the timeout the command's process group is killed. A `repeatable` command is run again if the link is lost.
    Raises BoxDownError if the box ends its processes meanwhile, since the command's status then says nothing.
    """
    while True:
        try:
            link = await machines.link(box)
            machine = machines.running.get(box.id)
            captured = await capture_on(link, argv, env, stdin=stdin, timeout=timeout, limit=limit)
            if captured.status != 0 and machine and machine.quiescing:
                raise BoxDownError(machine.reason, "try again")
            return captured
        except LinkLostError:
            if not repeatable:
                raise UnavailableError(f"the link to {box.name} was lost", "run it again") from None


async def capture_on(
    link: LinkToBox,
    argv: list[str],
    env: dict[str, str] | None = None,
    *,
    stdin: bytes = b"",
    timeout: float | None = None,
    limit: int = _OUTPUT_KEPT,
) -> Captured:
    """Runs a command over this link, and returns its output. Raises LinkLostError."""
    captured = Captured(bytearray())
    with await link.open(RunCommand(op="command", argv=argv, env=env or {})) as stream:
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
        while True:
            kind, data = await stream.read_any()
            if not data:
                break
            if kind is Kind.ERRORS:
                captured.errors = (captured.errors + data.decode(errors="replace"))[-_ERRORS_KEPT:]
            else:
                room = limit - len(captured.output)
                if len(data) > room:
                    captured.is_truncated = True
                captured.output += data[:room]
        ending = await stream.result()
        status = ending.get("exit")
        captured.status = status if isinstance(status, int) else 255
        group.cancel_scope.cancel()


async def pipe(
    machines: Machines, source: Box, sending: list[str], target: Box, receiving: list[str], *, timeout: float
) -> bool:
    """Pipes the output of a command in one box into a command in another. Returns whether both succeeded."""
    source_link = await machines.link(source)
    target_link = await machines.link(target)
    with (
        suppress(StreamClosedError),
        anyio.move_on_after(timeout),
        await source_link.open(RunCommand(op="command", argv=sending, env={})) as sender,
        await target_link.open(RunCommand(op="command", argv=receiving, env={})) as receiver,
    ):
        sender.write_eof()
        while True:
            kind, data = await sender.read_any()
            if not data:
                break
            if kind is not Kind.ERRORS:
                await receiver.write(data)
        receiver.write_eof()
        await _discard_output(receiver)
        sender_ending = await sender.result()
        receiver_ending = await receiver.result()
        return sender_ending.get("exit") == 0 and receiver_ending.get("exit") == 0
    return False


async def _discard_output(stream: Stream) -> None:
    while True:
        _, data = await stream.read_any()
        if not data:
            return
