"""Tells owners, by webhook, that a box needs them or has finished. Notices wait on disk, so they delay nothing."""

import time
from dataclasses import dataclass
from functools import partial

import anyio

from box_guest.text import block
from hopd.egress.webhooks import Poster, Target
from hopd.errors import HopdError, NotFoundError, RefusedError, UnavailableError
from hopd.fleet.changes import Changes
from hopd.store.database import Database
from hopd.store.records import Ask, Box, Notice, Status, User, Webhook
from hopd.store.sealing import Sealer, webhook_place
from hopd.tasks import Background

_TOPIC = "notices"
_PRESENT = "user_id IN (SELECT id FROM users WHERE removed_at IS NULL)"
_QUESTIONS_FIRST = "ask_id IS NULL"
_WAITING_PER_BOX = 40
# ntfy turns a message of over 4,096 bytes into an attachment.
_LONGEST_TEXT = 3000
_LIFE = 86400
_PAUSE, _LONGEST_PAUSE = 1, 300


@dataclass
class Notices:
    database: Database
    sealer: Sealer
    poster: Poster
    changes: Changes
    background: Background
    public_url: str

    def __post_init__(self) -> None:
        self._delivering: set[int] = set()

    async def set(self, user: User, url: str) -> Target:
        await self.poster.check(target := Target.parse(url))
        webhook = Webhook(user_id=user.id, sealed=self.sealer.seal(url.encode(), webhook_place(user.id)))
        async with self.database.transaction():
            if not await self.database.update(Webhook, "user_id = ?", user.id, sealed=webhook.sealed, failure=""):
                await self.database.insert(webhook)
        self.changes.announce(f"{_TOPIC} {user.id}")
        return target

    async def find(self, user_id: int) -> tuple[Target, Webhook]:
        if webhook := await self.database.first(Webhook, "user_id = ?", user_id):
            return Target.parse(self.sealer.open(webhook.sealed, webhook_place(user_id)).decode()), webhook
        raise NotFoundError("you have no webhook", "set one with: notify set URL")

    async def remove(self, user: User) -> None:
        await self.find(user.id)
        await self.database.delete(Webhook, "user_id = ?", user.id)

    async def try_out(self, user: User) -> None:
        target, _ = await self.find(user.id)
        try:
            await self._post(target, "hopd", "Notifications work.", self.public_url, urgent=False)
        except HopdError as error:
            raise type(error)(f"{target.host} took no notice: {error.message}", "check the URL") from None

    async def tell(self, box: Box, status: Status, text: str, ask: Ask | None = None) -> None:
        """The text has been masked. Within a transaction, the notice stands or falls with it."""
        if not await self.database.first(Webhook, f"user_id = ? AND {_PRESENT}", box.user_id):
            return
        urgent = status is Status.NEEDS_YOU
        notice = Notice(
            user_id=box.user_id,
            box_id=box.id,
            ask_id=ask and ask.id,
            title=f"{box.name} needs you" if urgent else f"{box.name}: {status}",
            urgent=urgent,
            text=block(text[:_LONGEST_TEXT]).encode()[:_LONGEST_TEXT].decode(errors="ignore"),
        )
        old = f"id IN (SELECT id FROM notices WHERE box_id = ? ORDER BY {_QUESTIONS_FIRST}, id DESC LIMIT -1 OFFSET ?)"
        async with self.database.transaction():
            await self.database.insert(notice)
            await self.database.delete(Notice, old, box.id, _WAITING_PER_BOX)
            self.changes.announce(_TOPIC)

    async def keep_delivering(self) -> None:
        """Each user's go one at a time, and one user's dead webhook holds up nobody else's."""
        while True:
            changed = self.changes.watch(_TOPIC)
            for (user_id,) in await self.database.rows("SELECT DISTINCT user_id FROM notices"):
                if user_id not in self._delivering:
                    self._delivering.add(user_id)
                    self.background.keep_going(partial(self._deliver_all, user_id))
            await changed.wait()

    async def _deliver_all(self, user_id: int) -> None:
        pause = _PAUSE
        while notice := await self.database.first(Notice, f"user_id = ? ORDER BY {_QUESTIONS_FIRST}, id", user_id):
            moved, failure = self.changes.watch(f"{_TOPIC} {user_id}"), ""
            answered = notice.ask_id and not await self.database.first(Ask, "id = ? AND state = 'open'", notice.ask_id)
            if answered or time.time() > notice.created_at + _LIFE:
                await self.database.delete(Notice, "id = ?", notice.id)
                continue
            try:
                link = f"{self.public_url}/{f'asks/{notice.ask_id}' if notice.ask_id else f'boxes/{notice.box_id}'}"
                await self._post((await self.find(user_id))[0], notice.title, notice.text, link, notice.urgent)
                pause = _PAUSE
            except UnavailableError as error:
                failure, pause = error.message, min(2 * pause, _LONGEST_PAUSE)
            except (RefusedError, NotFoundError) as error:
                failure, pause = error.message, _PAUSE
            async with self.database.transaction():
                await self.database.update(Webhook, "user_id = ?", user_id, failure=failure)
                if pause == _PAUSE:
                    await self.database.delete(Notice, "id = ?", notice.id)
            with anyio.move_on_after(pause):
                await moved.wait()
        self._delivering.remove(user_id)
        self.changes.announce(_TOPIC)

    async def _post(self, target: Target, title: str, text: str, link: str, urgent: bool) -> None:
        """A box's words go in the body alone, after hopd's own."""
        headers = {"Content-Type": "text/plain; charset=utf-8", "User-Agent": "hopd", "Title": title, "Click": link}
        headers["Priority"] = "high" if urgent else "default"
        body = "\n".join(filter(None, (title, text, link))).encode()
        await self.poster.post(target, [(name.encode(), value.encode()) for name, value in headers.items()], body)
