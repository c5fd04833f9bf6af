"""Which boxes are busy. This is the one definition of it."""

from collections.abc import Collection

from hopd.store.queries.base import AMONG, LISTED, Queries
from hopd.store.records import Box
from hopd.store.task_records import Errand

BUSY_BOXES = """
    SELECT box_id FROM runs WHERE outcome IS NULL
    UNION ALL SELECT box_id FROM errands WHERE phase != 'finished'
    UNION ALL SELECT box_id FROM spans JOIN sessions ON id = session_id WHERE pending AND NOT paused
"""
"""A box is busy while it has a run under way, an unfinished delegation, or a turn that is due."""


class WorkQueries(Queries):
    async def busy_among(self, ids: Collection[str]) -> set[str]:
        return set(await self._db.column(f"SELECT box_id FROM ({BUSY_BOXES}) WHERE box_id {AMONG}", list(ids)))

    async def is_busy(self, box_id: str) -> bool:
        return bool(await self.busy_among([box_id]))

    async def is_parked(self, box_id: str) -> bool:
        others = "SELECT 1 FROM runs WHERE box_id = ?1 AND outcome IS NULL"
        return await self._db.exists(Errand, f"box_id = ?1 AND phase = 'parked' AND NOT EXISTS ({others})", box_id)

    async def only_awaits_answers(self, box_id: str) -> bool:
        """Whether a busy box could sleep: each of its runs is blocked on a question, and no save or check is due."""
        blocked = "SELECT 1 FROM asks WHERE box_id = ?1 AND run_id = runs.id AND state = 'open' AND blocking"
        runs = await self._db.column(
            f"SELECT EXISTS ({blocked}) FROM runs WHERE box_id = ?1 AND outcome IS NULL", box_id
        )
        step = "SELECT 1 FROM errands WHERE box_id = ? AND phase NOT IN ('running', 'finished')"
        return bool(runs) and all(runs) and not await self._db.rows(step, box_id)

    async def busy_or_up(self, user_id: int) -> list[Box]:
        where = f"user_id = ? AND {LISTED} AND (state IN ('starting', 'running') OR id IN ({BUSY_BOXES}))"
        return await self._db.select(Box, where, user_id)
