"""Processes that outlive the call which started them, and can be listed, rejoined and fed later."""

import asyncio
import binascii
import os
import signal
from contextlib import ExitStack, suppress

from box_guest.programs import program_path
from box_guest.protocol.requests import TerminalSettings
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
# A shell changes to the working folder, which may be in /wrk. If the supervisor's child did so before starting a
# program, they would deadlock: the supervisor serves /wrk, and is blocked until its child has started a program.
_IN_FOLDER = 'cd -- "$0" && exec "$@"'


def _size(pty: Message) -> list[int]:
    size = pty.get("size") or {}
    return [int(size.get("cols", 0)), int(size.get("rows", 0)), 0, 0]


class Process:
    def __init__(self, call: Call, request: Message, cwd: str | None) -> None:
        self.config = request["process"]
        self.tag = request.get("tag")
        self.has_terminal = "pty" in request
        self._readers: list[Stream] = []
        self._writing = asyncio.Lock()
        self._timed_out = False
        argv = [self.config["cmd"], *self.config.get("args", ())]
        if cwd:
            argv = [program_path("sh"), "-c", _IN_FOLDER, cwd, *argv]
        user = call.user
        with ExitStack() as kept:
            terminal = TerminalSettings(size=_size(request["pty"]), modes=[]) if self.has_terminal else None
            self.stdin, self._outputs, child_ends = open_streams(kept, terminal)
            try:
                self.pid = processes.spawn(
                    argv,
                    call.env | sandbox.variables() | self.config.get("envs", {}),
                    child_ends,
                    before=terminals.set_controlling_terminal if terminal else None,
                    user=user,
                )
            finally:
                for descriptor in set(child_ends):
                    os.close(descriptor)
            self._exited = processes.exit_of(self.pid)
            self._kept = kept.pop_all()
        if terminal:
            self._exited.add_done_callback(lambda _: self.stdin.finish())
        elif request.get("stdin") is False:  # Older SDKs leave the field out, and expect the input to be open.
            self.stdin.close()

    async def run(self, timeout: float | None) -> None:
        """Sends the process's output to its readers, until it has exited and its outputs have closed.

        Output is dropped while there is no reader.
        """
        timer = asyncio.get_running_loop().call_later(timeout, self._time_out) if timeout else None
        with self._kept:
            await asyncio.gather(*(self._copy_out(kind, source) for kind, source in self._outputs.items()))
            await self._exited
        if timer:
            timer.cancel()

    def _time_out(self) -> None:
        if not self._exited.done():  # If the process has exited, whatever it left in the background keeps running.
            self._timed_out = True
            self.send_signal(signal.SIGKILL)

    async def _copy_out(self, kind: Kind, source: Descriptor) -> None:
        if self.has_terminal:
            name = "pty"
        elif kind is Kind.DATA:
            name = "stdout"
        else:
            name = "stderr"
        while data := await source.read():
            if self._readers:
                await self._tell({"data": {name: binascii.b2a_base64(data, newline=False).decode()}})
            await asyncio.sleep(0)  # A source that is always ready must not starve the others.

    async def _tell(self, event: Message) -> None:
        """Sends an event to every reader."""
        # A long message is several frames. The lock keeps the other output's frames from coming between them.
        async with self._writing:
            for reader in list(self._readers):
                with suppress(ConnectionError):
                    await reader.send({"event": event})

    async def tell_end(self) -> None:
        """Tells every reader how the process ended, and closes their streams."""
        code = self._exited.result()
        if code >= 0:
            status = f"exit status {code}"
        else:
            signal_name = signal.strsignal(-code) or ""
            status = f"signal: {signal_name.lower()}"
        result: Message = {}
        if self._timed_out:
            result["error"] = {"code": "deadline_exceeded", "message": _TIMED_OUT}
        else:
            end = {"exitCode": max(code, -1), "exited": code >= 0, "status": status}
            if code != 0:
                end["error"] = status
            await self._tell({"end": end})
        for reader in self._readers:
            reader.close(result)

    async def follow(self, stream: Stream) -> None:
        """Sends the process's events to the stream, until the stream is closed.

        The start event is sent without the lock, which a stalled reader may be holding up. That is safe because the
        event is one frame, which cannot be split.
        """
        self._readers.append(stream)
        try:
            await stream.send({"event": {"start": {"pid": self.pid}}})
            await stream.closed.wait()
        finally:
            self._readers.remove(stream)

    def send_signal(self, number: int) -> None:
        processes.signal_group(self.pid, self._exited, number)

    async def kill(self) -> None:
        """Kills the process and waits briefly for its exit, so that the caller's next command finds it gone."""
        self.send_signal(signal.SIGKILL)
        await asyncio.wait([self._exited], timeout=1)


class Processes:
    def __init__(self) -> None:
        self._running: dict[int, Process] = {}
        self._feeding: dict[int, asyncio.Lock] = {}

    def _find(self, request: Message) -> Process:
        """Returns the running process that the request selects by pid or by tag."""
        wanted = request.get("process") or {}
        for process in self._running.values():
            # The default is False because None would match every process that has no tag.
            if process.pid == wanted.get("pid") or process.tag == wanted.get("tag", False):
                return process
        raise CallError("not_found", f"process {wanted.get('pid') or wanted.get('tag')} not found")

    async def start(self, call: Call) -> None:
        request = await call.request()
        requested_cwd = request["process"].get("cwd")
        cwd = call.path(requested_cwd) if requested_cwd else image.workdir()
        if cwd and not await asyncio.to_thread(os.path.isdir, cwd):
            raise CallError("invalid_argument", f"cwd {cwd!r} does not exist")
        if len(self._running) >= MAX_PROCESSES:
            raise CallError("resource_exhausted", f"this sandbox already runs {MAX_PROCESSES} commands; kill some")
        try:
            process = Process(call, request, cwd)
        except OSError as error:
            raise CallError("invalid_argument", f"the command could not be started: {error}") from None
        self._running[process.pid] = process
        self._feeding[process.pid] = asyncio.Lock()
        tasks.start(self._run_to_end(process, call.timeout))
        await process.follow(call.stream)

    async def _run_to_end(self, process: Process, timeout: float | None) -> None:
        await process.run(timeout)
        del self._running[process.pid]
        del self._feeding[process.pid]
        await process.tell_end()

    async def connect(self, call: Call) -> None:
        process = self._find(await call.request())
        await process.follow(call.stream)

    async def list(self, call: Call) -> Message:
        await call.request()
        entries = []
        for process in self._running.values():
            entry = {"pid": process.pid, "config": process.config}
            if process.tag:
                entry["tag"] = process.tag
            entries.append(entry)
        return {"processes": entries}

    async def update(self, call: Call) -> Message:
        """Resizes a process's terminal."""
        request = await call.request()
        process = self._find(request)
        if not process.has_terminal:
            raise CallError("failed_precondition", f"process {process.pid} has no terminal")
        terminals.resize(process.stdin.number, _size(request.get("pty") or {}))
        return {}

    async def send_signal(self, call: Call) -> Message:
        request = await call.request()
        process = self._find(request)
        number = _SIGNALS.get(request.get("signal", ""))
        if number is None:
            raise CallError("invalid_argument", "the signal is SIGNAL_SIGTERM or SIGNAL_SIGKILL")
        if number == signal.SIGKILL:
            await process.kill()
        else:
            process.send_signal(number)
        return {}

    async def send_input(self, call: Call) -> Message:
        request = await call.request()
        process = self._find(request)
        await self._feed(process, request.get("input") or {})
        return {}

    async def stream_input(self, call: Call) -> Message:
        request = await call.request()
        process = self._find(request.get("start") or {})
        while (message := await call.stream.receive()) is not None:
            if "data" in message:
                await self._feed(process, message["data"].get("input") or {})
        return {}

    async def _feed(self, process: Process, process_input: Message) -> None:
        """Writes the data of an input message to the process's standard input or terminal."""
        data = binascii.a2b_base64(process_input.get("stdin") or process_input.get("pty") or "")
        try:
            async with self._feeding[process.pid]:
                await process.stdin.write(data)
        except (OSError, KeyError):
            hint = "its stdin is closed, or it was not started with stdin=True"
            raise CallError("failed_precondition", f"process {process.pid} takes no input: {hint}") from None

    async def close_stdin(self, call: Call) -> Message:
        process = self._find(await call.request())
        if process.has_terminal:
            raise CallError("failed_precondition", "a terminal's input cannot be closed; send Ctrl-D (0x04)")
        process.stdin.close()
        return {}
