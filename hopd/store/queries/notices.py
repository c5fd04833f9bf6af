"""Webhooks, and the notices that wait for them."""

from hopd.store.queries.accounts import PRESENT_USER
from hopd.store.queries.base import Queries
from hopd.store.records import Notice, Webhook

_QUESTIONS_FIRST = "ask_id IS NULL"


class NoticeQueries(Queries):
    async def webhook(self, user_id: int) -> Webhook | None:
        return await self._db.first(Webhook, f"user_id = ? AND {PRESENT_USER}", user_id)

    async def set_webhook(self, webhook: Webhook) -> None:
        """A REPLACE would delete the notices that wait."""
        sql = "INSERT INTO webhooks VALUES (?1, ?2, '') ON CONFLICT DO UPDATE SET sealed = ?2, failure = ''"
        await self._db.rows(sql, webhook.user_id, webhook.sealed)

    async def set_failure(self, user_id: int, failure: str) -> None:
        await self._db.update(Webhook, "user_id = ?", user_id, failure=failure)

    async def delete_webhook(self, user_id: int) -> None:
        await self._db.delete(Webhook, "user_id = ?", user_id)

    async def add(self, notice: Notice, kept_per_box: int) -> None:
        old = f"id IN (SELECT id FROM notices WHERE box_id = ? ORDER BY {_QUESTIONS_FIRST}, id DESC LIMIT -1 OFFSET ?)"
        async with self._db.transaction():
            await self._db.insert(notice)
            await self._db.delete(Notice, old, notice.box_id, kept_per_box)

    async def users_waiting(self) -> list[int]:
        return await self._db.column("SELECT DISTINCT user_id FROM notices")

    async def next_for(self, user_id: int) -> Notice | None:
        return await self._db.first(Notice, f"user_id = ? ORDER BY {_QUESTIONS_FIRST}, id", user_id)

    async def delete(self, notice: Notice) -> None:
        await self._db.delete(Notice, "id = ?", notice.id)

    async def delete_all(self, user_id: int) -> None:
        await self._db.delete(Notice, "user_id = ?", user_id)
