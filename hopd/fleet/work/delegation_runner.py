"""Takes one delegated task from the queue to the archive. Each phase is stored, and can be done again after a crash."""

import random
import shlex
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anyio

from box_guest import LFS_LEFTOVER
from box_guest.agents import load_adapter
from hopd.errors import HopdError, NotFoundError, UnavailableError
from hopd.fleet.accounts.typed_text import TypedText
from hopd.fleet.base.clock import LONGEST_WAIT, Clock
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.boxes.activity import Activities
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.inbox.asks import Asks
from hopd.fleet.inbox.notifications import Notifier
from hopd.fleet.machines.capacity import Capacity
from hopd.fleet.machines.manager import Machines
from hopd.fleet.work.attempt import Attempt
from hopd.fleet.work.delegation_outcome import outcome_of
from hopd.fleet.work.launch import CONTINUE_PROMPT, RunRequest
from hopd.fleet.work.preparation import Preparation
from hopd.fleet.work.run_monitor import CUT_SHORT
from hopd.fleet.work.status import join_messages
from hopd.fleet.work.transcripts import Transcripts
from hopd.fleet.work.workdir import WorkdirError, Workdirs, folder_command
from hopd.store.queries import Store
from hopd.store.records import Box, Phase, Role, State, Status

_VISITS = {"before": "it was used before its run began", "after": "it was used after its diff was saved"}
_LATER_STEPS: tuple[Role, ...] = ("check", "push", "then")
_CHECK_LINES, _CHECK_CHARACTERS = 300, 20_000
_LONGEST_PARKING = 3600


@dataclass
class DelegationRunner:
    _store: Store
    _machines: Machines
    _capacity: Capacity
    _lifecycle: BoxLifecycle
    _activity: Activities
    _preparation: Preparation
    _workdirs: Workdirs
    _transcripts: Transcripts
    _asks: Asks
    _notifier: Notifier
    _typed: TypedText
    _events: Events
    _clock: Clock
    _boot_slots: anyio.Semaphore
    _attempt: Attempt
    _source: Path | None
    """The template or snapshot that a queued box is to be a copy of."""

    def __post_init__(self) -> None:
        self._box = self._attempt.box
        self._kept_because = ""

    async def run(self) -> None:
        attempt = self._attempt
        steps: dict[Phase, Callable[[], Awaitable[None]]] = {
            Phase.QUEUED: self._create_box,
            Phase.PREPARING: partial(self._preparation.prepare, attempt),
            Phase.REOPENING: self._reopen,
            Phase.RUNNING: self._run_task,
            Phase.SAVING: self._save,
            Phase.PARKED: self._wait_for_limit,
            Phase.CHECKING: self._run_check,
            Phase.PUBLISHING: self._publish,
            Phase.REVIEWING: self._review,
            Phase.CLOSING: partial(self._lifecycle.with_lock, self._box, self._archive_or_keep),
        }
        with suppress(NotFoundError):  # The box has been removed.
            await attempt.update()
            while (phase := attempt.record.phase) is not Phase.FINISHED:
                failure: dict[str, object] = {}
                try:
                    await steps[phase]()
                except HopdError as error:
                    await attempt.update()
                    if self._capacity.closed:
                        await anyio.sleep_forever()  # The next daemon does this step again.
                    failure = {} if phase is Phase.REVIEWING else {"failure": error.message}
                    failure |= {"unsaved": error.message} if phase in (Phase.SAVING, Phase.REVIEWING) else {}
                async with self._store.transaction():
                    await attempt.update(**failure)
                    await self._advance(phase)

    async def _advance(self, done: Phase) -> None:
        attempt, it = self._attempt, self._attempt.record
        match done:
            case Phase.QUEUED:
                await attempt.update(phase=Phase.PREPARING)
            case Phase.PREPARING | Phase.REOPENING:
                await attempt.update(phase=Phase.RUNNING, rebuilding=it.rebuilding and attempt.is_abandoned)
            case Phase.RUNNING:
                await attempt.update(phase=Phase.SAVING)
                session = await self._store.sessions.active(self._box.id)
                has_a_turn = session and await self._store.sessions.count_pending(session.id)
                if has_a_turn or self._activity[self._box.id].under_way["client"]:  # Later ones do this themselves.
                    await self._store.delegations.mark_visited(self._box.id)
            case Phase.SAVING if moment := await self._time_to_resume():
                await attempt.update(phase=Phase.PARKED, resume_at=moment)
            case Phase.SAVING if it.check_command and (not it.push_of or it.checked_in == it.attempt):
                await attempt.update(phase=Phase.CHECKING)
            case Phase.PARKED if not attempt.is_abandoned:
                await self._begin_next_attempt(Phase.RUNNING)
            case Phase.SAVING | Phase.CHECKING if it.plan.push or it.plan.then or it.push_of:
                await attempt.update(phase=Phase.PUBLISHING)
            case Phase.SAVING | Phase.PARKED | Phase.CHECKING | Phase.PUBLISHING:
                await attempt.update(phase=Phase.REVIEWING if any(await self._what_to_review()) else Phase.CLOSING)
            case Phase.REVIEWING if await self._will_retry():
                prompt, sealed = self._typed.store(self._box, await self._retry_prompt())
                await self._begin_next_attempt(
                    Phase.REOPENING, prompt=prompt, sealed_prompt=sealed, retries_used=it.retries_used + 1
                )
            case Phase.REVIEWING:
                await attempt.update(phase=Phase.CLOSING)
            case Phase.CLOSING:
                await self._record_outcome()

    async def _begin_next_attempt(self, phase: Phase, **changes: object) -> None:
        await self._attempt.update(phase=phase, attempt=self._attempt.record.attempt + 1, resume_at=None, **changes)

    async def _create_box(self) -> None:
        async def create(box: Box) -> None:
            if box.state is State.QUEUED:
                await self._machines.create_folder(box, self._source)
                await self._machines.start(box)

        async def create_in_turn() -> None:
            async with self._boot_slots:
                await self._attempt.update()
                if not self._attempt.is_abandoned:
                    await self._lifecycle.with_lock(self._box, create)

        await self._attempt.when_there_is_room(create_in_turn)

    async def _reopen(self) -> None:
        """Nobody can have fetched between two retries, so only a `continue` has to build on the saved branch."""
        if not self._attempt.is_abandoned:
            await self._attempt.resume()
            it = self._attempt.record
            await self._workdirs.reopen(self._box, it.options.cwd, adopt=bool(it.push_of or not it.retries_used))

    async def _run_task(self) -> None:
        it = self._attempt.record
        earlier = await self._store.runs.latest_with_a_conversation(self._box.id, "delegated")
        request = RunRequest(
            "",
            self._attempt.exact(it.prompt, it.sealed_prompt),
            it.options,
            agent=it.agent,
            role="delegated",
            conversation=earlier.conversation if earlier else None,
            timeout=it.timeout,
            shown=it.prompt,
            notices=[it.notice] if it.notice else [],
        )
        await self._attempt.run(request)

    async def _save(self) -> None:
        attempt = self._attempt
        # After a rebuild that failed, the box lacks the work, and saving would replace it with nothing.
        if await attempt.run_of("delegated") is None or attempt.record.rebuilding:
            return None
        await attempt.resume()
        talked = await self._store.runs.latest_with_a_conversation(self._box.id, "delegated")
        patterns = load_adapter(talked.agent).conversation_files(talked.conversation or "") if talked else []
        try:
            saved = await self._workdirs.save(self._box, attempt.record.options.cwd, patterns)
        except WorkdirError as error:
            return await attempt.update(files=None, head_commit=None, unsaved=error.message)
        branch, it = saved.main_branch, attempt.record
        has_changed = it.push_of and branch and branch.tip != it.head_commit
        return await attempt.update(
            checked_in=it.attempt if has_changed else it.checked_in,
            files=[it.model_dump() for it in saved.files],
            unsaved="; ".join(saved.leftovers),
            stragglers=saved.stragglers,
            saved_at=self._clock(),
            commits=[it.model_dump() for it in branch.commits] if branch else [],
            has_origin=branch and bool(branch.origin),
            base_commit=branch and branch.base,
            head_commit=branch and branch.tip,
            repository=branch and saved.folder_of(branch),
        )

    async def _time_to_resume(self) -> float | None:
        """For a run that is to wait out its usage limit. Boxes return some seconds apart, not all at once."""
        it, run, now = self._attempt.record, await self._attempt.run_of("delegated"), self._clock()
        waits = it.plan.wait_for_limit and not (it.push_of or self._attempt.is_abandoned)
        if not (waits and run and run.outcome is Status.RATE_LIMITED):
            return None
        guess = now + min(_LONGEST_PARKING, (5 if run.resets_at else 60) * 2 ** min(it.attempt - 1, 10))
        due = run.resets_at if run.resets_at and run.resets_at > now else guess
        latest = await self._store.delegations.last_to_resume(due, due + _LONGEST_PARKING)
        if run.conversation:
            await self._attempt.update(prompt=CONTINUE_PROMPT, sealed_prompt=None)
        return (latest or due) + random.uniform(2, 5)

    async def _wait_for_limit(self) -> None:
        if not await self._is_in_use():
            with suppress(UnavailableError):
                await self._lifecycle.suspend(self._box, "until its usage limit is reset")
        while True:
            changed = self._events.watch(Topic.rows("delegations", self._box.id))
            await self._attempt.update()
            if (left := (self._attempt.record.resume_at or 0) - self._clock()) <= 0 or self._attempt.is_abandoned:
                return
            with anyio.move_on_after(min(left, LONGEST_WAIT)):
                await changed.wait()

    async def _succeeded(self, role: Role) -> bool:
        run = await self._attempt.run_of(role)
        return run is not None and run.outcome is Status.DONE

    async def _run_check(self) -> None:
        """The check comes after the save, so that what it builds is not taken for the task's work."""
        it = self._attempt.record
        if it.check_command and await self._succeeded("delegated"):
            command = self._attempt.exact(it.check_command, it.sealed_check)
            await self._attempt.run_command("check", command, it.check_command, it.options.cwd)

    async def _publish(self) -> None:
        attempt, it, branch = self._attempt, self._attempt.record, f"hopd/{self._box.name}"
        is_good = await self._succeeded("check" if it.check_command else "delegated")
        if not (is_good or it.push_of):
            return
        if it.plan.push or it.push_of:
            if it.head_commit is None:
                raise HopdError(it.unsaved or "its work is in no one repository")
            argv = folder_command(
                "push", cwd=it.options.cwd, branch=branch, tip=it.head_commit, pushed=it.pushed_commit
            )
            await attempt.run_command("push", shlex.join(argv), f"push {branch}", it.options.cwd)
            if not await self._succeeded("push"):
                return
            # The push has carried the large files, which a saved branch cannot.
            unsaved = "; ".join(reason for reason in it.unsaved.split("; ") if reason != LFS_LEFTOVER)
            await attempt.update(pushed_commit=it.head_commit, unsaved=unsaved)
        if is_good and (then := attempt.exact_plan.then):
            await attempt.run_command("then", then, it.plan.then or "", it.options.cwd, HOPBOX_BRANCH=branch)

    async def _will_retry(self) -> bool:
        it, check = self._attempt.record, await self._attempt.run_of("check")
        has_failed = (
            check and check.outcome in (Status.FAILED, Status.TIMED_OUT) and not check.reason.startswith(CUT_SHORT)
        )
        return bool(has_failed) and it.retries_used < it.plan.retries and not (it.push_of or self._attempt.is_abandoned)

    @property
    def _knows_what_the_check_built(self) -> bool:
        """Not if anyone else may have written meanwhile."""
        return not self._attempt.record.stragglers and self._attempt.record.visited != "after"

    async def _retry_prompt(self) -> str:
        it, check = self._attempt.record, await self._attempt.run_of("check")
        assert check
        output = self._transcripts.tail(self._box, check, _CHECK_LINES)[-_CHECK_CHARACTERS:]
        files = (
            "The files that it built have been removed" if self._knows_what_the_check_built else "Remove what it built"
        )
        return (
            f"Your work was checked with `{it.check_command}`, which failed: {check.reason}. Fix the cause, and do not"
            f" weaken the check. {files}. The end of its output:\n\n{output}"
        )

    async def _what_to_review(self) -> tuple[bool, bool]:
        """Whether the folder is to be compared with its save, and whether the rest of the disk is to be searched."""
        it = self._attempt.record
        if await self._attempt.run_of("delegated") is None or it.rebuilding:
            return False, False
        may_go_on = it.keep or it.unsaved or it.visited or await self._will_retry()
        has_built = any([await self._attempt.run_of(role) for role in _LATER_STEPS])
        return bool(it.stragglers or (has_built and may_go_on)), it.visited == "during" and not it.keep

    async def _review(self) -> None:
        it, (inside, outside) = self._attempt.record, await self._what_to_review()
        if it.files is None:  # There is no save to compare with, and the box is kept for that.
            return
        await self._attempt.resume()
        found = await self._workdirs.review(
            self._box, it.options.cwd, inside=inside, by_the_check=self._knows_what_the_check_built, outside=outside
        )
        reasons = (
            found.inside
            and it.stragglers
            and f"its run left a process behind, and {found.inside} changed after the save",
            found.outside and f"it was used during its run, and {found.outside} changed outside its folder",
        )
        await self._attempt.update(unsaved=join_messages(it.unsaved, *(reason or "" for reason in reasons)))

    async def _archive_or_keep(self, box: Box) -> None:
        await self._attempt.update()
        it, run = self._attempt.record, await self._attempt.run_of("delegated")
        if box.state not in (State.QUEUED, State.ARCHIVED):
            in_use = await self._is_in_use()
            self._kept_because = await self._reason_to_keep(in_use)
            # A `continue` that never got its run leaves the box as it was: kept, or else archived.
            is_wanted = it.keep or (it.attempt > 1 and not run) or (run and run.outcome is Status.RATE_LIMITED)
            if self._kept_because or (is_wanted and not it.rebuilding):
                if not in_use:
                    with suppress(UnavailableError):
                        await self._lifecycle.suspend_locked(box, "when its task ended")
                return
        await self._machines.archive(box)
        await self._asks.withdraw_of_box(box, only_the_daemons=False)

    async def _reason_to_keep(self, in_use: bool) -> str:
        it, run = self._attempt.record, await self._attempt.run_of("delegated")
        if it.unsaved or in_use:
            return it.unsaved or "it is in use"
        if run and await self._store.runs.owner_ran_one_after(self._box.id, run.ended_at or 0):
            return _VISITS["after"]
        steps = [run, *[await self._attempt.run_of(role) for role in _LATER_STEPS]]
        if not it.rebuilding and any(step and step.reason.startswith(CUT_SHORT) for step in steps):
            return "it can be continued" if run and run.conversation else "it had not finished"
        return _VISITS.get(it.visited, "")

    async def _is_in_use(self) -> bool:
        box_id = self._box.id
        has_other_work = await self._store.sessions.active(box_id) or await self._store.runs.under_way(box_id)
        return bool(has_other_work or self._activity[box_id].under_way["client"])

    async def _record_outcome(self) -> None:
        (outcome, reason), run = await outcome_of(self._attempt), await self._attempt.run_of("delegated")
        kept = self._kept_because and f"kept, because {self._kept_because}"
        reason = join_messages(reason, run.last_message if run else None, kept)
        await self._attempt.update(phase=Phase.FINISHED, outcome=outcome, reason=reason, ended_at=self._clock())
        await self._notifier.notify(self._box, outcome, reason or (run and run.result) or "")
