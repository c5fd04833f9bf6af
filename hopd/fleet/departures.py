"""What becomes of a removed user's work. Their records say what is wanted, so it is done whoever removed them."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import anyio
import structlog

from hopd.errors import HopdError, NotFoundError
from hopd.files import remove_tree
from hopd.fleet.users import Users
from hopd.fleet.work import Work
from hopd.store.records import Box, Snapshot, User
from hopd.tasks import task_group

log = structlog.get_logger()

_PAUSE = 0.5
_RETRY = 5
_STIRRING = """user_id = ? AND NOT removing AND (
    state IN ('queued', 'starting', 'running') OR id IN (SELECT box_id FROM runs WHERE outcome IS NULL)
)"""


@dataclass
class Departures:
    users: Users
    work: Work

    def __post_init__(self) -> None:
        self._sessions, self._copies = self.work.sessions, self.work.delegations.copies
        self._boxes = self._sessions.boxes
        self._database = self._boxes.database
        self._in_hand: set[int] = set()

    async def see_off_forever(self) -> None:
        async for _ in self._boxes.changes.glances(_PAUSE):
            for user in await self.users.removed():
                if user.id not in self._in_hand and (
                    user.purging or await self._database.first(Box, _STIRRING, user.id)
                ):
                    self._in_hand.add(user.id)
                    self._boxes.machines.background.start(partial(self._see_off, user))

    async def purged(self, users: list[User]) -> None:
        async for _ in self._boxes.changes.glances():
            if {user.id for user in users}.isdisjoint(user.id for user in await self.users.removed()):
                return

    async def _see_off(self, user: User) -> None:
        try:
            async with task_group() as group:
                for box in await self._database.select(Box, _STIRRING, user.id) if not user.purging else ():
                    group.start_soon(self._put_to_rest, box)
            if user.purging:
                await self._purge(user)
        except HopdError as error:
            log.warning("could not finish removing a user; trying again", user=user.name, cause=str(error))
            await anyio.sleep(_RETRY)
        finally:
            self._in_hand.remove(user.id)
        self._boxes.changes.announce()

    async def _put_to_rest(self, box: Box) -> None:
        """Suspended too, since an agent can be started without hopd knowing it for a run."""
        for session in await self._sessions.in_box(box):
            if session.state == "active":
                await self._sessions.stop(session)
        with suppress(NotFoundError):
            await self.work.stop(box)
        await self._sessions.runs.asks.withdraw_all(box, only_the_daemons=False)
        with suppress(NotFoundError):
            await self._boxes.suspend(box, "when its owner was removed")

    async def _purge(self, user: User) -> None:
        for box in await self._database.select(Box, "user_id = ?", user.id):
            await self._boxes.remove(box)
        for snapshot in await self._database.select(Snapshot, "user_id = ?", user.id):
            await self._copies.drop(snapshot)
        for drive in self._boxes.layout.drives(user.id):
            await remove_tree(drive)
        if await self._database.delete(User, "id = ? AND id NOT IN (SELECT user_id FROM boxes)", user.id):
            self._sessions.runs.secrets.forget(user.id)
            log.info("purged a user", user=user.name)
