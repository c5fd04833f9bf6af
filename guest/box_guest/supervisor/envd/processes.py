"""Processes that outlive the call which started them, and can be listed, rejoined and fed later."""

import asyncio
import binascii
import os
import signal
from contextlib import ExitStack, suppress

from box_guest.programs import own
from box_guest.protocol.streams import Message, Stream
from box_guest.protocol.wire import Kind
from box_guest.supervisor import image, processes, tasks, terminals
from box_guest.supervisor.commands import open_streams
from box_guest.supervisor.descriptors import Descriptor
from box_guest.supervisor.envd import sandbox
from box_guest.supervisor.envd.calls import Call, CallError

MAX_PROCESSES = 1000
_SIGNALS = {"SIGNAL_SIGTERM": signal.SIGTERM, "SIGNAL_SIGKILL": signal.SIGKILL, 15: signal.SIGTERM, 9: signal.SIGKILL}
_TIMED_OUT = "the command was killed at the end of its timeout"
# The supervisor serves /wrk, and is held until its child has started a program. So only a shell may go there.
_IN_FOLDER = 'cd -- "$0" && exec "$@"'


def _size(pty: Message) -> list[int]:
    size = pty.get("size") or {}
    return [int(size.get("cols", 0)), int(size.get("rows", 0)), 0, 0]


class Process:
    def __init__(self, call: Call, request: Message, cwd: str | None) -> None:
        self.config, self.tag, self.has_terminal = request["process"], request.get("tag"), "pty" in request
        self._readers: list[Stream] = []
        self._writing, self._timed_out = asyncio.Lock(), False
        argv, user = [self.config["cmd"], *self.config.get("args", ())], call.user
        with ExitStack() as kept:
            terminal = {"size": _size(request["pty"]), "modes": []} if self.has_terminal else None
            self.stdin, self._outputs, theirs = open_streams(kept, terminal)
            try:
                self.pid = processes.spawn(
                    [own("sh"), "-c", _IN_FOLDER, cwd, *argv] if cwd else argv,
                    call.env | sandbox.variables() | self.config.get("envs", {}),
                    theirs,
                    before=terminals.set_controlling_terminal if terminal else None,
                    user=user,
                )
            finally:
                for number in set(theirs):
                    os.close(number)
            self._exited, self._kept = processes.exit_of(self.pid), kept.pop_all()
        if terminal:
            self._exited.add_done_callback(lambda _: self.stdin.finish())
        elif request.get("stdin") is False:  # Older SDKs leave it out, and expect it to be open.
            self.stdin.close()

    async def run(self, timeout: float | None) -> None:
        """Until it has exited and its outputs have closed. What nobody is there to read is dropped."""
        timer = asyncio.get_running_loop().call_later(timeout, self._time_out) if timeout else None
        with self._kept:
            await asyncio.gather(*(self._copy_out(kind, source) for kind, source in self._outputs.items()))
            await self._exited
        if timer:
            timer.cancel()

    def _time_out(self) -> None:
        if not self._exited.done():  # What it has left in the background goes on.
            self._timed_out = True
            self.send_signal(signal.SIGKILL)

    async def _copy_out(self, kind: Kind, source: Descriptor) -> None:
        name = "pty" if self.has_terminal else "stdout" if kind is Kind.DATA else "stderr"
        while data := await source.read():
            if self._readers:
                await self._tell({"data": {name: binascii.b2a_base64(data, newline=False).decode()}})
            await asyncio.sleep(0)  # A source that is always ready must not starve the others.

    async def _tell(self, event: Message) -> None:
        async with self._writing:  # A long message is several frames, which those of the other output must not split.
            for reader in list(self._readers):
                with suppress(ConnectionError):
                    await reader.send({"event": event})

    async def tell_end(self) -> None:
        code = self._exited.result()
        status = f"exit status {code}" if code >= 0 else f"signal: {(signal.strsignal(-code) or '').lower()}"
        if not self._timed_out:
            end = {"exitCode": max(code, -1), "exited": code >= 0, "status": status}
            await self._tell({"end": end | ({"error": status} if code else {})})
        for reader in self._readers:
            reader.close({"error": {"code": "deadline_exceeded", "message": _TIMED_OUT}} if self._timed_out else {})

    async def follow(self, stream: Stream) -> None:
        """It does not wait for the lock, which a reader that has stalled may hold. One frame cannot be split."""
        self._readers.append(stream)
        try:
            await stream.send({"event": {"start": {"pid": self.pid}}})
            await stream.closed.wait()
        finally:
            self._readers.remove(stream)

    def send_signal(self, number: int) -> None:
        processes.signal_group(self.pid, self._exited, number)

    async def kill(self) -> None:
        """Waits briefly, so that the caller's next command finds it gone."""
        self.send_signal(signal.SIGKILL)
        await asyncio.wait([self._exited], timeout=1)


class Processes:
    def __init__(self) -> None:
        self._running: dict[int, Process] = {}
        self._feeding: dict[int, asyncio.Lock] = {}

    def _find(self, request: Message) -> Process:
        wanted = request.get("process") or {}
        for process in self._running.values():
            if process.pid == wanted.get("pid") or process.tag == wanted.get("tag", False):
                return process
        raise CallError("not_found", f"process {wanted.get('pid') or wanted.get('tag')} not found")

    async def start(self, call: Call) -> None:
        request = await call.request()
        given = request["process"].get("cwd")
        cwd = call.path(given) if given else image.workdir()
        if cwd and not await asyncio.to_thread(os.path.isdir, cwd):
            raise CallError("invalid_argument", f"cwd {cwd!r} does not exist")
        if len(self._running) >= MAX_PROCESSES:
            raise CallError("resource_exhausted", f"this sandbox already runs {MAX_PROCESSES} commands; kill some")
        try:
            process = Process(call, request, cwd)
        except OSError as error:
            raise CallError("invalid_argument", f"the command could not be started: {error}") from None
        self._running[process.pid], self._feeding[process.pid] = process, asyncio.Lock()
        tasks.start(self._see_out(process, call.timeout))
        await process.follow(call.stream)

    async def _see_out(self, process: Process, timeout: float | None) -> None:
        await process.run(timeout)
        del self._running[process.pid], self._feeding[process.pid]
        await process.tell_end()

    async def connect(self, call: Call) -> None:
        await self._find(await call.request()).follow(call.stream)

    async def list(self, call: Call) -> Message:
        await call.request()
        found = self._running.values()
        return {
            "processes": [{"pid": it.pid, "config": it.config} | ({"tag": it.tag} if it.tag else {}) for it in found]
        }

    async def update(self, call: Call) -> Message:
        process = self._find(request := await call.request())
        if not process.has_terminal:
            raise CallError("failed_precondition", f"process {process.pid} has no terminal")
        terminals.resize(process.stdin.number, _size(request.get("pty") or {}))
        return {}

    async def send_signal(self, call: Call) -> Message:
        process = self._find(request := await call.request())
        if (number := _SIGNALS.get(request.get("signal", ""))) is None:
            raise CallError("invalid_argument", "the signal is SIGNAL_SIGTERM or SIGNAL_SIGKILL")
        if number == signal.SIGKILL:
            await process.kill()
        else:
            process.send_signal(number)
        return {}

    async def send_input(self, call: Call) -> Message:
        await self._feed(self._find(request := await call.request()), request.get("input") or {})
        return {}

    async def stream_input(self, call: Call) -> Message:
        process = self._find((await call.request()).get("start") or {})
        while (message := await call.stream.receive()) is not None:
            if "data" in message:
                await self._feed(process, message["data"].get("input") or {})
        return {}

    async def _feed(self, process: Process, given: Message) -> None:
        data = binascii.a2b_base64(given.get("stdin") or given.get("pty") or "")
        try:
            async with self._feeding[process.pid]:
                await process.stdin.write(data)
        except (OSError, KeyError):
            hint = "it has closed it, or was not started with stdin=True"
            raise CallError("failed_precondition", f"process {process.pid} takes no input: {hint}") from None

    async def close_stdin(self, call: Call) -> Message:
        if (process := self._find(await call.request())).has_terminal:
            raise CallError("failed_precondition", "a terminal's input cannot be closed; send Ctrl-D (0x04)")
        process.stdin.close()
        return {}
