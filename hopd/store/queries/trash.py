"""The boxes that have been removed, and can still be restored."""

from hopd.store.queries.base import AMONG, Queries
from hopd.store.records import Box, Token

_TRASHED = "trashed_at IS NOT NULL AND NOT removing"


class TrashQueries(Queries):
    """Queries about the trash. Each box is returned under the name that it had before it was removed."""

    async def _select(self, where: str, *values: object) -> list[Box]:
        boxes = await self._db.select(Box, f"{_TRASHED} AND {where}", *values)
        return [box.model_copy(update={"name": box.former_name}) for box in boxes]

    async def get(self, box_id: str) -> Box | None:
        return next(iter(await self._select("id = ?", box_id)), None)

    async def among(self, user_id: int, ids: list[str]) -> list[Box]:
        return await self._select(f"+user_id = ? AND id {AMONG} ORDER BY rowid", user_id, ids)

    async def of(self, user_id: int, limit: int = -1, skip: int = 0) -> list[Box]:
        """Returns the user's boxes in the trash. The one that was removed last comes first."""
        return await self._select(
            "user_id = ? ORDER BY trashed_at DESC, rowid DESC LIMIT ? OFFSET ?", user_id, limit, skip
        )

    async def ids_with_a_disk(self, user_id: int) -> list[str]:
        sql = f"SELECT id FROM boxes WHERE user_id = ? AND state != 'archived' AND {_TRASHED}"
        return await self._db.column(sql, user_id)

    async def with_a_machine(self) -> list[Box]:
        """Returns the boxes in the trash that a daemon had not finished putting away when it ended."""
        return await self._select("state IN ('queued', 'starting', 'running')")

    async def there_since(self, moment: float) -> list[Box]:
        """Returns the boxes that went into the trash at or before that moment."""
        return await self._select("trashed_at <= ?", moment)

    async def earliest(self) -> float | None:
        moment: float | None = (await self._db.column(f"SELECT min(trashed_at) FROM boxes WHERE {_TRASHED}"))[0]
        return moment

    async def put(self, box_id: str, now: float) -> None:
        """Moves a box to the trash. That frees its name, revokes its tokens, and makes its children ordinary boxes."""
        changes = "trashed_at = ?, former_name = name, name = id, wake = 0"
        await self._db.rows(f"UPDATE boxes SET {changes} WHERE id = ?", now, box_id)
        await self._db.update(Box, "parent_id = ?", box_id, parent_id=None)
        await self._db.delete(Token, "box_id = ?", box_id)

    async def take_out(self, box_id: str, name: str, now: float) -> Box:
        """Restores a box under that name.

        A deadline for deletion that has passed meanwhile is cleared, since it would remove the box again at once.
        """
        await self._db.update(Box, "id = ? AND delete_at <= ?", box_id, now, delete_at=None)
        (box,) = await self._db.update(Box, "id = ?", box_id, trashed_at=None, former_name="", name=name)
        return box
