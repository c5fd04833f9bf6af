"""The one box that a task runs."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
from anyio.abc import TaskGroup, TaskStatus

from box_guest.streams import Message, Stream, StreamClosedError
from hopd.drivers.nomad.node.store import Store
from hopd.drivers.nomad.tunnel import splice
from hopd.drivers.protocol import DriverError, Machine


class Tenant:
    """What it has begun it finishes, whatever becomes of the tunnel."""

    def __init__(self, store: Store, group: TaskGroup) -> None:
        self._store = store
        self._group = group
        self._machine: Machine | None = None
        self._changing = anyio.Lock()
        self._linked = anyio.CancelScope()
        self._ended = asyncio.Event()
        self._ending: Message = {"reason": "the daemon stopped while the box was starting"}
        self.leaving = asyncio.Event()
        self.suspended = False

    @property
    def running(self) -> bool:
        return self._changing.locked() or (self._machine is not None and not self._ended.is_set())

    def _running_machine(self) -> Machine:
        if self._machine is None or self._ended.is_set():
            raise DriverError("the box has ended", "try again")
        return self._machine

    async def launch(self, _: Stream, request: Message) -> Message:
        async with self._changing:
            if self._machine or self.leaving.is_set():
                raise DriverError("the box's job is being stopped", "try again")
            await self._group.start(self._house, request)
        return {"running": self._machine is not None}

    async def _house(self, request: Message, task_status: TaskStatus[None]) -> None:
        """Holds the box's files for as long as its machine runs."""
        spec = self._store.spec(request)
        async with self._store.holding(request["files"]):
            self._store.existing(request["files"])
            driver = await self._store.ready_driver(request["driver"], request["accel"], spec.image)
            machine = await driver.adopt(spec)  # One may have outlived its task.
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
            console = (await machine.console())[-4000:]
            await machine.release()
            await driver.destroy(spec)
            if self.suspended:
                reason = "suspended when Nomad stopped its job" if self.leaving.is_set() else "suspended by the daemon"
            self._ending = {"reason": reason, "memory": driver.has_memory(spec), "console": console}
        self._ended.set()

    async def at_rest(self) -> None:
        async with self._changing:
            pass
        if self._machine:
            await self._ended.wait()

    async def wait(self, stream: Stream, _: Message) -> Message:
        """Sends one message if Nomad wants the box gone."""

        async def tell() -> None:
            await self.leaving.wait()
            with suppress(StreamClosedError):
                await stream.send({})

        async def give_up(scope: anyio.CancelScope) -> None:
            await stream.closed.wait()
            scope.cancel()

        async with anyio.create_task_group() as group:
            group.start_soon(tell)
            group.start_soon(give_up, group.cancel_scope)
            await self.at_rest()
            group.cancel_scope.cancel()
        return self._ending

    async def connect(self, stream: Stream, _: Message) -> None:
        self._linked.cancel()
        with anyio.CancelScope() as self._linked:
            async with self._changing:
                connection = await self._running_machine().connect()
            await splice(stream, connection)

    async def kill(self, *_: object) -> None:
        if self._machine:
            await self._machine.kill()

    async def suspend(self, *_: object) -> Message:
        async with self._changing:
            if self._machine and not self._ended.is_set():
                self._linked.cancel()
                self.suspended = True
                try:
                    await self._machine.suspend()
                except BaseException:
                    self.suspended = False
                    raise
                await self._ended.wait()
        return self._ending

    async def put_away(self) -> None:
        """No machine is left behind without a job that accounts for it."""
        try:
            await self.suspend()
        except (DriverError, OSError):
            await self.kill()
            await self.at_rest()

    async def save(self, stream: Stream, request: Message) -> None:
        @asynccontextmanager
        async def still() -> AsyncIterator[None]:
            await stream.send({})
            if await stream.receive() is None:
                raise DriverError("the box did not hold still", "try again")
            try:
                yield
            finally:
                with suppress(StreamClosedError):
                    await stream.send({})

        async with self._changing, self._store.holding(request["files"]):
            self._store.check_disk()
            (target := self._store.files(request["files"])).mkdir()
            await self._running_machine().save(target, still, request["durable"])

    async def console(self, *_: object) -> Message:
        if self._machine is None or self._ended.is_set():
            return self._ending
        return {"console": (await self._machine.console())[-4000:]}
