"""The morning's one screen: what needs its owner, what failed, what is ready, and what it all cost."""

from collections.abc import Mapping
from dataclasses import dataclass

from pydantic import BaseModel

from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.base.clock import Clock
from hopd.fleet.billing.budgets import Bill
from hopd.fleet.views.models import BoxView, Moment, ScheduleView, view_box, view_branch, view_schedule
from hopd.fleet.work.status import BAD_OUTCOMES
from hopd.store.queries import Store
from hopd.store.queries.reports import BoxFacts
from hopd.store.records import Status

_BATCH = 200


class DigestEntry(BoxView):
    ask: str | None
    """The id of its oldest open question."""
    files: int | None
    check_output: str | None
    """The end of a failed check's."""
    branch: str | None
    repository: str | None
    pushed: bool


class Digest(BaseModel):
    since: Moment
    needs_you: list[DigestEntry] = []
    failed: list[DigestEntry] = []
    ready: list[DigestEntry] = []
    working: list[DigestEntry] = []
    failed_schedules: list[ScheduleView] = []
    cost_usd: float = 0
    """Of the boxes listed, without the share of `unpriced_models`."""
    unpriced_models: list[str] = []


@dataclass
class Digests(Operations):
    _store: Store
    _clock: Clock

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
        if who.may(Action.ACCOUNT) and not labels:
            found.failed_schedules = [
                view_schedule(it) for it in await self._store.schedules.of(who.user_id) if it.failure
            ]
        bill = Bill.of(usages)
        found.cost_usd, found.unpriced_models = round(bill.known_cost, 8), bill.unpriced
        return found


def _section(digest: Digest, facts: BoxFacts, entry: DigestEntry) -> list[DigestEntry] | None:
    if entry.status is Status.NEEDS_YOU or (entry.status is Status.RATE_LIMITED and not facts.busy):
        return digest.needs_you
    if facts.busy:
        return digest.working
    return digest.failed if entry.status in BAD_OUTCOMES else digest.ready if entry.status is Status.DONE else None


def _entry(facts: BoxFacts) -> DigestEntry:
    it, check, run = facts.delegation, facts.latest("check"), facts.latest("delegated")
    has_failed = check and run and check.number > run.number and check.outcome in BAD_OUTCOMES
    branch = view_branch(facts)
    return DigestEntry(
        **dict(view_box(facts)),
        **{name: branch[name] for name in ("branch", "repository", "pushed")},
        ask=facts.ask and facts.ask.id,
        files=len(it.files) if it and it.files is not None else None,
        check_output=check.result if check and has_failed else None,
    )
