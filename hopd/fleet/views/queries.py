"""Tells an owner how their boxes are doing. Only records are read, so looking wakes nothing."""

import json
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass

from hopd.api.batches import AppliedView
from hopd.api.boxes import BoxView
from hopd.api.receipts import BoxDetail
from hopd.api.runs import AskView, SessionView
from hopd.api.vocabulary import State, Status
from hopd.core.errors import NotFoundError
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.boxes.ports import AppUrls
from hopd.fleet.saves.history import History, find_attempt
from hopd.fleet.tasks.delegations import Accepted
from hopd.fleet.views import models
from hopd.fleet.views.attempts import as_of_attempt, view_attempts
from hopd.store.queries import Store
from hopd.store.queries.reports import BoxFacts
from hopd.store.records import Box
from hopd.store.search import box_matches

_BATCH = 200
_NEEDS_OWNER, _AT_WORK, _NEITHER = range(3)


@dataclass
class Reports(Operations):
    _store: Store
    _urls: AppUrls
    _events: Events

    @operation(Action.READ)
    def changes(self, who: Principal, box: Box | None = None, pause: float = 0.05) -> AsyncIterator[None]:
        """Yields at once, and then when the caller's credentials change, or their records do.

        With a box, only that box's records count, and its runs' output too.
        """
        topics = [Topic.box(box.id), Topic.output(box.id)] if box else [Topic.user(who.user_id)]
        return self._events.follow(*topics, *Topic.credentials(who.user_id), pause=pause)

    @operation(Action.READ)
    async def overview(self, who: Principal, labels: Mapping[str, str]) -> list[BoxView]:
        """Returns all the boxes that have the labels, oldest first."""
        return await self._view(await self._store.boxes.ids(who.boxes.with_labels(labels)))

    @operation(Action.READ)
    async def most_urgent(self, who: Principal, search: str, limit: int, skip: int) -> tuple[list[BoxView], list[int]]:
        """Returns one page of the boxes, and how many in all need their owner, are at work, or neither."""
        reports = self._store.reports
        counts = [0, 0, 0]
        async with self._store.transaction(write=False):
            # Archived boxes may be many thousands, so the database sorts and counts those.
            ranked = [
                (_NEITHER, -made, box_id) for made, box_id in await reports.settled(who.boxes, search, skip + limit)
            ]
            counts[_NEITHER] = await reports.count_settled(who.boxes, search)
            for facts in await reports.facts(await reports.unsettled_ids(who.boxes)):
                box = models.view_box(facts)
                texts = (f"{box.name}.{box.workspace}", box.state, box.message, box.task)
                if box_matches(search, json.dumps(box.labels), box.status, *texts):
                    urgency = _urgency(facts, box.status)
                    ranked.append((urgency, -box.created_at, box.id))
                    counts[urgency] += 1
            ids = [box_id for *_, box_id in sorted(ranked)[skip : skip + limit]]
            return sorted(await self._view(ids), key=lambda box: ids.index(box.id)), counts

    @operation(Action.READ)
    async def recent(self, who: Principal, labels: Mapping[str, str], archived: int) -> tuple[list[BoxView], int]:
        """Returns the boxes with only the newest `archived` of the archived ones, and how many that leaves out."""
        reports = self._store.reports
        visible = who.boxes.with_labels(labels)
        async with self._store.transaction(write=False):
            newest = [box_id for _, box_id in await reports.settled(visible, "", archived)]
            left_out = await reports.count_settled(visible, "") - len(newest)
            ids = [*await reports.unsettled_ids(visible), *newest]
        return sorted(await self._view(ids), key=lambda box: box.created_at), left_out

    @operation(Action.READ)
    async def at_stake(self, who: Principal, boxes: list[Box]) -> list[tuple[Box, str]]:
        """Returns the boxes that have work which hopd has not seen fetched or pushed, each with what that is."""
        losses = [(facts.box, _loss(facts)) async for facts in self._facts([box.id for box in boxes])]
        return [(box, loss) for box, loss in losses if loss]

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
        return detail.model_copy(update={"attempts": attempts})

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


def _loss(facts: BoxFacts) -> str:
    """Says what would be lost with the box, or returns "" if nothing would."""
    delegation, save = facts.delegation, facts.save
    losses = ["the work that is under way"] if facts.busy else []
    if delegation and save:
        errand = delegation.errand
        is_safe = save.head_commit and save.head_commit in (errand.pushed_commit, errand.fetched_commit)
        if (save.files or save.commits) and not is_safe:
            count = max(save.file_count, len(save.files or ()))
            branch = f"the branch {delegation.task.branch}" if save.head_commit else "its patch"
            files = f"{count} changed {'file' if count == 1 else 'files'}"
            losses.append(f"{branch}, with {files}, which has not been fetched or pushed")
        if save.outputs and save.head_commit:
            losses.append(f"its outputs, such as {save.outputs[0].path}")
    if facts.box.state not in (State.ARCHIVED, State.QUEUED):
        unsaved = delegation.errand.why_unsaved if delegation else ""
        losses.append(f"its disk ({unsaved})" if unsaved else "its disk")
    return "; ".join(losses)


def _removed(box: Box) -> NotFoundError:
    return NotFoundError(f"{box.name} was removed", "ps lists your boxes")
