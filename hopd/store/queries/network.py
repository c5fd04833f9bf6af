"""The hosts that boxes have tried to reach, and the ports that they expose."""

import sqlite3
from contextlib import suppress

from hopd.store.queries.base import Queries
from hopd.store.records import Contact, Port


class ContactQueries(Queries):
    async def of(self, box_id: str) -> list[Contact]:
        return await self._db.select(Contact, "box_id = ? ORDER BY outcome, host, port", box_id)

    async def latest(self, box_id: str, host: str) -> Contact | None:
        return await self._db.first(Contact, "box_id = ? AND host = ? ORDER BY last_at DESC", box_id, host)

    async def get(self, box_id: str, outcome: str, host: str, port: int) -> Contact | None:
        where = "box_id = ? AND outcome = ? AND host = ? AND port = ?"
        return await self._db.first(Contact, where, box_id, outcome, host, port)

    async def count(self, box_id: str, outcome: str) -> int:
        return await self._db.count(Contact, "box_id = ? AND outcome = ?", box_id, outcome)

    async def put(self, contact: Contact) -> None:
        with suppress(sqlite3.IntegrityError):  # The box has just been removed.
            await self._db.insert(contact, replace=True)


class PortQueries(Queries):
    async def of(self, box_id: str) -> list[Port]:
        return await self._db.select(Port, "box_id = ?", box_id)

    async def with_label(self, label: str) -> Port | None:
        return await self._db.first(Port, "label = ?", label)

    async def add(self, port: Port) -> None:
        await self._db.insert(port)

    async def delete(self, box_id: str, port: int) -> bool:
        return bool(await self._db.delete(Port, "box_id = ? AND port = ?", box_id, port))
