"""Tells an owner how their boxes are doing. Only records are read, so looking wakes nothing."""

from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass

from hopd.errors import NotFoundError
from hopd.fleet import views
from hopd.fleet.asks import TOPIC, Asks
from hopd.fleet.boxes import Boxes
from hopd.fleet.network import Network
from hopd.fleet.secrets import Secrets
from hopd.store.records import Ask, Box, Run, Status, User

_MAX_MESSAGE = 500
_AMONG = "IN (SELECT value FROM json_each(?))"


@dataclass
class Reports:
    boxes: Boxes
    asks: Asks
    network: Network
    secrets: Secrets

    def __post_init__(self) -> None:
        self._database = self.boxes.database

    async def overview(self, user: User, labels: Mapping[str, str]) -> list[views.BoxView]:
        return await self.view([box.id for box in await self.boxes.of(user) if labels.items() <= box.labels.items()])

    async def view(self, ids: list[str]) -> list[views.BoxView]:
        """The caller has checked whose they are."""
        newest = "number = (SELECT max(number) FROM runs AS others WHERE others.box_id = runs.box_id)"
        async with self._database.transaction(write=False):
            boxes = await self._database.select(Box, f"id {_AMONG} ORDER BY created_at", ids)
            runs = await self._database.select(
                Run, f"box_id {_AMONG} AND ({newest} OR outcome IS NULL) ORDER BY number", ids
            )
            asks = await self._database.select(Ask, f"box_id {_AMONG} AND state = 'open' ORDER BY created_at DESC", ids)
        latest, busy = {run.box_id: run for run in runs}, {run.box_id for run in runs if run.outcome is None}
        oldest_ask = {ask.box_id: ask for ask in asks}
        return [views.view_box(box, latest.get(box.id), box.id in busy, oldest_ask.get(box.id)) for box in boxes]

    async def view_one(self, box: Box) -> views.BoxView:
        if found := await self.view([box.id]):
            return found[0]
        raise NotFoundError(f"{box.name} was removed", "ps lists your boxes")

    async def detail(self, box: Box) -> views.BoxDetail:
        summary = await self.view_one(box)
        run = await self._database.first(Run, "box_id = ? ORDER BY number DESC", box.id)
        asks = await self._database.select(Ask, "box_id = ? ORDER BY created_at", box.id)
        return views.view_detail(summary, box, run, asks, await self.network.contacts(box))

    async def follow_asks(self, user: User) -> AsyncIterator[list[views.AskView]]:
        """The open asks, and then the new ones as they come."""
        seen: set[str] | None = None
        while True:
            changed = self.boxes.changes.watch(TOPIC)
            async with self._database.transaction(write=False):
                asks = await self.asks.open(user)
                boxes = await self._database.select(Box, f"id {_AMONG}", [ask.box_id for ask in asks])
            names = {box.id: box.name for box in boxes}
            fresh = [views.view_ask(ask, names[ask.box_id]) for ask in asks if ask.id not in (seen or ())]
            if fresh or seen is None:
                yield fresh
            seen = {ask.id for ask in asks}
            await changed.wait()

    async def note_status(self, box: Box, status: Status, message: str) -> None:
        message = self.secrets.redactor(box.user_id).text(message)[:_MAX_MESSAGE]
        await self._database.update(Box, "id = ?", box.id, status=status, message=message)
