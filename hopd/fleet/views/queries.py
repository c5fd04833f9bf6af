"""Tells an owner how their boxes are doing. Only records are read, so looking wakes nothing."""

import json
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass

from hopd.api.batches import AppliedView, ScheduledBatch, ScheduledBox
from hopd.api.boxes import BoxView
from hopd.api.receipts import BoxDetail
from hopd.api.runs import AskView, SessionView
from hopd.api.vocabulary import State, Status
from hopd.core.errors import NotFoundError
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.boxes.ports import AppUrls
from hopd.fleet.saves.history import History, find_attempt
from hopd.fleet.tasks.delegations import Accepted
from hopd.fleet.views import models
from hopd.fleet.views.attempts import as_of_attempt, view_attempts
from hopd.fleet.views.glances import Glance, glance_at
from hopd.fleet.views.losses import losses_of
from hopd.store.queries import Store
from hopd.store.queries.reports import BoxFacts
from hopd.store.records import Box
from hopd.store.search import EVERY_BOX, Search, box_matches

ALL = 2**62
"""A limit on a list that leaves nothing out."""
_BATCH = 200
_BATCHES_OF_A_SCHEDULE = 10
_NEEDS_OWNER, _AT_WORK, _NEITHER = range(3)


@dataclass
class Reports(Operations):
    _store: Store
    _urls: AppUrls
    _events: Events
    _clock: Clock

    @operation(Action.READ)
    def changes(self, who: Principal, box: Box | None = None, pause: float = 0.05) -> AsyncIterator[None]:
        """Yields at once, and then when the caller's credentials change, or their records do.

        With a box, only that box's records count, and its runs' output too.
        """
        topics = [Topic.box(box.id), Topic.output(box.id)] if box else [Topic.user(who.user_id)]
        return self._events.follow(*topics, *Topic.credentials(who.user_id), pause=pause)

    @operation(Action.READ)
    async def overview(self, who: Principal, labels: Mapping[str, str], wanted: Search = EVERY_BOX) -> list[BoxView]:
        """Returns all the boxes that have the labels and match the search, oldest first."""
        if wanted == EVERY_BOX:
            return await self._view(await self._store.boxes.ids(who.boxes.with_labels(labels)))
        views, _ = await self.recent(who, labels, ALL, wanted)
        return views

    @operation(Action.READ)
    async def most_urgent(self, who: Principal, words: str, limit: int, skip: int) -> tuple[list[BoxView], list[int]]:
        """Returns one page of the boxes, and how many in all need their owner, are at work, or neither."""
        reports = self._store.reports
        wanted = Search(words, is_wide=True)
        counts = [0, 0, 0]
        async with self._store.transaction(write=False):
            # Archived boxes may be many thousands, so the database sorts and counts those.
            ranked = [
                (_NEITHER, -made, box_id) for made, box_id in await reports.settled(who.boxes, wanted, skip + limit)
            ]
            counts[_NEITHER] = await reports.count_settled(who.boxes, wanted)
            for facts in await reports.facts(await reports.unsettled_ids(who.boxes)):
                box = models.view_box(facts)
                if _matches(box, wanted):
                    urgency = _urgency(facts, box.status)
                    ranked.append((urgency, -box.created_at, box.id))
                    counts[urgency] += 1
            ids = [box_id for *_, box_id in sorted(ranked)[skip : skip + limit]]
            return sorted(await self._view(ids), key=lambda box: ids.index(box.id)), counts

    @operation(Action.READ)
    async def recent(
        self, who: Principal, labels: Mapping[str, str], archived: int, wanted: Search = EVERY_BOX
    ) -> tuple[list[BoxView], int]:
        """Returns the boxes with only the newest `archived` of the archived ones, and how many that leaves out."""
        reports = self._store.reports
        visible = who.boxes.with_labels(labels)
        async with self._store.transaction(write=False):
            newest = [box_id for _, box_id in await reports.settled(visible, wanted, archived)]
            left_out = await reports.count_settled(visible, wanted) - archived if len(newest) == archived else 0
            unsettled = await reports.unsettled_ids(visible)
        views = [view for view in await self._view(unsettled) if _matches(view, wanted)] + await self._view(newest)
        return sorted(views, key=lambda box: box.created_at), left_out

    @operation(Action.READ)
    async def glances(self, who: Principal, ids: list[str]) -> list[Glance]:
        visible = await self._store.boxes.ids_among(who.boxes, ids)
        return [glance_at(facts, self._clock()) async for facts in self._facts(visible)]

    @operation(Action.READ)
    async def still_at_work(self, who: Principal, boxes: list[Box]) -> list[Box]:
        busy = set(await self._store.work.busy_among([box.id for box in boxes]))
        return [box for box in boxes if box.id in busy]

    @operation(Action.READ)
    async def at_stake(self, who: Principal, boxes: list[Box]) -> list[tuple[Box, str]]:
        """Returns the boxes that have work which hopd has not seen fetched or pushed, each with what that is."""
        ids = [box.id for box in boxes]
        stakes = []
        async for facts in self._facts(ids):
            history = await History.read(self._store, facts.box)
            dependants = await self._store.reports.dependants(facts.box.id)
            staying = [name for box_id, name in dependants.items() if box_id not in ids]
            if losses := losses_of(facts, history, staying):
                stakes.append((facts.box, "; ".join(losses)))
        return stakes

    @operation(Action.READ)
    async def history(self, who: Principal, box: Box) -> History:
        return await History.read(self._store, box)

    @operation(Action.ACCOUNT, Action.READ)
    async def batches_of_a_schedule(self, who: Principal, name: str) -> list[ScheduledBatch]:
        """Returns what the schedule has started the last few times, the latest first."""
        batches = []
        for batch_id, ids in await self._store.schedules.latest_batches(who.boxes, name, _BATCHES_OF_A_SCHEDULE):
            views = await self._view(ids)
            boxes = [ScheduledBox(id=view.id, name=view.name, status=view.status) for view in views]
            if views:
                batches.append(ScheduledBatch(batch=batch_id, started_at=views[0].created_at, boxes=boxes))
        return batches

    async def _facts(self, ids: list[str]) -> AsyncIterator[BoxFacts]:
        """Reads the boxes in batches, so that a long history does not hold up the database for everyone else."""
        for start in range(0, len(ids), _BATCH):
            for facts in await self._store.reports.facts(ids[start : start + _BATCH]):
                yield facts

    async def _view(self, ids: list[str]) -> list[BoxView]:
        return [models.view_box(facts) async for facts in self._facts(ids)]

    @operation(Action.READ)
    async def view(self, who: Principal, boxes: list[Box]) -> list[BoxView]:
        return await self._view([box.id for box in boxes])

    @operation(Action.READ)
    async def applied(self, who: Principal, accepted: list[Accepted]) -> list[AppliedView]:
        """Returns the boxes of accepted tasks. A box that is only planned is shown from its draft."""
        views = await self._view([box.id for task in accepted for box in task.boxes])
        stored = {view.id: view for view in views}
        return [
            AppliedView(
                **dict(stored.get(box.id) or models.view_box(BoxFacts(box))),
                key=task.request.key,
                created=task.is_new,
                differs=task.differs,
            )
            for task in accepted
            for box in task.boxes
        ]

    @operation(Action.READ)
    async def view_one(self, who: Principal, box: Box) -> BoxView:
        for view in await self._view([box.id]):
            return view
        raise _removed(box)

    @operation(Action.READ)
    async def detail(self, who: Principal, box: Box, attempt: int | None = None) -> BoxDetail:
        """Returns all that is known of the box. With `attempt`, the status, result, cost and run are that one's."""
        store = self._store
        async with store.transaction(write=False):
            facts = next(iter(await store.reports.facts([box.id])), None)
            if facts is None:
                raise _removed(box)
            asks = await store.asks.of(box.id)
            history = await History.read(store, box) if facts.delegation else History([], [], [])
            attempts = view_attempts(history, facts.usages, await store.snapshots.of_task(box.id))
            if attempt is not None:
                facts = as_of_attempt(facts, history, await find_attempt(store, box, attempt))
                asks = [ask for ask in asks if ask.run_id in {run.id for run in facts.runs}]
            ports = self._urls.by_port(await store.ports.of(box.id))
            detail = models.view_detail(facts, asks, await store.contacts.of(box.id), ports)
            untaken = await store.messages.undelivered(box.id)
        waiting = [message.text or message.attachment or "" for message in untaken if not message.is_part_of_the_task]
        return detail.model_copy(update={"attempts": attempts, "waiting_messages": waiting})

    @operation(Action.READ)
    async def receipts(self, who: Principal, boxes: list[Box]) -> list[BoxDetail]:
        """Describes boxes that were waited for. Some may have been removed, which is an error only if all have."""
        details = []
        for box in boxes:
            async with self._store.transaction(write=False):
                is_there = await self._store.boxes.get(box.id)
                details.append(await self.detail(who, box) if is_there else models.view_removed(box))
        if all(detail.removed for detail in details):
            raise _removed(boxes[0])
        return details

    @operation(Action.READ)
    async def sessions(self, who: Principal) -> list[SessionView]:
        async with self._store.transaction(write=False):
            sessions = await self._store.sessions.matching(who.boxes)
            waiting = await self._store.sessions.pending_counts()
            names = await self._store.boxes.names([session.box_id for session in sessions])
        return [models.view_session(session, names[session.box_id], waiting.get(session.id, 0)) for session in sessions]

    @operation(Action.READ)
    async def follow_asks(self, who: Principal) -> AsyncIterator[list[AskView]]:
        """Yields the open questions, and then the new ones as they come."""
        seen: set[str] | None = None
        async for _ in self._events.follow(Topic.rows("asks", who.user_id)):
            async with self._store.transaction(write=False):
                asks = await self._store.asks.open(who.boxes)
                names = await self._store.boxes.names([ask.box_id for ask in asks])
            fresh = [models.view_ask(ask, names[ask.box_id]) for ask in asks if ask.id not in (seen or ())]
            if fresh or seen is None:
                yield fresh
            seen = {ask.id for ask in asks}


def _urgency(facts: BoxFacts, status: Status) -> int:
    if facts.ask or (status is Status.NEEDS_YOU and facts.box.state is not State.ARCHIVED):
        return _NEEDS_OWNER
    return _AT_WORK if facts.busy or (status is Status.WORKING and facts.box.state is State.RUNNING) else _NEITHER


def _matches(box: BoxView, wanted: Search) -> bool:
    if wanted.statuses and box.status not in wanted.statuses:
        return False
    texts = (f"{box.name}.{box.workspace}", box.task, box.result)
    if wanted.is_wide:
        return box_matches(wanted.words, json.dumps(box.labels), box.status, box.state, box.message, *texts)
    return not wanted.words or box_matches(wanted.words, "{}", "", *texts)


def _removed(box: Box) -> NotFoundError:
    return NotFoundError(f"{box.name} was removed", "ps lists your boxes")
