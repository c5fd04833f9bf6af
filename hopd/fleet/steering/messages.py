"""`say`: an owner's message to an agent, whatever that is doing."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Literal

import anyio

from hopd.core.concurrency import Background
from hopd.core.errors import HopdError, RefusedError, UsageError
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.base.progress import Progress, ignore_progress
from hopd.fleet.runs.launch import CONTINUE_PROMPT, SHELL
from hopd.fleet.runs.mail import Mail, takes_mail
from hopd.fleet.saves.attachments import Attachment
from hopd.fleet.tasks.control import Work
from hopd.store.message_records import Message
from hopd.store.queries import Store
from hopd.store.records import Box
from hopd.store.task_records import Phase

Delivery = Literal["given", "waiting", "follow-up"]
_GIVEN_WITHIN = 30


@dataclass
class Steering(Operations):
    _store: Store
    _mail: Mail
    _work: Work
    _events: Events
    _background: Background

    @operation(Action.WORK)
    async def say(
        self,
        who: Principal,
        box: Box,
        text: str,
        attachment: Attachment | None,
        progress: Progress,
        *,
        interrupts: bool,
    ) -> Delivery:
        if not text.strip():
            raise UsageError("the message is empty", f"write it after the name: say {box.name} TEXT", field="text")
        message = await self._background.run_to_completion(
            partial(self._post_if_at_work, who, box, text, attachment, interrupts)
        )
        if message:
            return await self._wait_until_given(box, message)
        if await self._store.sessions.active(box.id):
            await self._work.follow_up(who, box, text, progress, attachment)
        else:
            await self._work.continue_run(who, box, text, progress, attachment=attachment)
        return "follow-up"

    async def _post_if_at_work(
        self, who: Principal, box: Box, text: str, attachment: Attachment | None, interrupts: bool
    ) -> Message | None:
        store = self._store
        async with store.transaction():
            if not await store.work.is_busy(box.id) or await store.work.is_parked(box.id):
                return None
            has_a_run = any(map(takes_mail, await store.runs.under_way(box.id)))
            delegation = await store.delegations.of(box.id)
            if delegation and delegation.errand.phase is not Phase.FINISHED:
                combination = delegation.errand.combination
                if delegation.task.agent == SHELL or (combination and not combination.is_whole):
                    raise RefusedError(f"{box.name} has no agent at work on its task", f"stop {box.name} ends the task")
                if delegation.errand.cancelled:
                    raise RefusedError(f"{box.name} is being stopped", f"wait {box.name}, and say it again")
            await store.boxes.count_new_work_against(box.id, who.tokens)
            if has_a_run:  # It may be asleep on a question.
                await store.boxes.set_wake(box.id, True)
            return await self._mail.post(box, text, attachment, state="waiting", interrupts=interrupts)

    async def _wait_until_given(self, box: Box, message: Message) -> Delivery:
        """Waits a little, so that whatever the caller does next comes after the message, as far as that can be."""
        with anyio.move_on_after(_GIVEN_WITHIN):
            async for _ in self._events.follow(Topic.box(box.id)):
                async with self._store.transaction(write=False):
                    current = await self._store.messages.get(message.id)
                    errand = await self._store.delegations.errand(box.id)
                    runs = await self._store.runs.under_way(box.id)
                if current is None or current.state != "waiting":
                    return "waiting" if current and current.state == "held" else "given"
                will_take_it_later = errand and errand.phase not in (Phase.CLOSING, Phase.FINISHED)
                if will_take_it_later and not any(map(takes_mail, runs)):
                    break
        return "waiting"


@dataclass
class LateMessages:
    """Follows up the work that ended just before it could take a message."""

    _store: Store
    _work: Work
    _events: Events
    _clock: Clock

    async def run_forever(self) -> None:
        while True:
            posted = self._events.watch(Topic.rows("messages"))
            if not await self._store.messages.any_waiting():
                await posted.wait()
                continue
            changed = self._events.watch(*map(Topic.rows, ("messages", "runs", "errands", "spans")))
            left_over = sorted(await self._store.messages.left_over(), key=lambda message: message.box_id)
            for box_id, messages in groupby(left_over, key=lambda message: message.box_id):
                await self._follow_up(box_id)
                # The new run takes them as it starts. If there is none, they must not lead to try after try.
                await self._store.messages.hold([message.id for message in messages])
            await changed.wait()

    async def _follow_up(self, box_id: str) -> None:
        box = await self._store.boxes.get(box_id)
        owner = await self._store.users.get(box.user_id) if box else None
        if box and owner:
            as_owner = replace(Principal.of_user(owner, None), tokens=tuple(box.tokens))
            try:
                await self._work.follow_up(as_owner, box, CONTINUE_PROMPT, ignore_progress)
            except HopdError as error:
                note = f"your message waits for the agent's next run: {error.message}"
                await self._store.boxes.set_note(box.id, note, self._clock())
