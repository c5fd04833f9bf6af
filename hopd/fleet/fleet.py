"""The parts of the fleet, put together."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from box_guest.streams import Stream
from hopd.catalog.builds import Catalog
from hopd.drivers import Driver, Readiness
from hopd.fleet.asks import Asks
from hopd.fleet.boxes import Boxes
from hopd.fleet.capacity import Capacity
from hopd.fleet.changes import Changes
from hopd.fleet.copies import Copies
from hopd.fleet.locks import Locks
from hopd.fleet.machines import Machines
from hopd.fleet.making import Making
from hopd.fleet.network import Network
from hopd.fleet.reports import Reports
from hopd.fleet.runs import Runs
from hopd.fleet.secrets import Secrets
from hopd.fleet.sleep import Sleep
from hopd.fleet.supply import Supply
from hopd.fleet.users import Users
from hopd.settings import Settings
from hopd.store.database import Database, open_database
from hopd.store.layout import Layout
from hopd.store.records import Box, Run, State
from hopd.store.sealing import Sealer
from hopd.tasks import Background, background


@dataclass(frozen=True)
class Ground:
    """What the host has made ready for a fleet to stand on."""

    settings: Settings
    catalog: Catalog
    driver: Driver
    readiness: Readiness
    drivers: list[dict[str, Any]]
    authorities: str


class Fleet:
    _serve_stream: Callable[[Box, Stream], Awaitable[None]]

    def __init__(self, ground: Ground, database: Database, sealer: Sealer, tasks: Background) -> None:
        settings, catalog, changes = ground.settings, ground.catalog, Changes()
        self.settings = settings
        self.catalog = catalog
        self.drivers = ground.drivers
        self.layout = Layout(settings.state_dir)
        self.background = tasks
        self.users = Users(database)
        self.secrets = Secrets(database, sealer)
        self.asks = Asks(database, self.secrets, changes)
        capacity = Capacity(settings)
        self.machines = Machines(
            settings, database, catalog, ground.driver, capacity, changes, tasks, ground.authorities, self._on_stream
        )
        cap = int(settings.agent_run_max_mb * 1024 * 1024)
        self.runs = Runs(database, self.layout, catalog, self.machines, self.secrets, self.asks, changes, tasks, cap)
        self.boxes = Boxes(database, self.layout, self.machines, Locks(tasks), changes, self.runs.settle)
        self.network = Network(database, self.asks, self.secrets, changes, self.boxes.activity)
        self._supply = Supply(self.boxes, ground.readiness.fingerprint)
        self.making = Making(self.boxes, self._supply, self.secrets.environment)
        self.copies = Copies(self.boxes, self.making)
        self.reports = Reports(self.boxes, self.asks, self.network, self.secrets)
        self._sleep = Sleep(self.boxes)
        capacity.evictors += [self._supply.give_up_a_spare, self._sleep.make_room]

    async def _on_stream(self, box: Box, stream: Stream) -> None:
        await self._serve_stream(box, stream)

    async def start(self, serve_stream: Callable[[Box, Stream], Awaitable[None]]) -> None:
        """Picks up where the last daemon left off. `serve_stream` handles each stream that a box opens."""
        self._serve_stream = serve_stream
        for part in (self.boxes, self.copies, self.runs, self._supply):
            await part.recover()
        for loop in (self.asks.expire_forever, self._sleep.keep_schedule, self._sleep.suspend_idle_boxes):
            self.background.keep_going(loop)

    async def shut_down(self) -> None:
        await self._sleep.suspend_all()
        if not self.machines.keeps_memory:
            await self.runs.settle()

    async def stop_runs(self, box: Box) -> list[Run]:
        """A run that is asleep is woken, to be stopped."""
        if box.state is State.SUSPENDED and await self.runs.under_way(box):
            await self.boxes.resume(box)
        return await self.runs.stop(box)


@asynccontextmanager
async def open_fleet(ground: Ground) -> AsyncIterator[Fleet]:
    """Leaving the block leaves the boxes running."""
    layout = Layout(ground.settings.state_dir)
    async with open_database(layout.database) as database, background() as tasks:
        sealer = Sealer(layout.sealing_key, create=not await database.rows("SELECT 1 FROM secrets LIMIT 1"))
        fleet = Fleet(ground, database, sealer, tasks)
        await fleet.secrets.load()
        yield fleet
