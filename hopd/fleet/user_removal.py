"""Stops and purges a removed user's boxes.

The work is driven by the database, so it also happens for a user who was removed while the daemon was down.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import anyio
import structlog

from hopd.core.concurrency import Background, task_group
from hopd.core.errors import HopdError, NotFoundError
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.boxes.snapshot_files import SnapshotFiles
from hopd.fleet.endpoints.directory import Endpoints
from hopd.fleet.inbox.asks import Asks
from hopd.fleet.sessions.service import Sessions
from hopd.fleet.tasks.stopping import WorkStopper
from hopd.store.layout import Layout
from hopd.store.queries import Store
from hopd.store.records import Box, User
from hopd.system.files import remove_tree

log = structlog.get_logger()

_PAUSE = 0.5
_RETRY_DELAY = 5


@dataclass
class UserRemoval:
    _store: Store
    _layout: Layout
    _lifecycle: BoxLifecycle
    _snapshot_files: SnapshotFiles
    _sessions: Sessions
    _stopper: WorkStopper
    _asks: Asks
    _secrets: SecretStore
    _endpoints: Endpoints
    _events: Events
    _background: Background

    def __post_init__(self) -> None:
        self._under_way: set[int] = set()
        """The ids of the users whose boxes are being stopped or purged."""

    async def run_forever(self) -> None:
        async for _ in self._events.follow(Topic.rows("users"), Topic.schedule(), pause=_PAUSE):
            for user in await self._store.users.removed():
                if user.id in self._under_way:
                    continue
                if user.purging or await self._store.work.busy_or_up(user.id):
                    self._under_way.add(user.id)
                    self._background.start(partial(self._stop_or_purge, user))

    async def _stop_or_purge(self, user: User) -> None:
        try:
            if user.purging:
                await self._purge(user)
            else:
                async with task_group() as group:
                    for box in await self._store.work.busy_or_up(user.id):
                        group.start_soon(self._stop, box)
        except HopdError as error:
            log.warning("could not finish removing a user; trying again", user=user.name, cause=str(error))
            await anyio.sleep(_RETRY_DELAY)
        finally:
            self._under_way.remove(user.id)
        self._events.publish(Topic.rows("users"))

    async def _stop(self, box: Box) -> None:
        """Stops the box's session and work, withdraws its questions, and suspends it.

        The box is suspended because it may hold an agent that was started by hand, and so is not a run.
        """
        if session := await self._store.sessions.active(box.id):
            await self._sessions.stop(box, session)
        with suppress(NotFoundError):
            await self._stopper.stop(box)
        await self._asks.withdraw_of_box(box, only_the_daemons=False)
        with suppress(NotFoundError):
            await self._lifecycle.suspend(box, "when its owner was removed")

    async def _purge(self, user: User) -> None:
        for box in await self._store.boxes.owned_by(user.id):
            await self._lifecycle.remove(box)
        for snapshot in await self._store.snapshots.owned_by(user.id):
            await self._snapshot_files.delete(snapshot)
        for drive in self._layout.drives(user.id):
            await remove_tree(drive)
        if await self._store.users.delete_if_boxless(user.id):
            self._endpoints.forget(user.id)
            self._secrets.forget(user.id)
            log.info("purged a user", user=user.name)
