"""Batches of delegations, and the schedules that start them."""

from hopd.store.queries.accounts import PRESENT_USER
from hopd.store.queries.base import PRESENT, BoxFilter, Queries
from hopd.store.queries.work import BUSY_BOXES
from hopd.store.records import Batch, Box, Schedule, Skip
from hopd.store.task_records import Task

_OF_BOX = "id = (SELECT batch_id FROM tasks WHERE box_id = ?)"
_ONE = "user_id = ? AND name = ?"
_IS_LIVE = f"NOT is_paused AND {PRESENT_USER}"


class BatchQueries(Queries):
    async def of_box(self, box_id: str) -> Batch | None:
        return await self._db.first(Batch, _OF_BOX, box_id)

    async def add(self, batch: Batch) -> None:
        """Adds a batch, and deletes the user's batches that have no box left."""
        await self._db.delete(
            Batch, "user_id = ? AND NOT EXISTS (SELECT 1 FROM tasks WHERE batch_id = id)", batch.user_id
        )
        await self._db.insert(batch)

    async def add_spending(self, batch_id: str, dollars: float) -> None:
        await self._db.rows("UPDATE batches SET spent = spent + ? WHERE id = ?", dollars, batch_id)

    async def change_budget(self, batch_id: str, limit: float | None) -> None:
        await self._db.update(Batch, "id = ?", batch_id, max_cost=limit)

    async def set_stopped(self, box_id: str, stopped: bool) -> None:
        await self._db.update(Batch, _OF_BOX, box_id, stopped=stopped)

    async def boxes(self, visible: BoxFilter, batch_id: str) -> list[Box]:
        box_ids = "SELECT box_id FROM tasks WHERE batch_id = ?"
        return await self._db.select(
            Box, f"id IN ({box_ids}) AND {visible.where} ORDER BY rowid", batch_id, *visible.values
        )

    async def shares_a_budget_beyond(self, visible: BoxFilter, box_id: str) -> bool:
        """Returns whether the box's batch has a budget, and also a box that the filter leaves out."""
        batch = await self.of_box(box_id)
        if batch is None or batch.max_cost is None:
            return False
        visible_boxes = await self.boxes(visible, batch.id)
        all_boxes = await self.boxes(BoxFilter(batch.user_id), batch.id)
        return len(visible_boxes) < len(all_boxes)

    async def unfinished_boxes(self, batch_id: str) -> list[Box]:
        box_ids = "SELECT box_id FROM tasks JOIN errands USING (box_id) WHERE batch_id = ? AND phase != 'finished'"
        return await self._db.select(Box, f"id IN ({box_ids}) AND NOT removing", batch_id)


class ScheduleQueries(Queries):
    async def of(self, user_id: int) -> list[Schedule]:
        return await self._db.select(Schedule, "user_id = ? ORDER BY name", user_id)

    async def get(self, user_id: int, name: str) -> Schedule | None:
        return await self._db.first(Schedule, _ONE, user_id, name)

    async def boxes_at_work(self, schedule: Schedule) -> dict[str, Box]:
        """Returns the newest busy box of each task that the schedule has started, by the task's key in its file."""
        where = f"user_id = ? AND schedule = ? AND box_id IN ({BUSY_BOXES}) ORDER BY rowid"
        boxes = {}
        for task in await self._db.select(Task, where, schedule.user_id, schedule.name):
            box = await self._db.first(Box, f"id = ? AND {PRESENT}", task.box_id)
            if box and task.key_in_schedule:
                boxes[task.key_in_schedule] = box
        return boxes

    async def latest_batches(self, visible: BoxFilter, name: str, limit: int) -> list[tuple[str | None, list[str]]]:
        """Returns the id of each of the schedule's latest batches, with the ids of its boxes."""
        is_visible = f"EXISTS (SELECT 1 FROM boxes WHERE id = box_id AND {visible.where})"
        sql = f"""SELECT batch_id, group_concat(box_id) FROM tasks WHERE user_id = ? AND schedule = ? AND {is_visible}
            GROUP BY coalesce(batch_id, box_id) ORDER BY max(rowid) DESC LIMIT ?"""
        rows = await self._db.rows(sql, visible.user_id, name, *visible.values, limit)
        return [(batch_id, box_ids.split(",")) for batch_id, box_ids in rows]

    async def due(self, now: float) -> list[Schedule]:
        return await self._db.select(Schedule, f"next_at <= ? AND {_IS_LIVE}", now)

    async def next_due(self) -> float | None:
        moment: float | None = (await self._db.column(f"SELECT min(next_at) FROM schedules WHERE {_IS_LIVE}"))[0]
        return moment

    async def put(self, schedule: Schedule) -> None:
        await self._db.insert(schedule, replace=True)

    async def advance(self, schedule: Schedule, next_at: float) -> None:
        """Sets when the schedule is next due, unless the schedule has been set anew since it was read."""
        where = f"{_ONE} AND next_at = ?"
        await self._db.update(Schedule, where, schedule.user_id, schedule.name, schedule.next_at, next_at=next_at)

    async def record(self, schedule: Schedule, now: float, failure: str) -> None:
        """Records that the schedule has come due, and why it started nothing if it failed."""
        await self._db.update(Schedule, _ONE, schedule.user_id, schedule.name, last_at=now, failure=failure)

    async def add_skips(self, schedule: Schedule, skips: list[Skip]) -> None:
        """Stores each skip in place of its task's earlier one. Call it in a transaction."""
        if stored := await self.get(schedule.user_id, schedule.name):
            latest = {skip.key: skip for skip in (*stored.skips, *skips)}
            await self._db.update(Schedule, _ONE, schedule.user_id, schedule.name, skips=list(latest.values()))

    async def delete(self, schedule: Schedule) -> None:
        await self._db.delete(Schedule, _ONE, schedule.user_id, schedule.name)
