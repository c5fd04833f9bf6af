"""Takes a task's errand from the queue to its end. Each phase is stored, and can be done again after a crash.

`phases.py` decides what comes next. This does it.
"""

import random
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import anyio

from hopd.core.concurrency import task_group
from hopd.core.errors import HopdError, UnavailableError
from hopd.fleet.accounts.typed_text import TypedText
from hopd.fleet.base.clock import LONGEST_WAIT, Clock
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.base.progress import ignore_progress
from hopd.fleet.boxes.activity import Activities
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.errands.checking import Checking
from hopd.fleet.errands.clean_machines import CleanMachines
from hopd.fleet.errands.errand import ErrandOverError, ErrandUnderWay, is_in_use
from hopd.fleet.errands.phases import changed_nothing, keep_or_archive, next_phase, outcome_of
from hopd.fleet.errands.preparation import Preparation
from hopd.fleet.errands.prompts import asking_for_a_fix, how_it_is_judged
from hopd.fleet.errands.publishing import Publishing
from hopd.fleet.errands.saving import Saving, keep_for
from hopd.fleet.errands.starts import Starts
from hopd.fleet.inbox.asks import Asks, Question
from hopd.fleet.inbox.notifications import Notifier
from hopd.fleet.machines.capacity import Capacity
from hopd.fleet.machines.deadlines import Step
from hopd.fleet.machines.manager import Machines
from hopd.fleet.machines.write_out import write_out
from hopd.fleet.runs.exact_end import MOST_BYTES, MOST_LINES
from hopd.fleet.runs.launch import CONTINUE_PROMPT, RunRequest
from hopd.fleet.runs.status import join_messages
from hopd.fleet.runs.transcripts import Transcripts
from hopd.fleet.runs.workdir import Workdirs
from hopd.fleet.saves.kept_disks import KeptDisks
from hopd.store.queries import Store
from hopd.store.records import Box, State, Status
from hopd.store.task_records import Attempt, AttemptKind, LeftoverKind, Phase

_LONGEST_PARKING = 3600


@dataclass
class DelegationRunner:
    _store: Store
    _machines: Machines
    _capacity: Capacity
    _lifecycle: BoxLifecycle
    _activity: Activities
    _preparation: Preparation
    _saving: Saving
    _checking: Checking
    _publishing: Publishing
    _clean: CleanMachines
    _starts: Starts
    _kept_disks: KeptDisks
    _workdirs: Workdirs
    _transcripts: Transcripts
    _asks: Asks
    _notifier: Notifier
    _typed: TypedText
    _events: Events
    _clock: Clock
    _boot_slots: anyio.Semaphore
    _errand: ErrandUnderWay
    _source: Path | None
    """The template or snapshot that a queued box is to be a copy of."""

    def __post_init__(self) -> None:
        self._box = self._errand.box
        self._is_prepared = False
        self._kept_because = ""

    async def run(self) -> None:
        errand = self._errand
        with suppress(ErrandOverError):
            while errand.record.phase is not Phase.FINISHED:
                await errand.refresh()
                failure = await self._try_step()
                async with self._store.transaction():
                    await errand.refresh()
                    if failure:
                        await self._record_failure(failure)
                        await errand.refresh()
                    await self._advance()
        if (
            errand.record.phase is not Phase.FINISHED
        ):  # The box has been removed, perhaps while a machine was being made.
            await self._clean.discard_for(self._box, errand.record.number)

    async def _try_step(self) -> HopdError | None:
        try:
            await self._do_step()
        except HopdError as error:
            await self._errand.refresh()
            if self._capacity.closed:
                await anyio.sleep_forever()  # The next daemon does this step again.
            return error
        return None

    async def _do_step(self) -> None:
        errand = self._errand
        if errand.record.phase in (Phase.REOPENING, Phase.PARKED, Phase.REVIEWING, Phase.CLOSING):
            await self._clean.discard_and_return_the_room(self._box)
        match errand.record.phase:
            case Phase.QUEUED:
                await self._create_box()
            case Phase.PREPARING:
                self._is_prepared = await self._preparation.prepare(errand)
            case Phase.REOPENING:
                await self._reopen()
            case Phase.RUNNING:
                await self._run_task()
            case Phase.SAVING:
                await self._save()
            case Phase.PARKED:
                await self._wait_for_limit()
            case Phase.CHECKING:
                await self._checking.check(errand)
            case Phase.PUBLISHING:
                await self._publishing.publish(errand)
            case Phase.REVIEWING:
                await self._saving.review(errand)
            case Phase.CLOSING:
                await self._lifecycle.with_lock(self._box, self._archive_or_keep)

    async def _record_failure(self, error: HopdError) -> None:
        match self._errand.record.phase:
            case Phase.SAVING:
                await self._saving.record_failure(self._errand, error)
            case Phase.REVIEWING:
                await keep_for(self._errand, error.message)
            case _:
                await self._errand.update(failure=error.message)

    async def _advance(self) -> None:
        errand, done = self._errand, self._errand.record.phase
        if done is Phase.PREPARING and self._is_prepared:
            # Only in the same transaction as the next phase, so that no restore is repeated once visitors may enter.
            await errand.update(rebuilding=False)
        following = next_phase(errand.facts)
        if following is Phase.FINISHED:
            await self._record_outcome()
        elif done is Phase.PARKED and following is Phase.RUNNING:
            await self._begin_attempt(self._attempt_after_the_limit(), following)
        elif done is Phase.REVIEWING and following is Phase.REOPENING:
            await self._begin_attempt(self._attempt_at_a_fix(), following)
        elif following is Phase.PARKED:
            await errand.update(phase=following, resume_at=await self._time_to_resume())
        else:
            await errand.update(phase=following)
        if following is Phase.SAVING:
            await self._mark_present_visitors()

    async def _mark_present_visitors(self) -> None:
        """Marks those who are in the box now. `BoxLifecycle.visit` marks those who come later."""
        session = await self._store.sessions.active(self._box.id)
        has_a_turn = session and await self._store.sessions.count_pending(session.id)
        if has_a_turn or self._activity[self._box.id].under_way["client"]:
            await self._store.delegations.mark_visited(self._box.id)

    async def _begin_attempt(self, attempt: Attempt, phase: Phase) -> None:
        outcome, reason = outcome_of(self._errand.facts)
        await self._store.delegations.end_attempt(self._errand.attempt, outcome, reason, self._clock())
        await self._errand.go_on_with(attempt, phase)

    def _attempt_after_the_limit(self) -> Attempt:
        last, work = self._errand.attempt, self._errand.facts.work
        prompt, sealed = (CONTINUE_PROMPT, None) if work and work.conversation else (last.prompt, last.sealed_prompt)
        fields = {"prompt": prompt, "sealed_prompt": sealed, "retries_used": last.retries_used}
        return self._errand.history.next_attempt(AttemptKind.RESUME, last.number, self._clock(), **fields)

    def _attempt_at_a_fix(self) -> Attempt:
        errand, last, failed = self._errand, self._errand.attempt, self._errand.facts.judgement
        assert failed
        command = (
            errand.exact(last.check_command, last.sealed_check) if failed.role == "check" else errand.exact_plan.setup
        )
        masked_output = self._transcripts.tail(self._box, failed, MOST_LINES)[-MOST_BYTES:]
        output = errand.exact(masked_output, failed.sealed_result or None)
        prompt, sealed = self._typed.store(self._box, asking_for_a_fix(errand.facts, failed, command or "", output))
        fields = {"prompt": prompt, "sealed_prompt": sealed, "retries_used": last.retries_used + 1}
        return self._errand.history.next_attempt(AttemptKind.FIX, last.number, self._clock(), **fields)

    async def _create_box(self) -> None:
        async def create(box: Box) -> None:
            if box.state is State.QUEUED:
                await self._machines.create_folder(box, self._source)
                await self._machines.start(box)

        async def create_in_turn() -> None:
            async with self._boot_slots:
                await self._errand.refresh()
                if not self._errand.record.is_abandoned:
                    await self._lifecycle.with_lock(self._box, create)

        await self._errand.when_there_is_room(create_in_turn)

    async def _reopen(self) -> None:
        """A fix goes on from the files as the agent left them. Anything else builds on the saved branch."""
        errand = self._errand
        if not errand.record.is_abandoned:
            await errand.resume()
            await self._lifecycle.with_lock(self._box, self._keep_unsaved_work)
            adopt = errand.record.only_pushes or errand.attempt.kind is not AttemptKind.FIX
            await self._workdirs.reopen(self._box, errand.attempt.options.cwd, adopt=adopt)

    async def _keep_unsaved_work(self, box: Box) -> None:
        """The next attempt could destroy what only this disk holds of the last, as by dropping a stash."""
        record, last = self._errand.record, self._errand.attempt.parent
        is_at_risk = any(leftover.kind is not LeftoverKind.LFS for leftover in record.unsaved)
        if last and is_at_risk and not record.only_pushes and not await self._kept_disks.has(box, last):
            await self._kept_disks.keep_locked(box, last, ignore_progress, has_unsaved_work=True)

    async def _run_task(self) -> None:
        errand, attempt = self._errand, self._errand.attempt
        earlier = errand.history.conversation_at(attempt.number)
        request = RunRequest(
            "",
            errand.exact(attempt.prompt, attempt.sealed_prompt),
            attempt.options,
            agent=errand.task.agent,
            role="delegated",
            conversation=earlier.conversation if earlier else None,
            timeout=attempt.timeout,
            shown=attempt.prompt,
            notices=[notice for notice in (attempt.notice, errand.record.notice) if notice],
            how_it_is_judged=how_it_is_judged(errand.facts),
        )
        await errand.run(request)

    async def _time_to_resume(self) -> float:
        """For a run that is to wait out its usage limit. Boxes return some seconds apart, not all at once."""
        work, now = self._errand.facts.work, self._clock()
        resets_at = work.resets_at if work else None
        pause = (5 if resets_at else 60) * 2 ** min(self._errand.attempt.number - 1, 10)
        due = resets_at if resets_at and resets_at > now else now + min(_LONGEST_PARKING, pause)
        latest = await self._store.delegations.last_to_resume(due, due + _LONGEST_PARKING)
        return (latest or due) + random.uniform(2, 5)

    async def _wait_for_limit(self) -> None:
        errand = self._errand

        async def suspend(box: Box) -> None:
            await errand.refresh()  # A `continue` may have begun the next errand already.
            if not await is_in_use(self._store, self._activity, box):
                await self._lifecycle.suspend_locked(box, "until its usage limit is reset")

        with suppress(UnavailableError):
            await self._lifecycle.with_lock(self._box, suspend)
        while True:
            changed = self._events.watch(Topic.rows("errands", self._box.id), Topic.schedule(self._box.id))
            await errand.refresh()
            if (left := (errand.record.resume_at or 0) - self._clock()) <= 0 or errand.record.is_abandoned:
                return
            with anyio.move_on_after(min(left, LONGEST_WAIT)):
                await changed.wait()

    async def _save(self) -> None:
        """The check's machine is made meanwhile."""
        errand, facts = self._errand, self._errand.facts
        async with task_group() as group:
            if facts.has_a_clean_check and facts.succeeded("delegated") and not errand.record.only_pushes:
                group.start_soon(self._clean.make_ahead, errand)
            try:
                await self._saving.save(errand)
                return
            except HopdError as error:  # Raised in here, it would cancel the making of that machine half way.
                failure = error
        raise failure

    async def _archive_or_keep(self, box: Box) -> None:
        await self._errand.refresh()
        facts = self._errand.facts
        if box.state not in (State.QUEUED, State.ARCHIVED):
            in_use = await is_in_use(self._store, self._activity, box)
            ended_at = facts.work.ended_at if facts.work else None
            was_used_since = bool(ended_at and await self._store.runs.owner_ran_one_after(box.id, ended_at))
            keeps, self._kept_because = keep_or_archive(facts, is_in_use=in_use, was_used_since=was_used_since)
            if keeps:
                with suppress(UnavailableError):
                    if in_use:
                        with self._machines.deadlines.limit(Step.SAVE):
                            await write_out(self._machines.of(box))
                    else:
                        await self._lifecycle.suspend_locked(box, "when its task ended")
                return
        await self._machines.archive(box)
        await self._starts.release_prepared(box)
        await self._asks.withdraw_of_box(box, only_the_daemons=False)

    async def _record_outcome(self) -> None:
        errand, work, now = self._errand, self._errand.facts.work, self._clock()
        outcome, reason = outcome_of(errand.facts)
        if not (errand.record.only_pushes and errand.attempt.outcome):  # A later push is no part of how that went.
            await self._store.delegations.end_attempt(errand.attempt, outcome, reason, now)
        kept = self._kept_because and f"kept, because {self._kept_because}"
        reason = join_messages(reason, work.last_message if work else None, kept)
        is_empty = outcome is Status.DONE and changed_nothing(errand.facts)
        await errand.update(
            phase=Phase.FINISHED, outcome=outcome, changed_nothing=is_empty, reason=reason, ended_at=now
        )
        if is_empty and (question := errand.facts.question):
            await self._asks.pose(self._box, Question(question, "text", [], is_closing=True))
        else:
            words = reason or (work and work.result) or ""
            await self._notifier.notify(
                self._box, outcome, f"{words:.1000}\nIt changed nothing." if is_empty else words
            )
