"""The morning's one screen: what needs its owner, what failed, what is ready, and what it all cost."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.base.clock import Clock, Moment
from hopd.fleet.billing.budgets import Bill
from hopd.fleet.runs.status import BAD_OUTCOMES
from hopd.fleet.views.models import (
    BoxView,
    ScheduleView,
    view_box,
    view_branch,
    view_schedule,
)
from hopd.fleet.views.results import Assumption, question_of, view_latest_check
from hopd.store.queries import Store
from hopd.store.queries.reports import BoxFacts
from hopd.store.records import Status

_BATCH = 200
_FEW = 5
SECTIONS = {
    "needs_you": "Needs you",
    "failed": "Failed",
    "ready": "Ready",
    "unchanged": "Changed nothing",
    "working": "Still at work",
}


class DigestEntry(BoxView):
    ask: str | None
    """The id of its oldest open question."""
    files: int | None
    outputs: list[str]
    """The paths of the first few."""
    check_output: str | None
    """The end of a failed check's."""
    base_fails: bool
    """That check fails without the work too."""
    check: Literal["passed", "passed in place", "not checked"] | None
    """None unless it is done."""
    check_files: list[str]
    """The first few tests, and files that define the check, that it has changed."""
    commit: str | None
    """The one that a fetch gives, and that the check ran on."""
    question: str | None
    """The one with which the agent's last message ends."""
    assumed: list[Assumption]
    notices: list[str]
    """What to know of its check, or of its branch."""
    branch: str | None
    repository: str | None
    pushed: bool
    batch: str | None


class Digest(BaseModel):
    since: Moment
    needs_you: list[DigestEntry] = []
    failed: list[DigestEntry] = []
    ready: list[DigestEntry] = []
    unchanged: list[DigestEntry] = []
    working: list[DigestEntry] = []
    failed_schedules: list[ScheduleView] = []
    cost_usd: float = 0
    """Of the boxes listed, without the share of `unpriced_models`."""
    unpriced_models: list[str] = []


class Brief(Digest):
    others: list[DigestEntry] = []
    """The boxes that have a disk, and are in no other section."""
    counts: dict[str, int] = {}
    """Of each section, whole."""


@dataclass
class Digests(Operations):
    _store: Store
    _clock: Clock

    @operation(Action.READ)
    async def brief(self, who: Principal, period: float, limit: int) -> Brief:
        """The digest with at most `limit` in each section, newest first. Its cost does not grow with the archive."""
        reports, found, usages = self._store.reports, Brief(since=(since := self._clock() - period)), []
        sections = {name: getattr(found, name) for name in (*SECTIONS, "others")}
        async with self._store.transaction(write=False):
            for facts in await reports.facts(await reports.unsettled_ids(who.boxes)):
                section = _section(found, facts, entry := _entry(facts))
                if section is None or not (section is found.needs_you or facts.busy or _ended_at(facts) >= since):
                    found.others.append(entry)
                else:
                    section.append(entry)
                    usages += facts.usages
            found.counts = {name: len(entries) for name, entries in sections.items()}
            found.cost_usd, found.unpriced_models = (bill := Bill.of(usages)).known_cost, bill.unpriced
            for name, outcomes in (("failed", BAD_OUTCOMES), ("ready", [Status.DONE]), ("unchanged", [Status.DONE])):
                is_empty = name == "unchanged"
                settled = await reports.settled_since(who.boxes, since, [*outcomes], limit, changed_nothing=is_empty)
                sections[name] += map(_entry, await reports.facts(settled.latest_ids))
                found.counts[name] += settled.count
                found.cost_usd += settled.cost_usd
        for entries in sections.values():
            entries[:] = sorted(entries, key=lambda it: -it.created_at)[:limit]
        found.failed_schedules = await self._failed_schedules(who)
        return found

    async def _failed_schedules(self, who: Principal) -> list[ScheduleView]:
        found = await self._store.schedules.of(who.user_id) if who.may(Action.ACCOUNT) else []
        return [view_schedule(it) for it in found if it.failure]

    @operation(Action.READ)
    async def digest(self, who: Principal, period: float, labels: Mapping[str, str]) -> Digest:
        """What is under way or waits for the owner is there however old it is."""
        found, usages = Digest(since=(since := self._clock() - period)), []
        recent = set(await self._store.reports.ids_at_work_since(who.boxes, since))
        ids = [it for it in await self._store.boxes.ids(who.boxes.with_labels(labels)) if it in recent]
        for start in range(0, len(ids), _BATCH):
            for facts in await self._store.reports.facts(ids[start : start + _BATCH]):
                if (section := _section(found, facts, entry := _entry(facts))) is not None:
                    section.append(entry)
                    usages += facts.usages
        found.failed_schedules = [] if labels else await self._failed_schedules(who)
        bill = Bill.of(usages)
        found.cost_usd, found.unpriced_models = round(bill.known_cost, 8), bill.unpriced
        return found


def _section(digest: Digest, facts: BoxFacts, entry: DigestEntry) -> list[DigestEntry] | None:
    if entry.status is Status.NEEDS_YOU or (entry.status is Status.RATE_LIMITED and not facts.busy):
        return digest.needs_you
    if facts.busy:
        return digest.working
    if entry.status is not Status.DONE:
        return digest.failed if entry.status in BAD_OUTCOMES else None
    return digest.unchanged if facts.errand and facts.errand.changed_nothing else digest.ready


def verdict_in_words(entry: DigestEntry) -> str:
    """For one that is ready."""
    verdict = "not checked" if entry.check == "not checked" else f"its check {entry.check}"
    commit = f", at {entry.commit[:12]}" if entry.commit else ""
    changed = f"; it changed {', '.join(entry.check_files)}" if entry.check_files else ""
    return f"{verdict}{commit}{changed}"


def _ended_at(facts: BoxFacts) -> float:
    return max((it.ended_at or 0 for it in (facts.errand, *facts.runs) if it), default=0)


def _entry(facts: BoxFacts) -> DigestEntry:
    save, run, view, branch = facts.save, facts.latest("delegated"), view_box(facts), view_branch(facts)
    judged = next((it for it in reversed(facts.runs) if it.role in ("refresh", "check")), None)
    has_failed = judged and run and judged.number > run.number and judged.outcome in BAD_OUTCOMES
    check = view_latest_check(facts)
    verdict = ("passed in place" if check.in_place else "passed") if check and check.passed else "not checked"
    changed = [it["path"] for it in save.files or () if it["change"] == "left out"][:_FEW] if save else []
    left_out = [f"it changed {', '.join(changed)}, which was there untracked and is not in the branch"] * bool(changed)
    lapsed = [ask for ask in facts.lapsed if facts.delegation or ask.run_id in [it.id for it in facts.runs]]
    return DigestEntry(
        **dict(view),
        **{name: branch[name] for name in ("branch", "repository", "pushed")},
        batch=facts.delegation and facts.delegation.task.batch_id,
        ask=facts.ask and facts.ask.id,
        files=save.file_count if save and not save.has_failed else None,
        outputs=[output.path for output in save.outputs[:_FEW]] if save else [],
        check_output=judged.result if judged and has_failed else None,
        base_fails=bool(check and check.base_fails),
        check=verdict if view.status is Status.DONE else None,
        check_files=check.changed_files[:_FEW] if check else [],
        commit=branch["head_commit"],
        notices=[*(check.notices if check else ()), *left_out],
        question=question_of(facts),
        assumed=[Assumption(question=ask.question, assumed=ask.assumed or "") for ask in lapsed[-_FEW:]],
    )
