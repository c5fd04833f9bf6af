"""Tells a program what changes among the boxes that it can reach, for the HTTP API's stream of events."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from hopd.api.boxes import BoxView, FleetEvent
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.base.events import Events
from hopd.fleet.views.models import view_ask, view_box
from hopd.store.queries import Store

_PAUSE = 0.1
"""Changes that come within this many seconds of one another are read together."""
_BATCH = 200


@dataclass
class _Told:
    """What one client knows."""

    box_ids: set[str]
    ask_ids: set[str]
    view_hashes: dict[str, int] = field(default_factory=dict)

    def is_news(self, view: BoxView) -> bool:
        """Notes the view, and returns whether it differs from the box's last. Many writes change nothing in it."""
        before = self.view_hashes.get(view.id)
        self.view_hashes[view.id] = hash(view.model_dump_json())
        self.box_ids.add(view.id)
        return self.view_hashes[view.id] != before


@dataclass
class Feed(Operations):
    _store: Store
    _events: Events

    @operation(Action.READ)
    async def follow(self, who: Principal) -> AsyncIterator[FleetEvent]:
        """Yields `ready`, and then each change. Its cost grows with the boxes that change, not with all of them."""
        changes = self._events.collect_changed_boxes(who.user_id)
        open_asks = await self._store.asks.open(who.boxes)
        told = _Told(set(await self._store.boxes.ids(who.boxes)), {ask.id for ask in open_asks})
        yield FleetEvent(type="ready")
        while True:
            await changes.wait()
            await asyncio.sleep(_PAUSE)
            changed, is_complete = changes.take()
            if not is_complete:
                changed |= told.box_ids ^ set(await self._store.boxes.ids(who.boxes))
            ids = sorted(changed)
            for start in range(0, len(ids), _BATCH):
                for event in await self._box_events(who, ids[start : start + _BATCH], told):
                    yield event
            for event in await self._ask_events(who, told):
                yield event

    async def _box_events(self, who: Principal, ids: list[str], told: _Told) -> list[FleetEvent]:
        async with self._store.transaction(write=False):
            visible = await self._store.boxes.ids_among(who.boxes, ids)
            views = [view_box(facts) for facts in await self._store.reports.facts(visible)]
        events = []
        # Removals come first, since a new box may have taken the name of a removed one.
        for box_id in told.box_ids.intersection(ids).difference(visible):
            told.box_ids.remove(box_id)
            told.view_hashes.pop(box_id, None)
            events.append(FleetEvent(type="removed", id=box_id))
        return events + [FleetEvent(type="box", id=view.id, box=view) for view in views if told.is_news(view)]

    async def _ask_events(self, who: Principal, told: _Told) -> list[FleetEvent]:
        async with self._store.transaction(write=False):
            asks = await self._store.asks.open(who.boxes)
            fresh = [ask for ask in asks if ask.id not in told.ask_ids]
            names = await self._store.boxes.names([ask.box_id for ask in fresh])
        told.ask_ids = {ask.id for ask in asks}
        return [FleetEvent(type="ask", id=ask.id, ask=view_ask(ask, names[ask.box_id])) for ask in fresh]
