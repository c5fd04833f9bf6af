"""Runs commands and shells in the way that sshd does."""

import asyncio
import os
import signal
from contextlib import ExitStack, closing, suppress

from box_guest.programs import HAS_TOOLS
from box_guest.protocol import TOOLS_MOUNT
from box_guest.protocol.requests import RunCommand, TerminalSettings
from box_guest.protocol.streams import Message, Stream
from box_guest.protocol.wire import Kind
from box_guest.supervisor import image, processes, tasks, terminals
from box_guest.supervisor.descriptors import Descriptor
from box_guest.supervisor.envd import sandbox

# The daemon asks for sftp-server by the path that it has in a box with no tools disk.
_STAND_INS = {"/usr/lib/openssh/sftp-server": f"{TOOLS_MOUNT}/libexec/sftp-server"} if HAS_TOOLS else {}
_TRANSFERS = ("git-", "scp ", "rsync --server ")
"""Prefixes of the commands that transfer files. Their paths are relative to the home, whatever the WORKDIR is."""


def open_streams(
    kept: ExitStack, terminal: TerminalSettings | None
) -> tuple[Descriptor, dict[Kind, Descriptor], tuple[int, int, int]]:
    """Opens a terminal or three pipes for a new process.

    Returns the supervisor's end of the input, its ends of the outputs, and the process's own three descriptors.
    `kept` closes the supervisor's ends, and the caller must close the process's.
    """

    def keep(number: int) -> Descriptor:
        return kept.enter_context(closing(Descriptor(number)))

    if terminal:
        master, slave = terminals.open_terminal(terminal["size"], terminal["modes"])
        master_end = keep(master)
        return master_end, {Kind.DATA: master_end}, (slave, slave, slave)
    in_read, in_write = os.pipe()
    out_read, out_write = os.pipe()
    err_read, err_write = os.pipe()
    stdin = keep(in_write)
    outputs = {Kind.DATA: keep(out_read), Kind.ERRORS: keep(err_read)}
    return stdin, outputs, (in_read, out_write, err_write)


async def run_command(stream: Stream, request: RunCommand) -> Message:
    """Runs a command or a login shell, joins it to the stream, and closes the stream with its exit status.

    A command outlives its stream, as under sshd: it only loses its pipes, or gets a hangup from its terminal.

    With `tied`, its process group is killed if the stream ends first, which also happens when the link is lost.
    """
    user = image.account()
    env = request["env"] | sandbox.variables()
    terminal = request.get("terminal")
    if request.get("argv"):
        argv = request["argv"]
        program = _STAND_INS.get(argv[0])
        cwd = None
    else:
        program = user.pw_shell
        shell_name = os.path.basename(user.pw_shell)
        command = request.get("command")
        # A dash before its name makes the shell a login shell.
        argv = [f"-{shell_name}"] if command is None else [shell_name, "-c", command]
        is_transfer = command and command.startswith(_TRANSFERS)
        cwd = None if is_transfer else image.workdir()

    with ExitStack() as kept:
        stdin, outputs, child_ends = open_streams(kept, terminal)
        if terminal:
            env |= {"TERM": terminal["type"], "SSH_TTY": os.ttyname(child_ends[0])}
        try:
            pid = processes.spawn(
                argv,
                env,
                child_ends,
                program=program,
                cwd=cwd,
                cwd_is_optional=True,
                before=terminals.set_controlling_terminal if terminal else None,
            )
        finally:
            for descriptor in set(child_ends):
                os.close(descriptor)
        exited = processes.exit_of(pid)
        if terminal:
            exited.add_done_callback(lambda _: stdin.finish())

        def on_note(note: Message) -> None:
            with suppress(OSError, KeyError):
                if "size" in note and terminal:
                    terminals.resize(stdin.number, note["size"])
                elif "signal" in note:
                    processes.signal_group(pid, exited, signal.Signals[f"SIG{note['signal']}"])
                elif "unread" in note and not terminal:
                    outputs[Kind.DATA].close()

        finished = False

        async def finish() -> None:
            nonlocal finished
            await asyncio.gather(*(_copy_out(source, stream, kind) for kind, source in outputs.items()))
            ending = processes.describe_exit(await exited)
            finished = not stream.closed.is_set()
            stream.close(ending)

        stream.on_note = on_note
        async with tasks.alongside(_copy_in(stream, stdin, close=not terminal), finish()):
            await stream.closed.wait()
            if request.get("tied") and not finished:
                on_note({"signal": "KILL"})
    return {}


async def _copy_in(stream: Stream, stdin: Descriptor, close: bool) -> None:
    while data := await stream.read():
        with suppress(OSError):  # Input that the command will not read is dropped.
            await stdin.write(data)
    if close:
        stdin.close()


async def _copy_out(source: Descriptor, stream: Stream, kind: Kind) -> None:
    with suppress(ConnectionError):
        while data := await source.read():
            await stream.write(data, kind)
            await asyncio.sleep(0)  # A source that is always ready must not starve the others.
