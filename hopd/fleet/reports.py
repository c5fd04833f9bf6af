"""Tells an owner how their boxes are doing. Only records are read, so looking wakes nothing."""

import json
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass

from hopd.errors import NotFoundError
from hopd.fleet import views
from hopd.fleet.asks import TOPIC, Asks
from hopd.fleet.boxes import Boxes
from hopd.fleet.network import Network
from hopd.fleet.ports import Ports
from hopd.fleet.secrets import Secrets
from hopd.fleet.sessions import Sessions
from hopd.store.records import Ask, Box, Delegation, Run, Status, Usage, User

_MAX_MESSAGE = 500
_BETWEEN_CALLS = 60
_BATCH = 200
_AMONG = "IN (SELECT value FROM json_each(?))"
_URGENCY = """CASE
    WHEN id IN (SELECT box_id FROM asks WHERE state = 'open') OR (status = 'needs-you' AND state != 'archived') THEN 0
    WHEN id IN (SELECT box_id FROM runs WHERE outcome IS NULL)
        OR id IN (SELECT box_id FROM delegations WHERE phase != 'finished')
        OR (status = 'working' AND state = 'running') THEN 1
    ELSE 2 END"""


@dataclass
class Reports:
    boxes: Boxes
    asks: Asks
    network: Network
    secrets: Secrets
    sessions: Sessions
    ports: Ports

    def __post_init__(self) -> None:
        self._database = self.boxes.database

    async def overview(self, user: User, labels: Mapping[str, str]) -> list[views.BoxView]:
        """Read in batches, so that a long history does not hold up everyone else."""
        sql = "SELECT id, labels FROM boxes WHERE user_id = ? AND NOT removing ORDER BY created_at, rowid"
        rows = await self._database.rows(sql, user.id)
        ids = [box_id for box_id, theirs in rows if not labels or labels.items() <= json.loads(theirs).items()]
        return [box for start in range(0, len(ids), _BATCH) for box in await self.view(ids[start : start + _BATCH])]

    async def most_urgent(
        self, user: User, search: str, limit: int, skip: int
    ) -> tuple[list[views.BoxView], list[int]]:
        """One page of the boxes, and how many in all need their owner, are at work, or neither."""
        theirs = (
            "FROM boxes WHERE user_id = ? AND NOT removing AND instr(name || ' ' || status || ' ' || lower(labels), ?)"
        )
        async with self._database.transaction(write=False):
            sql = f"SELECT id {theirs} ORDER BY {_URGENCY}, created_at DESC LIMIT ? OFFSET ?"
            ids = [box_id for (box_id,) in await self._database.rows(sql, user.id, search.lower(), limit, skip)]
            sql = f"SELECT {_URGENCY}, count(*) {theirs} GROUP BY 1"
            counts = dict(map(tuple, await self._database.rows(sql, user.id, search.lower())))
            found = await self.view(ids)
        return sorted(found, key=lambda box: ids.index(box.id)), [counts.get(urgency, 0) for urgency in range(3)]

    async def _gather(self, ids: list[str]) -> list[views.Facts]:
        """The caller has checked whose they are."""
        newest = "number = (SELECT max(number) FROM runs AS it WHERE it.box_id = runs.box_id AND it.role = runs.role)"
        async with self._database.transaction(write=False):
            select, theirs = self._database.select, f"box_id {_AMONG}"
            found = {
                box.id: views.Facts(box) for box in await select(Box, f"id {_AMONG} ORDER BY created_at, rowid", ids)
            }
            for run in await select(Run, f"{theirs} AND ({newest} OR outcome IS NULL) ORDER BY number", ids):
                found[run.box_id].runs.append(run)
            for ask in await select(Ask, f"{theirs} AND state = 'open' ORDER BY created_at DESC", ids):
                found[ask.box_id].ask = ask
            for delegation in await select(Delegation, theirs, ids):
                found[delegation.box_id].delegation = delegation
            for usage in await select(Usage, theirs, ids):
                found[usage.box_id].usages.append(usage)
        for box_id in self.sessions.at_work & found.keys():
            found[box_id].has_turn = True
        return list(found.values())

    async def view(self, ids: list[str]) -> list[views.BoxView]:
        return [views.view_box(facts) for facts in await self._gather(ids)]

    async def detail(self, box: Box) -> views.BoxDetail:
        for facts in await self._gather([box.id]):
            asks = await self._database.select(Ask, "box_id = ? ORDER BY created_at", box.id)
            return views.view_detail(facts, asks, await self.network.contacts(box), await self.ports.of(box))
        raise NotFoundError(f"{box.name} was removed", "ps lists your boxes")

    async def view_one(self, box: Box) -> views.BoxView:
        return views.BoxView.model_validate(dict(await self.detail(box)))

    async def list_sessions(self, user: User) -> list[views.SessionView]:
        async with self._database.transaction(write=False):
            sessions, names = await self.sessions.of(user), {box.id: box.name for box in await self.boxes.of(user)}
            rows = await self._database.rows("SELECT session_id, count(*) FROM spans WHERE pending GROUP BY 1")
        waiting = dict(map(tuple, rows))
        return [views.view_session(it, names[it.box_id], waiting.get(it.id, 0)) for it in sessions]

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
        where = "id = ? AND (status, message) != (?, ?)"
        changed = await self._database.update(Box, where, box.id, status, message, status=status, message=message)
        activity, now = self.boxes.activity[box.id], time.monotonic()
        if changed and status is Status.NEEDS_YOU and now > activity.last_called_owner + _BETWEEN_CALLS:
            activity.last_called_owner = now
            await self.asks.notices.tell(box, status, message)
