"""Takes a task's errand from the queue to its end. Each phase is stored, and can be done again after a crash.

`phases.py` decides what comes next, and this module carries that out.
"""

import random
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import anyio

from hopd.api.vocabulary import AttemptKind, State, Status
from hopd.core.concurrency import task_group
from hopd.core.errors import HopdError, UnavailableError
from hopd.fleet.accounts.typed_text import TypedText
from hopd.fleet.base.clock import LONGEST_WAIT, Clock
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.base.progress import ignore_progress
from hopd.fleet.base.turns import Slots
from hopd.fleet.boxes.activity import Activities
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.errands.bringing_in import BringingIn
from hopd.fleet.errands.checking import Checking
from hopd.fleet.errands.clean_machines import CleanMachines
from hopd.fleet.errands.combining import Combining
from hopd.fleet.errands.errand import ErrandOverError, ErrandUnderWay, is_in_use
from hopd.fleet.errands.feedback import note_for_a_follow_up, prompt_for_a_fix
from hopd.fleet.errands.phases import changed_nothing, keep_or_archive, next_phase, outcome_of, tries_again
from hopd.fleet.errands.preparation import Preparation
from hopd.fleet.errands.prompts import asking_for_approval, how_it_is_judged
from hopd.fleet.errands.proposing import Proposing
from hopd.fleet.errands.publishing import Publishing
from hopd.fleet.errands.reviewing import Reviewing
from hopd.fleet.errands.saving import Saving, keep_for
from hopd.fleet.errands.starts import Starts
from hopd.fleet.inbox.asks import Asks, Question
from hopd.fleet.inbox.notifications import Notifier
from hopd.fleet.machines.capacity import Capacity
from hopd.fleet.machines.deadlines import Step
from hopd.fleet.machines.manager import Machines
from hopd.fleet.machines.write_out import write_out
from hopd.fleet.runs.launch import CONTINUE_PROMPT, RunRequest
from hopd.fleet.runs.status import join_messages
from hopd.fleet.runs.transcripts import Transcripts
from hopd.fleet.runs.workdir import Workdirs
from hopd.fleet.saves.kept_disks import KeptDisks
from hopd.store.queries import Store
from hopd.store.records import Box
from hopd.store.task_records import Attempt, Delegation, LeftoverKind, Phase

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
    _reviewing: Reviewing
    _publishing: Publishing
    _proposing: Proposing
    _bringing_in: BringingIn
    _combining: Combining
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
    _boot_slots: Slots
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
        if errand.record.phase is not Phase.FINISHED or errand.record.reviewer:
            # The box has been removed, perhaps while a machine was being made. Or a review has failed.
            await self._clean.discard_for(self._box, errand.record.number)

    async def _try_step(self) -> HopdError | None:
        """Does the work of the present phase. Returns the error if that fails."""
        try:
            await self._do_step()
        except ErrandOverError:
            raise
        except HopdError as error:
            await self._errand.refresh()
            if self._capacity.closed:
                await anyio.sleep_forever()  # The next daemon does this step again.
            return error
        return None

    async def _do_step(self) -> None:
        errand = self._errand
        if errand.record.phase in (Phase.REOPENING, Phase.PARKED, Phase.INSPECTING, Phase.CLOSING):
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
            case Phase.IN_REVIEW:
                await self._reviewing.review(errand)
            case Phase.PUBLISHING:
                await self._publishing.publish(errand)
            case Phase.INSPECTING:
                await self._saving.inspect(errand)
            case Phase.CLOSING:
                await self._lifecycle.with_lock(self._box, self._archive_or_keep)

    async def _record_failure(self, error: HopdError) -> None:
        match self._errand.record.phase:
            case Phase.SAVING:
                await self._saving.record_failure(self._errand, error)
            case Phase.IN_REVIEW:
                await self._reviewing.record_failure(self._errand, error)
            case Phase.INSPECTING:
                await keep_for(self._errand, error.message)
            case _:
                await self._errand.update(failure=error.message)

    async def _advance(self) -> None:
        """Stores the next phase, and any new attempt or outcome that comes with it. Call it in a transaction."""
        errand = self._errand
        done = errand.record.phase
        if done is Phase.PREPARING and self._is_prepared:
            # This is stored together with the next phase, so that no restore is repeated once visitors may enter.
            await errand.update(rebuilding=False)
        following = next_phase(errand.facts)
        if following is Phase.FINISHED and errand.record.reviewer:
            await self._end_the_review()
        elif following is Phase.FINISHED:
            await self._record_outcome()
        elif done is Phase.PARKED and following is Phase.RUNNING:
            await self._begin_attempt(self._attempt_after_the_limit(), following)
        elif done is Phase.INSPECTING and following is Phase.REOPENING and errand.facts.is_combining:
            attempt = errand.history.next_attempt(AttemptKind.COMBINE, errand.attempt.number, self._clock(), prompt="")
            await self._begin_attempt(attempt, following)
        elif done is Phase.INSPECTING and following is Phase.REOPENING:
            attempt = self._attempt_at_a_fix() if tries_again(errand.facts) else await self._attempt_for_the_messages()
            await self._begin_attempt(attempt, following)
        elif following is Phase.PARKED:
            resume_at = await self._time_to_resume()
            await errand.update(phase=following, resume_at=resume_at)
        else:
            await errand.update(phase=following)
        if following is Phase.SAVING:
            await self._mark_present_visitors()

    async def _mark_present_visitors(self) -> None:
        """Marks the box as visited if someone is in it now. `BoxLifecycle.visit` marks it for those who come later."""
        session = await self._store.sessions.active(self._box.id)
        has_a_turn = session and await self._store.sessions.count_pending(session.id)
        if has_a_turn or self._activity[self._box.id].under_way["client"]:
            await self._store.delegations.mark_visited(self._box.id)

    async def _begin_attempt(self, attempt: Attempt, phase: Phase) -> None:
        """Records how the present attempt ended, and goes on with the given one."""
        outcome, reason = outcome_of(self._errand.facts)
        await self._store.delegations.end_attempt(self._errand.attempt, outcome, reason, self._clock())
        await self._errand.go_on_with(attempt, phase)

    def _attempt_after_the_limit(self) -> Attempt:
        """Returns the attempt that goes on after a usage limit. With no conversation yet, it repeats the prompt."""
        last = self._errand.attempt
        work = self._errand.facts.work
        if work and work.conversation:
            prompt, sealed = CONTINUE_PROMPT, None
        else:
            prompt, sealed = last.prompt, last.sealed_prompt
        fields = {"prompt": prompt, "sealed_prompt": sealed, "retries_used": last.retries_used}
        return self._errand.history.next_attempt(AttemptKind.RESUME, last.number, self._clock(), **fields)

    def _attempt_at_a_fix(self) -> Attempt:
        """Returns the attempt that hands the agent a review's findings, or the end of a failed check's output."""
        last = self._errand.attempt
        prompt, sealed = self._typed.store(self._box, prompt_for_a_fix(self._errand, self._transcripts))
        fields = {"prompt": prompt, "sealed_prompt": sealed, "retries_used": last.retries_used + 1}
        return self._errand.history.next_attempt(AttemptKind.FIX, last.number, self._clock(), **fields)

    async def _attempt_for_the_messages(self) -> Attempt:
        """Returns the follow-up for messages that came too late for the run. Their texts become its prompt."""
        errand = self._errand
        text = "\n\n".join(errand.exact(message.text, message.sealed_text or None) for message in errand.messages)
        await self._store.messages.hand_over_texts([message.id for message in errand.messages])
        prompt, sealed = self._typed.store(self._box, text)
        fields = {"prompt": prompt, "sealed_prompt": sealed}
        return errand.history.next_attempt(AttemptKind.FOLLOW_UP, errand.attempt.number, self._clock(), **fields)

    async def _create_box(self) -> None:
        async def create(box: Box) -> None:
            if box.state is State.QUEUED:
                await self._machines.create_folder(box, self._source)
                await self._machines.start(box)

        async def create_in_turn() -> None:
            async with self._boot_slots.one_for(self._box.user_id):
                await self._errand.refresh()
                if not self._errand.record.is_abandoned:
                    await self._lifecycle.with_lock(self._box, create)

        if self._errand.task.plan.has_a_pull_request and not self._errand.record.is_abandoned:
            await self._proposing.before_the_start(self._errand)
        await self._errand.when_there_is_room(create_in_turn)

    async def _reopen(self) -> None:
        """Readies a box that still has its disk for another attempt, or for a push.

        A fix goes on from the files as the agent left them, and `merge` checks out what it needs. Anything else builds
        on the saved branch.
        """
        errand = self._errand
        if not errand.record.is_abandoned and (errand.record.only_pushes or not errand.facts.is_combining):
            await errand.resume()
            await self._lifecycle.with_lock(self._box, self._keep_unsaved_work)
            adopt = errand.record.only_pushes or errand.attempt.kind is not AttemptKind.FIX
            await self._workdirs.reopen(self._box, errand.attempt.options.cwd, adopt=adopt)

    async def _keep_unsaved_work(self, box: Box) -> None:
        """Keeps the disk as a snapshot if it holds work of the last attempt that no save does.

        The next attempt could destroy that work, for example by dropping a stash.
        """
        record = self._errand.record
        parent = self._errand.attempt.parent
        is_at_risk = any(leftover.kind is not LeftoverKind.LFS for leftover in record.unsaved)
        if not parent or not is_at_risk or record.only_pushes:
            return
        if not await self._kept_disks.has(box, parent):
            await self._kept_disks.keep_locked(box, parent, ignore_progress, has_unsaved_work=True)

    async def _run_task(self) -> None:
        errand = self._errand
        attempt = errand.attempt
        earlier = errand.history.conversation_at(attempt.number)
        about_their_commits = await self._bringing_in.catch_up(errand)
        about_its_last_result = note_for_a_follow_up(errand, self._transcripts)
        prompt = errand.exact(attempt.prompt, attempt.sealed_prompt)
        # A later attempt begins from the seed too, if the one that was to do so never got its conversation.
        seed = None if earlier else errand.history.attempts[errand.history.lineage(attempt.number)[-1] - 1].seed
        resumed = earlier or seed
        request = RunRequest(
            "",
            "\n\n".join(
                filter(None, [prompt, about_its_last_result, about_their_commits, seed.notice if seed else ""])
            ),
            attempt.options,
            agent=errand.task.agent,
            role="delegated",
            conversation=resumed.conversation if resumed else None,
            only_plans=attempt.is_planning,
            notes_steps=not errand.facts.works_in_a_shared_folder,
            timeout=attempt.timeout,
            shown=attempt.prompt,
            notices=[notice for notice in (attempt.notice, errand.record.notice) if notice],
            how_it_is_judged=how_it_is_judged(errand.facts),
        )
        if errand.facts.is_combining:
            request = await self._combining.arrange(errand, request)
        await errand.run(request)

    async def _time_to_resume(self) -> float:
        """Returns when a task that waits out its usage limit is to go on.

        That is when the limit is reset, or else after a pause that doubles with each attempt. Boxes return some seconds
        apart, not all at once.
        """
        work = self._errand.facts.work
        now = self._clock()
        resets_at = work.resets_at if work else None
        if resets_at and resets_at > now:
            due = resets_at
        else:
            first_pause = 5 if resets_at else 60
            doublings = min(self._errand.attempt.number - 1, 10)
            due = now + min(_LONGEST_PARKING, first_pause * 2**doublings)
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
            time_left = (errand.record.resume_at or 0) - self._clock()
            if time_left <= 0 or errand.record.is_abandoned:
                return
            with anyio.move_on_after(min(time_left, LONGEST_WAIT)):
                await changed.wait()

    async def _save(self) -> None:
        """Saves the attempt's work, and meanwhile makes the machine for its check."""
        errand = self._errand
        facts = errand.facts
        async with task_group() as group:
            may_be_checked = facts.succeeded("delegated") and not facts.resolves_a_conflict
            if facts.has_a_clean_check and may_be_checked and not errand.record.only_pushes:
                group.start_soon(self._clean.make_ahead, errand)
            try:
                await self._saving.save(errand)
                return
            except HopdError as error:
                # Raising the error inside the group would cancel the making of that machine half way.
                failure = error
        raise failure

    async def _archive_or_keep(self, box: Box) -> None:
        in_use = await is_in_use(self._store, self._activity, box)
        # The records are read second, so that they show any visitor who had come and gone by then.
        await self._errand.refresh()
        facts = self._errand.facts
        if box.state not in (State.QUEUED, State.ARCHIVED):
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

    async def _end_the_review(self) -> None:
        """Finishes an errand that was only a review, which leaves the task's outcome as it was."""
        errand = self._errand
        record = errand.record
        delegation = Delegation(errand.task, record, errand.attempt, errand.facts.save)
        await errand.update(**delegation.as_a_review_ends(self._clock()))
        review = errand.attempt.review
        if review and not record.cancelled:
            if record.outcome is Status.DONE and review.commit == record.pushed_commit:
                await self._proposing.owe_a_comment(errand)
            await self._notifier.notify(self._box, record.outcome or Status.DONE, review.in_words())

    async def _record_outcome(self) -> None:
        """Finishes the errand, and tells the owner how it went, or puts the agent's closing question to them."""
        errand = self._errand
        work = errand.facts.work
        now = self._clock()
        outcome, reason = outcome_of(errand.facts)
        if outcome is Status.DONE and errand.facts.is_partly_combined:
            outcome, reason = Status.FAILED, f"not all the branches were combined; retry {self._box.name} starts again"
        # A later push is no part of how the attempt itself went.
        pushes_an_ended_attempt = errand.record.only_pushes and errand.attempt.outcome is not None
        if not pushes_an_ended_attempt:
            await self._store.delegations.end_attempt(errand.attempt, outcome, reason, now)
        why_kept = f"the box was kept, because {self._kept_because}" if self._kept_because else None
        reason = join_messages(reason, work.last_message if work else None, why_kept)
        is_empty = outcome is Status.DONE and changed_nothing(errand.facts)
        await errand.update(
            phase=Phase.FINISHED,
            outcome=outcome,
            changed_nothing=is_empty,
            needs_changes=outcome is Status.DONE and errand.attempt.needs_changes,
            reason=reason,
            ended_at=now,
        )
        if errand.record.is_abandoned:
            await self._store.messages.hold_all(self._box.id)
        if errand.facts.has_a_plan_to_approve and work:
            text = asking_for_approval(self._box.name, work.result or "")
            await self._asks.pose(self._box, Question(text, "text", ["yes", "no"], is_closing=True))
            return
        if errand.record.shares_a_failure or (errand.task.plan.only_prepares and outcome is Status.DONE):
            return
        question = errand.facts.question if is_empty else None
        if question:
            await self._asks.pose(self._box, Question(question, "text", [], is_closing=True))
            return
        result = work.result if work else None
        text = reason or result or ""
        if is_empty:
            text = f"{text[:1000]}\nThe task changed nothing."
        if errand.attempt.review:
            text = f"{errand.attempt.review.in_words()}\n{text}"
        if errand.record.is_proposed and (pull := await self._store.pulls.get(errand.record.pull_id)):
            text = f"{pull.url}\n{text}"
        await self._notifier.notify(self._box, outcome, text)
