"""The parts of the fleet, put together."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio

from box_guest.streams import Stream
from hopd.catalog.builds import Catalog
from hopd.drivers import Driver, Readiness
from hopd.egress.webhooks import Poster
from hopd.fleet.asks import Asks
from hopd.fleet.audit import Audit
from hopd.fleet.boxes import Boxes
from hopd.fleet.capacity import Capacity
from hopd.fleet.changes import SCHEDULE, Changes
from hopd.fleet.copies import Copies
from hopd.fleet.delegations import Delegations
from hopd.fleet.departures import Departures
from hopd.fleet.folders import Folders
from hopd.fleet.locks import Locks
from hopd.fleet.logins import Logins
from hopd.fleet.machines import Machines
from hopd.fleet.making import Making
from hopd.fleet.memory_guard import MemoryGuard
from hopd.fleet.network import Network
from hopd.fleet.nodes import Nodes
from hopd.fleet.notices import Notices
from hopd.fleet.ports import Ports
from hopd.fleet.prices import Prices
from hopd.fleet.reports import Reports
from hopd.fleet.runs import Runs
from hopd.fleet.secrets import Secrets
from hopd.fleet.sessions import Sessions
from hopd.fleet.sleep import Sleep
from hopd.fleet.spending import Spending
from hopd.fleet.storage import Storage
from hopd.fleet.supply import Supply
from hopd.fleet.surfaces import Surfaces
from hopd.fleet.tokens import Tokens
from hopd.fleet.users import Users
from hopd.fleet.work import Work
from hopd.settings import Settings
from hopd.store.database import Database, open_database
from hopd.store.layout import Layout
from hopd.store.records import Box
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
    public_url: str
    poster: Poster


class Fleet:
    _serve_stream: Callable[[Box, Stream], Awaitable[None]]

    def __init__(self, ground: Ground, database: Database, sealer: Sealer, tasks: Background) -> None:
        settings, catalog, changes = ground.settings, ground.catalog, Changes()
        self.settings = settings
        self.catalog = catalog
        self.public_url = ground.public_url
        self.drivers = ground.drivers
        self.layout = Layout(settings.state_dir)
        self.background = tasks
        self._recovered = anyio.Event()
        self.users = Users(database)
        self.secrets = Secrets(database, sealer)
        self.logins = Logins(database, self.users, sealer)
        self.notices = Notices(database, sealer, ground.poster, changes, tasks, self.public_url)
        self.asks = Asks(database, self.secrets, changes, self.notices)
        self.surfaces = Surfaces(database, self.secrets, self.public_url)
        capacity = Capacity(settings)
        self.machines = Machines(
            settings, database, catalog, ground.driver, capacity, changes, tasks, ground.authorities, self._on_stream
        )
        cap = int(settings.agent_run_max_mb * 1024 * 1024)
        self.runs = Runs(database, self.layout, catalog, self.machines, self.secrets, self.asks, changes, tasks, cap)
        self.boxes = Boxes(database, self.layout, self.machines, Locks(tasks), changes, self._before_removal)
        self.network = Network(database, self.asks, self.secrets, changes, self.boxes.activity)
        self._supply = Supply(self.boxes, ground.readiness.fingerprint)
        self.ports = Ports(self.boxes, self.public_url, settings.app_domain)
        self.making = Making(self.boxes, self._supply, self.ports, self.secrets.environment)
        self.copies = Copies(self.boxes, self.making)
        self.folders = Folders(self.boxes, self.secrets, sealer)
        self.spending = Spending(self.network, self.runs, Prices(settings.prices_file))
        self.delegations = Delegations(self.copies, self.runs, self.folders)
        self.sessions = Sessions(self.boxes, self.runs, self.folders)
        self.work = Work(self.delegations, self.sessions)
        self.tokens = Tokens(database)
        self.quotas = self.machines.quotas
        self.storage = Storage(self.boxes, self.users, self.quotas, self.notices)
        self.departures = Departures(self.users, self.work)
        self.audit = Audit(database, lambda user_id, text: self.secrets.redactor(user_id).text(text))
        self.database = database
        self.changes = changes
        database.on_write = changes.announce
        database.on_outside_write = partial(changes.announce, SCHEDULE)
        self.reports = Reports(self.boxes, self.asks, self.network, self.secrets, self.sessions, self.ports)
        self.nodes = Nodes(self.boxes)
        self._sleep = Sleep(self.boxes)
        capacity.evictors += [self._supply.give_up_a_spare, self._sleep.make_room]

    async def _on_stream(self, box: Box, stream: Stream) -> None:
        await self._recovered.wait()  # A call may be about a run that has not been rejoined yet.
        await self._serve_stream(box, stream)

    async def _before_removal(self, box: Box) -> None:
        await self.delegations.before_removal(box)

    async def start(self, serve_stream: Callable[[Box, Stream], Awaitable[None]]) -> None:
        """Picks up where the last daemon left off. `serve_stream` handles each stream that a box opens."""
        self._serve_stream = serve_stream
        for part in (self.nodes, self.boxes, self.copies, self.runs, self._supply, self.sessions):
            await part.recover()
        self._recovered.set()
        for loop in (self.asks.expire_forever, self._sleep.keep_schedule, self._sleep.suspend_idle_boxes):
            self.background.keep_going(loop)
        self.background.keep_going(self.delegations.keep_starting)
        for loop in (self.notices.keep_delivering, self.storage.watch_forever, self.departures.see_off_forever):
            self.background.keep_going(loop)
        for loop in (self.audit.keep_writing, self.database.notice_outside_writes):
            self.background.keep_going(loop)
        self.background.keep_going(MemoryGuard(self.boxes).watch_forever)

    async def shut_down(self) -> None:
        await self._sleep.suspend_all()
        if not self.machines.keeps_memory:
            # The runs of a box that could not be suspended, as on a lost node, go on.
            with anyio.move_on_after(5 if self.machines.attendants else None):
                await self.runs.settle()


@asynccontextmanager
async def open_fleet(ground: Ground) -> AsyncIterator[Fleet]:
    """The state folder has passed `check_state`. Leaving the block leaves the boxes running."""
    layout = Layout(ground.settings.state_dir)
    async with open_database(layout.database) as database, background() as tasks:
        sealer = Sealer(layout.sealing_key, create=True)
        fleet = Fleet(ground, database, sealer, tasks)
        await fleet.secrets.load()
        yield fleet
        await fleet.audit.flush()
