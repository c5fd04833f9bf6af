"""The task's process: it stays connected to the daemon, serves its requests, and shuts down cleanly on SIGTERM."""

import asyncio
import json
import os
import secrets
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import anyio
from anyio.abc import TaskGroup

from box_guest.protocol.streams import Message, Stream, StreamClosedError
from hopd.core.errors import HopdError
from hopd.drivers.nomad.node.box_runner import BoxRunner
from hopd.drivers.nomad.node.file_ops import FileOps
from hopd.drivers.nomad.node.store import Store
from hopd.drivers.nomad.tunnel import CONFIG_VARIABLE, DAEMON_NAME, FOLDER_VARIABLE, VERSION, Tunnel, dialling_context

_CONNECT_TIMEOUT = 30
_MIN_RETRY_DELAY = 0.05
_MAX_RETRY_DELAY = 2
# A task with no running box exits after this long without the daemon, to free its capacity.
_IDLE_EXIT_TIMEOUT = 120
# Nomad kills a task 30 seconds after it has asked it to stop, unless its client allows more.
_SUSPEND_TIMEOUT = 15
_DISCONNECT_TIMEOUT = 2


class Task:
    """The task of one Nomad job. It keeps a tunnel to the daemon, and passes each request to its handler."""

    def __init__(self, task_config: Message, allocation: str, store: Store, group: TaskGroup) -> None:
        self._task_config = task_config
        self._hello = {"version": VERSION, "allocation": allocation, "token": secrets.token_hex(16)}
        self._group = group
        self._box_runner = BoxRunner(store, group)
        self._tunnel: Tunnel | None = None
        self._last_contact = anyio.current_time()
        file_ops = FileOps(store)
        self._handlers: dict[str, Callable[[Stream, Message], Awaitable[Message | None]]] = {
            "hello": self._greet,
            "dismiss": self._dismissed,
            "image": file_ops.image,
            "make": file_ops.make,
            "clone": file_ops.clone,
            "tidy": file_ops.tidy,
            "pack": file_ops.pack,
            "unpack": file_ops.unpack,
            "launch": self._box_runner.launch,
            "connect": self._box_runner.connect,
            "wait": self._box_runner.wait,
            "kill": self._box_runner.kill,
            "suspend": self._box_runner.suspend,
            "save": self._box_runner.save,
            "console": self._box_runner.console,
        }
        self.status = 0

    async def keep_dialling(self) -> None:
        """Dials the daemon again whenever the tunnel is lost. Ends the task after too long with no box or daemon."""
        host, port = self._task_config["dial"]
        tls = dialling_context(self._task_config["daemon"], self._task_config["own"])
        pause = _MIN_RETRY_DELAY
        last_error = ""
        while self._box_runner.running or anyio.current_time() < self._last_contact + _IDLE_EXIT_TIMEOUT:
            try:
                with anyio.fail_after(_CONNECT_TIMEOUT):
                    _, self._tunnel = await asyncio.get_running_loop().create_connection(
                        lambda: Tunnel(lambda _: None, self._on_stream),
                        host,
                        port,
                        ssl=tls,
                        server_hostname=DAEMON_NAME,
                    )
            except OSError as error:
                message = f"cannot reach the daemon at {host}:{port}: {error!r}"
                if message != last_error:
                    last_error = message
                    print(message, file=sys.stderr)
            else:
                opened_at = anyio.current_time()
                await self._tunnel.link.lost.wait()
                # A tunnel that the daemon closed at once, without a greeting, does not count as contact.
                was_greeted = self._last_contact >= opened_at
                if was_greeted or anyio.current_time() > opened_at + _MAX_RETRY_DELAY:
                    self._last_contact = anyio.current_time()
                    pause = _MIN_RETRY_DELAY
            await anyio.sleep(pause)
            pause = min(pause * 2, _MAX_RETRY_DELAY)
        self._exit(0 if self._box_runner.suspended else 1)

    def _on_stream(self, stream: Stream) -> None:
        self._group.start_soon(self._serve, stream)

    async def _serve(self, stream: Stream) -> None:
        """Handles one request, and closes its stream with the result or the error.

        A request that fails must never take the task down, and its box with it.
        """
        with stream, suppress(StreamClosedError):
            try:
                if request := await stream.receive():
                    handler = self._handlers[request["op"]]
                    result = await handler(stream, request)
                    stream.close({"done": True} | (result or {}))
            except StreamClosedError:
                raise
            except Exception as error:
                while isinstance(error, ExceptionGroup):
                    error = error.exceptions[0]
                if isinstance(error, HopdError):
                    failure = error
                else:
                    failure = HopdError(str(error), "check that node and its disk")
                stream.close({"error": {name: text[-4000:] for name, text in failure.as_json().items()}})

    async def _greet(self, *_: object) -> Message:
        self._last_contact = anyio.current_time()
        return self._hello

    async def _dismissed(self, *_: object) -> None:
        """Exits, because the daemon has rejected this task as a duplicate.

        That happens when Nomad starts the job again after a drain or a reboot.
        """
        self._exit(1)

    async def shut_down(self) -> None:
        """Suspends the box, and then exits.

        The daemon gets the first chance to suspend the box, since it prepares the guest first. If it does not do so
        in time, the task suspends the box itself.
        """
        box_runner = self._box_runner
        box_runner.leaving.set()
        if self._tunnel:
            with anyio.move_on_after(_SUSPEND_TIMEOUT) as waiting:
                self._group.start_soon(self._cancel_when_stopped, waiting)
                await self._tunnel.link.lost.wait()
        await box_runner.suspend_or_kill()
        if self._tunnel:
            with anyio.move_on_after(_DISCONNECT_TIMEOUT):
                await self._tunnel.link.lost.wait()
        self._exit(0)

    async def _cancel_when_stopped(self, waiting: anyio.CancelScope) -> None:
        await self._box_runner.wait_until_stopped()
        waiting.cancel()

    def _exit(self, status: int) -> None:
        self.status = status
        self._group.cancel_scope.cancel()


async def _run(task_config: Message, allocation: str, store: Store) -> int:
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with anyio.create_task_group() as group:
            task = Task(task_config, allocation, store, group)
            group.start_soon(task.keep_dialling)
            await anext(signals)
            await task.shut_down()
    return task.status


def main() -> None:
    if CONFIG_VARIABLE not in os.environ or sys.argv[1:]:
        sys.exit("hopd-node is for Nomad to run — name it as hopd_command in the meta of a Nomad client")
    os.umask(0o077)
    task_config = json.loads(os.environ.pop(CONFIG_VARIABLE))
    store = Store(Path(os.environ[FOLDER_VARIABLE]))
    sys.exit(anyio.run(_run, task_config, os.environ["NOMAD_ALLOC_ID"], store, backend_options={"use_uvloop": True}))
