"""Questions for the owners of boxes. A question whose `host` is set is the daemon's own, about egress or a budget."""

from hopd.store.queries.base import AMONG, BoxFilter, Queries
from hopd.store.records import Ask, AskState

_OPEN = "state = 'open'"
_DEADLINE = "min(coalesce(expires_at, unanswered_at), coalesce(unanswered_at, expires_at))"


class AskQueries(Queries):
    async def get(self, box_id: str, ask_id: str) -> Ask | None:
        return await self._db.first(Ask, "id = ? AND box_id = ?", ask_id, box_id)

    async def find(self, visible: BoxFilter, ask_id: str) -> Ask | None:
        return await self._db.first(Ask, f"id = ? AND {visible.in_box}", ask_id, *visible.values)

    async def is_open(self, ask_id: str) -> bool:
        return await self._db.exists(Ask, f"id = ? AND {_OPEN}", ask_id)

    async def open(self, visible: BoxFilter) -> list[Ask]:
        return await self._db.select(Ask, f"{_OPEN} AND {visible.in_box} ORDER BY created_at", *visible.values)

    async def open_about(self, host: str) -> list[Ask]:
        """Returns the daemon's open questions on this subject, in all boxes."""
        return await self._db.select(Ask, f"{_OPEN} AND host = ?", host)

    async def of(self, box_id: str) -> list[Ask]:
        return await self._db.select(Ask, "box_id = ? ORDER BY created_at", box_id)

    async def uncollected_like(self, ask: Ask) -> list[Ask]:
        """Returns the questions that equal this one and are open or have an uncollected answer, the latest first."""
        same = "box_id = ? AND kind = ? AND question = ? AND options = ? AND host IS ?"
        where = f"{same} AND state IN ('open', 'answered') ORDER BY created_at DESC"
        return await self._db.select(Ask, where, ask.box_id, ask.kind, ask.question, ask.options, ask.host)

    async def count_open(self, box_id: str, *, the_daemons: bool) -> int:
        """Counts a box's open questions: the daemon's if `the_daemons` is true, and otherwise the box's own."""
        return await self._db.count(Ask, f"box_id = ? AND {_OPEN} AND (host IS NOT NULL) = ?", box_id, the_daemons)

    async def next_expiry(self) -> float | None:
        expiry: float | None = (await self._db.column(f"SELECT min({_DEADLINE}) FROM asks WHERE {_OPEN}"))[0]
        return expiry

    async def add(self, ask: Ask, history: int) -> None:
        """Adds a question, and deletes the box's closed ones beyond the latest `history`.

        The daemon's answered questions stay, since their answers still apply.
        """
        over = f"NOT {_OPEN} AND (host IS NULL OR state != 'answered')"
        old = f"SELECT id FROM asks WHERE box_id = ? AND {over} ORDER BY created_at DESC LIMIT -1 OFFSET ?"
        await self._db.delete(Ask, f"id IN ({old})", ask.box_id, history)
        await self._db.insert(ask)

    async def put(self, ask: Ask) -> None:
        """Stores a question in place of any with its id, which may be another box's."""
        await self._db.delete(Ask, "id = ?", ask.id)
        await self._db.insert(ask)

    async def rejoin(self, ask_id: str, expires_at: float | None, *, blocking: bool) -> None:
        """Updates a question that has been asked again. Writes nothing if nothing would change."""
        where = "id = ? AND (expires_at IS NOT ? OR blocking != ?)"
        await self._db.update(Ask, where, ask_id, expires_at, blocking, expires_at=expires_at, blocking=blocking)

    async def mark_not_blocking(self, box_id: str) -> None:
        await self._db.update(Ask, f"box_id = ? AND {_OPEN} AND blocking", box_id, blocking=False)

    async def _close(self, state: AskState, now: float, where: str, *values: object, **changes: object) -> list[Ask]:
        return await self._db.update(Ask, f"{_OPEN} AND {where}", *values, state=state, closed_at=now, **changes)

    async def answer(self, ask_id: str, answer: str, sealed: bytes | None, now: float) -> list[Ask]:
        return await self._close(AskState.ANSWERED, now, "id = ?", ask_id, answer=answer, sealed_answer=sealed)

    async def expire(self, due: float, now: float, ask_id: str | None = None) -> list[Ask]:
        """Expires the open questions whose `expires_at` is at or before `due`, or only `ask_id`, and returns them."""
        return await self._close(AskState.EXPIRED, now, "expires_at <= ? AND id = coalesce(?, id)", due, ask_id)

    async def give_up_on(self, now: float) -> list[Ask]:
        """Closes the questions whose --answer-within has run out, and returns them."""
        closing = "state = iif(fallback IS NULL, 'expired', 'answered'), answer = fallback, closed_at = ?1"
        ids = await self._db.column(
            f"UPDATE asks SET {closing} WHERE {_OPEN} AND unanswered_at <= ?1 RETURNING id", now
        )
        return await self._db.select(Ask, f"id {AMONG}", ids)

    async def any_open(self, box_id: str) -> bool:
        return await self._db.exists(Ask, f"box_id = ? AND {_OPEN}", box_id)

    async def withdraw(self, ask_id: str, now: float) -> None:
        await self._close(AskState.WITHDRAWN, now, "id = ?", ask_id)

    async def withdraw_of_run(self, run_id: str, now: float) -> None:
        await self._close(AskState.WITHDRAWN, now, "run_id = ?", run_id)

    async def withdraw_of_box(self, box_id: str, now: float, *, only_the_daemons: bool) -> None:
        await self._close(
            AskState.WITHDRAWN, now, "box_id = ? AND (host IS NOT NULL OR NOT ?)", box_id, only_the_daemons
        )

    async def withdraw_closing(self, box_id: str, now: float) -> None:
        """Withdraws the question with which the box's task ended, if it is still open."""
        await self._close(AskState.WITHDRAWN, now, "box_id = ? AND is_closing", box_id)

    async def answer_closing(self, ask_id: str, answer: str, now: float) -> list[Ask]:
        """Records the answer to a question with which a task ended, and marks it as collected.

        The follow-up has the answer already, and has withdrawn the question as any new attempt does.
        """
        return await self._db.update(Ask, "id = ?", ask_id, state=AskState.COLLECTED, answer=answer, closed_at=now)

    async def _collect(self, where: str, *values: object) -> None:
        await self._db.update(Ask, f"state = 'answered' AND {where}", *values, state=AskState.COLLECTED)

    async def collect(self, box_id: str, ask_id: str) -> None:
        await self._collect("id = ? AND box_id = ? AND host IS NULL", ask_id, box_id)

    async def collect_of_run(self, run_id: str) -> None:
        await self._collect("run_id = ?", run_id)

    async def collect_the_daemons(self, box_id: str, host: str | None = None) -> None:
        """Marks the answers to the daemon's questions about a box as collected, so that they no longer apply."""
        await self._collect("box_id = ? AND host = coalesce(?, host)", box_id, host)

    async def run_has_open(self, run_id: str) -> bool:
        return await self._db.exists(Ask, "run_id = ? AND state = 'open'", run_id)
