"""The queries for messages to agents."""

from collections.abc import Collection

from hopd.store.message_records import Message
from hopd.store.queries.base import AMONG, Queries
from hopd.store.queries.work import BUSY_BOXES
from hopd.store.records import Run

_FREE_FOR_THE_RUN = """box_id = ? AND run_id IS NULL AND (? = 'delegated'
    OR NOT EXISTS (SELECT 1 FROM errands WHERE box_id = messages.box_id AND phase != 'finished'))"""
"""While a task is under way, its box's messages are for the task's own agent."""


class MessageQueries(Queries):
    async def add(self, message: Message) -> None:
        await self._db.insert(message)

    async def delete(self, message: Message) -> None:
        await self._db.delete(Message, "id = ?", message.id)

    async def get(self, message_id: str) -> Message | None:
        return await self._db.first(Message, "id = ?", message_id)

    async def of(self, box_id: str) -> list[Message]:
        return await self._db.select(Message, "box_id = ? ORDER BY rowid", box_id)

    async def undelivered(self, box_id: str) -> list[Message]:
        return await self._db.select(Message, "box_id = ? AND state != 'delivered' ORDER BY rowid", box_id)

    async def any_waiting(self) -> bool:
        return await self._db.exists(Message, "state = 'waiting'")

    async def left_over(self) -> list[Message]:
        """Returns the messages that wait in boxes which have no more work to do."""
        return await self._db.select(Message, f"state = 'waiting' AND box_id NOT IN ({BUSY_BOXES}) ORDER BY rowid")

    async def take_at_the_start(self, run: Run) -> list[Message]:
        """Gives a new run the messages that no other has, and returns them."""
        where = f"state != 'delivered' AND {_FREE_FOR_THE_RUN}"
        if await self._db.update(Message, where, run.box_id, run.role, state="delivered", run_id=run.id):
            return await self._db.select(Message, "box_id = ? AND run_id = ? ORDER BY rowid", run.box_id, run.id)
        return []

    async def claim(self, run: Run) -> list[Message]:
        """Reserves the waiting messages for a working run, and returns all those that it has yet to take."""
        await self._db.update(
            Message, f"state = 'waiting' AND {_FREE_FOR_THE_RUN}", run.box_id, run.role, run_id=run.id
        )
        return [message for message in await self.undelivered(run.box_id) if message.run_id == run.id]

    async def mark_told(self, message: Message) -> None:
        await self._db.update(Message, "id = ? AND state = 'waiting'", message.id, state="told")

    async def mark_taken(self, run: Run, message_id: str) -> Message | None:
        taken = await self._db.update(Message, "id = ? AND run_id = ?", message_id, run.id, state="delivered")
        return next(iter(taken), None)

    async def release(self, run: Run) -> None:
        """Frees the messages that an ended run did not take. After a stop, they do not start another."""
        state = "'held'" if run.stopping else "iif(state = 'held', 'held', 'waiting')"
        where = "box_id = ? AND run_id = ? AND state != 'delivered'"
        await self._db.rows(f"UPDATE messages SET state = {state}, run_id = NULL WHERE {where}", run.box_id, run.id)

    async def take_back(self, run: Run) -> None:
        """Frees all the messages of a run whose agent never began."""
        await self._db.update(Message, "box_id = ? AND run_id = ?", run.box_id, run.id, state="held", run_id=None)

    async def hold_all(self, box_id: str) -> None:
        await self._db.update(Message, "box_id = ? AND state IN ('waiting', 'told')", box_id, state="held")

    async def hold(self, ids: Collection[str]) -> None:
        await self._db.update(Message, f"id {AMONG} AND state = 'waiting' AND run_id IS NULL", list(ids), state="held")

    async def hand_over_texts(self, ids: Collection[str]) -> None:
        """Records that the messages' texts have become an attempt's prompt. Their attachments go to its run."""
        await self._db.update(Message, f"id {AMONG}", list(ids), state="held", text="", sealed_text=None)

    async def give_the_tasks_again(self, box_id: str) -> None:
        await self._db.update(Message, "box_id = ? AND is_part_of_the_task", box_id, state="held", run_id=None)
