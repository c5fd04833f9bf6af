"""Pages and screenshots that boxes show their owners, and the events that those pages send back."""

import json
import secrets
from dataclasses import dataclass

from box_guest.text import well_formed
from hopd.bounds import json_excess
from hopd.errors import NotFoundError, RefusedError, UsageError, suggest
from hopd.fleet.names import check_name
from hopd.fleet.secrets import Secrets
from hopd.fleet.session_log import Events
from hopd.fleet.views import SurfaceView
from hopd.store.database import Database
from hopd.store.records import Box, Surface, SurfaceKind, User

MAX_PER_BOX = 32
MAX_SIZE: dict[SurfaceKind, int] = {"html": 2 * 1024 * 1024, "browser": 5 * 1024 * 1024}
MAX_EVENT = 16 * 1024
EVENTS_KEPT = 1000
_IMAGE_TYPES = {b"\x89PNG\r\n\x1a\n": "image/png", b"\xff\xd8\xff": "image/jpeg"}


def image_type(content: bytes) -> str:
    for start, media_type in _IMAGE_TYPES.items():
        if content.startswith(start):
            return media_type
    raise UsageError("a screenshot is a PNG or a JPEG", "take it with box-guest browse")


@dataclass
class Surfaces:
    """A name belongs to its box. One that is published with no box belongs to its user."""

    database: Database
    secrets: Secrets
    public_url: str

    async def publish(
        self, user_id: int, box: Box | None, name: str, content: bytes, kind: SurfaceKind = "html", caption: str = ""
    ) -> Surface:
        """The same name again keeps its URL and its events."""
        name, mask, box_id = check_name(name, "surface"), self.secrets.redactor(user_id).text, box and box.id
        if len(content) > MAX_SIZE[kind]:
            raise UsageError(f"a surface is at most {MAX_SIZE[kind] >> 20} MiB", "show less, or split it in two")
        if not content.strip():
            raise UsageError("the surface is empty", "give its HTML after the name, or on stdin")
        if kind == "html":
            content = mask(content.decode(errors="replace")).encode()
        else:
            image_type(content)
        async with self.database.transaction():
            others = await self.database.select(Surface, "user_id = ? AND box_id IS ?", user_id, box_id)
            own_id = next((it.id for it in others if it.name == name), None)
            if own_id is None and len(others) >= MAX_PER_BOX:
                raise RefusedError(
                    f"there are already {MAX_PER_BOX} surfaces here", "publish under one of their names instead"
                )
            if box and not await self.database.first(Box, "id = ? AND NOT removing", box_id):
                raise NotFoundError(f"{box.name} was removed", "ps lists your boxes")
            surface = Surface(
                id=own_id or secrets.token_hex(10),
                user_id=user_id,
                box_id=box_id,
                name=name,
                kind=kind,
                caption=mask(caption)[:500],
            )
            if own_id:
                await self.database.update(Surface, "id = ?", own_id, **surface.model_dump(exclude={"id"}))
            else:
                await self.database.insert(surface)
            await self.database.rows("REPLACE INTO surface_contents VALUES (?, ?)", surface.id, content)
        return surface

    async def of(self, user: User, box: Box | None = None, limit: int = -1, skip: int = 0) -> list[Surface]:
        """The latest first."""
        where = "user_id = ?1 AND (?2 IS NULL OR box_id = ?2) ORDER BY updated_at DESC LIMIT ?3 OFFSET ?4"
        return await self.database.select(Surface, where, user.id, box and box.id, limit, skip)

    async def view(self, found: list[Surface]) -> list[SurfaceView]:
        sql = "SELECT id, name FROM boxes WHERE id IN (SELECT value FROM json_each(?))"
        names = dict(map(tuple, await self.database.rows(sql, [it.box_id for it in found])))
        return [SurfaceView(**dict(it), box=names.get(it.box_id), url=self.url(it)) for it in found]

    def url(self, surface: Surface) -> str:
        return f"{self.public_url}/surfaces/{surface.id}"

    async def with_id(self, user: User, surface_id: str) -> Surface:
        if surface := await self.database.first(Surface, "id = ? AND user_id = ?", surface_id, user.id):
            return surface
        raise NotFoundError("there is no such surface", "it may have gone with its box")

    async def find(self, user_id: int, name: str, box: Box | None) -> Surface:
        """With no box it is the user's own of that name, or else the only one."""
        where = "user_id = ?1 AND (?2 IS NULL OR box_id = ?2) ORDER BY box_id IS NOT NULL"
        everything = await self.database.select(Surface, where, user_id, box and box.id)
        found = [it for it in everything if it.name == name.lower()]
        if not found:
            hint = suggest(name, (it.name for it in everything), "surfaces lists them")
            raise NotFoundError(f"there is no surface {name!r:.80}", hint)
        if len(found) > 1 and found[0].box_id:
            raise UsageError(f"{len(found)} boxes have a surface {found[0].name}", "name the box too")
        return found[0]

    async def remove(self, surface: Surface) -> None:
        await self.database.delete(Surface, "id = ?", surface.id)

    async def content(self, surface: Surface) -> bytes:
        rows = await self.database.rows("SELECT content FROM surface_contents WHERE surface_id = ?", surface.id)
        return rows[0][0] if rows else b""

    async def add_event(self, surface: Surface, text: str) -> None:
        try:
            fits = len(text.encode()) <= MAX_EVENT and not json_excess(text.encode())
            data = well_formed(json.dumps(json.loads(text), allow_nan=False, ensure_ascii=False)) if fits else None
        except ValueError:
            data = None
        if data is None:
            raise UsageError(f"an event is up to {MAX_EVENT >> 10} KiB of JSON", "send less")
        after = "(SELECT coalesce(max(seq) + 1, 0) FROM surface_events WHERE surface_id = ?1)"
        async with self.database.transaction():
            await self.database.rows(
                f"INSERT INTO surface_events SELECT id, {after}, ?2 FROM surfaces WHERE id = ?1",
                surface.id,
                self.secrets.redactor(surface.user_id).text(data),
            )
            await self.database.rows(
                f"DELETE FROM surface_events WHERE surface_id = ?1 AND seq < {after} - ?2", surface.id, EVENTS_KEPT
            )

    async def events(self, surface: Surface, start: int, limit: int = 50) -> Events:
        async with self.database.transaction(write=False):
            sql = "SELECT seq, data FROM surface_events WHERE surface_id = ? AND seq >= ? ORDER BY seq LIMIT ?"
            events = [(seq, data) for seq, data in await self.database.rows(sql, surface.id, start, limit)]
            sql = "SELECT coalesce(min(seq), 0), coalesce(max(seq) + 1, 0) FROM surface_events WHERE surface_id = ?"
            first, end = (await self.database.rows(sql, surface.id))[0]
        return Events(events, events[-1][0] + 1 if events else end, first > 0)
