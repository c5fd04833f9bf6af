"""The parts of the fleet, put together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from box_guest.durations import parse_duration
from hopd.catalog.builds import Catalog
from hopd.drivers import Driver
from hopd.fleet.asks import TOPIC as ASKS_TOPIC
from hopd.fleet.asks import Asks
from hopd.fleet.boxes import Boxes
from hopd.fleet.changes import Changes
from hopd.fleet.machines import Machines
from hopd.fleet.network import Network
from hopd.fleet.runs import Runs
from hopd.fleet.secrets import Secrets
from hopd.fleet.users import Users
from hopd.fleet.views import AskView, BoxView, view_ask, view_box
from hopd.settings import Settings
from hopd.store.database import Database, open_database
from hopd.store.layout import Layout
from hopd.store.records import Box, Run, Status, User
from hopd.store.sealing import Sealer
from hopd.tasks import Background, background

_MAX_MESSAGE = 500


class Fleet:
    def __init__(
        self,
        settings: Settings,
        database: Database,
        sealer: Sealer,
        catalog: Catalog,
        driver: Driver,
        tasks: Background,
    ) -> None:
        layout, changes = Layout(settings.state_dir), Changes()
        self.settings = settings
        self.layout = layout
        self.catalog = catalog
        self.drivers: list[dict[str, Any]] = []
        self.background = tasks
        self.users = Users(database)
        self.secrets = Secrets(database, sealer)
        self.asks = Asks(database, self.secrets, changes)
        self.network = Network(database, self.asks, self.secrets, changes)
        self.machines = Machines(
            database, layout, catalog, driver, changes, tasks, parse_duration(settings.boot_timeout)
        )
        self.boxes = Boxes(database, layout, catalog, self.machines, tasks, settings)
        cap = int(settings.agent_run_max_mb * 1024 * 1024)
        self.runs = Runs(database, layout, catalog, self.machines, self.secrets, self.asks, changes, tasks, cap)
        self.boxes.before_removal = self.runs.settle
        self._db = database
        self._changes = changes

    async def recover(self) -> None:
        """Picks up where the last daemon left off. Call it once the doors can serve a box."""
        await self.boxes.recover()
        await self.runs.recover()
        self.background.start(self.asks.expire_forever)

    async def shut_down(self) -> None:
        await self.boxes.shut_down()
        await self.runs.settle()

    def environment(self, box: Box) -> dict[str, str]:
        """What each new command in the box is given."""
        return self.secrets.environment(box.user_id, box.workspace)

    async def overview(self, user: User) -> list[BoxView]:
        owned = "box_id IN (SELECT id FROM boxes WHERE user_id = ?)"
        newest = "number = (SELECT max(number) FROM runs AS others WHERE others.box_id = runs.box_id)"
        async with self._db.transaction():
            boxes = await self.boxes.of(user)
            runs = await self._db.select(Run, f"{owned} AND ({newest} OR outcome IS NULL) ORDER BY number", user.id)
            asks = {ask.box_id: ask for ask in reversed(await self.asks.open(user))}
        latest, busy = {run.box_id: run for run in runs}, {run.box_id for run in runs if run.outcome is None}
        return [view_box(box, latest.get(box.id), box.id in busy, asks.get(box.id)) for box in boxes]

    async def open_asks(self, user: User) -> list[AskView]:
        async with self._db.transaction():
            asks = await self.asks.open(user)
            boxes = await self._db.select(Box, "id IN (SELECT value FROM json_each(?))", [ask.box_id for ask in asks])
        names = {box.id: box.name for box in boxes}
        return [view_ask(ask, names[ask.box_id]) for ask in asks]

    async def follow_asks(self, user: User) -> AsyncIterator[list[AskView]]:
        """The open asks, and then the new ones as they come."""
        seen: set[str] | None = None
        while True:
            changed = self._changes.watch(ASKS_TOPIC)
            asks = await self.open_asks(user)
            fresh = [ask for ask in asks if ask.id not in (seen or ())]
            if fresh or seen is None:
                yield fresh
            seen = {ask.id for ask in asks}
            await changed.wait()

    async def report_status(self, box: Box, status: Status, message: str) -> None:
        message = self.secrets.redactor(box.user_id).text(message)[:_MAX_MESSAGE]
        await self._db.update(Box, "id = ?", box.id, status=status, message=message)


@asynccontextmanager
async def open_fleet(settings: Settings, catalog: Catalog, driver: Driver) -> AsyncIterator[Fleet]:
    """Leaving the block leaves the boxes running."""
    layout = Layout(settings.state_dir)
    async with open_database(layout.database) as database, background() as tasks:
        sealer = Sealer(layout.sealing_key, create=not await database.rows("SELECT 1 FROM secrets LIMIT 1"))
        fleet = Fleet(settings, database, sealer, catalog, driver, tasks)
        await fleet.secrets.load()
        yield fleet
