"""The task's process: it keeps dialling the daemon, answers its requests, and leaves in good order when told to."""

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

from box_guest.streams import Message, Stream, StreamClosedError
from hopd.drivers.nomad.node.chores import Chores
from hopd.drivers.nomad.node.store import Store
from hopd.drivers.nomad.node.tenant import Tenant
from hopd.drivers.nomad.tunnel import BRIEFING, DAEMON_NAME, FOLDER_VARIABLE, VERSION, Tunnel, dialling_context
from hopd.errors import HopdError

_DIAL_PATIENCE = 30
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2
# A task that has no box to keep gives its room back if the daemon stays away.
_LONELINESS = 120
# Nomad kills a task 30 seconds after it has asked it to stop, unless its client allows more.
_SUSPEND_PATIENCE, _FAREWELL = 15, 2


class Task:
    def __init__(self, briefing: Message, allocation: str, store: Store, group: TaskGroup) -> None:
        self._briefing = briefing
        self._hello = {"version": VERSION, "allocation": allocation, "token": secrets.token_hex(16)}
        self._group = group
        self._tenant = tenant = Tenant(store, group)
        self._tunnel: Tunnel | None = None
        self._heard_at = anyio.current_time()
        chores = Chores(store)
        self._handlers: dict[str, Callable[[Stream, Message], Awaitable[Message | None]]] = {
            "hello": self._greet,
            "dismiss": self._dismissed,
            **{name: getattr(chores, name) for name in ("image", "make", "clone", "tidy", "pack", "unpack")},
            **{
                name: getattr(tenant, name)
                for name in ("launch", "connect", "wait", "kill", "suspend", "save", "console")
            },
        }
        self.status = 0

    async def keep_dialling(self) -> None:
        host, port = self._briefing["dial"]
        tls, pause, complaint = dialling_context(self._briefing["daemon"], self._briefing["own"]), _FIRST_PAUSE, ""
        while self._tenant.running or anyio.current_time() < self._heard_at + _LONELINESS:
            try:
                with anyio.fail_after(_DIAL_PATIENCE):
                    _, self._tunnel = await asyncio.get_running_loop().create_connection(
                        lambda: Tunnel(lambda _: None, self._on_stream),
                        host,
                        port,
                        ssl=tls,
                        server_hostname=DAEMON_NAME,
                    )
            except OSError as error:
                if complaint != (complaint := f"cannot reach the daemon at {host}:{port}: {error!r}"):
                    print(complaint, file=sys.stderr)
            else:
                opened = anyio.current_time()
                await self._tunnel.link.lost.wait()
                if self._heard_at >= opened or anyio.current_time() > opened + _LONGEST_PAUSE:
                    self._heard_at, pause = anyio.current_time(), _FIRST_PAUSE
            await anyio.sleep(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)
        self._exit(0 if self._tenant.suspended else 1)

    def _on_stream(self, stream: Stream) -> None:
        self._group.start_soon(self._serve, stream)

    async def _serve(self, stream: Stream) -> None:
        """A request that fails must never take the task down, and its box with it."""
        with stream, suppress(StreamClosedError):
            try:
                if request := await stream.receive():
                    stream.close({"done": True} | (await self._handlers[request["op"]](stream, request) or {}))
            except StreamClosedError:
                raise
            except Exception as error:
                while isinstance(error, ExceptionGroup):
                    error = error.exceptions[0]
                failure = (
                    error if isinstance(error, HopdError) else HopdError(str(error), "check that node and its disk")
                )
                stream.close({"error": {name: text[-4000:] for name, text in failure.as_json().items()}})

    async def _greet(self, *_: object) -> Message:
        self._heard_at = anyio.current_time()
        return self._hello

    async def _dismissed(self, *_: object) -> None:
        """Nomad has started this job a second time, after a drain or a reboot."""
        self._exit(1)

    async def leave(self) -> None:
        """The daemon suspends a box better, since it readies the guest. Failing that, the task does it."""
        tenant = self._tenant
        tenant.leaving.set()
        if self._tunnel:
            with anyio.move_on_after(_SUSPEND_PATIENCE) as waiting:
                self._group.start_soon(self._once_ended, waiting)
                await self._tunnel.link.lost.wait()
        await tenant.put_away()
        if self._tunnel:
            with anyio.move_on_after(_FAREWELL):
                await self._tunnel.link.lost.wait()
        self._exit(0)

    async def _once_ended(self, waiting: anyio.CancelScope) -> None:
        await self._tenant.at_rest()
        waiting.cancel()

    def _exit(self, status: int) -> None:
        self.status = status
        self._group.cancel_scope.cancel()


async def _run(briefing: Message, allocation: str, store: Store) -> int:
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with anyio.create_task_group() as group:
            task = Task(briefing, allocation, store, group)
            group.start_soon(task.keep_dialling)
            await anext(signals)
            await task.leave()
    return task.status


def main() -> None:
    if BRIEFING not in os.environ or sys.argv[1:]:
        sys.exit("hopd-node is for Nomad to run — name it as hopd_command in the meta of a Nomad client")
    os.umask(0o077)
    briefing, store = json.loads(os.environ.pop(BRIEFING)), Store(Path(os.environ[FOLDER_VARIABLE]))
    sys.exit(anyio.run(_run, briefing, os.environ["NOMAD_ALLOC_ID"], store, backend_options={"use_uvloop": True}))
