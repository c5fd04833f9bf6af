"""Spending caps, the boxes that wait at them, and the questions about them."""

from collections.abc import Collection

from hopd.store.cap_records import Cap, CapQuestion, Hold
from hopd.store.queries.base import AMONG, PRESENT, Queries
from hopd.store.records import Box

_OPEN = "ended_at IS NULL"
_IN_ORDER = "ORDER BY user_id, NOT set_by_admin, per = 'day', kind != 'user', kind, name"


class CapQueries(Queries):
    async def get(self, cap_id: str) -> Cap | None:
        return await self._db.first(Cap, "id = ?", cap_id)

    async def of(self, user_id: int) -> list[Cap]:
        """Returns the user's caps. An admin's come first, and a month's before a day's, since they last longest."""
        return await self._db.select(Cap, f"user_id = ? {_IN_ORDER}", user_id)

    async def covering(self, box: Box) -> list[Cap]:
        """Returns the caps that the box's spending counts against, in the same order as `of`."""
        covers = f"kind = 'user' OR (kind = 'project' AND name = ?) OR (kind = 'token' AND name {AMONG})"
        where = f"user_id = ? AND ({covers}) {_IN_ORDER}"
        return await self._db.select(Cap, where, box.user_id, box.labels.get("project"), box.tokens)

    async def set_by_admins(self) -> list[Cap]:
        return await self._db.select(Cap, f"set_by_admin {_IN_ORDER}")

    async def any_on_tokens(self, user_id: int, names: Collection[str]) -> bool:
        return await self._db.exists(Cap, f"user_id = ? AND kind = 'token' AND name {AMONG}", user_id, list(names))

    async def add(self, cap: Cap) -> None:
        await self._db.insert(cap)

    async def set_amount(self, cap_id: str, dollars: float) -> Cap:
        """Changes the cap, and takes back any raise that an answer gave it."""
        return (await self._db.update(Cap, "id = ?", cap_id, dollars=dollars, raised_to=None, raised_on=None))[0]

    async def raise_for_a_period(self, cap_id: str, dollars: float, first_day: int) -> None:
        await self._db.update(Cap, "id = ?", cap_id, raised_to=dollars, raised_on=first_day)

    async def allow_unpriced(self, cap_id: str, first_day: int) -> None:
        await self._db.update(Cap, "id = ?", cap_id, unpriced_allowed_on=first_day)

    async def delete(self, cap_id: str) -> None:
        await self._db.delete(Cap, "id = ?", cap_id)

    async def question(self, cap_id: str, *, is_about_price: bool) -> CapQuestion | None:
        return await self._db.first(CapQuestion, "cap_id = ? AND is_about_price = ?", cap_id, is_about_price)

    async def question_with_ask(self, ask_id: str) -> CapQuestion | None:
        return await self._db.first(CapQuestion, "ask_id = ?", ask_id)

    async def put_question(self, question: CapQuestion) -> None:
        await self._db.insert(question, replace=True)

    async def mark_answered(self, question: CapQuestion) -> None:
        await self._db.update(CapQuestion, "ask_id = ?", question.ask_id, is_answered=True)

    async def delete_question(self, question: CapQuestion) -> None:
        await self._db.delete(CapQuestion, "ask_id = ?", question.ask_id)


class HoldQueries(Queries):
    async def get(self, hold_id: str) -> Hold | None:
        return await self._db.first(Hold, "id = ?", hold_id)

    async def of(self, box_id: str) -> list[Hold]:
        return await self._db.select(Hold, "box_id = ?", box_id)

    async def open(self) -> list[Hold]:
        return await self._db.select(Hold, f"{_OPEN} ORDER BY began_at")

    async def open_like(self, hold: Hold) -> Hold | None:
        """Returns the box's open hold for the same sort of model: one that has a price, or one that has none."""
        where = f"box_id = ? AND {_OPEN} AND (unpriced_model IS NULL) = ?"
        return await self._db.first(Hold, where, hold.box_id, hold.unpriced_model is None)

    async def boxes(self) -> dict[str, Box]:
        """Returns the boxes that have an open hold and have not been removed, by their ids."""
        boxes = await self._db.select(Box, f"id IN (SELECT box_id FROM holds WHERE {_OPEN}) AND {PRESENT}")
        return {box.id: box for box in boxes}

    async def with_work_waiting(self) -> set[str]:
        """Returns the ids of the open holds whose task is still queued, or whose run is still under way."""
        is_queued = "SELECT 1 FROM errands WHERE errands.box_id = holds.box_id AND phase = 'queued' AND NOT cancelled"
        has_a_run = "SELECT 1 FROM runs WHERE runs.box_id = holds.box_id AND outcome IS NULL AND started_at <= began_at"
        sql = f"SELECT id FROM holds WHERE {_OPEN} AND (EXISTS ({is_queued}) OR EXISTS ({has_a_run}))"
        return set(await self._db.column(sql))

    async def add(self, hold: Hold) -> None:
        """Adds a hold, and deletes those of the box that can no longer put off any run's --timeout."""
        overlaps_a_run = """SELECT 1 FROM runs
            WHERE runs.box_id = holds.box_id AND outcome IS NULL AND started_at < holds.ended_at"""
        await self._db.delete(Hold, f"box_id = ? AND NOT {_OPEN} AND NOT EXISTS ({overlaps_a_run})", hold.box_id)
        await self._db.insert(hold)

    async def set_cause(self, hold: Hold) -> None:
        """Stores which cap the box now waits at, and why."""
        cause = hold.model_dump(include={"cap_id", "is_about_price", "reason"})
        await self._db.update(Hold, "id = ?", hold.id, **cause)

    async def end(self, hold_id: str, now: float, *, stopped: bool = False) -> None:
        await self._db.update(Hold, f"id = ? AND {_OPEN}", hold_id, ended_at=now, stopped=stopped)
