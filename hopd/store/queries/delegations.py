"""Delegated tasks."""

from collections.abc import Collection

from hopd.store.queries.base import AMONG, Queries
from hopd.store.records import Box, Delegation, Phase, Plan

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
        begun = f"{_UNFINISHED} AND batch_id IS NOT NULL AND (phase != 'queued' OR box_id {AMONG})"
        # A batch that has spent its budget still runs one task, which asks the owner for more.
        full = f"""SELECT batch_id FROM delegations JOIN batches ON id = batch_id WHERE {begun} GROUP BY batch_id
            HAVING count(*) >= parallel OR spent >= max_cost"""
        where += f" AND (phase != 'queued' OR cancelled OR batch_id IS NULL OR batch_id NOT IN ({full}))"
        order = "ORDER BY phase = 'queued', rowid"
        return await self._db.first(Delegation, f"{where} {order}", list(in_hand), list(users_to_skip), list(in_hand))

    async def any_key(self, user_id: int, keys: Collection[str | None]) -> bool:
        return await self._db.exists(Delegation, f"user_id = ? AND key {AMONG}", user_id, list(keys))

    async def last_to_resume(self, start: float, end: float) -> float | None:
        sql = f"SELECT max(resume_at) FROM delegations WHERE {_UNFINISHED} AND resume_at BETWEEN ? AND ?"
        moment: float | None = (await self._db.column(sql, start, end))[0]
        return moment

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
        """A visit `during` the work is the least: the next save has what it wrote in the working folder."""
        when = """CASE WHEN phase IN ('queued', 'preparing') THEN 'before'
            WHEN phase IN ('reopening', 'running', 'parked', 'finished') THEN 'during' ELSE 'after' END"""
        where = f"box_id = ? AND visited IN ('', 'during') AND visited != {when}"
        await self._db.rows(f"UPDATE delegations SET visited = {when} WHERE {where}", box_id)

    async def begin_attempt(self, box_id: str, prompt: str, sealed_prompt: bytes | None) -> bool:
        """False unless the last attempt has finished."""
        changes = "prompt = ?, sealed_prompt = ?, retries_used = 0, push_of = NULL, checked_in = NULL"
        return await self._reopen(box_id, changes, prompt, sealed_prompt)

    async def begin_push(self, box_id: str, worked_in: int) -> bool:
        return await self._reopen(box_id, "push_of = ?", worked_in)

    async def _reopen(self, box_id: str, changes: str, *values: object) -> bool:
        afresh = "cancelled = 0, failure = '', outcome = NULL, reason = '', ended_at = NULL"
        visited = "visited = iif(visited = 'after', 'during', visited)"
        changes = f"phase = 'reopening', attempt = attempt + 1, {changes}, {afresh}, {visited}"
        sql = f"UPDATE delegations SET {changes} WHERE box_id = ? AND phase = 'finished' RETURNING 1"
        return bool(await self._db.rows(sql, *values, box_id))

    async def queue_rebuild(self, box_id: str, snapshot_id: str | None, plan: Plan) -> None:
        await self.update(box_id, phase=Phase.QUEUED, rebuilding=True, visited="", snapshot_id=snapshot_id, plan=plan)

    async def resume_now(self, box_id: str, prompt: str, sealed_prompt: bytes | None) -> bool:
        """False unless it is parked."""
        changes = {"resume_at": 0, "prompt": prompt, "sealed_prompt": sealed_prompt}
        return bool(await self._db.update(Delegation, "box_id = ? AND phase = 'parked'", box_id, **changes))

    async def abandon(self, box_id: str) -> Delegation | None:
        return next(iter(await self._db.update(Delegation, "box_id = ?", box_id, phase=Phase.FINISHED)), None)
