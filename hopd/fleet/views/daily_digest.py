"""Posts the digest once a day, to the webhooks that ask for it. A day that was missed is made up for once."""

from dataclasses import dataclass

import anyio

from hopd.fleet.accounts.principal import Principal
from hopd.fleet.base.clock import LONGEST_WAIT, Clock
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.base.timetable import Timetable
from hopd.fleet.inbox.notifications import Notifier
from hopd.fleet.views.digest import SECTIONS, Brief, Digests, verdict_in_words
from hopd.store.queries import Store
from hopd.store.records import Webhook

_MOST_IN_A_SECTION = 5
_LONGEST_LINE = 80


@dataclass
class DailyDigest:
    _store: Store
    _digests: Digests
    _notifier: Notifier
    _events: Events
    _clock: Clock

    async def run_forever(self) -> None:
        while True:
            changed = self._events.watch(Topic.rows("webhooks"), Topic.rows("users"))
            soonest = next(iter(await self._store.notices.with_digests()), None)
            if soonest and (left := (soonest.digest_at or 0) - self._clock()) <= 0:
                await self._post(soonest)
                continue
            with anyio.move_on_after(min(left, LONGEST_WAIT) if soonest else None):
                await changed.wait()

    async def _post(self, webhook: Webhook) -> None:
        user, now = await self._store.users.get(webhook.user_id), self._clock()
        assert user and webhook.digest
        brief = await self._digests.brief(Principal.of_user(user, None), now - webhook.digest_since, _MOST_IN_A_SECTION)
        next_at = Timetable(webhook.digest).next_after(now, now)
        async with self._store.transaction():
            if await self._store.notices.advance_digest(webhook, now, next_at) and (lines := _lines(brief)):
                await self._notifier.notify_user(user.id, "hopd: your digest", "\n".join(lines), is_digest=True)


def _lines(brief: Brief) -> list[str]:
    lines = []
    for name, title in SECTIONS.items():
        entries, count = getattr(brief, name), brief.counts[name]
        lines += [f"{title} ({count})"] * bool(count)
        for it in entries:
            said = " ".join((it.message or it.result or it.task or "")[:1000].split())
            verdict = f" ({verdict_in_words(it):.{_LONGEST_LINE}})" if name == "ready" else ""
            lines.append(f"  {it.name}: {said:.{_LONGEST_LINE}}{verdict}")
        lines += [f"  and {count - len(entries)} more"] * (count > len(entries))
    lines += [f"The schedule {it.name} started nothing" for it in brief.failed_schedules[:_MOST_IN_A_SECTION]]
    return lines and [*lines, f"Cost: ${brief.cost_usd:.2f}"]
