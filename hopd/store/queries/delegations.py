"""Delegated tasks."""

from collections.abc import Collection

from hopd.store.queries.base import AMONG, Queries
from hopd.store.records import Box, Delegation, Phase

_UNFINISHED = "phase != 'finished'"
_NOT_LAUNCHED = """NOT EXISTS (SELECT 1 FROM runs WHERE runs.box_id = delegations.box_id
    AND role = 'delegated' AND runs.key = 'delegated ' || attempt AND launched)"""
_BOX_STAYS = "box_id = (SELECT id FROM boxes WHERE id = ? AND NOT removing)"


class DelegationQueries(Queries):
    async def of(self, box_id: str) -> Delegation | None:
        """None too if the box is being removed."""
        return await self._db.first(Delegation, _BOX_STAYS, box_id)

    async def box_with_key(self, user_id: int, key: str | None) -> Box | None:
        return await self._db.first(
            Box, "id = (SELECT box_id FROM delegations WHERE user_id = ? AND key = ?)", user_id, key
        )

    async def count_queued(self, user_id: int) -> int:
        return await self._db.count(Delegation, "phase = 'queued' AND user_id = ?", user_id)

    async def next_to_run(self, in_hand: Collection[str], users_to_skip: Collection[int]) -> Delegation | None:
        """Those that have begun come first, and then the queue in its order."""
        staying = "NOT (SELECT removing FROM boxes WHERE id = box_id)"
        where = f"{_UNFINISHED} AND {staying} AND box_id NOT {AMONG} AND NOT (phase = 'queued' AND user_id {AMONG})"
        order = "ORDER BY phase = 'queued', rowid"
        return await self._db.first(Delegation, f"{where} {order}", list(in_hand), list(users_to_skip))

    async def awaits_its_run(self, box_id: str) -> bool:
        return await self._db.exists(Delegation, f"box_id = ? AND {_UNFINISHED} AND {_NOT_LAUNCHED}", box_id)

    async def add(self, delegation: Delegation) -> None:
        await self._db.insert(delegation)

    async def update(self, box_id: str, **changes: object) -> Delegation | None:
        """None if the box is being removed."""
        return next(iter(await self._db.update(Delegation, _BOX_STAYS, box_id, **changes)), None)

    async def cancel(self, box_id: str) -> Delegation | None:
        return next(
            iter(await self._db.update(Delegation, f"box_id = ? AND {_UNFINISHED}", box_id, cancelled=True)), None
        )

    async def mark_visited(self, box_id: str) -> None:
        """Does nothing during the run itself: what a visitor writes then is in the diff."""
        where = f"box_id = ? AND {_UNFINISHED} AND visited = '' AND (phase != 'running' OR {_NOT_LAUNCHED})"
        await self._db.rows(
            f"UPDATE delegations SET visited = iif({_NOT_LAUNCHED}, 'before', 'after') WHERE {where}", box_id
        )

    async def begin_attempt(self, box_id: str, prompt: str, sealed_prompt: bytes | None) -> bool:
        """False unless the last attempt has finished."""
        afresh = "cancelled = 0, visited = '', failure = '', outcome = NULL, reason = '', ended_at = NULL"
        changes = f"phase = 'running', attempt = attempt + 1, prompt = ?, sealed_prompt = ?, {afresh}"
        sql = f"UPDATE delegations SET {changes} WHERE box_id = ? AND phase = 'finished' RETURNING 1"
        return bool(await self._db.rows(sql, prompt, sealed_prompt, box_id))

    async def abandon(self, box_id: str) -> Delegation | None:
        return next(iter(await self._db.update(Delegation, "box_id = ?", box_id, phase=Phase.FINISHED)), None)
