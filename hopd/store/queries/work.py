"""Decides which boxes are busy. This is the only definition of being busy."""

from collections.abc import Collection

from hopd.store.queries.base import AMONG, LISTED, Queries
from hopd.store.records import Box
from hopd.store.task_records import Errand

BUSY_BOXES = """
    SELECT box_id FROM runs WHERE outcome IS NULL
    UNION ALL SELECT box_id FROM errands WHERE phase != 'finished'
    UNION ALL SELECT box_id FROM spans JOIN sessions ON id = session_id WHERE pending AND NOT paused
"""
"""SQL for the ids of the busy boxes: those with a run under way, an unfinished delegation, or a turn that is due."""


class WorkQueries(Queries):
    async def busy_among(self, ids: Collection[str]) -> set[str]:
        return set(await self._db.column(f"SELECT box_id FROM ({BUSY_BOXES}) WHERE box_id {AMONG}", list(ids)))

    async def is_busy(self, box_id: str) -> bool:
        return bool(await self.busy_among([box_id]))

    async def is_parked(self, box_id: str) -> bool:
        """Returns whether the box's task is waiting out a usage limit, and the box has no run under way."""
        others = "SELECT 1 FROM runs WHERE box_id = ?1 AND outcome IS NULL"
        return await self._db.exists(Errand, f"box_id = ?1 AND phase = 'parked' AND NOT EXISTS ({others})", box_id)

    async def only_awaits_answers(self, box_id: str) -> bool:
        """Returns whether a busy box could sleep: every run is blocked on a question, and no save or check is due."""
        blocked = "SELECT 1 FROM asks WHERE box_id = ?1 AND run_id = runs.id AND state = 'open' AND blocking"
        runs_are_blocked = await self._db.column(
            f"SELECT EXISTS ({blocked}) FROM runs WHERE box_id = ?1 AND outcome IS NULL", box_id
        )
        if not runs_are_blocked or not all(runs_are_blocked):
            return False
        other_step = "SELECT 1 FROM errands WHERE box_id = ? AND phase NOT IN ('running', 'finished')"
        return not await self._db.rows(other_step, box_id)

    async def busy_or_up(self, user_id: int) -> list[Box]:
        where = f"user_id = ? AND {LISTED} AND (state IN ('starting', 'running') OR id IN ({BUSY_BOXES}))"
        return await self._db.select(Box, where, user_id)
