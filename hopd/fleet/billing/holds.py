"""Makes work wait at a spending cap, and lets it go on when the period turns or the cap is lifted.

A queued task or a request to a model begins its own hold. One loop ends the holds, from the records alone, so that a
new daemon goes on where the last one stopped.
"""

import secrets
from collections import Counter
from dataclasses import dataclass

import anyio

from hopd.api.vocabulary import State
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.clock import LONGEST_WAIT, Clock
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.billing.cap_questions import CapQuestions, Waiter
from hopd.fleet.billing.cap_standing import Standing, obstacle_among
from hopd.fleet.runs.launch import SHELL
from hopd.store.cap_records import Hold
from hopd.store.queries import Store
from hopd.store.records import Box
from hopd.store.task_records import Phase

_PAUSE = 0.2
_LONGEST_MODEL_NAME = 80


def _cause(standing: Standing, unpriced_model: str | None) -> dict[str, object]:
    """Returns the fields of a hold that say why it waits."""
    if standing.is_reached:
        reason = f"waits at the {standing.in_words}, until {standing.reset_in_words}"
    else:
        reason = f"waits at the {standing.in_words}, since {unpriced_model!r} has no known price"
    return {"cap_id": standing.cap.id, "is_about_price": not standing.is_reached, "reason": reason}


@dataclass
class Holds:
    _store: Store
    _questions: CapQuestions
    _secrets: SecretStore
    _events: Events
    _clock: Clock

    def __post_init__(self) -> None:
        self._requests: Counter[str] = Counter()
        """The number of requests that are waiting, by the id of their box."""

    async def hold_queued(self, box: Box) -> bool:
        """Holds a queued task if one of its caps has been reached, and returns whether it did.

        A command or a push is let through, since it may well spend nothing. If it does call a model, it waits then.
        """
        if await self._obstacle(box, None) is None:
            return False
        async with self._store.transaction():
            delegation = await self._store.delegations.of(box.id)
            if delegation is None or delegation.task.agent == SHELL:
                return False
            if delegation.errand.only_pushes or delegation.errand.phase is not Phase.QUEUED:
                return False
            return await self._begin(box, None) is not None

    async def hold_request(self, box: Box, unpriced_model: str | None) -> Hold | None:
        """Waits while a cap holds up the box's request, and returns the ended hold. Returns None if no cap does."""
        if await self._obstacle(box, unpriced_model) is None:
            return None
        if unpriced_model is not None:
            unpriced_model = self._secrets.mask(box.user_id, unpriced_model)[:_LONGEST_MODEL_NAME]
        self._requests[box.id] += 1
        try:
            hold = await self._begin(box, unpriced_model)
            return await self._wait_for_end(hold) if hold else None
        finally:
            self._requests -= Counter([box.id])  # Subtracting a Counter also drops a count that reaches zero.
            self._events.publish(Topic.rows("holds"))

    async def _wait_for_end(self, hold: Hold) -> Hold:
        while True:
            changed = self._events.watch(Topic.rows("holds", hold.box_id))
            current = await self._store.holds.get(hold.id)
            if current is None or current.ended_at:
                return current or hold
            await changed.wait()

    async def _obstacle(self, box: Box, unpriced_model: str | None) -> Standing | None:
        now = self._clock()
        standings = [await Standing.of(self._store, cap, now) for cap in await self._store.caps.covering(box)]
        return obstacle_among(standings, unpriced_model)

    async def _begin(self, box: Box, unpriced_model: str | None) -> Hold | None:
        """Stores a hold, or returns the one that the box has already. Returns None if the cap was lifted meanwhile."""
        async with self._store.transaction():
            standing = await self._obstacle(box, unpriced_model)
            if standing is None:
                return None
            hold = Hold(
                id=f"h{secrets.token_hex(8)}",
                box_id=box.id,
                unpriced_model=unpriced_model,
                began_at=self._clock(),
                **_cause(standing, unpriced_model),
            )
            if earlier := await self._store.holds.open_like(hold):
                return earlier
            if await self._store.boxes.get(box.id) is None:
                # The box has been removed, so its request is to be refused.
                return hold.model_copy(update={"ended_at": hold.began_at, "stopped": True})
            await self._store.holds.add(hold)
            return hold

    async def review_forever(self) -> None:
        """Reviews the holds whenever a cap or a waiting box changes, and when a period turns."""
        topics = [Topic.rows("holds"), Topic.rows("caps")]
        while True:
            async with self._store.transaction():
                waiters = await self._review()
                await self._questions.put_to_owners(waiters)
                # Nothing else can write during the transaction, so no change falls between the review and the watch.
                changed = self._events.watch(*topics, *(Topic.box(waiter.box.id) for waiter in waiters))
            waits = [min(waiter.standing.resets_at - self._clock(), LONGEST_WAIT) for waiter in waiters]
            with anyio.move_on_after(min(waits, default=None)):
                await changed.wait()
            await anyio.sleep(_PAUSE)

    async def _review(self) -> list[Waiter]:
        """Ends the holds that are over, and returns the rest, oldest first. Call it in a transaction."""
        store = self._store
        holds = await store.holds.open()
        if not holds:
            return []
        now = self._clock()
        boxes = await store.holds.boxes()
        with_work_waiting = await store.holds.with_work_waiting()
        obstacles: dict[tuple[object, ...], Standing | None] = {}
        waiters = []
        for hold in holds:
            box = boxes.get(hold.box_id)
            # A run's request may be gone only because its box is suspended, or the daemon has been restarted.
            if box is None or not (hold.id in with_work_waiting or self._requests[box.id]):
                await store.holds.end(hold.id, now)
                continue
            # A long queue has many boxes that are under the same caps, which are read only once for them all.
            alike = (box.user_id, box.labels.get("project"), tuple(box.tokens), hold.unpriced_model)
            if alike not in obstacles:
                obstacles[alike] = await self._obstacle(box, hold.unpriced_model)
            standing = obstacles[alike]
            if standing is None:
                await store.holds.end(hold.id, now)
                if box.state is not State.QUEUED:
                    await store.boxes.set_wake(box.id, True)
                continue
            reviewed = hold.model_copy(update=_cause(standing, hold.unpriced_model))
            if reviewed != hold:
                await store.holds.set_cause(reviewed)
            waiters.append(Waiter(box, reviewed, standing))
        return waiters
