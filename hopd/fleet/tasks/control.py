"""What an owner does with a box's work, whether that is a run, a delegation or a session."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

import anyio

from hopd.api.pull_requests import PullRequestOptions
from hopd.api.vocabulary import State, Status
from hopd.core.concurrency import Background
from hopd.core.errors import HopdError, NotFoundError, TimedOutError, UnavailableError, UsageError
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.base.progress import Progress
from hopd.fleet.boxes.lifecycle import BoxLifecycle, check_enterable
from hopd.fleet.errands.reviewing import reviewers_options
from hopd.fleet.runs.launch import CONTINUE_PROMPT, SHELL, Launcher, RunRequest
from hopd.fleet.runs.mail import Mail
from hopd.fleet.runs.service import Runs
from hopd.fleet.runs.status import BAD_OUTCOMES, status_of
from hopd.fleet.runs.workdir import Workdirs
from hopd.fleet.saves.attachments import Attachment
from hopd.fleet.sessions.service import Sessions
from hopd.fleet.tasks.attempt_changes import Changes
from hopd.fleet.tasks.joining import check_may_use_a_forge
from hopd.fleet.tasks.plans import Plans
from hopd.fleet.tasks.reopening import Reopening, check_needs_rebuilding, still_at_work
from hopd.fleet.tasks.stopping import Stopped, WorkStopper
from hopd.fleet.tasks.task_options import check_pull_request_options
from hopd.store.queries import Store
from hopd.store.records import Box, Options, Run
from hopd.store.task_records import Delegation

_WAIT_PAUSE = 0.05
_NO_CHANGES = Changes()


@dataclass
class Work(Operations):
    _store: Store
    _lifecycle: BoxLifecycle
    _launcher: Launcher
    _runs: Runs
    _sessions: Sessions
    _stopper: WorkStopper
    _workdirs: Workdirs
    _reopening: Reopening
    _plans: Plans
    _mail: Mail
    _events: Events
    _background: Background

    @operation(Action.FIND)
    def check_can_run(self, who: Principal, box: Box, options: Options) -> None:
        """Raises RefusedError unless the box, which need not exist yet, has an agent and a credential for it."""
        self._launcher.check_can_run(box, options)

    @operation(Action.READ)
    async def wait(self, who: Principal, boxes: list[Box], timeout: float | None = None) -> None:
        """Waits until none of the boxes is busy. A box that is removed meanwhile is not busy. Raises TimedOutError."""
        with anyio.move_on_after(timeout):
            async for _ in self._events.follow(*(Topic.box(box.id) for box in boxes), pause=_WAIT_PAUSE):
                if not await self._store.work.busy_among([box.id for box in boxes]):
                    return
        raise TimedOutError("at least one box is still at work", "wait again")

    @operation(Action.READ)
    async def wait_for_start(self, who: Principal, box: Box) -> None:
        """Waits until a delegated task has its run, or will never have one."""
        async for _ in self._events.follow(Topic.box(box.id)):
            if not await self._store.delegations.awaits_its_run(box.id):
                return

    @operation(Action.WORK)
    async def stop(self, who: Principal, box: Box) -> Stopped:
        return await self._stopper.stop(box)

    @operation(Action.WORK)
    async def stop_all(self, who: Principal, boxes: list[Box]) -> list[Box]:
        """Stops the work of all the boxes, and returns those that were at work."""
        return await self._stopper.stop_all(boxes)

    @operation(Action.WORK)
    async def continue_run(
        self,
        who: Principal,
        box: Box,
        text: str | None,
        progress: Progress,
        fork: str | None = None,
        changes: Changes = _NO_CHANGES,
        attachment: Attachment | None = None,
    ) -> None:
        """Picks up the conversation of the box's latest agent run. An archived box is rebuilt, from `fork` if given."""
        async with self._enclosing(box, attachment):
            await self._continue(who, box, text, progress, fork, changes)

    @asynccontextmanager
    async def _enclosing(self, box: Box, attachment: Attachment | None) -> AsyncIterator[None]:
        """Holds the attachment for the run that the block leads to, and drops it if the block is refused."""
        if attachment is None:
            yield
            return
        async with self._store.transaction():
            message = await self._mail.post(box, "", attachment, state="held")
        try:
            yield
        except HopdError:
            await self._mail.withdraw(box, message)
            raise

    async def _continue(
        self, who: Principal, box: Box, text: str | None, progress: Progress, fork: str | None, changes: Changes
    ) -> None:
        if box.state is State.QUEUED:
            raise UnavailableError(f"{box.name} is queued, so nothing can follow its work yet", f"wait {box.name}")
        check_needs_rebuilding(box, fork)
        run = await self._run_to_continue(box)
        if run and run.outcome is None:
            raise still_at_work(box)
        has_a_task = await self._store.delegations.errand(box.id) is not None
        if has_a_task and (box.state is State.ARCHIVED or run is None or run.role == "delegated"):
            await self._check_changes(who, box, changes, await self._options_of_its_agent(box))
            follow_up = partial(self._plans.follow_up, who, box, text, changes, fork, progress)
            await self._background.run_to_completion(follow_up)
        elif run and run.conversation:
            check_enterable(box)
            await self._check_changes(who, box, changes, run.options.model_copy(update={"agent_cli": run.agent}))
            await self._continue_own(who, box, run, text or CONTINUE_PROMPT, changes, progress)
        else:
            raise NotFoundError(f"{box.name} has no conversation to go on with", "start one with box-guest agent")

    async def _options_of_its_agent(self, box: Box) -> Options | None:
        """Returns how the agent of the box's task was last started, or None if the task is a command."""
        delegation = await self._store.delegations.of(box.id)
        return delegation.agents_options if delegation else None

    async def _check_changes(self, who: Principal, box: Box, changes: Changes, agents: Options | None) -> None:
        """Raises unless the box can go on with these changes to its options, and to those of its agent."""
        if agents:
            self._launcher.check_can_run(box, changes.applied_to(agents))
        if changes.sets_a_budget:
            self._launcher.check_can_keep_a_budget(box)
        if agents and (changes.sets_a_budget or (box.max_cost and (changes.model or changes.endpoint))):
            self._launcher.check_has_prices(box, changes.applied_to(agents))
        await changes.check_budgets(self._store, who, box)

    async def _continue_own(
        self, who: Principal, box: Box, run: Run, prompt: str, changes: Changes, progress: Progress
    ) -> None:
        """Picks up a conversation that is no part of a delegated task."""
        if changes.check is not None:
            raise UsageError(
                f"--check is for a delegated task, and this conversation of {box.name} is not part of one",
                "leave it out",
            )
        if run.session_id and (changes.model or changes.endpoint or changes.timeout):
            raise UsageError(
                "a session keeps its model, and has no time limit", "leave out --model, --endpoint and --timeout"
            )
        await changes.set_budgets(self._store, who, box)
        if run.session_id:
            await self._sessions.send(box, run.session_id, prompt, who.tokens)
            return
        request = RunRequest(
            secrets.token_hex(12),
            prompt,
            changes.applied_to(run.options),
            out=run.out,
            conversation=run.conversation,
            timeout=changes.timeout_after(None),
        )
        async with self._lifecycle.visit(box, progress):
            await self._workdirs.describe(box, run.options.cwd)  # Refuses a folder that is gone.
            await self._runs.start(box, request)

    async def _run_to_continue(self, box: Box) -> Run | None:
        """Returns the box's latest run by an agent.

        A turn of a session that has ended is passed over, if there is an earlier conversation.
        """
        runs = self._store.runs
        run = await runs.latest_by_an_agent(box.id, SHELL)
        is_an_ended_turn = run and run.session_id and run.outcome
        if is_an_ended_turn and not await self._store.sessions.active(box.id):
            earlier = [await runs.latest_with_a_conversation(box.id, role) for role in ("delegated", "own")]
            return max(filter(None, earlier), key=lambda candidate: candidate.number, default=run)
        return run

    @operation(Action.WORK)
    async def follow_up(
        self, who: Principal, box: Box, text: str, progress: Progress, attachment: Attachment | None = None
    ) -> None:
        """Gives the box's agent more to do: in its session, else in its latest conversation, else in a new session."""
        async with self._enclosing(box, attachment):
            if session := await self._store.sessions.active(box.id):
                await self._sessions.send(box, session.id, text, who.tokens)
                return
            run = await self._run_to_continue(box)
            has_a_run_to_continue = run and run.role != "turn" and (run.conversation or not run.outcome)
            if box.state is State.ARCHIVED or has_a_run_to_continue:
                await self.continue_run(who, box, text, progress)
            else:
                await self._sessions.start(box, run.options if run else Options(), text, tokens=who.tokens)

    @operation(Action.WORK, Action.CREATE)
    async def retry(
        self,
        who: Principal,
        boxes: list[Box],
        statuses: list[Status],
        changes: Changes,
        progress: Progress,
        *,
        are_named: bool,
        fork: str | None = None,
    ) -> list[Box]:
        """Runs the boxes' tasks again from their beginning, and returns the boxes that it took.

        If `statuses` are given, it takes only boxes that have one of them. Boxes that were chosen by a label rather
        than named are passed over if they have no task, or are at work.
        """
        chosen = []
        for facts in await self._store.reports.facts([box.id for box in boxes]):
            box = facts.box
            task = facts.delegation.task if facts.delegation else None
            status = status_of(facts).status
            if statuses and status not in statuses:
                if status in BAD_OUTCOMES and Status.FAILED in statuses:
                    progress(f"passing over {box.name}, which is {status}; --status {status} takes it too")
                continue
            if not are_named and (task is None or facts.busy):
                obstacle = "is still at work" if task else "has no delegated task"
                progress(f"passing over {box.name}, which {obstacle}")
                continue
            await self._check_changes(who, box, changes, await self._options_of_its_agent(box))
            chosen.append(box)
        if chosen:
            await self._background.run_to_completion(
                partial(self._reopening.retry, who, chosen, changes, fork, progress)
            )
        return chosen

    @operation(Action.WORK)
    async def review(
        self, who: Principal, box: Box, choice: str | None, endpoint: str | None, progress: Progress
    ) -> None:
        """Has a second agent review a finished task's branch. `choice` names it, as AGENT[:MODEL]."""

        def choose(box: Box, delegation: Delegation) -> Options:
            task = delegation.task
            named = (choice, endpoint) if choice else (task.plan.review_with, endpoint or task.plan.review_endpoint)
            options = reviewers_options(self._launcher, box, task.agent, delegation.attempt.options, *named)
            self._launcher.check_can_run(box, options)
            if box.max_cost:
                self._launcher.check_has_prices(box, options)
            return options

        await self._background.run_to_completion(partial(self._reopening.review, who, box, progress, choose))

    @operation(Action.WORK)
    async def push(
        self,
        who: Principal,
        box: Box,
        progress: Progress,
        fork: str | None,
        proposal: PullRequestOptions,
        *,
        no_verify: bool,
    ) -> None:
        """Has a finished task's work pushed, as it is now.

        An archived box is rebuilt for it. With `no_verify`, neither a secret nor a hook holds the push back.
        """
        if no_verify:
            who.require(Action.OVERRIDE)
        check_pull_request_options(proposal)
        if proposal.pr:
            check_may_use_a_forge(who)
        if box.state is not State.ARCHIVED:
            check_enterable(box)
        push = partial(self._reopening.push, who, box, fork, progress, no_verify=no_verify, proposal=proposal)
        await self._background.run_to_completion(push)
