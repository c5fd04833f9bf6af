"""What a user does with a box: entering it, running commands in it, and suspending and restarting it."""

from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass

from box_guest.protocol.requests import LinkToBox
from hopd.core.errors import HopdError, NotFoundError, UsageError
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.names import Login
from hopd.fleet.base.progress import Progress, ignore_progress
from hopd.fleet.boxes.create import BoxCreator
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.boxes.lookup import find_box
from hopd.fleet.boxes.nodes import Nodes
from hopd.fleet.boxes.options import BoxOptions, Lifetime
from hopd.fleet.machines.exec import Captured, capture
from hopd.fleet.machines.manager import Machines
from hopd.fleet.machines.running_machine import RunningMachine
from hopd.fleet.machines.write_out import write_out
from hopd.store.queries import Store
from hopd.store.records import Box


@dataclass(frozen=True)
class Connection:
    """A client's way into a running box."""

    box: Box
    link: LinkToBox
    env: dict[str, str]
    """The environment variables that a command in the box is given."""
    _machine: RunningMachine

    @property
    def is_shutting_down(self) -> bool:
        """Whether the guest is ending its processes. If so, a command's exit status is not its own doing."""
        return self._machine.quiescing

    async def explain_loss(self) -> HopdError:
        return await self._machine.explain_loss()

    async def write_out(self) -> None:
        """Flushes the box's files to the host's disk. Call this before telling a client that its data is stored."""
        await write_out(self._machine)


@dataclass
class BoxService(Operations):
    _store: Store
    _machines: Machines
    _lifecycle: BoxLifecycle
    _creator: BoxCreator
    _nodes: Nodes
    _secrets: SecretStore
    _clock: Clock

    @operation(Action.FIND)
    async def find(self, who: Principal, reference: str) -> Box:
        return await find_box(self._store, who, reference)

    @operation(Action.FIND)
    async def preview(self, who: Principal, login: Login) -> Box:
        """Returns the box that a login leads to, or would make. Nothing is made."""
        box, _ = await self._creator.resolve(who, login)
        return box

    @operation(Action.FIND)
    async def select(self, who: Principal, references: Iterable[str], labels: Mapping[str, str]) -> list[Box]:
        """Returns the boxes that are named, or those that have all the labels. Exactly one of the two is required."""
        named = list(references)
        if bool(named) == bool(labels):
            raise UsageError("name the boxes, or give --label KEY=VALUE", "use one of the two; ps lists your boxes")
        if named:
            boxes = [await self.find(who, reference) for reference in named]
            return list({box.id: box for box in boxes}.values())
        if labelled := await self._store.boxes.matching(who.boxes.with_labels(labels)):
            return labelled
        raise NotFoundError("no box has that label", "ps --json lists your boxes, with their labels")

    @operation(Action.CREATE, Action.EXECUTE)
    async def find_or_create(self, who: Principal, login: Login, progress: Progress) -> Box:
        return await self._creator.find_or_create(who, login, progress)

    @operation(Action.CREATE)
    async def create(self, who: Principal, options: BoxOptions, progress: Progress) -> Box:
        return await self._creator.create(who, options, progress)

    @operation(Action.EXECUTE)
    @asynccontextmanager
    async def connect(
        self, who: Principal, box: Box, progress: Progress = ignore_progress, *, only_reads: bool = False
    ) -> AsyncIterator[Connection]:
        """Wakes the box, and holds it awake. A visit that `only_reads` is no reason to keep a task's box."""
        async with self._lifecycle.visit(box, progress, only_reads=only_reads) as link:
            if not only_reads:
                await self._store.boxes.count_against(box.id, who.tokens)
            yield Connection(box, link, self._secrets.environment(box), self._machines.of(box))

    @operation(Action.EXECUTE)
    async def execute(
        self,
        who: Principal,
        box: Box,
        argv: list[str],
        stdin: bytes,
        timeout: float | None,
        limit: int,
        *,
        uploads: bool = False,
    ) -> Captured:
        """Wakes the box, and runs a command to its end. With `uploads`, what it wrote is then flushed to the disk."""
        async with self.connect(who, box) as connection:
            result = await capture(self._machines, box, argv, connection.env, stdin=stdin, timeout=timeout, limit=limit)
            if uploads:
                await connection.write_out()
            return result

    @operation(Action.MANAGE)
    async def suspend(self, who: Principal, box: Box) -> None:
        await self._lifecycle.suspend(box, "on request")

    @operation(Action.MANAGE)
    async def resume(self, who: Principal, box: Box, progress: Progress = ignore_progress) -> None:
        await self._lifecycle.resume(box, progress)

    @operation(Action.MANAGE)
    async def restart(self, who: Principal, box: Box) -> None:
        await self._lifecycle.with_lock(box, self._lifecycle.restart_locked)

    @operation(Action.MANAGE)
    async def extend(self, who: Principal, box: Box, lifetime: Lifetime) -> None:
        await lifetime.apply(self._store, box, self._clock())

    @operation(Action.MANAGE)
    async def move(self, who: Principal, box: Box, node: str, progress: Progress) -> None:
        await self._nodes.move(box, node, progress)
