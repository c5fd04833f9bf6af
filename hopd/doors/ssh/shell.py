"""Runs an SSH session's command in the box that its login names."""

import fnmatch
import re
from contextlib import suppress

from box_guest.protocol.failure import CommandError
from box_guest.protocol.requests import RunCommand
from box_guest.protocol.streams import LinkLostError, Stream, StreamClosedError
from box_guest.protocol.text import line
from box_guest.protocol.wire import Kind
from hopd.core.concurrency import task_group
from hopd.core.errors import HopdError, UsageError
from hopd.doors.rendering import error_text
from hopd.doors.ssh.bare_words import protect_task
from hopd.doors.ssh.session import Session
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.base.names import Login
from hopd.fleet.boxes.service import Connection
from hopd.fleet.fleet import Fleet
from hopd.link.results import checked
from hopd.store.records import Options

# The client's variables that Debian's sshd accepts.
_CLIENT_VARIABLES = ("LANG", "LC_*", "COLORTERM", "NO_COLOR")
_LONGEST_COMMAND = 128 * 1024 - 1


async def read_request(fleet: Fleet, who: Principal, login: Login, session: Session) -> RunCommand | int:
    """Returns what the box is to run or, for a `box-guest agent` that cannot start, that command's exit status."""
    if session.channel.get_subsystem():
        return RunCommand(op="command", argv=["/usr/lib/openssh/sftp-server"], env={})
    command = session.channel.get_command()
    try:
        agent_line = protect_task(command or "")
        if agent_line and agent_line.choices is not None:
            # This is checked here, so that no box is made for a run that cannot start.
            box = await fleet.boxes.preview(who, login)
            try:
                fleet.work.check_can_run(who, box, Options.model_validate(agent_line.choices))
            except HopdError as error:
                session.complain(error_text(error))
                return 2 if isinstance(error, UsageError) else 1
    except CommandError as error:
        session.complain(f"box-guest: {line(str(error))}\n")
        return error.exit_status
    if agent_line:
        command = agent_line.command
        if agent_line.notice:
            session.complain(f"box-guest: {line(agent_line.notice)}\n")
    if command and (len(command.encode(errors="surrogateescape")) > _LONGEST_COMMAND or "\0" in command):
        raise UsageError("a command is at most 128 KiB, with no NUL", "send long text on stdin: box-guest agent -")
    return RunCommand(op="command", command=command, env={})


async def run(connection: Connection, session: Session, request: RunCommand, more_env: dict[str, str]) -> int | str:
    """Runs a request from `read_request` in the box, and returns its exit status or its signal's name."""
    env = request["env"] | _client_environment(session) | connection.env | more_env
    request = {**request, "env": env, "terminal": session.terminal}
    try:
        with await connection.link.open(request) as stream:
            ending = await relay(stream, session)
    except LinkLostError:
        raise await connection.explain_loss() from None
    if connection.is_shutting_down:
        raise await connection.explain_loss()
    return ending


def _client_environment(session: Session) -> dict[str, str]:
    env = {}
    for raw_name, value in session.channel.get_environment_bytes().items():
        name = raw_name.decode(errors="replace")
        accepted = any(fnmatch.fnmatchcase(name, pattern) for pattern in _CLIENT_VARIABLES)
        if accepted and name.isidentifier() and b"\0" not in value:
            env[name] = value.decode(errors="surrogateescape")
    peer = session.channel.get_extra_info("peername")
    local = session.channel.get_extra_info("sockname")
    return env | {
        "SSH_CLIENT": f"{peer[0]} {peer[1]} {local[1]}",
        "SSH_CONNECTION": f"{peer[0]} {peer[1]} {local[0]} {local[1]}",
    }


async def relay(stream: Stream, session: Session, read_so_far: bytes = b"") -> int | str:
    """Joins the SSH session to a command in the box, and returns its exit status or its signal's name."""
    async with task_group() as group:
        group.start_soon(_copy_in, session, stream, read_so_far)
        session.pass_notes_to(stream.note)
        while True:
            kind, output = await stream.read_any()
            if not output:
                break
            await session.write(output, errors=kind is Kind.ERRORS)
        ending = checked(await stream.result(), "run the command")
        group.cancel_scope.cancel()
    status = ending.get("exit")
    if isinstance(status, int):
        return status
    signal = ending.get("signal")
    if isinstance(signal, str) and re.fullmatch("[A-Z0-9]{2,10}", signal):
        return signal
    raise HopdError("the box did not say how the command ended")


async def _copy_in(session: Session, stream: Stream, read_so_far: bytes) -> None:
    with suppress(StreamClosedError):
        if read_so_far:
            await stream.write(read_so_far)
        while data := await session.read():
            await stream.write(data)
        stream.write_eof()
