"""Pages and screenshots that boxes show their owners, and the events that those pages send back."""

import json
import secrets
from collections.abc import Awaitable, Callable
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
from hopd.store.records import Box, Surface, SurfaceEvent

MAX_PER_BOX = 32
MAX_SIZE: dict[SurfaceKind, int] = {"html": MAX_PAGE, "browser": 5 * 1024 * 1024}
MAX_EVENT = 64 * 1024
EVENTS_KEPT = 1000
_EVENTS_AT_ONCE = 25
_SIZE_OF_A_PAGE = 512 * 1024
_MOST_PROBLEMS = 20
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
        size = len(text.encode())
        if size > MAX_EVENT:
            problem = f"that is {size >> 10} KiB, and a page can send {MAX_EVENT >> 10} KiB at once"
            raise UsageError(problem, "send less, or attach a file to a message on the box's page")
        try:
            if json_excess(text.encode()):
                raise ValueError
            data = json.dumps(_with_its_values(load_json(text)), allow_nan=False, ensure_ascii=False)
        except ValueError:
            raise UsageError("an event has to be JSON, and not deeply nested", "correct the page") from None
        masked = self._secrets.mask(surface.user_id, data)
        version = min(version or surface.version, surface.version)
        await self._store.surfaces.add_event(surface.id, masked, self._clock(), version, EVENTS_KEPT)

    @operation(Action.ANSWER)
    async def add_problem(self, who: Principal, surface: Surface, text: str, version: int | None) -> None:
        """Notes what the page was not allowed to do. That is no event, which a program would take for an answer."""
        problem = f"the page may not {self._secrets.mask(surface.user_id, text)[:300]}"
        async with self._store.transaction():
            current = await self.with_id(who, surface.id)
            is_news = version == current.version and problem not in current.problems
            if is_news and len(current.problems) < _MOST_PROBLEMS:
                await self._store.surfaces.set_problems(surface.id, [*current.problems, problem])

    @operation(Action.PUBLISH)
    async def events(
        self,
        who: Principal,
        name: str,
        box: Box | None,
        start: int,
        version: Version = None,
        *,
        while_waiting: Callable[[str], Awaitable[None]] | None = None,
    ) -> dict[str, Any]:
        """Returns, as JSON, what the surface's page has sent back.

        With `while_waiting`, it waits until there is something, and meanwhile gives that function the page's problems.
        """
        owner = box.id if box else who.user_id
        told: set[str] = set()
        while True:
            changed = self._events.watch(Topic.rows("surface_events", owner), Topic.rows("surfaces", owner))
            async with self._store.transaction(write=False):
                surface = await self.find(who, name, box)
                wanted = surface.version if version == "current" else version
                events, has_more = await self._page_of_events(surface, start, wanted)
                first, end = await self._store.surfaces.event_range(surface.id)
            if events or while_waiting is None:
                return {
                    "events": [event.model_dump() | {"at": event.at and iso_time(event.at)} for event in events],
                    "next": events[-1].seq + 1 if events else end,
                    "truncated": first > start or has_more,
                    "version": surface.version,
                    "problems": surface.problems,
                }
            for problem in surface.problems:
                if problem not in told:
                    told.add(problem)
                    await while_waiting(problem)
            await changed.wait()

    async def _page_of_events(
        self, surface: Surface, start: int, version: int | None
    ) -> tuple[list[SurfaceEvent], bool]:
        """Returns as many events as one reply holds, and whether more follow."""
        events: list[SurfaceEvent] = []
        size = 0
        while batch := await self._store.surfaces.events(surface.id, start, version, _EVENTS_AT_ONCE):
            for event in batch:
                if size > _SIZE_OF_A_PAGE:
                    return events, True
                events.append(event)
                size += len(event.data)
            start = batch[-1].seq + 1
        return events, False


def _with_its_values(event: Any) -> Any:
    """Adds a form's `values`. They repeat its `fields`, so the page leaves them out of what it sends."""
    if not (isinstance(event, dict) and event.get("type") == "submit" and isinstance(event.get("fields"), dict)):
        return event
    given = {name: values for name, values in event["fields"].items() if values and isinstance(values, list)}
    return event | {"values": {name: values if len(values) > 1 else values[0] for name, values in given.items()}}


def _filter(who: Principal, box: Box | None) -> BoxFilter:
    return BoxFilter(who.user_id, box.id) if box else who.boxes
