"""`box-guest` in a fake box. `ask` and `status` are the real commands, and the rest make the same calls as theirs."""

import io
import marshal
import tarfile
from contextlib import ExitStack, suppress
from unittest.mock import patch
from uuid import uuid4

from box_guest import commands
from box_guest.commands import ask, status
from box_guest.protocol.failure import CommandError
from box_guest.supervisor.calls import _forward_call
from tests.support.fakes import folder
from tests.support.fakes.folder import HOME


async def run(shell, name, words):
    try:
        return await {"agent": _agent, "folder": folder.run, "home": _home}.get(name, _real_command)(shell, name, words)
    except CommandError as error:
        shell.err(f"box-guest: {error}\n")
        return error.exit_status


async def call(shell, **request):
    """As `box_guest.commands.calls.call`."""
    messages = []

    class Caller:
        def write(self, data):
            messages.append(message := marshal.loads(data[4:]))
            for show, text in ((shell.err, message.get("stderr")), (shell.out, message.get("stdout"))):
                if text:
                    show(text)

        async def drain(self):
            pass

    await _forward_call(shell.guest.uplink, request, Caller())
    if fault := messages[-1].get("error"):
        raise CommandError(fault["message"], fault["hint"], 2 if fault["code"] == "usage" else 1)
    return messages[-1]["reply"]


class _NextCall(BaseException):
    pass


async def _real_command(shell, name, words):
    """A command blocks on each call, which a task cannot. So it is run afresh after each, with the replies so far."""
    replies, shown = [], 0
    while True:
        unread, printed, exit_status, wanted = list(replies), [], None, {}

        def answer(op, unread=unread, wanted=wanted, **fields):
            if not unread:
                wanted.update(fields, op=op)
                raise _NextCall
            if isinstance(reply := unread.pop(0), CommandError):
                raise reply
            return reply

        with ExitStack() as stack, suppress(_NextCall):
            for module in (ask, status):
                stack.enter_context(patch.object(module, "call", answer))
            stack.enter_context(patch.object(ask, "show", lambda *line, printed=printed: printed.append(line)))
            stack.enter_context(patch("sys.argv", ["box-guest", name, *words]))
            stack.enter_context(patch("sys.stderr")).write = lambda text, printed=printed: printed.append((2, text))
            exit_status = commands.main()
        for descriptor, text in printed[shown:]:
            (shell.out if descriptor == 1 else shell.err)(text)
        shown = len(printed)
        if exit_status is not None:
            return exit_status
        try:
            replies.append(
                await call(shell, **wanted | ({"run": shell.env.get("HOPBOX_RUN")} if "run" in wanted else {}))
            )
        except CommandError as error:
            replies.append(error)


async def _agent(shell, _, words):
    out, words = (words[1], words[2:]) if words[0] == "--out" else (None, words)
    request = {"key": uuid4().hex, "task": " ".join(words), "cwd": HOME, "env": {}, "out": out}
    started = await call(shell, op="agent.start", tools=None, model=None, effort=None, **request)
    shell.err(started["notice"])
    return (await call(shell, op="agent.follow", run=started["run"], raw=False))["exit_code"]


async def _home(shell, _, words):
    if "adapt-git" in words:  # This box has no git.
        return 0
    packed = b""
    while data := await shell.read():
        packed += data
    with tarfile.open(fileobj=io.BytesIO(packed), mode="r:gz") as archive:
        for entry in filter(tarfile.TarInfo.isfile, archive):
            shell.guest.write(entry.name, archive.extractfile(entry).read().decode())
    return 0
