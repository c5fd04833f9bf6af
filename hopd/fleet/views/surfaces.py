"""Pages and screenshots that boxes show their owners, and the events that those pages send back."""

import json
import secrets
from dataclasses import dataclass
from typing import Any, Literal

from hopd.api.vocabulary import SurfaceKind, iso_time
from hopd.api.web import MAX_PAGE, SurfaceView
from hopd.core.errors import NotFoundError, RefusedError, UsageError, suggest
from hopd.core.limits import json_excess
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.base.names import check_name
from hopd.link.results import load_json
from hopd.store.queries import Store
from hopd.store.queries.base import BoxFilter
from hopd.store.records import Box, Surface

MAX_PER_BOX = 32
MAX_SIZE: dict[SurfaceKind, int] = {"html": MAX_PAGE, "browser": 5 * 1024 * 1024}
MAX_EVENT = 16 * 1024
EVENTS_KEPT = 1000
_EVENTS_PER_PAGE = 50
Version = int | Literal["current"] | None
_IMAGE_TYPES = {b"\x89PNG\r\n\x1a\n": "image/png", b"\xff\xd8\xff": "image/jpeg"}


def image_type(content: bytes) -> str:
    for start, media_type in _IMAGE_TYPES.items():
        if content.startswith(start):
            return media_type
    raise UsageError("a screenshot is a PNG or a JPEG", "take it with box-guest browse")


@dataclass
class Surfaces(Operations):
    """A surface's name is unique within its box. One that is published with no box belongs to its user."""

    _store: Store
    _secrets: SecretStore
    _events: Events
    _clock: Clock
    _public_url: str

    @operation(Action.PUBLISH)
    async def publish(
        self, who: Principal, box: Box | None, name: str, content: bytes, kind: SurfaceKind = "html", caption: str = ""
    ) -> SurfaceView:
        """Stores a surface. Publishing the same name again keeps its URL and its events."""
        name = check_name(name, "surface")
        box_id = box.id if box else who.scope.box_id
        if box_id is None and not who.scope.is_whole_fleet:
            raise RefusedError("this credential may publish only for a box", "name one of its boxes")
        if len(content) > MAX_SIZE[kind]:
            raise UsageError(f"a surface is at most {MAX_SIZE[kind] >> 20} MiB", "show less, or split it in two")
        if not content.strip():
            raise UsageError("the surface is empty", "give its HTML after the name, or on stdin")
        if kind == "html":
            content = self._secrets.mask(who.user_id, content.decode(errors="replace")).encode()
        else:
            image_type(content)
        async with self._store.transaction():
            others = await self._store.surfaces.published_by(who.user_id, box_id)
            earlier = next((other for other in others if other.name == name), None)
            if earlier is None and len(others) >= MAX_PER_BOX:
                raise RefusedError(
                    f"there are already {MAX_PER_BOX} surfaces here", "publish under one of their names instead"
                )
            if box and not await self._store.boxes.get(box.id):
                raise NotFoundError(f"{box.name} was removed", "ps lists your boxes")
            surface = Surface(
                id=earlier.id if earlier else secrets.token_hex(10),
                version=earlier.version + 1 if earlier else 1,
                user_id=who.user_id,
                box_id=box_id,
                name=name,
                kind=kind,
                caption=self._secrets.mask(who.user_id, caption)[:500],
                updated_at=self._clock(),
            )
            await self._store.surfaces.put(surface, content)
        return (await self._view([surface]))[0]

    @operation(Action.READ)
    async def all(self, who: Principal, box: Box | None = None, limit: int = -1, skip: int = 0) -> list[SurfaceView]:
        """Returns the surfaces, the latest first."""
        return await self._view(await self._store.surfaces.matching(_filter(who, box), limit, skip))

    @operation(Action.READ)
    async def view(self, who: Principal, surface: Surface) -> SurfaceView:
        return (await self._view([surface]))[0]

    async def _view(self, surfaces: list[Surface]) -> list[SurfaceView]:
        names = await self._store.boxes.names([surface.box_id for surface in surfaces])
        return [
            SurfaceView(
                **dict(surface), box=names.get(surface.box_id or ""), url=f"{self._public_url}/surfaces/{surface.id}"
            )
            for surface in surfaces
        ]

    @operation(Action.READ)
    async def with_id(self, who: Principal, surface_id: str) -> Surface:
        if surface := await self._store.surfaces.get(who.boxes, surface_id):
            return surface
        raise NotFoundError("there is no such surface", "it may have gone with its box")

    @operation(Action.PUBLISH)
    async def find(self, who: Principal, name: str, box: Box | None) -> Surface:
        """Finds a surface by name. With no box, it is the user's own of that name, or else the only one."""
        everything = await self._store.surfaces.matching(_filter(who, box))
        matches = [surface for surface in everything if surface.name == name.lower()]
        matches.sort(key=lambda surface: surface.box_id is not None)
        if not matches:
            hint = suggest(name, (surface.name for surface in everything), "surfaces lists them")
            raise NotFoundError(f"there is no surface {name!r:.80}", hint)
        if len(matches) > 1 and matches[0].box_id:
            raise UsageError(f"{len(matches)} boxes have a surface {matches[0].name}", "name the box too")
        return matches[0]

    @operation(Action.PUBLISH)
    async def remove(self, who: Principal, surface: Surface) -> None:
        await self._store.surfaces.delete(surface.id)

    @operation(Action.READ)
    async def content(self, who: Principal, surface: Surface) -> bytes:
        return await self._store.surfaces.content(surface.id)

    @operation(Action.ANSWER)
    async def add_event(self, who: Principal, surface: Surface, text: str, version: int | None = None) -> None:
        """Stores an event. `version` is that of the page which sent it, since a viewer may show an earlier one."""
        try:
            fits = len(text.encode()) <= MAX_EVENT and not json_excess(text.encode())
            data = json.dumps(load_json(text), allow_nan=False, ensure_ascii=False) if fits else None
        except ValueError:
            data = None
        if data is None:
            raise UsageError(f"an event is up to {MAX_EVENT >> 10} KiB of JSON", "send less")
        masked = self._secrets.mask(surface.user_id, data)
        version = min(version or surface.version, surface.version)
        await self._store.surfaces.add_event(surface.id, masked, self._clock(), version, EVENTS_KEPT)

    @operation(Action.PUBLISH)
    async def events(
        self, who: Principal, name: str, box: Box | None, start: int, version: Version = None, *, wait: bool = False
    ) -> dict[str, Any]:
        """Returns, as JSON, what the surface's page has sent back. With `wait`, it waits until there is something."""
        owner = box.id if box else who.user_id
        while True:
            changed = self._events.watch(Topic.rows("surface_events", owner), Topic.rows("surfaces", owner))
            async with self._store.transaction(write=False):
                surface = await self.find(who, name, box)
                wanted = surface.version if version == "current" else version
                events = await self._store.surfaces.events(surface.id, start, wanted, _EVENTS_PER_PAGE)
                first, end = await self._store.surfaces.event_range(surface.id)
            if events or not wait:
                return {
                    "events": [event.model_dump() | {"at": event.at and iso_time(event.at)} for event in events],
                    "next": events[-1].seq + 1 if events else end,
                    "truncated": first > 0,
                    "version": surface.version,
                }
            await changed.wait()


def _filter(who: Principal, box: Box | None) -> BoxFilter:
    return BoxFilter(who.user_id, box.id) if box else who.boxes
