"""Delegated tasks: their attempts and saves, and the queue of their errands."""

from collections.abc import Collection

from hopd.api.reviews import Review
from hopd.api.vocabulary import Status
from hopd.store.queries.base import AMONG, PRESENT, Queries
from hopd.store.records import Box, Options
from hopd.store.task_records import Attempt, Comment, Delegation, Errand, Plan, Save, Seed, Task

_OF_BOXES = f"box_id {AMONG}"
_UNFINISHED = "phase != 'finished'"
_NOT_LAUNCHED = """NOT EXISTS (SELECT 1 FROM runs WHERE runs.box_id = errands.box_id
    AND role = 'delegated' AND runs.attempt = errands.attempt AND launched)"""
_BOX_STAYS = f"box_id = (SELECT id FROM boxes WHERE id = ? AND {PRESENT})"
_OF_THE_ERRAND = "number = (SELECT attempt FROM errands WHERE errands.box_id = attempts.box_id)"
_AWAITS_ANOTHER_TASK = """EXISTS (SELECT 1 FROM tasks JOIN errands AS first ON first.box_id = after_box
    WHERE tasks.box_id = errands.box_id AND errands.restores IS NULL
    AND NOT EXISTS (SELECT 1 FROM attempts WHERE box_id = errands.box_id AND number = errands.attempt
        AND kind = 'rewind')
    AND (first.outcome IS NOT 'done'
        OR first.needs_changes
        OR (SELECT is_planning FROM attempts WHERE box_id = after_box AND number = first.attempt)
        OR EXISTS (SELECT 1 FROM asks WHERE asks.box_id = after_box AND is_closing AND state = 'open')))"""
_LATEST_SAVE = "attempt = (SELECT max(attempt) FROM saves AS others WHERE others.box_id = saves.box_id)"


class DelegationQueries(Queries):
    async def of(self, box_id: str) -> Delegation | None:
        """Returns the box's delegation, or None if the box has no task or has been removed."""
        async with self._db.transaction(write=False):
            if not await self.errand(box_id):
                return None
            delegations = await self.among([box_id])
            return delegations[box_id]

    async def among(self, ids: list[str]) -> dict[str, Delegation]:
        """Returns the delegations of these boxes, keyed by box id. Call it in a transaction."""
        select = self._db.select
        tasks = await select(Task, _OF_BOXES, ids)
        if not tasks:
            return {}
        errands = {errand.box_id: errand for errand in await select(Errand, _OF_BOXES, ids)}
        attempts = {
            attempt.box_id: attempt for attempt in await select(Attempt, f"{_OF_BOXES} AND {_OF_THE_ERRAND}", ids)
        }
        saves = {save.box_id: save for save in await select(Save, f"{_OF_BOXES} AND {_LATEST_SAVE}", ids)}
        return {
            task.box_id: Delegation(task, errands[task.box_id], attempts[task.box_id], saves.get(task.box_id))
            for task in tasks
        }

    async def errand(self, box_id: str) -> Errand | None:
        """Returns the errand of the box's task, or None if the box has no task or has been removed."""
        return await self._db.first(Errand, _BOX_STAYS, box_id)

    async def attempts(self, box_id: str) -> list[Attempt]:
        """Returns the task's attempts, oldest first."""
        return await self._db.select(Attempt, "box_id = ? ORDER BY number", box_id)

    async def saves(self, box_id: str) -> list[Save]:
        """Returns the task's saves, oldest first."""
        return await self._db.select(Save, "box_id = ? ORDER BY attempt", box_id)

    async def is_rebuilding(self, box_id: str) -> bool:
        """Returns whether the box has, or waits for, a half-built machine that nobody may use."""
        has_a_disk = "(SELECT state FROM boxes WHERE id = box_id) != 'archived'"
        return await self._db.exists(Errand, f"box_id = ? AND rebuilding AND {has_a_disk}", box_id)

    async def is_combining(self, box_id: str) -> bool:
        """Returns whether `merge` is at work in the box. A follow-up to its result does not count."""
        kind = "(SELECT kind FROM attempts WHERE attempts.box_id = errands.box_id AND attempts.number = attempt)"
        makes_an_attempt = "NOT only_pushes AND reviewer IS NULL"
        is_its_own = f"combination IS NOT NULL AND {makes_an_attempt} AND {kind} IN ('first', 'retry', 'combine')"
        return await self._db.exists(Errand, f"box_id = ? AND {_UNFINISHED} AND {is_its_own}", box_id)

    async def boxes_given_up(self) -> list[Box]:
        """Returns the boxes that still have a half-built machine, and no errand that will finish it."""
        given_up = "SELECT 1 FROM errands WHERE box_id = boxes.id AND rebuilding AND phase = 'finished'"
        return await self._db.select(Box, f"state != 'archived' AND EXISTS ({given_up})")

    async def box_with_key(self, user_id: int, key: str | None) -> Box | None:
        """Returns the box whose task has this key.

        A box in the trash has given up its key. If it is restored, two boxes may have the key, and the newer counts.
        """
        has_the_key = "id IN (SELECT box_id FROM tasks WHERE user_id = ? AND key = ?)"
        return await self._db.first(Box, f"{has_the_key} AND {PRESENT} ORDER BY created_at DESC", user_id, key)

    async def with_idempotency_key(self, user_id: int, key: str) -> list[Task]:
        """Returns the tasks that one request made under the key, without those whose boxes have been removed."""
        has_its_box = f"EXISTS (SELECT 1 FROM boxes WHERE id = box_id AND {PRESENT})"
        return await self._db.select(
            Task, f"user_id = ? AND idempotency_key = ? AND {has_its_box} ORDER BY rowid", user_id, key
        )

    async def any_key(self, user_id: int, keys: Collection[str | None]) -> bool:
        return await self._db.exists(Task, f"user_id = ? AND key {AMONG}", user_id, list(keys))

    async def count_queued(self, user_id: int) -> int:
        return await self._db.count(Errand, f"{_UNFINISHED} AND phase = 'queued' AND user_id = ?", user_id)

    async def next_to_run(
        self, in_hand: Collection[str], users_to_skip: Collection[int], waiting: Collection[str], rota: list[int]
    ) -> Errand | None:
        """Returns the next errand that needs a runner: one that has begun if there is any, or else a queued one.

        That is the oldest of the user who is earliest in `rota`. A user who is not in it comes before those who are.

        `in_hand` has the ids of the boxes that have a runner already. The queued errands of `users_to_skip` are passed
        over, and so are those of a full batch and those that wait at a cap or for another task, unless they have been
        cancelled. So are the boxes in `waiting`, whose project's machine is being prepared.
        """
        staying = "NOT (SELECT removing FROM boxes WHERE id = box_id)"
        where = f"{_UNFINISHED} AND {staying} AND box_id NOT {AMONG} AND NOT (phase = 'queued' AND user_id {AMONG})"
        begun = f"{_UNFINISHED} AND (phase != 'queued' OR box_id {AMONG})"
        # A batch that has spent its budget still runs one task, which asks the owner for more.
        full = f"""SELECT batch_id FROM errands CROSS JOIN tasks USING (box_id) JOIN batches ON id = batch_id
            WHERE {begun} GROUP BY batch_id HAVING count(*) >= parallel OR spent >= max_cost"""
        in_a_full_batch = f"EXISTS (SELECT 1 FROM tasks WHERE tasks.box_id = errands.box_id AND batch_id IN ({full}))"
        at_a_cap = "EXISTS (SELECT 1 FROM holds WHERE holds.box_id = errands.box_id AND holds.ended_at IS NULL)"
        where += (
            f" AND (phase != 'queued' OR cancelled OR NOT ({at_a_cap} OR {in_a_full_batch} OR {_AWAITS_ANOTHER_TASK}))"
        )
        where += f" AND (cancelled OR box_id NOT {AMONG})"
        order = "ORDER BY phase = 'queued', (SELECT key FROM json_each(?) WHERE value = user_id), rowid"
        values = [list(in_hand), list(users_to_skip), list(in_hand), list(waiting), rota]
        return await self._db.first(Errand, f"{where} {order}", *values)

    async def last_to_resume(self, start: float, end: float) -> float | None:
        """Returns the latest time between `start` and `end` at which an unfinished errand is to resume, if any."""
        sql = f"SELECT max(resume_at) FROM errands WHERE {_UNFINISHED} AND resume_at BETWEEN ? AND ?"
        moment: float | None = (await self._db.column(sql, start, end))[0]
        return moment

    async def awaits_its_run(self, box_id: str) -> bool:
        """Returns whether the box has an unfinished attempt whose run has not been launched yet."""
        where = f"box_id = ? AND {_UNFINISHED} AND NOT only_pushes AND {_NOT_LAUNCHED}"
        return await self._db.exists(Errand, where, box_id)

    async def add(self, *rows: Task | Attempt | Errand | Save) -> None:
        for row in rows:
            await self._db.insert(row)

    async def begin_errand(self, errand: Errand) -> None:
        """Stores a new errand in place of the task's last one."""
        await self._db.update(Errand, "box_id = ?", errand.box_id, **errand.model_dump(exclude={"box_id"}))

    async def update_errand(self, errand: Errand, **changes: object) -> Errand | None:
        """Updates the errand and returns it.

        Changes nothing, and returns None, if the errand is over or its box has been removed.
        """
        where = f"{_BOX_STAYS} AND number = ? AND {_UNFINISHED}"
        return next(iter(await self._db.update(Errand, where, errand.box_id, errand.number, **changes)), None)

    async def give_up_machine(self, errand: Errand) -> bool:
        """Marks a kept box as rebuilding, before it is archived for a retry.

        Changes nothing, and returns False, if another errand has begun or someone has entered the box.
        """
        where = "box_id = ? AND number = ? AND visited = ?"
        return bool(await self._db.update(Errand, where, errand.box_id, errand.number, errand.visited, rebuilding=True))

    async def set_plan(self, box_id: str, plan: Plan, sealed_plan: bytes | None) -> None:
        await self._db.update(Task, "box_id = ?", box_id, plan=plan, sealed_plan=sealed_plan)

    async def take_from_the_project(self, box_id: str, option: str) -> None:
        """Records that the owner has set that option for the task itself, so that it no longer follows the project."""
        async with self._db.transaction():
            task = await self._db.first(Task, "box_id = ?", box_id)
            if task and option in task.plan.from_project:
                left = [name for name in task.plan.from_project if name != option]
                await self.set_plan(box_id, task.plan.model_copy(update={"from_project": left}), task.sealed_plan)

    async def forget_idempotency_key(self, box_id: str) -> None:
        await self._db.update(Task, "box_id = ? AND idempotency_key IS NOT NULL", box_id, idempotency_key=None)

    async def preparing_boxes(self, user_id: int | None = None) -> list[Box]:
        """Returns the boxes that were made only to prepare a project: one user's, or everyone's if that is None."""
        prepares = (
            "SELECT box_id FROM tasks WHERE user_id = coalesce(?, user_id) AND json_extract(plan, '$.only_prepares')"
        )
        return await self._db.select(Box, f"id IN ({prepares}) AND {PRESENT}", user_id)

    async def set_beginning(self, box_id: str, seed: Seed, **changes: object) -> None:
        """Gives a new task's first attempt its seed, in the transaction that stores the task."""
        await self._db.update(Attempt, "box_id = ? AND number = 1", box_id, seed=seed, **changes)

    async def set_folder(self, attempt: Attempt, options: Options, notice: str) -> None:
        """Stores the attempt's working folder, which is known only once its machine has been prepared."""
        where = "box_id = ? AND number = ?"
        await self._db.update(Attempt, where, attempt.box_id, attempt.number, options=options, notice=notice)

    async def set_check(self, attempt: Attempt, command: str | None, sealed: bytes | None) -> None:
        """Stores the check of an attempt of `merge`, which is known only once its branches have been chosen."""
        where = "box_id = ? AND number = ?"
        await self._db.update(
            Attempt, where, attempt.box_id, attempt.number, check_command=command, sealed_check=sealed
        )

    async def end_attempt(self, attempt: Attempt, outcome: Status, reason: str, now: float) -> None:
        ending = {"outcome": outcome, "reason": reason, "ended_at": now}
        await self._db.update(Attempt, "box_id = ? AND number = ?", attempt.box_id, attempt.number, **ending)

    async def cancel(self, box_id: str) -> Errand | None:
        return next(iter(await self._db.update(Errand, f"box_id = ? AND {_UNFINISHED}", box_id, cancelled=True)), None)

    async def mark_visited(self, box_id: str) -> None:
        """Records that someone has entered the box, and whether that is before, during or after the task's work.

        A visit `during` the work matters least, because the next save has what it wrote in the working folder. So a
        later visit can replace only that kind.
        """
        when = """CASE WHEN phase IN ('queued', 'preparing') THEN 'before'
            WHEN phase IN ('reopening', 'running', 'parked', 'finished') THEN 'during' ELSE 'after' END"""
        where = f"box_id = ? AND visited IN ('', 'during') AND visited != {when}"
        await self._db.rows(f"UPDATE errands SET visited = {when} WHERE {where}", box_id)

    async def mark_fetched(self, box_id: str, commit: str) -> None:
        await self._db.update(Errand, "box_id = ?", box_id, fetched_commit=commit)

    async def mark_its_branches_fetched(self, merge: Errand, attempt: int) -> None:
        """Records that the branches which a merge combined have left hopd, with the work of that attempt of it.

        Only the attempt that combined them all counts, since a follow-up may have dropped some of their commits.
        """
        combination = merge.combination
        if combination and combination.is_whole and combination.arranged_for == attempt:
            for part in combination.kept:
                if part.commit:
                    await self.mark_fetched(part.box_id, part.commit)

    async def base_verdict(self, key: str, since: float) -> bool | None:
        """Returns whether the check fails without the work, as found by an attempt with this key since that time.

        Returns None if no such attempt has found out.
        """
        sql = "SELECT base_fails FROM attempts WHERE base_key = ? AND base_fails IS NOT NULL AND created_at > ? LIMIT 1"
        return next(map(bool, await self._db.column(sql, key, since)), None)

    async def set_base_verdict(self, attempt: Attempt, key: str, fails: bool | None) -> None:
        where = "box_id = ? AND number = ?"
        await self._db.update(Attempt, where, attempt.box_id, attempt.number, base_key=key, base_fails=fails)

    async def set_comments(self, box_id: str, attempt: int, comments: list[Comment]) -> None:
        await self._db.update(Attempt, "box_id = ? AND number = ?", box_id, attempt, comments=comments)

    async def set_review(self, attempt: Attempt, review: Review) -> None:
        await self._db.update(Attempt, "box_id = ? AND number = ?", attempt.box_id, attempt.number, review=review)

    async def release_starts(self, box_id: str, *columns: str) -> list[str]:
        """Clears the errand's `start_id`, its `prepared_id` or both, as `columns` says.

        Returns the ids of the snapshots that the task no longer needs.
        """
        async with self._db.transaction():
            errand = await self._db.first(Errand, "box_id = ?", box_id)
            if errand is None:
                return []
            ids = [getattr(errand, column) for column in columns if getattr(errand, column)]
            if ids:
                await self._db.update(Errand, "box_id = ?", box_id, **dict.fromkeys(columns))
        return ids

    async def release_snapshot(self, snapshot_id: str) -> None:
        """Detaches a snapshot that its owner has removed from the finished tasks. Unfinished tasks keep it."""
        await self._db.update(Errand, "start_id = ? AND phase = 'finished'", snapshot_id, start_id=None)

    async def release_idle_starts(self, idle_since: float, user_id: int | None) -> list[str]:
        """Releases the starts that no task has worked from since `idle_since`, and returns their ids.

        It covers one user's starts, or every user's if `user_id` is None.
        """
        released = []
        for column in ("start_id", "prepared_id"):
            idle = f"""SELECT {column} FROM errands
                WHERE {column} IS NOT NULL AND user_id = coalesce(?, user_id)
                    AND NOT EXISTS (SELECT 1 FROM snapshots WHERE id = {column} AND ready)
                GROUP BY {column} HAVING NOT max({_UNFINISHED}) AND max(ended_at) <= ?"""
            async with self._db.transaction():
                if ids := await self._db.column(idle, user_id, idle_since):
                    await self._db.update(Errand, f"{column} {AMONG}", ids, **{column: None})
            released += ids
        return released
