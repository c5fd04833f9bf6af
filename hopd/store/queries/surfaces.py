"""Surfaces, with their contents and events."""

from hopd.store.queries.base import BoxFilter, Queries
from hopd.store.records import Surface, SurfaceEvent

_NEXT_SEQ = "(SELECT coalesce(max(seq) + 1, 0) FROM surface_events WHERE surface_id = ?1)"


def _within(visible: BoxFilter) -> str:
    """Returns the SQL condition for the surfaces that a filter reaches.

    A surface that has no box is reached only by a filter for the whole fleet.
    """
    if visible.is_whole_fleet:
        return "user_id = ? AND NOT EXISTS (SELECT 1 FROM boxes WHERE boxes.id = box_id AND trashed_at IS NOT NULL)"
    return visible.in_box


class SurfaceQueries(Queries):
    async def get(self, visible: BoxFilter, surface_id: str) -> Surface | None:
        return await self._db.first(Surface, f"{_within(visible)} AND id = ?", *visible.values, surface_id)

    async def matching(self, visible: BoxFilter, limit: int = -1, skip: int = 0) -> list[Surface]:
        """Returns the surfaces that the filter reaches, the latest first."""
        return await self._db.select(
            Surface, f"{_within(visible)} ORDER BY updated_at DESC LIMIT ? OFFSET ?", *visible.values, limit, skip
        )

    async def published_by(self, user_id: int, box_id: str | None) -> list[Surface]:
        """Returns the surfaces that a box published.

        With no box, returns those that the user published from outside.
        """
        return await self._db.select(Surface, "user_id = ? AND box_id IS ?", user_id, box_id)

    async def put(self, surface: Surface, content: bytes) -> None:
        """Updates or adds a surface, with its content. A REPLACE of the surface's row would delete its events."""
        if not await self._db.update(Surface, "id = ?", surface.id, **surface.model_dump(exclude={"id"})):
            await self._db.insert(surface)
        await self._db.rows("REPLACE INTO surface_contents VALUES (?, ?)", surface.id, content)

    async def set_problems(self, surface_id: str, problems: list[str]) -> None:
        await self._db.update(Surface, "id = ?", surface_id, problems=problems)

    async def delete(self, surface_id: str) -> None:
        await self._db.delete(Surface, "id = ?", surface_id)

    async def content(self, surface_id: str) -> bytes:
        return b"".join(await self._db.column("SELECT content FROM surface_contents WHERE surface_id = ?", surface_id))

    async def add_event(self, surface_id: str, data: str, now: float, version: int, kept: int) -> None:
        async with self._db.transaction():
            add = f"INSERT INTO surface_events SELECT id, {_NEXT_SEQ}, ?2, ?3, ?4 FROM surfaces WHERE id = ?1"
            await self._db.rows(add, surface_id, data, now, version)
            await self._db.rows(
                f"DELETE FROM surface_events WHERE surface_id = ?1 AND seq < {_NEXT_SEQ} - ?2", surface_id, kept
            )

    async def events(self, surface_id: str, start: int, version: int | None, limit: int) -> list[SurfaceEvent]:
        where = "surface_id = ? AND seq >= ? AND version IS coalesce(?, version) ORDER BY seq LIMIT ?"
        return await self._db.select(SurfaceEvent, where, surface_id, start, version, limit)

    async def event_range(self, surface_id: str) -> tuple[int, int]:
        """Returns the seq of the first event that is kept, and the seq that the next event will get."""
        sql = "SELECT coalesce(min(seq), 0), coalesce(max(seq) + 1, 0) FROM surface_events WHERE surface_id = ?"
        first, end = (await self._db.rows(sql, surface_id))[0]
        return first, end
