"""Tells owners, by webhook, that a box needs them or has finished. Notices wait on disk, so they delay nothing."""

from dataclasses import dataclass
from functools import partial
from importlib.metadata import version

import anyio

from box_guest.protocol.text import block
from hopd.api.vocabulary import NoticeFormat, Status
from hopd.core.concurrency import Background
from hopd.core.errors import HopdError, NotFoundError, RefusedError, UnavailableError
from hopd.egress.webhooks import Target, TryLaterError, WebhookSender
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.base.timetable import Timetable
from hopd.fleet.inbox.notice_formats import FORMATS, suggested_format
from hopd.store.queries import Store
from hopd.store.records import Ask, Box, Notice, Timing, Webhook
from hopd.store.sealing import Sealer, webhook_place

_WAITING_PER_BOX = 40
# ntfy turns a message of over 4,096 bytes into an attachment.
_LONGEST_TEXT = 3000
_NOTICE_LIFE = 86400
_PAUSE = 1.0
_LONGEST_PAUSE = 300.0
_USER_AGENT = f"hopd/{version('hopd')}"


@dataclass
class Notifier:
    _store: Store
    _sealer: Sealer
    _sender: WebhookSender
    _events: Events
    _background: Background
    _clock: Clock
    _public_url: str

    def __post_init__(self) -> None:
        self._delivering: set[int] = set()
        """The ids of the users for whom `_deliver_all` is running."""

    async def webhook(self, user_id: int) -> tuple[Target, Webhook]:
        """Returns the user's webhook, as its parsed URL and its record. A missing format is chosen from the URL."""
        if webhook := await self._store.notices.webhook(user_id):
            target = Target.parse(self._sealer.open(webhook.sealed, webhook_place(user_id)).decode())
            return target, webhook.model_copy(update={"format": webhook.format or suggested_format(target.host)})
        raise NotFoundError("you have no webhook", "set one with: notify set URL")

    async def notify(self, box: Box, status: Status, text: str, ask: Ask | None = None) -> None:
        """Queues a notice about a box for its owner. The caller must have masked the text.

        If this is called in a transaction, the notice is committed or dropped with that transaction.
        """
        urgent = status is Status.NEEDS_YOU
        title = f"{box.name} needs you" if urgent else f"{box.name}: {status}"
        await self.notify_user(box.user_id, title, text, box.id, ask.id if ask else None, urgent=urgent)

    async def notify_user(
        self,
        user_id: int,
        title: str,
        text: str,
        box_id: str = "",
        ask_id: str | None = None,
        *,
        urgent: bool = False,
        is_digest: bool = False,
    ) -> None:
        """Queues a notice if the user has a webhook. A user with a daily digest gets only that and urgent notices."""
        webhook = await self._store.notices.webhook(user_id)
        if webhook is None:
            return
        if webhook.digest and not (urgent or is_digest):
            return
        escaped = block(text[:_LONGEST_TEXT])
        shortened = escaped.encode()[:_LONGEST_TEXT].decode(errors="ignore")
        notice = Notice(
            user_id=user_id,
            box_id=box_id,
            ask_id=ask_id,
            title=title,
            urgent=urgent,
            text=shortened,
            created_at=self._clock(),
        )
        await self._store.notices.add(notice, _WAITING_PER_BOX)

    async def deliver_forever(self) -> None:
        """Delivers queued notices. Each user's go one at a time, and a dead webhook holds up no other user's."""
        async for _ in self._events.follow(Topic.rows("notices")):
            waiting = set(await self._store.notices.users_waiting())
            for user_id in waiting - self._delivering:
                self._delivering.add(user_id)
                self._background.start_with_retry(partial(self._deliver_all, user_id))

    async def _deliver_all(self, user_id: int) -> None:
        """Posts the user's notices until none is left.

        While the webhook is unavailable, a notice is tried again after longer and longer pauses. A notice that is
        refused, is too old, or is about a question that has been closed is dropped.
        """
        notices = self._store.notices
        pause = _PAUSE
        while notice := await notices.next_for(user_id):
            webhook_changed = self._events.watch(Topic.rows("webhooks", user_id))
            question_is_closed = notice.ask_id and not await self._store.asks.is_open(notice.ask_id)
            if question_is_closed or self._clock() > notice.created_at + _NOTICE_LIFE:
                await notices.delete(notice)
                continue
            failure = ""
            will_retry = False
            try:
                await self.post(notice)
                pause = _PAUSE
            except UnavailableError as error:
                failure = error.message
                will_retry = True
                pause = min(2 * pause, _LONGEST_PAUSE)
                if isinstance(error, TryLaterError):
                    pause = max(pause, min(error.seconds, _NOTICE_LIFE))
            except (RefusedError, NotFoundError) as error:
                failure = error.message
                pause = _PAUSE
            async with self._store.transaction():
                await notices.set_failure(user_id, failure)
                if not will_retry:
                    await notices.delete(notice)
            with anyio.move_on_after(pause):
                await webhook_changed.wait()
        self._delivering.remove(user_id)
        self._events.publish(Topic.rows("notices"))  # A notice may have been added since the loop last looked.

    async def post(self, notice: Notice) -> None:
        """Sends one notice to its user's webhook at once, without queuing or retrying."""
        target, webhook = await self.webhook(notice.user_id)
        link = self._public_url + _dashboard_path(notice)
        headers, body = FORMATS[webhook.format or "ntfy"](notice, link)
        if webhook.format == "discord":
            # Without this, Discord answers 204 even for a message that it drops.
            target = target.with_parameter("wait", "true")
        await self._sender.post(target, headers | {"User-Agent": _USER_AGENT}, body)


def _dashboard_path(notice: Notice) -> str:
    if notice.ask_id:
        return f"/asks/{notice.ask_id}"
    if notice.box_id:
        return f"/boxes/{notice.box_id}"
    return "/"


@dataclass
class Webhooks(Operations):
    _store: Store
    _sealer: Sealer
    _sender: WebhookSender
    _notifier: Notifier
    _clock: Clock

    @operation(Action.ACCOUNT)
    async def set(self, who: Principal, url: str, format: NoticeFormat | None, digest: Timing | None) -> None:
        target = Target.parse(url)
        await self._sender.check(target)
        sealed = self._sealer.seal(url.encode(), webhook_place(who.user_id))
        now = self._clock()
        earlier = await self._store.notices.webhook(who.user_id)
        webhook = Webhook(
            user_id=who.user_id,
            sealed=sealed,
            format=format or suggested_format(target.host),
            digest=digest,
            digest_at=Timetable(digest).next_after(now, now) if digest else None,
            digest_since=earlier.digest_since if earlier and earlier.digest else now,
        )
        await self._store.notices.set_webhook(webhook)

    @operation(Action.ACCOUNT)
    async def find(self, who: Principal) -> tuple[Target, Webhook]:
        return await self._notifier.webhook(who.user_id)

    @operation(Action.ACCOUNT)
    async def remove(self, who: Principal) -> None:
        await self.find(who)  # This raises an error if the user has no webhook.
        await self._store.notices.delete_webhook(who.user_id)

    @operation(Action.ACCOUNT)
    async def test(self, who: Principal) -> None:
        target, _ = await self.find(who)
        notice = Notice(user_id=who.user_id, title="hopd", text="Notifications work.", created_at=self._clock())
        try:
            await self._notifier.post(notice)
        except HopdError as error:
            error_type = UnavailableError if isinstance(error, UnavailableError) else type(error)
            message = f"the test notice could not be sent to {target.host}: {error.message}"
            raise error_type(message, "check the URL") from None
