"""Webhooks, and the notices that are waiting to be posted to them."""

from hopd.store.queries.accounts import PRESENT_USER
from hopd.store.queries.base import Queries
from hopd.store.records import Notice, Webhook

_QUESTIONS_FIRST = "ask_id IS NULL"


class NoticeQueries(Queries):
    async def webhook(self, user_id: int) -> Webhook | None:
        return await self._db.first(Webhook, f"user_id = ? AND {PRESENT_USER}", user_id)

    async def set_webhook(self, webhook: Webhook) -> None:
        """Updates the user's webhook, or adds it. A REPLACE would delete the notices that are waiting."""
        async with self._db.transaction():
            if not await self._db.update(Webhook, "user_id = ?", webhook.user_id, **webhook.model_dump()):
                await self._db.insert(webhook)

    async def with_digests(self) -> list[Webhook]:
        """Returns the webhooks that get a daily digest, with the one that is due soonest first."""
        return await self._db.select(Webhook, f"digest_at IS NOT NULL AND {PRESENT_USER} ORDER BY digest_at")

    async def advance_digest(self, webhook: Webhook, now: float, next_at: float) -> bool:
        """Sets when the next digest is due. Returns False, and changes nothing, if that has been set anew meanwhile."""
        where = "user_id = ? AND digest_at = ?"
        values = (webhook.user_id, webhook.digest_at)
        return bool(await self._db.update(Webhook, where, *values, digest_at=next_at, digest_since=now))

    async def set_failure(self, user_id: int, failure: str) -> None:
        await self._db.update(Webhook, "user_id = ?", user_id, failure=failure)

    async def delete_webhook(self, user_id: int) -> None:
        await self._db.delete(Webhook, "user_id = ?", user_id)

    async def add(self, notice: Notice, kept_per_box: int) -> None:
        """Adds a notice, and trims the box's notices to `kept_per_box`, preferring questions and then the newest."""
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
