"""Runs, and what they spend."""

import sqlite3
from contextlib import suppress

from hopd.store.queries.base import Queries
from hopd.store.records import Run, Usage

_COUNTERS = ("input", "output", "cache_read", "cache_write", "cost_usd")
_ADD_USAGE = "INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET " + ", ".join(
    f"{column} = {column} + excluded.{column}" for column in _COUNTERS
)


class RunQueries(Queries):
    async def get(self, box_id: str, run_id: str) -> Run | None:
        return await self._db.first(Run, "box_id = ? AND id = ?", box_id, run_id)

    async def with_key(self, box_id: str, role: str, key: str) -> Run | None:
        return await self._db.first(Run, "box_id = ? AND role = ? AND key = ?", box_id, role, key)

    async def numbered(self, box_id: str, number: int | None) -> Run | None:
        """Returns the run with that number.

        With no number, returns the latest delegated run, or else the latest run.
        """
        where = "box_id = ? AND number = coalesce(?, number) ORDER BY role = 'delegated' DESC, number DESC"
        return await self._db.first(Run, where, box_id, number)

    async def of_task(self, box_id: str) -> list[Run]:
        """Returns the runs of all the attempts at the box's task, oldest first."""
        return await self._db.select(Run, "box_id = ? AND attempt IS NOT NULL ORDER BY number", box_id)

    async def of_attempt(self, box_id: str, attempt: int) -> list[Run]:
        """Returns the runs of one attempt, oldest first."""
        return await self._db.select(Run, "box_id = ? AND attempt = ? ORDER BY number", box_id, attempt)

    async def number_range(self, box_id: str) -> tuple[int, int]:
        """Returns the lowest and the highest number among the box's runs, or zeros if it has none."""
        sql = "SELECT coalesce(min(number), 0), coalesce(max(number), 0) FROM runs WHERE box_id = ?"
        first, last = (await self._db.rows(sql, box_id))[0]
        return first, last

    async def outside_sessions(self, box_id: str) -> list[Run]:
        """Returns the box's runs that belong to no session, the latest first."""
        return await self._db.select(Run, "box_id = ? AND session_id IS NULL ORDER BY number DESC", box_id)

    async def latest_of_session(self, session_id: str, box_id: str) -> Run | None:
        return await self._db.first(Run, "box_id = ? AND session_id = ? ORDER BY number DESC", box_id, session_id)

    async def under_way(self, box_id: str) -> list[Run]:
        return await self._db.select(Run, "box_id = ? AND outcome IS NULL", box_id)

    async def all_under_way(self) -> list[Run]:
        return await self._db.select(Run, "outcome IS NULL")

    async def latest_by_an_agent(self, box_id: str, shell: str) -> Run | None:
        """Returns the box's latest run whose agent is not `shell`. Reviews and turns that never began are left out."""
        where = "box_id = ? AND agent != ? AND role != 'review' AND (launched OR outcome IS NULL) ORDER BY number DESC"
        return await self._db.first(Run, where, box_id, shell)

    async def latest_with_a_conversation(self, box_id: str, role: str, session_id: str | None = None) -> Run | None:
        where = "box_id = ? AND role = ? AND session_id IS ? AND conversation IS NOT NULL ORDER BY number DESC"
        return await self._db.first(Run, where, box_id, role, session_id)

    async def latest_of_any_conversation(self, box_id: str, *, only_the_tasks: bool) -> Run | None:
        where = "box_id = ? AND conversation IS NOT NULL AND (role = 'delegated' OR NOT ?) ORDER BY number DESC"
        return await self._db.first(Run, where, box_id, only_the_tasks)

    async def owner_ran_one_after(self, box_id: str, moment: float) -> bool:
        """Returns whether a run that was no part of the box's delegation ended after that moment."""
        return await self._db.exists(Run, "box_id = ? AND role IN ('own', 'turn') AND ended_at > ?", box_id, moment)

    async def add(self, run: Run) -> None:
        await self._db.insert(run)

    async def update(self, run_id: str, **changes: object) -> Run | None:
        return next(iter(await self._db.update(Run, "id = ?", run_id, **changes)), None)

    async def pause_deadlines(self, now: float) -> None:
        """Stops the clock for the deadlines of the runs whose machines are suspended and are to be woken."""
        asleep = "coalesce(machine_id, box_id) IN (SELECT id FROM boxes WHERE state = 'suspended' AND wake)"
        await self._db.update(Run, f"outcome IS NULL AND deadline > ? AND {asleep}", now, paused_at=now)

    async def resume_deadlines(self, now: float) -> None:
        """Postpones each paused deadline by the time for which it was paused."""
        later = "deadline = deadline + max(0, ? - paused_at), paused_at = NULL"
        await self._db.rows(f"UPDATE runs SET {later} WHERE outcome IS NULL AND paused_at IS NOT NULL", now)

    async def mark_stopping(self, box_id: str, run_id: str | None) -> list[Run]:
        where = "box_id = ? AND outcome IS NULL AND id = coalesce(?, id)"
        return await self._db.update(Run, where, box_id, run_id, stopping=True)

    async def delete(self, run_id: str) -> None:
        await self._db.delete(Run, "id = ?", run_id)

    async def delete_old(self, box_id: str, through: int) -> list[int]:
        """Deletes the box's ended runs up to the number `through`, and returns their numbers.

        A delegation's runs and an active session's are kept.
        """
        deletable = "role = 'own' OR session_id IN (SELECT id FROM sessions WHERE state != 'active')"
        where = f"box_id = ? AND number <= ? AND outcome IS NOT NULL AND ({deletable})"
        sql = f"DELETE FROM runs WHERE {where} RETURNING number"
        return await self._db.column(sql, box_id, through)


class UsageQueries(Queries):
    async def of_box(self, box_id: str) -> list[Usage]:
        return await self._db.select(Usage, "box_id = ?", box_id)

    async def of_run(self, box_id: str, run_id: str) -> list[Usage]:
        return await self._db.select(Usage, "box_id = ? AND run_id = ?", box_id, run_id)

    async def add(self, usage: Usage) -> None:
        """Adds this usage to what the run has already used of that model."""
        with suppress(sqlite3.IntegrityError):  # The box has just been removed.
            await self._db.rows(_ADD_USAGE, *usage.model_dump().values())
