"""Posts the digest once a day, to the webhooks that ask for it. A day that was missed is made up for once."""

from dataclasses import dataclass

import anyio

from hopd.fleet.accounts.principal import Principal
from hopd.fleet.base.clock import LONGEST_WAIT, Clock
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.base.timetable import Timetable
from hopd.fleet.inbox.notifications import Notifier
from hopd.fleet.runs.failure_lines import without_colour
from hopd.fleet.views.digest import (
    SECTIONS,
    Brief,
    Digests,
    forge_in_words,
    skips_in_words,
    verdict_in_words,
    with_the_same_reason,
)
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
            if soonest is None:
                await changed.wait()
                continue
            seconds_left = (soonest.digest_at or 0) - self._clock()
            if seconds_left <= 0:
                await self._post(soonest)
                continue
            with anyio.move_on_after(min(seconds_left, LONGEST_WAIT)):
                await changed.wait()

    async def _post(self, webhook: Webhook) -> None:
        user = await self._store.users.get(webhook.user_id)
        now = self._clock()
        assert user and webhook.digest
        brief = await self._digests.brief(Principal.of_user(user, None), now - webhook.digest_since, _MOST_IN_A_SECTION)
        next_at = Timetable(webhook.digest).next_after(now, now)
        lines = _lines(brief)
        async with self._store.transaction():
            if await self._store.notices.advance_digest(webhook, now, next_at) and lines:
                await self._notifier.notify_user(user.id, "hopd: your digest", "\n".join(lines), is_digest=True)


def _lines(brief: Brief) -> list[str]:
    """Returns the lines of the notice, or none if there is nothing to tell."""
    lines = []
    for name, title in SECTIONS.items():
        entries = getattr(brief, name)
        count = brief.counts[name]
        if count:
            lines.append(f"{title} ({count})")
        for entry, *alike in with_the_same_reason(entries) if name == "failed" else [[entry] for entry in entries]:
            about = next(iter(entry.failure_lines), "") or entry.message or entry.result or entry.task or ""
            summary = " ".join(without_colour(about[:1000]).split())
            names = ", ".join(member.name for member in (entry, *alike))
            verdict = f" ({verdict_in_words(entry):.{_LONGEST_LINE}})" if name in ("ready", "changes_requested") else ""
            lines.append(f"  {names}: {summary:.{_LONGEST_LINE}}{verdict}")
        if count > len(entries):
            lines.append(f"  and {count - len(entries)} more")
    for schedule in brief.failed_schedules[:_MOST_IN_A_SECTION]:
        lines.append(f"The schedule {schedule.name} started nothing")
    lines += map(forge_in_words, brief.failing_forges[:_MOST_IN_A_SECTION])
    lines += skips_in_words(brief.skipped_tasks)
    if lines:
        lines.append(f"Cost: ${brief.cost_usd:.2f}")
    return lines
