"""Runs a command in a box for the Python SDK, over its one `cli` connection.

The first line of stdin is the request, in JSON, and the rest is the command's. Stdout and stderr are the command's
alone. How it ended, or why it could not run, is JSON in the message of an exit signal, which no command can imitate.
"""

import json
import signal
from contextlib import suppress
from typing import Annotated

import anyio
from pydantic import BaseModel, BeforeValidator, Field

from box_guest.protocol.requests import RunCommand
from box_guest.protocol.streams import LinkLostError, Message, Stream, StreamClosedError
from box_guest.protocol.text import well_formed
from box_guest.protocol.wire import Kind
from hopd.core.concurrency import task_group
from hopd.core.errors import HopdError, UsageError
from hopd.doors.ssh.session import Session
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.fleet import Fleet
from hopd.fleet.machines.exec import TIMED_OUT
from hopd.link.results import checked

COMMAND = "sdk-exec"
_ENDING = "ending@hopd"
_LONGEST_REQUEST = 2 * 1024 * 1024
# How many seconds to wait for output after a kill. A process that has left the group survives the kill, and may hold
# the pipes for ever.
_WAIT_AFTER_KILL = 3
_KILL = {"signal": "KILL"}


class _Request(BaseModel, extra="forbid"):
    box: Annotated[str, BeforeValidator(lambda value: well_formed(value) if isinstance(value, str) else value)]
    argv: Annotated[list[str], Field(min_length=1)]
    env: dict[str, str] = {}
    stdin: bool = False
    timeout: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None


async def serve(fleet: Fleet, who: Principal, session: Session) -> None:
    try:
        ending = await _run(fleet, who, session)
    except HopdError as error:
        ending = {"error": error.as_json()}
    await session.flush()
    session.channel.exit_with_signal(_ENDING, msg=json.dumps(ending))


async def _read_request(session: Session) -> tuple[_Request, bytes]:
    """Returns the request, and as much of the command's input as was read along with it."""
    line, rest = await session.read_line(_LONGEST_REQUEST)
    try:
        # Unlike pydantic's own parser, this one keeps the surrogates that stand for bytes.
        return _Request.model_validate(json.loads(line)), rest
    except (ValueError, RecursionError):
        hint = "keep a command and its env under 2 MiB, and use the SDK of this daemon's release"
        raise UsageError("the request to run a command could not be read", hint) from None


async def _run(fleet: Fleet, who: Principal, session: Session) -> Message:
    request, early_input = await _read_request(session)
    box = await fleet.boxes.find(who, request.box)
    fleet.audit.note(who, "sdk", "exec", box.name)
    async with fleet.boxes.connect(who, box) as connection:
        # A command that is "tied" is killed if its stream closes first.
        opening = RunCommand(op="command", argv=request.argv, env=connection.env | request.env, tied=True)
        with suppress(LinkLostError):
            with await connection.link.open(opening) as stream:
                ending = await _relay(stream, session, early_input if request.stdin else None, request.timeout)
            if not connection.is_shutting_down:
                if request.stdin:
                    await connection.write_out()
                return ending
        raise await connection.explain_loss()


async def _relay(stream: Stream, session: Session, early_input: bytes | None, timeout: float | None) -> Message:
    """Joins the SSH session to the command, and returns how that ended. With no `early_input`, its stdin is empty."""
    timed_out = False

    async def copy_in(data: bytes) -> None:
        with suppress(StreamClosedError):
            await stream.write(data)
            while data := await session.read():
                await stream.write(data)
            if not session.closed.is_set():  # Input that was cut off must not look complete.
                stream.write_eof()

    async def expire() -> None:
        nonlocal timed_out
        with anyio.move_on_after(timeout):
            await stream.closed.wait()
            return
        timed_out = True
        stream.note(_KILL)
        with anyio.move_on_after(_WAIT_AFTER_KILL):
            await stream.closed.wait()
        stream.close()

    session.pass_notes_to(stream.note)
    async with task_group() as group:
        if early_input is None:
            stream.write_eof()
        else:
            group.start_soon(copy_in, early_input)
        group.start_soon(expire)
        while True:
            kind, output = await stream.read_any()
            if not output:
                break
            await session.write(output, errors=kind is Kind.ERRORS)
        result = checked(await stream.result(), "run the command")
        group.cancel_scope.cancel()
    return {"exit_code": TIMED_OUT if timed_out else _exit_code(result), "timed_out": timed_out}


def _exit_code(result: Message) -> int:
    """Returns the command's exit code as a shell reports it, which for a signal is 128 plus its number."""
    status = result.get("exit")
    if isinstance(status, int) and 0 <= status <= 255:
        return status
    if signal_number := signal.Signals.__members__.get(f"SIG{result.get('signal')}"):
        return 128 + signal_number
    raise HopdError("the box did not say how the command ended")
