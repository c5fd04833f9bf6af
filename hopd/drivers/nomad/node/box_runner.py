"""Runs the single box of a task."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
from anyio.abc import TaskGroup, TaskStatus

from box_guest.protocol.streams import Message, Stream, StreamClosedError
from hopd.drivers.nomad.node.store import Store
from hopd.drivers.nomad.tunnel import splice
from hopd.drivers.protocol import DriverError, Machine


class BoxRunner:
    """Handles the daemon's requests for the box. An operation that has begun finishes even if the tunnel drops."""

    def __init__(self, store: Store, group: TaskGroup) -> None:
        self._store = store
        self._group = group
        self._machine: Machine | None = None
        self._state_lock = anyio.Lock()
        self._link_scope = anyio.CancelScope()
        self._ended = asyncio.Event()
        self._ending: Message = {"reason": "the daemon stopped while the box was starting"}
        self.leaving = asyncio.Event()
        """An event that is set once Nomad has asked the task to stop."""
        self.suspended = False

    @property
    def running(self) -> bool:
        """Whether the machine runs, or an operation on it, such as its launch, is under way."""
        return self._state_lock.locked() or (self._machine is not None and not self._ended.is_set())

    def _running_machine(self) -> Machine:
        if self._machine is None or self._ended.is_set():
            raise DriverError("the box has ended", "try again")
        return self._machine

    async def launch(self, _: Stream, request: Message) -> Message:
        async with self._state_lock:
            if self._machine or self.leaving.is_set():
                raise DriverError("the box's job is being stopped", "try again")
            await self._group.start(self._run_machine, request)
        return {"running": self._machine is not None}

    async def _run_machine(self, request: Message, task_status: TaskStatus[None]) -> None:
        """Starts the machine, and holds the lock on the box's files until it ends."""
        spec = self._store.spec(request)
        async with self._store.lock(request["files"]):
            self._store.existing_files(request["files"])
            driver = await self._store.prepared_driver(request["driver"], request["accel"], spec.image)
            machine = await driver.adopt(spec)  # A machine may have outlived an earlier task.
            if not request["restore"]:
                if machine:
                    await machine.kill()
                    await machine.release()
                machine = await driver.start(spec)
            elif machine is None and driver.has_memory(spec):
                machine = await driver.restore(spec)
            self._machine = machine
            task_status.started()
            if machine is None:
                return
            reason = await machine.wait()
            console = await _console_tail(machine)
            await machine.release()
            await driver.destroy(spec)
            if self.suspended:
                reason = "suspended when Nomad stopped its job" if self.leaving.is_set() else "suspended by the daemon"
            self._ending = {"reason": reason, "memory": driver.has_memory(spec), "console": console}
        self._ended.set()

    async def wait_until_stopped(self) -> None:
        """Waits for any operation that is under way, and then for the machine to end, if one was started."""
        async with self._state_lock:
            pass
        if self._machine:
            await self._ended.wait()

    async def wait(self, stream: Stream, _: Message) -> Message:
        """Returns when the box has ended.

        If Nomad stops the job first, this sends a message so that the daemon suspends the box.
        """

        async def notify_leaving() -> None:
            await self.leaving.wait()
            with suppress(StreamClosedError):
                await stream.send({})

        async def cancel_on_close(scope: anyio.CancelScope) -> None:
            await stream.closed.wait()
            scope.cancel()

        async with anyio.create_task_group() as group:
            group.start_soon(notify_leaving)
            group.start_soon(cancel_on_close, group.cancel_scope)
            await self.wait_until_stopped()
            group.cancel_scope.cancel()
        return self._ending

    async def connect(self, stream: Stream, _: Message) -> None:
        """Carries the box's link over the stream, in place of any earlier connection."""
        self._link_scope.cancel()
        with anyio.CancelScope() as self._link_scope:
            async with self._state_lock:
                connection = await self._running_machine().connect()
            await splice(stream, connection)

    async def kill(self, *_: object) -> None:
        if self._machine:
            await self._machine.kill()

    async def suspend(self, *_: object) -> Message:
        async with self._state_lock:
            if self._machine and not self._ended.is_set():
                self._link_scope.cancel()
                self.suspended = True
                try:
                    await self._machine.suspend()
                except BaseException:
                    self.suspended = False
                    raise
                await self._ended.wait()
        return self._ending

    async def suspend_or_kill(self) -> None:
        """Stops the box before the task exits, so that no machine runs without a job that reserves its capacity."""
        try:
            await self.suspend()
        except (DriverError, OSError):
            await self.kill()
            await self.wait_until_stopped()

    async def save(self, stream: Stream, request: Message) -> None:
        """Saves a copy of the running box into the files that the request names."""

        @asynccontextmanager
        async def still() -> AsyncIterator[None]:
            """Has the daemon keep the box's link silent during the block."""
            await stream.send({})
            if await stream.receive() is None:
                raise DriverError("the box did not hold still", "try again")
            try:
                yield
            finally:
                with suppress(StreamClosedError):
                    await stream.send({})

        async with self._state_lock, self._store.lock(request["files"]):
            self._store.check_disk()
            target = self._store.files(request["files"])
            target.mkdir()
            await self._running_machine().save(target, still, request["durable"])

    async def console(self, *_: object) -> Message:
        if self._machine is None or self._ended.is_set():
            return self._ending
        return {"console": await _console_tail(self._machine)}


async def _console_tail(machine: Machine) -> str:
    console = await machine.console()
    return console[-4000:]
