"""Takes up a task that has ended: to follow it up, to run it again, or to push or review its work."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from hopd.api.pull_requests import PullRequestOptions
from hopd.api.vocabulary import AttemptKind, State, Status
from hopd.core.errors import NotFoundError, RefusedError, UsageError
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.accounts.typed_text import TypedText
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.progress import Progress
from hopd.fleet.boxes.activity import Activities
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.errands.errand import is_in_use
from hopd.fleet.errands.phases import Facts
from hopd.fleet.errands.reviewing import why_it_cannot_be_reviewed
from hopd.fleet.forges.clients import ForgeClients
from hopd.fleet.machines.manager import Machines
from hopd.fleet.runs.launch import CONTINUE_PROMPT, SHELL
from hopd.fleet.saves.history import History
from hopd.fleet.saves.kept_disks import KeptDisks
from hopd.fleet.saves.save_files import SaveFiles
from hopd.fleet.saves.seeds import SeedFiles, Seeds
from hopd.fleet.tasks.attempt_changes import Changes
from hopd.fleet.tasks.project_retries import ProjectRetries
from hopd.fleet.tasks.rebuilds import Rebuild, Rebuilds
from hopd.store.queries import Store
from hopd.store.records import Box, Options
from hopd.store.task_records import Attempt, Delegation, Errand, Phase, Save, Seed

AlsoRecord = Callable[[int], Awaitable[None]]
"""Is called with the new attempt's number, in the transaction that stores the attempt."""


@dataclass(frozen=True)
class NewBeginning:
    """An attempt that starts from a seed, in a new machine."""

    kind: AttemptKind
    prompt: str
    seed: Seed
    files: SeedFiles
    is_planning: bool


def still_at_work(box: Box) -> RefusedError:
    return RefusedError(f"{box.name} is still at work", f"wait {box.name}")


def check_needs_rebuilding(box: Box, fork: str | None) -> None:
    """Refuses --fork for a box that is not archived, since only a box that is rebuilt can use it."""
    if fork and box.state is not State.ARCHIVED:
        raise UsageError(f"{box.name} is not archived, so nothing has to be rebuilt", "leave out --fork")


@dataclass
class Reopening:
    """Begins a new errand for a task. The caller must see that each method runs to its end, even if a client leaves."""

    _store: Store
    _machines: Machines
    _lifecycle: BoxLifecycle
    _activity: Activities
    _rebuilds: Rebuilds
    _kept_disks: KeptDisks
    _saves: SaveFiles
    _seeds: Seeds
    _typed: TypedText
    _project_retries: ProjectRetries
    _forges: ForgeClients
    _clock: Clock

    async def _read(self, box: Box) -> tuple[Box, Delegation, History]:
        """Returns the box, its task and the task's history, all as of one instant."""
        async with self._store.transaction(write=False):
            if (current := await self._store.boxes.get(box.id)) is None:
                raise NotFoundError(f"{box.name} was removed", "ps lists your boxes")
            if (delegation := await self._store.delegations.of(box.id)) is None:
                raise NotFoundError(f"{box.name} has no delegated task", "hand one out with delegate")
            return current, delegation, await History.read(self._store, box)

    async def _next_errand(self, box: Box, seen: Errand, **changes: object) -> Errand:
        """Returns the task's next errand, without storing it. Call it in a transaction.

        It refuses if another command has taken up the task since `seen` was read.
        """
        if (errand := await self._store.delegations.errand(box.id)) is None:
            raise NotFoundError(f"{box.name} was removed", "ps lists your boxes")
        if (errand.number, errand.phase, errand.cancelled) != (seen.number, seen.phase, seen.cancelled):
            raise still_at_work(box)
        # What a visitor wrote after the last save will be in the next.
        visited = "during" if errand.visited == "after" else errand.visited
        return errand.followed_by(visited=visited, **changes)

    def _begin_attempt(
        self,
        who: Principal,
        box: Box,
        seen: Errand,
        attempt: Attempt,
        changes: Changes,
        also_record: AlsoRecord | None = None,
        **fields: object,
    ) -> Callable[[], Awaitable[Errand]]:
        """Returns a function that stores the attempt and returns its errand. Call that function in a transaction."""

        async def begin() -> Errand:
            errand = await self._next_errand(box, seen, attempt=attempt.number, **fields)
            await self._store.delegations.add(attempt)
            await self._store.asks.withdraw_closing(box.id, self._clock())
            await changes.set_budgets(self._store, who, box)
            if changes.check is not None:
                await self._store.delegations.take_from_the_project(box.id, "check")
            if also_record:
                await also_record(attempt.number)
            return errand

        return begin

    async def follow_up(
        self,
        who: Principal,
        box: Box,
        text: str | None,
        changes: Changes,
        fork: str | None,
        progress: Progress,
        also_record: AlsoRecord | None = None,
        **attempt_fields: object,
    ) -> None:
        """Begins an attempt that goes on with the task's work and conversation. An archived box is rebuilt for it."""
        box, delegation, history = await self._read(box)
        errand = delegation.errand
        latest = history.latest
        is_parked = errand.phase is Phase.PARKED and not errand.is_abandoned
        if errand.phase is not Phase.FINISHED and not is_parked:
            raise still_at_work(box)
        check_needs_rebuilding(box, fork)
        if latest.seed and history.conversation_at(latest.number) is None:  # Its agent never began.
            prompt = self._typed.exact(box, latest.prompt, latest.sealed_prompt)
            files = await self._seeds.read(box, latest.number)
            again = NewBeginning(
                latest.kind, f"{prompt}\n\n{text or ''}".strip(), latest.seed, files, latest.is_planning
            )
            await self.begin_anew(who, box, again, changes, fork, progress)
            return
        last = history.last_that_began if box.state is State.ARCHIVED else latest
        combination = errand.combination
        if combination and not (combination.is_whole and combination.arranged_for):
            raise RefusedError(f"{box.name} has not combined all its branches", f"retry {box.name} starts again")
        # The agent of a `merge` that had no conflict begins its conversation now.
        may_begin_one = combination is not None and delegation.task.agent != SHELL
        if history.conversation_at(last.number) is None and not may_begin_one:
            raise NotFoundError(
                f"{box.name} has no conversation to go on with", f"retry {box.name} runs its task again"
            )
        parent = await self._save_to_restore(box, history, last) if box.state is State.ARCHIVED else latest.number
        prompt, sealed = self._typed.store(box, text or self._undelivered_prompt(box, history) or CONTINUE_PROMPT)
        fields = changes.fields_after(box, delegation.task, latest, self._typed) | attempt_fields
        attempt = history.next_attempt(
            AttemptKind.FOLLOW_UP, parent, self._clock(), prompt=prompt, sealed_prompt=sealed, **fields
        )
        if box.state is State.ARCHIVED:
            begin = self._begin_attempt(who, box, errand, attempt, changes, also_record, restores=parent)
            await self._rebuild(who, box, delegation, begin, parent, fork, progress)
            return
        needs_a_start = bool(attempt.check_command or delegation.task.plan.push)
        async with (
            self._rebuilds.renewing_start(who, box, errand, progress, needs_a_start) as start,
            self._store.transaction(),
        ):
            begin = self._begin_attempt(who, box, errand, attempt, changes, also_record, **start)
            await self._reopen_in_place(box, await begin())
            if is_parked and (work := history.work_of(latest)):
                await self._store.delegations.end_attempt(latest, Status.RATE_LIMITED, work.reason, self._clock())

    def _undelivered_prompt(self, box: Box, history: History) -> str | None:
        """Returns the text of a follow-up that was stopped, or failed, before its run began."""
        latest = history.latest
        if history.work_of(latest) or latest.kind is AttemptKind.RETRY:
            return None
        return self._typed.exact(box, latest.prompt, latest.sealed_prompt)

    async def _reopen_in_place(self, box: Box, errand: Errand) -> None:
        """Stores the errand of a box that still has its disk. Call it in a transaction."""
        current = await self._store.boxes.get(box.id)
        if current is None or current.state is State.ARCHIVED or await self._store.delegations.is_rebuilding(box.id):
            raise still_at_work(box)  # A retry is giving it a new machine.
        await self._store.delegations.begin_errand(errand)

    async def _save_to_restore(self, box: Box, history: History, last: Attempt) -> int:
        """Returns the nearest attempt in the lineage of `last` from whose save a box can be rebuilt."""
        for save in history.saves_behind(last.number):
            if save.has_failed or not self._saves.has(box, save.attempt):
                continue
            description = await self._saves.describe(box, save.attempt)
            if not description.has_only_a_patch:
                return save.attempt
        hint = f"its work is in show, log and diff; retry {box.name} runs its task again"
        raise RefusedError(f"{box.name} is archived, without what it would take to rebuild it", hint)

    async def _rebuild(
        self,
        who: Principal,
        box: Box,
        delegation: Delegation,
        begin: Callable[[], Awaitable[Errand]],
        restores: int,
        fork: str | None,
        progress: Progress,
    ) -> None:
        """Queues an archived box for a new machine, which is given the save of the attempt numbered `restores`."""
        rebuild = Rebuild(box, delegation, begin, fork, can_do_without_its_source=await self._is_whole(box, restores))
        async with self._rebuilds.queueing(who, [rebuild], progress):
            pass

    async def _is_whole(self, box: Box, attempt: int) -> bool:
        """Returns whether the attempt's save, together with the remote that it names, has all of the repository."""
        branch = (await self._saves.describe(box, attempt)).main_branch
        return branch is not None and (bool(branch.origin) or not branch.needs)

    async def push(
        self,
        who: Principal,
        box: Box,
        fork: str | None,
        progress: Progress,
        *,
        no_verify: bool,
        proposal: PullRequestOptions,
    ) -> None:
        """Begins an errand that only pushes the task's work. With --pr, the task has a pull request from then on."""
        if await self._store.work.is_busy(box.id):
            raise still_at_work(box)
        no_branch = NotFoundError(f"{box.name} has no saved branch", "one is saved when a task in a repository ends")
        if await self._store.delegations.errand(box.id) is None:
            raise no_branch
        box, delegation, history = await self._read(box)
        if delegation.errand.phase is not Phase.FINISHED:
            raise still_at_work(box)
        check_needs_rebuilding(box, fork)
        save = next(iter(history.saves_behind(history.last_that_began.number)), None)
        if save is None or save.head_commit is None:
            raise no_branch
        if history.attempts[save.attempt - 1].is_planning:
            raise RefusedError(f"{box.name} has only a plan so far", f"approve it with: continue {box.name} yes")
        if proposal.pr:
            await self._check_can_be_proposed(box, delegation, history, save)
        number = save.attempt

        async def begin(**fields: object) -> Errand:
            if proposal.pr:
                await self._add_to_the_plan(box, delegation, proposal)
            pushing = {"attempt": number, "only_pushes": True, "no_verify": no_verify}
            return await self._next_errand(box, delegation.errand, **pushing, **fields)

        if box.state is not State.ARCHIVED:
            async with (
                self._rebuilds.renewing_start(who, box, delegation.errand, progress) as start,
                self._store.transaction(),
            ):
                await self._reopen_in_place(box, await begin(**start))
        elif save.branch_is_empty and not save.commits:
            raise RefusedError(f"{box.name} changed nothing, so there is nothing to push", f"show {box.name} says why")
        elif save.has_origin is False:
            raise RefusedError(
                f"the repository of {box.name} has no remote called origin", f"use git fetch {box.name}@HOST:FOLDER"
            )
        else:
            await self._rebuild(
                who, box, delegation, partial(begin, restores=save.attempt), save.attempt, fork, progress
            )

    async def review(
        self, who: Principal, box: Box, progress: Progress, choose: Callable[[Box, Delegation], Options]
    ) -> None:
        """Begins an errand that only has the task's saved branch reviewed. The task's own machine has no part in it."""
        box, delegation, history = await self._read(box)
        errand = delegation.errand
        if errand.phase is not Phase.FINISHED:
            raise still_at_work(box)
        facts = Facts(delegation.task, delegation.attempt, errand, history.save_of(delegation.attempt))
        if obstacle := why_it_cannot_be_reviewed(facts.save, is_shared=facts.works_in_a_shared_folder):
            raise RefusedError(f"{box.name} cannot be reviewed: {obstacle}", f"show {box.name} says how it went")
        reviewer = choose(box, delegation)
        async with self._rebuilds.renewing_start(who, box, errand, progress) as start, self._store.transaction():
            following = await self._next_errand(box, errand, phase=Phase.IN_REVIEW, reviewer=reviewer, **start)
            current = await self._store.delegations.errand(box.id) or errand
            if await self._store.delegations.is_rebuilding(box.id):
                raise still_at_work(box)
            as_it_ended = current.model_dump(
                include={"outcome", "reason", "visited", "is_behind", "is_proposed", "needs_changes"}
            )
            await self._store.boxes.count_new_work_against(box.id, who.tokens)
            await self._store.delegations.begin_errand(following.model_copy(update=as_it_ended))

    async def _check_can_be_proposed(self, box: Box, delegation: Delegation, history: History, save: Save) -> None:
        """A kept box may have been mended by hand, so whether its work is ready is known only after a new save."""
        attempt = history.attempts[save.attempt - 1]
        steps = {run.role: run for run in history.steps_of(attempt)}
        if box.state is State.ARCHIVED and not Facts(delegation.task, attempt, delegation.errand, save, steps).is_good:
            hint = f"show {box.name} says why; push it without --pr, or mend it with continue"
            raise RefusedError(f"{box.name} is not ready, so it gets no pull request", hint)
        branch = (await self._saves.describe(box, save.attempt)).main_branch
        origin = branch and (branch.push_url or branch.origin)
        await self._forges.find(box.user_id, box.workspace, delegation.task.plan.repo or origin or "")

    async def _add_to_the_plan(self, box: Box, delegation: Delegation, proposal: PullRequestOptions) -> None:
        given = proposal.model_dump(include=set(PullRequestOptions.model_fields), exclude_unset=True)
        plan = delegation.task.plan.model_copy(update=given | {"push": True})
        await self._store.delegations.set_plan(box.id, plan, delegation.task.sealed_plan)

    async def retry(
        self, who: Principal, boxes: list[Box], changes: Changes, fork: str | None, progress: Progress
    ) -> None:
        """Queues the boxes' tasks to run again from their beginning, in new machines. All are queued or none is."""
        await self._replace_machines(who, [await self._plan_retry(who, box, changes, fork) for box in boxes], progress)

    async def begin_anew(
        self, who: Principal, box: Box, beginning: NewBeginning, changes: Changes, fork: str | None, progress: Progress
    ) -> None:
        """Queues a finished task for a new machine, which is given a seed and no save."""
        box, delegation, history = await self._read(box)
        if delegation.errand.phase is not Phase.FINISHED:
            raise still_at_work(box)
        await self._check_not_in_use(box)
        prompt, sealed = self._typed.store(box, beginning.prompt)
        fields = changes.fields_after(box, delegation.task, history.latest, self._typed)
        fields |= {
            "prompt": prompt,
            "sealed_prompt": sealed,
            "seed": beginning.seed,
            "is_planning": beginning.is_planning,
        }
        attempt = history.next_attempt(beginning.kind, None, self._clock(), **fields)

        async def store_the_seed(number: int) -> None:
            await self._seeds.write(box, number, beginning.files)
            if beginning.seed.conversation is None:
                await self._store.messages.give_the_tasks_again(box.id)

        begin = self._begin_attempt(who, box, delegation.errand, attempt, changes, store_the_seed)
        save = delegation.save
        is_whole = bool(
            attempt.is_a_rewind and save and not save.has_failed and await self._is_whole(box, save.attempt)
        )
        await self._replace_machines(
            who, [Rebuild(box, delegation, begin, fork, can_do_without_its_source=is_whole)], progress
        )

    async def end(self, box: Box) -> None:
        """Ends a task whose plan its owner has declined, and so frees its disk."""
        box, delegation, _ = await self._read(box)
        async with self._store.transaction():
            if delegation.errand.phase is not Phase.FINISHED or await self._store.delegations.is_rebuilding(box.id):
                raise still_at_work(box)
            errand = await self._next_errand(box, delegation.errand, phase=Phase.CLOSING, cancelled=True)
            await self._store.asks.withdraw_closing(box.id, self._clock())
            await self._store.delegations.begin_errand(errand)

    async def _replace_machines(self, who: Principal, rebuilds: list[Rebuild], progress: Progress) -> None:
        async with self._rebuilds.queueing(who, rebuilds, progress):
            for rebuild in rebuilds:
                if rebuild.box.state is not State.ARCHIVED:
                    await self._lifecycle.with_lock(rebuild.box, partial(self._give_up_disk, rebuild, progress))

    async def _plan_retry(self, who: Principal, box: Box, changes: Changes, fork: str | None) -> Rebuild:
        box, delegation, history = await self._read(box)
        task = delegation.task
        errand = delegation.errand
        if errand.phase is not Phase.FINISHED:
            raise still_at_work(box)
        await self._check_not_in_use(box)
        self._typed.exact(box, task.text, task.sealed_text)  # Refuses a text whose key has been lost.
        fields = changes.fields_after(box, task, history.latest, self._typed)
        renewal = None if fork else await self._project_retries.renew(who, box, delegation)
        if renewal and renewal.takes_the_check and changes.check is None:
            check = self._typed.store(box, renewal.check or "")
            fields |= {"check_command": check.masked or None, "sealed_check": check.sealed}
        first = history.attempts[0]
        moved = await self._seeds.read(box, 1) if first.seed and not first.is_a_rewind else None
        fields |= {"is_planning": task.plan.plans_first, "seed": first.seed if moved else None}

        async def give_again(number: int) -> None:
            """Gives the attempt what came with the task: its attachment, or its conversation."""
            await self._store.messages.give_the_tasks_again(box.id)
            if moved:
                await self._seeds.write(box, number, moved)

        attempt = history.next_attempt(
            AttemptKind.RETRY, None, self._clock(), prompt=task.text, sealed_prompt=task.sealed_text, **fields
        )
        has_ever_begun = any(run.role == "delegated" for run in history.runs)
        begin = self._begin_attempt(who, box, errand, attempt, changes, give_again)
        return Rebuild(box, delegation, begin, fork, prefers_its_start=has_ever_begun, renewal=renewal)

    async def _check_not_in_use(self, box: Box) -> None:
        if await is_in_use(self._store, self._activity, box):
            hint = "this gives it a new machine, so first log out and end its session"
            raise RefusedError(f"{box.name} is in use", hint)

    async def _give_up_disk(self, rebuild: Rebuild, progress: Progress, box: Box) -> None:
        """Archives a box so that a retry can give it a new machine. The caller must hold the box's lock.

        A disk that may hold anything which no save does becomes a snapshot first.
        """
        _, delegation, history = await self._read(box)
        errand = delegation.errand
        if errand.number != rebuild.delegation.errand.number:
            raise still_at_work(box)
        if box.state is State.ARCHIVED:
            return
        await self._check_not_in_use(box)
        has_stragglers = delegation.save is not None and delegation.save.stragglers
        lacks_a_save = history.work_of(delegation.attempt) and not history.save_of(delegation.attempt)
        has_unsaved_work = bool(errand.unsaved or lacks_a_save)
        may_hold_more = has_unsaved_work or delegation.task.keep or errand.visited or has_stragglers
        if may_hold_more and not errand.rebuilding:
            await self._kept_disks.keep_locked(box, history.latest.number, progress, has_unsaved_work=has_unsaved_work)
        # From here on nobody can enter this machine, and no follow-up can begin in it.
        if not await self._store.delegations.give_up_machine(errand):
            raise still_at_work(box)
        await self._machines.archive(box)
