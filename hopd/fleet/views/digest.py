"""The morning's one screen: what needs its owner, what failed, what is ready, and what it all cost."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from hopd.api.batches import Assumption, Digest, DigestEntry, SkippedTask
from hopd.api.forges import ForgeView
from hopd.api.receipts import CheckView
from hopd.api.vocabulary import Status
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.base.clock import Clock
from hopd.fleet.billing.budgets import Bill
from hopd.fleet.runs.status import BAD_OUTCOMES
from hopd.fleet.views.models import view_box, view_branch, view_forge, view_schedule, view_skips
from hopd.fleet.views.results import question_of, view_latest_check, view_review
from hopd.store.queries import Store
from hopd.store.queries.base import BoxFilter
from hopd.store.queries.reports import BoxFacts
from hopd.store.records import Usage

_BATCH = 200
_FEW = 5
SECTIONS = {
    "needs_you": "Needs you",
    "failed": "Failed",
    "changes_requested": "Its reviewer asks for changes",
    "ready": "Ready",
    "unchanged": "Changed nothing",
    "working": "Still at work",
    "stopped": "Stopped",
}
_OUTCOMES = {
    "failed": [Status.FAILED, Status.TIMED_OUT, Status.RATE_LIMITED],
    "stopped": [Status.CANCELLED],
    "changes_requested": [Status.DONE],
    "ready": [Status.DONE],
    "unchanged": [Status.DONE],
}
"""The sections that an archived box can be in, each with the outcomes that it takes."""
_WHAT_VARIES = re.compile(r"\b\d+(\.\d+)? ?m?s\b|\b0x[0-9a-f]+|\b[0-9a-f]{12,}\b|/tmp/[^\s/]+(/pytest-\d+)?")
"""Matches what differs between two runs of the same failure: a duration, an address, an id or a temporary folder."""


class Brief(Digest):
    """A digest whose sections are cut short, for a page or a notice."""

    others: list[DigestEntry] = []
    """The boxes that have a disk, and are in no other section."""
    counts: dict[str, int] = {}
    """How many entries each section had before it was cut."""


@dataclass
class Digests(Operations):
    _store: Store
    _clock: Clock

    @operation(Action.READ)
    async def brief(
        self,
        who: Principal,
        period: float,
        limit: int,
        labels: Mapping[str, str] | None = None,
        *,
        whole: Collection[str] = (),
        limit_of_failures: int = 0,
    ) -> Brief:
        """Returns the newest `limit` entries of each section. Its cost does not grow with the archive.

        The sections named in `whole` lose no box that has a disk or is at work. A higher `limit_of_failures` is for a
        caller that shows many failures as one.
        """
        brief = Brief(since=self._clock() - period)
        visible = who.boxes.with_labels(labels or {})
        sections = {name: getattr(brief, name) for name in (*SECTIONS, "others")}
        limits = dict.fromkeys(sections, limit) | {"failed": max(limit, limit_of_failures)}
        async with self._store.transaction(write=False):
            await self._add_unsettled(visible, brief)
            brief.counts = {name: len(entries) for name, entries in sections.items()}
            await self._add_settled(visible, brief, limits)
        for name, entries in sections.items():
            entries.sort(key=lambda entry: -entry.created_at)
            if name not in whole:
                del entries[limits[name] :]
        await self._add_the_accounts_news(who, brief)
        return brief

    async def _add_unsettled(self, visible: BoxFilter, brief: Brief) -> None:
        """Adds the boxes whose status can still change. They are few, so each is read in full."""
        reports = self._store.reports
        usages: list[Usage] = []
        for facts in await reports.facts(await reports.unsettled_ids(visible)):
            entry = _entry(facts, self._clock())
            section = _section(brief, facts, entry)
            is_current = section is brief.needs_you or facts.busy or _ended_at(facts) >= brief.since
            if section is not None and is_current:
                section.append(entry)
                usages += facts.usages
            else:
                brief.others.append(entry)
        bill = Bill.of(usages)
        brief.cost_usd = bill.known_cost
        brief.unpriced_models = bill.unpriced

    async def _add_settled(self, visible: BoxFilter, brief: Brief, limits: dict[str, int]) -> None:
        """Adds the newest of the archived boxes. The database counts the rest, and sums their cost."""
        reports = self._store.reports
        for name, outcomes in _OUTCOMES.items():
            kind = {"changed_nothing": name == "unchanged", "needs_changes": name == "changes_requested"}
            settled = await reports.settled_since(visible, brief.since, [*outcomes], limits[name], **kind)
            getattr(brief, name).extend(
                _entry(facts, self._clock()) for facts in await reports.facts(settled.latest_ids)
            )
            brief.counts[name] += settled.count
            brief.cost_usd += settled.cost_usd

    async def _add_the_accounts_news(self, who: Principal, digest: Digest) -> None:
        """Adds the schedules and the forges that are failing, and the tasks that schedules have skipped."""
        forges = await self._store.forges.of(who.user_id) if who.may(Action.ACCOUNT) else []
        digest.failing_forges = [view_forge(one) for one in forges if one.last_failure and not one.last_failure.is_over]
        schedules = await self._store.schedules.of(who.user_id) if who.may(Action.ACCOUNT) else []
        digest.failed_schedules = [view_schedule(schedule) for schedule in schedules if schedule.failure]
        digest.skipped_tasks = [skip for schedule in schedules for skip in view_skips(schedule, digest.since)]

    @operation(Action.READ)
    async def digest(self, who: Principal, period: float, labels: Mapping[str, str]) -> Digest:
        """Returns the whole digest. Work that is under way or waits for its owner is in it however old it is."""
        digest = Digest(since=self._clock() - period)
        recent = set(await self._store.reports.ids_at_work_since(who.boxes, digest.since))
        ids = [box_id for box_id in await self._store.boxes.ids(who.boxes.with_labels(labels)) if box_id in recent]
        usages: list[Usage] = []
        for start in range(0, len(ids), _BATCH):
            for facts in await self._store.reports.facts(ids[start : start + _BATCH]):
                entry = _entry(facts, self._clock())
                section = _section(digest, facts, entry)
                if section is not None:
                    section.append(entry)
                    usages += facts.usages
        if not labels:
            await self._add_the_accounts_news(who, digest)
        bill = Bill.of(usages)
        digest.cost_usd = round(bill.known_cost, 8)
        digest.unpriced_models = bill.unpriced
        return digest


def _section(digest: Digest, facts: BoxFacts, entry: DigestEntry) -> list[DigestEntry] | None:
    """Returns the digest's list that the entry belongs in. A box that has had no work belongs in none."""
    if entry.status is Status.NEEDS_YOU or (entry.status is Status.RATE_LIMITED and not facts.busy):
        return digest.needs_you
    if facts.busy:
        return digest.working
    if entry.status is Status.CANCELLED:
        return digest.stopped
    if entry.status is not Status.DONE:
        return digest.failed if entry.status in BAD_OUTCOMES else None
    if facts.errand and facts.errand.needs_changes:
        return digest.changes_requested
    return digest.unchanged if facts.errand and facts.errand.changed_nothing else digest.ready


def with_the_same_reason(entries: list[DigestEntry]) -> list[list[DigestEntry]]:
    """Groups the tasks that have failed in the same way, and of which the digest has nothing else to say."""
    groups: dict[tuple[object, ...], list[DigestEntry]] = {}
    for entry in entries:
        own_branch = re.compile(rf"\bhopd/{re.escape(entry.name)}\b")
        further = [line for line in entry.failure_lines if line not in entry.message]
        reasons = [_WHAT_VARIES.sub("", own_branch.sub("", text)) for text in (entry.message, *further)]
        assumed = [(ask.question, ask.assumed) for ask in entry.assumed]
        pull_request = entry.pull_request and entry.pull_request.url
        key = (entry.status, entry.base_fails, pull_request, *reasons, *entry.notices, *assumed)
        groups.setdefault(key, []).append(entry)
    return list(groups.values())


def verdict_in_words(entry: DigestEntry) -> str:
    """Says how the work of a ready task was checked."""
    verdict = "not checked" if entry.check == "not checked" else f"its check {entry.check}"
    commit = f", at {entry.commit[:12]}" if entry.commit else ""
    changed = f"; it changed {', '.join(entry.check_files)}" if entry.check_files else ""
    review = f"; {entry.review.in_words()}" if entry.review else ""
    return f"{verdict}{commit}{changed}{review}"


def forge_in_words(forge: ForgeView) -> str:
    return f"The forge {forge.host} is failing: {forge.last_failure.message if forge.last_failure else ''}"


def skips_in_words(skips: list[SkippedTask]) -> list[str]:
    """Returns a sentence for each of the first few skips, and one that counts the rest."""
    lines = [
        f"The schedule {skip.schedule} skipped {' '.join(skip.key.split()):.60}, since {skip.box} was still at work"
        for skip in skips[:_FEW]
    ]
    if len(skips) > _FEW:
        lines.append(f"Schedules skipped {len(skips) - _FEW} more")
    return lines


def _ended_at(facts: BoxFacts) -> float:
    endings = [run.ended_at for run in facts.runs]
    if facts.errand:
        endings.append(facts.errand.ended_at)
    return max((moment for moment in endings if moment), default=0)


def _entry(facts: BoxFacts, now: float) -> DigestEntry:
    view = view_box(facts)
    branch = view_branch(facts)
    check = view_latest_check(facts)
    save = facts.save
    run_ids = {run.id for run in facts.runs}
    lapsed = [ask for ask in facts.lapsed if facts.delegation or ask.run_id in run_ids]
    return DigestEntry(
        **dict(view),
        **{name: branch[name] for name in ("branch", "repository", "pushed", "pushed_branch")},
        batch=facts.delegation.task.batch_id if facts.delegation else None,
        ask=facts.ask.id if facts.ask else None,
        asks_for_approval=bool(facts.ask and facts.ask.is_about_a_plan),
        files=save.file_count if save and not save.has_failed else None,
        outputs=[output.path for output in save.outputs[:_FEW]] if save else [],
        check_output=_output_of_a_failed_check(facts),
        failure_lines=_failure_lines(facts) if view.status in _OUTCOMES["failed"] else [],
        seconds=facts.seconds_of_work(now),
        base_fails=bool(check and check.base_fails),
        check=_verdict(check) if view.status is Status.DONE else None,
        review=view_review(facts) if view.status is Status.DONE and not (save and save.changed_nothing) else None,
        check_files=check.changed_files[:_FEW] if check else [],
        commit=branch["head_commit"],
        notices=_notices(facts, check),
        question=question_of(facts),
        assumed=[Assumption(question=ask.question, assumed=ask.assumed or "") for ask in lapsed[-_FEW:]],
    )


def _verdict(check: CheckView | None) -> Literal["passed", "passed in place", "not checked"]:
    if check is None or not check.passed:
        return "not checked"
    return "passed in place" if check.in_place else "passed"


def _output_of_a_failed_check(facts: BoxFacts) -> str | None:
    """The set-up that runs again in the check's machine counts as part of the check."""
    work = facts.latest("delegated")
    check = next((run for run in reversed(facts.runs) if run.role in ("refresh", "check")), None)
    if work and check and check.number > work.number and check.outcome in BAD_OUTCOMES:
        return check.result
    return None


def _failure_lines(facts: BoxFacts) -> list[str]:
    """Returns those of the latest attempt's last run, not counting a trial of the base."""
    attempt = facts.errand.attempt if facts.errand else None
    runs = [run for run in facts.runs if run.attempt == attempt and run.role != "base"]
    runs = [run for run in runs if not (run.role == "prepare" and run.outcome is Status.DONE)]
    return runs[-1].failure_lines if runs else []


def _notices(facts: BoxFacts, check: CheckView | None) -> list[str]:
    notices = list(check.notices) if check else []
    files = facts.save.files if facts.save else None
    left_out = [file["path"] for file in files or () if file["change"] == "left out"]
    if left_out:
        notices.append(f"it changed {', '.join(left_out[:_FEW])}, which was there untracked and is not in the branch")
    combination = facts.errand.combination if facts.errand else None
    notices += [
        f"left out: {part.name}, which {part.left_out}"
        for part in (combination.parts if combination else ())
        if part.left_out
    ]
    if facts.pull and facts.pull.box_id == facts.box.id and facts.pull.state == "open":
        notices += facts.pull.shown_notices
    return notices
