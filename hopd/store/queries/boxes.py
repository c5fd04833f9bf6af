"""Queries about boxes and snapshots. Every write to a box's row by a running daemon is here or in `trash.py`."""

from collections.abc import Collection

from hopd.api.vocabulary import State, Status
from hopd.store.queries.accounts import TokenQueries
from hopd.store.queries.base import AMONG, LISTED, PRESENT, BoxFilter, Queries
from hopd.store.queries.delegations import DelegationQueries
from hopd.store.queries.work import WorkQueries
from hopd.store.records import NOBODY, Box, Purpose, Sandbox, Snapshot

_UP = "state IN ('starting', 'running')"
_WITH_A_DISK = f"user_id = ? AND state != 'archived' AND {LISTED}"
TASKS_STARTS = " UNION ALL ".join(
    f"SELECT {column} FROM errands JOIN boxes ON boxes.id = box_id WHERE {column} IS NOT NULL AND NOT removing"
    for column in ("start_id", "prepared_id")
)
_STARTS = f"{TASKS_STARTS} UNION ALL SELECT snapshot_id FROM prepared_machines"


class BoxQueries(Queries):
    async def get(self, box_id: str) -> Box | None:
        """Returns the box, or None if it does not exist, is in the trash or is being deleted."""
        return await self._db.first(Box, f"id = ? AND {PRESENT}", box_id)

    async def egress(self, box_id: str) -> str | None:
        return next(iter(await self._db.column("SELECT egress FROM boxes WHERE id = ?", box_id)), None)

    async def get_even_if_removed(self, box_id: str) -> Box | None:
        return await self._db.first(Box, "id = ?", box_id)

    async def by_name_or_id(self, user_id: int, reference: str) -> Box | None:
        return await self._db.first(
            Box, "user_id = ?1 AND (name = ?2 OR id = ?2) AND trashed_at IS NULL AND serves IS NULL", user_id, reference
        )

    async def matching(self, visible: BoxFilter) -> list[Box]:
        return await self._db.select(Box, f"{visible.where} ORDER BY created_at", *visible.values)

    async def count(self, user_id: int) -> int:
        return await self._db.count(Box, f"user_id = ? AND {LISTED}", user_id)

    async def ids(self, visible: BoxFilter) -> list[str]:
        return await self._db.column(
            f"SELECT id FROM boxes WHERE {visible.where} ORDER BY created_at, rowid", *visible.values
        )

    async def ids_among(self, visible: BoxFilter, ids: list[str]) -> list[str]:
        """Returns those of the ids whose boxes the filter lets through."""
        # Joining from the list keeps SQLite from walking an index of all the user's boxes.
        is_visible = f"EXISTS (SELECT 1 FROM boxes WHERE boxes.id = value AND {visible.where})"
        return await self._db.column(f"SELECT value FROM json_each(?) WHERE {is_visible}", ids, *visible.values)

    async def children(self, parent_id: str) -> list[Box]:
        """Returns the box's children that are neither archived nor removed."""
        return await self._db.select(Box, f"parent_id = ? AND state != 'archived' AND {PRESENT}", parent_id)

    async def serving(self, box_id: str, purpose: Purpose | None = None) -> list[Box]:
        """Returns the clean machines of that box's task, or only those with this purpose."""
        return await self._db.select(Box, "serves = ? AND purpose = coalesce(?, purpose)", box_id, purpose)

    async def clean_machines_left_over(self) -> list[Box]:
        """Returns the clean machines whose errand is over."""
        in_use = "SELECT 1 FROM errands WHERE box_id = serves AND number = errand AND phase != 'finished'"
        return await self._db.select(Box, f"serves IS NOT NULL AND NOT EXISTS ({in_use})")

    async def names(self, ids: Collection[str | None]) -> dict[str, str]:
        return dict(map(tuple, await self._db.rows(f"SELECT id, name FROM boxes WHERE id {AMONG}", list(ids))))

    async def owned_by(self, user_id: int) -> list[Box]:
        """Returns all of the user's boxes, including those that are in the trash or are being deleted."""
        return await self._db.select(Box, "user_id = ?", user_id)

    async def up(self) -> list[Box]:
        """Returns the boxes that are starting or running."""
        return await self._db.select(Box, _UP)

    async def unarchived(self) -> list[Box]:
        return await self._db.select(Box, "state != 'archived'")

    async def left_unsettled(self) -> list[Box]:
        """Returns the boxes that a daemon was running, making or removing when it ended."""
        return await self._db.select(Box, f"{_UP} OR removing OR NOT ready")

    async def to_back_up(self) -> list[Box]:
        where = "ready AND NOT removing AND serves IS NULL AND user_id != ? AND state NOT IN ('queued', 'archived')"
        return await self._db.select(Box, where, NOBODY)

    async def with_the_only_copy_of_work(self) -> list[Box]:
        """Returns the tasks' boxes whose disks hold work that is in no save.

        One example is a box that was removed during its run.
        """
        of_its_attempt = "box_id = errands.box_id AND attempt = errands.attempt"
        has_run = f"EXISTS (SELECT 1 FROM runs WHERE {of_its_attempt} AND role = 'delegated')"
        has_save = f"EXISTS (SELECT 1 FROM saves WHERE {of_its_attempt})"
        ended_unsaved = f"phase = 'finished' AND {has_run} AND NOT {has_save}"
        unsaved = set(await self._db.column(f"SELECT box_id FROM errands WHERE unsaved != '[]' OR ({ended_unsaved})"))
        return [box for box in await self.to_back_up() if box.id in unsaved]

    async def kinds_in_use(self) -> list[tuple[str, str]]:
        """Returns each pair of image and size that a user's running or suspended box has."""
        in_use = f"state IN ('running', 'suspended') AND user_id != ? AND {PRESENT}"
        sql = f"SELECT DISTINCT image, size FROM boxes WHERE {in_use}"
        return [(image, size) for image, size in await self._db.rows(sql, NOBODY)]

    async def ids_with_a_disk(self, user_id: int) -> list[str]:
        return await self._db.column(f"SELECT id FROM boxes WHERE {_WITH_A_DISK} ORDER BY created_at", user_id)

    async def ids_of_clean_machines(self, user_id: int) -> list[str]:
        return await self._db.column("SELECT id FROM boxes WHERE serves IS NOT NULL AND user_id = ?", user_id)

    async def sizes_up(self, user_id: int, about_to_start: Collection[str], but: str) -> list[str]:
        """Returns the size of each of the user's boxes that is starting or running, except the box `but`.

        A queued box counts too, if its id is in `about_to_start`.
        """
        sql = f"SELECT size FROM boxes WHERE user_id = ? AND id != ? AND ({_UP} OR (state = 'queued' AND id {AMONG}))"
        return await self._db.column(sql, user_id, but, list(about_to_start))

    async def due_for_deletion(self, now: float) -> list[Box]:
        return await self._db.select(Box, "delete_at <= ? AND trashed_at IS NULL", now)

    async def due_for_suspension(self, now: float) -> list[Box]:
        return await self._db.select(Box, f"suspend_at <= ? AND {PRESENT}", now)

    async def due_to_wake(self) -> list[Box]:
        return await self._db.select(Box, f"wake AND state = 'suspended' AND {PRESENT}")

    async def next_deadline(self, now: float) -> float | None:
        """Returns the earliest time after `now` at which a box is to be suspended or deleted, if there is one."""
        sql = " UNION ".join(f"SELECT min({due}) FROM boxes WHERE {due} > ?1" for due in ("suspend_at", "delete_at"))
        return min(filter(None, await self._db.column(sql, now)), default=None)

    async def add(self, box: Box) -> None:
        await self._db.insert(box)

    async def delete(self, box_id: str) -> None:
        await self._db.delete(Box, "id = ?", box_id)

    async def _set(self, box_id: str, **changes: object) -> Box | None:
        return next(iter(await self._db.update(Box, "id = ?", box_id, **changes)), None)

    async def set_state(self, box_id: str, before: list[State], state: State, off_reason: str) -> None:
        """Sets the box's state, but only if it is in one of the states `before`.

        A box that is running need not be woken, so that state also clears `wake`.
        """
        changes: dict[str, object] = {"state": state, "off_reason": off_reason}
        if state is State.RUNNING:
            changes["wake"] = False
        await self._db.update(Box, f"id = ? AND state {AMONG}", box_id, before, **changes)

    async def claim(self, spare_id: str, wanted: Box) -> Box | None:
        """Gives a box from the pool all of a new box's record, except the fields that belong to its machine."""
        return await self._set(spare_id, **wanted.model_dump(exclude={"id", "state", "node", "node_lost"}))

    async def mark_ready(self, box_id: str) -> Box | None:
        return next(iter(await self._db.update(Box, "id = ? AND NOT removing", box_id, ready=True)), None)

    async def mark_removing(self, box_id: str) -> None:
        await self._set(box_id, removing=True)

    async def forget_saved_memory(self, box_id: str) -> None:
        await self._set(box_id, boots_from_disk=True)

    async def mark_booted(self, box_id: str) -> None:
        await self._set(box_id, boots_from_disk=False)

    async def set_wake(self, box_id: str, wake: bool) -> None:
        await self._db.update(Box, "id = ? AND wake != ?", box_id, wake, wake=wake)

    async def set_suspension(self, box_id: str, suspend_at: float | None, *, always_on: bool) -> None:
        await self._set(box_id, suspend_at=suspend_at, always_on=always_on)

    async def clear_suspension(self, box_id: str, suspend_at: float) -> None:
        """Clears the deadline `suspend_at`, and `always_on`, unless another deadline has been set meanwhile."""
        await self._db.update(Box, "id = ? AND suspend_at = ?", box_id, suspend_at, suspend_at=None, always_on=False)

    async def set_deletion(self, box_id: str, delete_at: float | None) -> None:
        await self._set(box_id, delete_at=delete_at)

    async def clear_deletions(self, user_id: int) -> None:
        await self._db.update(Box, "user_id = ?", user_id, delete_at=None)

    async def set_egress(self, box_id: str, egress: str) -> None:
        await self._set(box_id, egress=egress)

    async def set_budget(self, box_id: str, limit: float) -> None:
        await self._set(box_id, max_cost=limit)

    async def change_budget(self, box_id: str, before: float, after: float | None) -> None:
        """Sets the box's budget to `after`, but only if it is still `before`."""
        await self._db.update(Box, "id = ? AND max_cost = ?", box_id, before, max_cost=after)

    async def cap_childrens_budgets(self, parent_id: str, limit: float) -> None:
        await self._db.update(Box, "parent_id = ? AND coalesce(max_cost > ?, 1)", parent_id, limit, max_cost=limit)

    async def count_against(self, box_id: str, tokens: Collection[str]) -> None:
        """Has what the box spends from now on count against these tokens too."""
        box = await self.get(box_id) if tokens else None
        if box is None or set(tokens) <= set(box.tokens):
            return
        async with self._db.transaction():
            box = await self.get(box_id) or box
            earlier = await TokenQueries(self._db).names_in_use(box.user_id, box.tokens)
            await self._set(box_id, tokens=sorted({*earlier, *tokens}))

    async def count_new_work_against(self, box_id: str, tokens: Collection[str]) -> None:
        """Has the work that is about to begin in the box count against these tokens.

        They take the place of the box's earlier tokens, unless the work that those started is still under way.
        """
        async with self._db.transaction():
            if await WorkQueries(self._db).is_busy(box_id):
                await self.count_against(box_id, tokens)
            else:
                await self._db.update(Box, "id = ? AND tokens != ?", box_id, sorted(tokens), tokens=sorted(tokens))

    async def add_childrens_spending(self, box_id: str, dollars: float) -> None:
        await self._db.rows("UPDATE boxes SET children_spent = children_spent + ? WHERE id = ?", dollars, box_id)

    async def set_sandbox(self, box_id: str, sandbox: Sandbox) -> Box | None:
        return await self._set(box_id, sandbox=sandbox)

    async def set_node(self, box_id: str, node: str, *, lost: bool) -> Box | None:
        return await self._set(box_id, node=node, node_lost=lost)

    async def mark_lost_nodes(self, present: list[str]) -> None:
        """Sets every box's `node_lost`, given the nodes that are present."""
        lost = "(node != '' AND state != 'archived' AND node NOT IN (SELECT value FROM json_each(?1)))"
        await self._db.rows(f"UPDATE boxes SET node_lost = {lost} WHERE node_lost != {lost}", present)

    async def set_report(self, box_id: str, status: Status, message: str, now: float) -> None:
        await self._set(box_id, reported_status=status, reported_message=message, reported_at=now)

    async def set_made_of(self, box_id: str, **made_of: object) -> None:
        """Sets what an archived box is to be made of again, such as its image and size, and forgets its node."""
        await self._set(box_id, node="", node_lost=False, **made_of)

    async def set_note(self, box_id: str, note: str, now: float, *, is_of_an_outage: bool = False) -> None:
        await self._set(box_id, note=note, noted_at=now, note_is_of_an_outage=is_of_an_outage)

    async def clear_outage_note(self, box_id: str) -> None:
        """Clears the box's note if it is about an outage, so that the box's own report is shown again."""
        cleared = {"note": "", "noted_at": 0, "note_is_of_an_outage": False}
        await self._db.update(Box, "id = ? AND note_is_of_an_outage", box_id, **cleared)


class SnapshotQueries(Queries):
    async def get(self, snapshot_id: str) -> Snapshot | None:
        return await self._db.first(Snapshot, "id = ?", snapshot_id)

    async def starts(self, user_id: int) -> list[Snapshot]:
        """Returns the snapshots that are kept only as the starts of the user's tasks and projects."""
        return await self._db.select(Snapshot, f"user_id = ? AND NOT ready AND id IN ({_STARTS})", user_id)

    async def ready(self, user_id: int | None = None) -> list[Snapshot]:
        return await self._db.select(Snapshot, "user_id = coalesce(?, user_id) AND ready ORDER BY created_at", user_id)

    async def to_back_up(self) -> list[Snapshot]:
        """Returns everyone's snapshots, and the starts of their tasks."""
        return await self._db.select(Snapshot, f"ready OR id IN ({TASKS_STARTS}) ORDER BY created_at")

    async def owned_by(self, user_id: int) -> list[Snapshot]:
        """Returns all of the user's snapshots, including those that are not ready."""
        return await self._db.select(Snapshot, "user_id = ? ORDER BY created_at", user_id)

    async def of_task(self, box_id: str) -> list[Snapshot]:
        """Returns the snapshots of the disks that the task's attempts left."""
        return await self._db.select(Snapshot, "task_id = ? AND ready ORDER BY created_at", box_id)

    async def name_is_taken(self, user_id: int, name: str) -> bool:
        return await self._db.exists(Snapshot, "user_id = ? AND name = ?", user_id, name)

    async def unneeded(self, snapshot_id: str | None = None) -> list[Snapshot]:
        """Returns the snapshots that no user has named, and that are no task's start or project's machine.

        With `snapshot_id`, only that snapshot is considered.
        """
        return await self._db.select(
            Snapshot, f"id = coalesce(?, id) AND NOT ready AND id NOT IN ({_STARTS})", snapshot_id
        )

    async def add(self, snapshot: Snapshot) -> None:
        await self._db.insert(snapshot)

    async def disown(self, snapshot_id: str) -> None:
        """Frees the snapshot's name, and leaves the snapshot to be deleted once it is unneeded."""
        async with self._db.transaction():
            await self._db.update(Snapshot, "id = ?", snapshot_id, ready=False, name=snapshot_id)
            await DelegationQueries(self._db).release_snapshot(snapshot_id)

    async def publish(self, snapshot_id: str, name: str, **changes: object) -> Snapshot:
        return (await self._db.update(Snapshot, "id = ?", snapshot_id, ready=True, name=name, **changes))[0]

    async def mark_prepared(self, snapshot_id: str, *, needs_setup_again: bool) -> None:
        await self._db.update(Snapshot, "id = ?", snapshot_id, is_prepared=True, needs_setup_again=needs_setup_again)

    async def set_ready(self, snapshot_id: str, ready: bool) -> None:
        await self._db.update(Snapshot, "id = ?", snapshot_id, ready=ready)

    async def delete(self, snapshot_id: str) -> None:
        await self._db.delete(Snapshot, "id = ?", snapshot_id)
