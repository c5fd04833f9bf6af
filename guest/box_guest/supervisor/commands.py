"""Commands and shells, run as sshd runs them."""

import asyncio
import os
import signal
from contextlib import ExitStack, closing, suppress

from box_guest.programs import HAS_TOOLS
from box_guest.protocol import TOOLS
from box_guest.protocol.streams import Message, Stream
from box_guest.protocol.wire import Kind
from box_guest.supervisor import image, processes, tasks, terminals
from box_guest.supervisor.descriptors import Descriptor
from box_guest.supervisor.envd import sandbox

# The daemon names it by the path that it has in a box with no tools disk.
_STAND_INS = {"/usr/lib/openssh/sftp-server": f"{TOOLS}/libexec/sftp-server"} if HAS_TOOLS else {}
_TRANSFERS = ("git-", "scp ", "rsync --server ")
"""Their paths are from the home, whatever the image's WORKDIR is."""


def open_streams(
    kept: ExitStack, terminal: Message | None
) -> tuple[Descriptor, dict[Kind, Descriptor], tuple[int, int, int]]:
    """Our ends of a process's input and outputs, which `kept` closes, and its own three, which the caller must."""

    def keep(number: int) -> Descriptor:
        return kept.enter_context(closing(Descriptor(number)))

    if terminal:
        master, slave = terminals.open_terminal(terminal["size"], terminal["modes"])
        return (ours := keep(master)), {Kind.DATA: ours}, (slave, slave, slave)
    (in_read, in_write), (out_read, out_write), (err_read, err_write) = os.pipe(), os.pipe(), os.pipe()
    return keep(in_write), {Kind.DATA: keep(out_read), Kind.ERRORS: keep(err_read)}, (in_read, out_write, err_write)


async def run_command(stream: Stream, request: Message) -> Message:
    """A command outlives its stream, as under sshd: it only loses its pipes, or is hung up on with its terminal.

    With `tied`, its process group is killed if the stream ends first, which also happens when the link is lost.
    """
    user = image.account()
    shell, env, terminal = user.pw_shell, request["env"] | sandbox.variables(), request.get("terminal")
    name = os.path.basename(shell)
    if request.get("argv"):
        program, argv, cwd = _STAND_INS.get(request["argv"][0]), request["argv"], None
    else:
        program, argv = shell, [f"-{name}"] if request.get("command") is None else [name, "-c", request["command"]]
        cwd = None if (request.get("command") or "").startswith(_TRANSFERS) else image.workdir()

    with ExitStack() as kept:
        stdin, outputs, theirs = open_streams(kept, terminal)
        if terminal:
            env |= {"TERM": terminal["type"], "SSH_TTY": os.ttyname(theirs[0])}
        try:
            pid = processes.spawn(
                argv,
                env,
                theirs,
                program=program,
                cwd=cwd,
                cwd_is_optional=True,
                before=terminal and terminals.set_controlling_terminal,
            )
        finally:
            for number in set(theirs):
                os.close(number)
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
        with suppress(OSError):  # What the command will not read is dropped.
            await stdin.write(data)
    if close:
        stdin.close()


async def _copy_out(source: Descriptor, stream: Stream, kind: Kind) -> None:
    with suppress(ConnectionError):
        while data := await source.read():
            await stream.write(data, kind)
            await asyncio.sleep(0)  # A source that is always ready must not starve the others.
