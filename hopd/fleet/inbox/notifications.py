"""Tells owners, by webhook, that a box needs them or has finished. Notices wait on disk, so they delay nothing."""

from dataclasses import dataclass
from functools import partial
from importlib.metadata import version

import anyio

from box_guest.protocol.text import block
from hopd.core.concurrency import Background
from hopd.core.errors import HopdError, NotFoundError, RefusedError, UnavailableError
from hopd.egress.webhooks import Target, TryLaterError, WebhookSender
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.base.timetable import Timetable
from hopd.fleet.inbox.notice_formats import FORMATS, suggested_format
from hopd.store.queries import Store
from hopd.store.records import Ask, Box, Notice, NoticeFormat, Status, Timing, Webhook
from hopd.store.sealing import Sealer, webhook_place

_WAITING_PER_BOX = 40
# ntfy turns a message of over 4,096 bytes into an attachment.
_LONGEST_TEXT = 3000
_NOTICE_LIFE = 86400
_PAUSE, _LONGEST_PAUSE = 1.0, 300.0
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
        """The users who have a delivery task."""

    async def webhook(self, user_id: int) -> tuple[Target, Webhook]:
        """Its format is filled in."""
        if webhook := await self._store.notices.webhook(user_id):
            target = Target.parse(self._sealer.open(webhook.sealed, webhook_place(user_id)).decode())
            return target, webhook.model_copy(update={"format": webhook.format or suggested_format(target.host)})
        raise NotFoundError("you have no webhook", "set one with: notify set URL")

    async def notify(self, box: Box, status: Status, text: str, ask: Ask | None = None) -> None:
        """The caller has masked the text. Within a transaction, the notice is committed or dropped with it."""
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
        """A user who has a daily digest is sent only that, and what is urgent."""
        if (webhook := await self._store.notices.webhook(user_id)) and (urgent or is_digest or not webhook.digest):
            text = block(text[:_LONGEST_TEXT]).encode()[:_LONGEST_TEXT].decode(errors="ignore")
            notice = Notice(
                user_id=user_id,
                box_id=box_id,
                ask_id=ask_id,
                title=title,
                urgent=urgent,
                text=text,
                created_at=self._clock(),
            )
            await self._store.notices.add(notice, _WAITING_PER_BOX)

    async def deliver_forever(self) -> None:
        """Each user's notices go one at a time, and one user's dead webhook holds up nobody else's."""
        async for _ in self._events.follow(Topic.rows("notices")):
            for user_id in set(await self._store.notices.users_waiting()) - self._delivering:
                self._delivering.add(user_id)
                self._background.start_with_retry(partial(self._deliver_all, user_id))

    async def _deliver_all(self, user_id: int) -> None:
        pause, notices = _PAUSE, self._store.notices
        while notice := await notices.next_for(user_id):
            new_url, failure = self._events.watch(Topic.rows("webhooks", user_id)), ""
            answered = notice.ask_id and not await self._store.asks.is_open(notice.ask_id)
            if answered or self._clock() > notice.created_at + _NOTICE_LIFE:
                await notices.delete(notice)
                continue
            try:
                await self.post(notice)
                pause = _PAUSE
            except UnavailableError as error:
                failure, pause = error.message, min(2 * pause, _LONGEST_PAUSE)
                if isinstance(error, TryLaterError):
                    pause = max(pause, min(error.seconds, _NOTICE_LIFE))
            except (RefusedError, NotFoundError) as error:
                failure, pause = error.message, _PAUSE
            async with self._store.transaction():
                await notices.set_failure(user_id, failure)
                if pause == _PAUSE:
                    await notices.delete(notice)
            with anyio.move_on_after(pause):
                await new_url.wait()
        self._delivering.remove(user_id)
        self._events.publish(Topic.rows("notices"))  # One may have been added since this task last looked.

    async def post(self, it: Notice) -> None:
        target, webhook = await self.webhook(it.user_id)
        path = f"/asks/{it.ask_id}" if it.ask_id else f"/boxes/{it.box_id}" if it.box_id else "/"
        headers, body = FORMATS[webhook.format or "ntfy"](it, self._public_url + path)
        if webhook.format == "discord":
            # Without this, Discord answers 204 even for a message that it drops.
            target = target.with_parameter("wait", "true")
        await self._sender.post(target, headers | {"User-Agent": _USER_AGENT}, body)


@dataclass
class Webhooks(Operations):
    _store: Store
    _sealer: Sealer
    _sender: WebhookSender
    _notifier: Notifier
    _clock: Clock

    @operation(Action.ACCOUNT)
    async def set(self, who: Principal, url: str, format: NoticeFormat | None, digest: Timing | None) -> None:
        await self._sender.check(target := Target.parse(url))
        sealed = self._sealer.seal(url.encode(), webhook_place(who.user_id))
        now, earlier = self._clock(), await self._store.notices.webhook(who.user_id)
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
        await self.find(who)
        await self._store.notices.delete_webhook(who.user_id)

    @operation(Action.ACCOUNT)
    async def test(self, who: Principal) -> None:
        target, _ = await self.find(who)
        try:
            await self._notifier.post(
                Notice(user_id=who.user_id, title="hopd", text="Notifications work.", created_at=self._clock())
            )
        except HopdError as error:
            kind = UnavailableError if isinstance(error, UnavailableError) else type(error)
            raise kind(f"{target.host} took no notice: {error.message}", "check the URL") from None
